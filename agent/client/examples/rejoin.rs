//! A rank that outlives its peers: it checks every byte of one all-to-all after another, and rejoins when
//! a rank is lost.
//!
//! ```text
//! crossdock run -n 2 --max-restarts 9 -- rejoin
//! ```
//!
//! Kill a rank or its agent, and the others carry on at the next epoch. It runs until it is ended.

use std::error::Error;
use std::time::Duration;

use crossdock::{Communicator, ErrorKind, Limits};

/// No two blocks are alike, so data from another step, pair or epoch cannot pass.
fn block(comm: &Communicator, step: u64, from: usize, to: usize) -> impl Iterator<Item = u64> + use<> {
    let parts = [comm.epoch().0, step, from as u64, to as u64];
    let seed = parts.iter().fold(0u64, |seed, part| (seed ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    (0..1 + (seed >> 52)).map(move |row| seed.wrapping_add(row))
}

/// Whether every byte was right.
fn exchange(comm: &Communicator, step: u64) -> crossdock::Result<bool> {
    let (me, ranks) = (comm.rank(), 0..comm.size());
    let splits: Vec<usize> = ranks.clone().map(|to| block(comm, step, me, to).count()).collect();
    let input: Vec<u64> = ranks.clone().flat_map(|to| block(comm, step, me, to)).collect();
    let (output, _) = comm.all_to_all(&input[..], Some(&splits))?;
    Ok(output.as_slice::<u64>()?.iter().copied().eq(ranks.flat_map(|from| block(comm, step, from, me))))
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut comm, mut step) = (crossdock::init()?, 0);
    loop {
        let (rank, epoch) = (comm.rank(), comm.epoch());
        match exchange(&comm, step) {
            Ok(true) => {
                if step % 20 == 0 {
                    println!("rank {rank} checked step {step} of epoch {epoch}");
                }
                step += 1;
                // Stands for the program's own work.
                std::thread::sleep(Duration::from_millis(50));
            }
            Ok(false) => return Err(format!("rank {rank} got wrong data in step {step}").into()),
            Err(error) if matches!(error.kind, ErrorKind::PeerLost | ErrorKind::Timeout) => {
                println!("rank {rank} rejoins: {error}");
                // A replacement starts from nothing, so all go back. A real job loads its checkpoint here.
                (comm, step) = (comm.rejoin(Limits::default())?, 0);
            }
            Err(error) => return Err(error.into()),
        }
    }
}

//! Times what a small call between two ranks spends on its ledger entry and counters, clock readings included.

use std::hint::black_box;
use std::time::Instant;

use crossdock_core::{CommId, Op};
use crossdock_engine::Record;
use crossdock_memory::ledger::{Ledger, now};

const CALLS: u64 = 10_000_000;

fn main() -> std::io::Result<()> {
    let (lane, started) = (Ledger::create()?.take_lane(), Instant::now());
    for sequence in 0..CALLS {
        let record = Record::begin(&lane, Op::AllToAll, CommId(0), sequence, now());
        let gathered = now();
        for peer in 0..2 {
            for word in
                [&lane.sent[peer][1], &lane.received[peer][1], &lane.copy_bytes[0], &lane.copy_nanos[0]]
            {
                lane.count(word, black_box(2048));
            }
        }
        record.finish(gathered, now(), None);
    }
    println!("counting: {:.0} ns a call", started.elapsed().as_nanos() as f64 / CALLS as f64);
    Ok(())
}

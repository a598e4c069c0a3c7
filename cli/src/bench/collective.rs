//! One rank's timing of a collective on plain float32 arrays, as benches/compare times its peers: the ranks meet before
//! each call, and after each run of calls one more is made on a new pattern and checked.

use std::time::Instant;

use anyhow::{Result, ensure};
use crossdock::{AllToAll, Communicator, Device, Out, Reduction, ViewMut};

use super::Args;
use super::measure::{LEAST_CALLS, MOST_SAMPLES, Measured, any_rank, percentile};

/// Rank 0 is the root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Collective {
    AllToAll,
    AllReduce,
    AllGather,
    ReduceScatter,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Barrier,
}

struct Subject<'a> {
    comm: &'a Communicator,
    kind: Collective,
    /// The elements for each rank.
    part: usize,
    x: Vec<f32>,
    y: Vec<f32>,
    /// The counts of a call with a root: of the side that only deals with the root, and of the root's side.
    at_root: Vec<usize>,
    of_root: Vec<usize>,
}

/// Small whole numbers, whose sums are exact in any order.
fn value(rank: usize, round: usize, index: usize) -> f64 {
    (index % 1021 + round % 1000 + 3 * (rank % 64)) as f64
}

impl Subject<'_> {
    fn call(&mut self) -> crossdock::Result<()> {
        let Self { comm, kind, part, x, y, at_root, of_root } = self;
        let (own, is_root) = (comm.rank() * *part..(comm.rank() + 1) * *part, comm.rank() == 0);
        let whole = if is_root { x.len() } else { 0 };
        let counted = |splits, recv_splits| AllToAll {
            splits: Some(splits),
            recv_splits: Some(recv_splits),
            ..AllToAll::default()
        };
        match kind {
            Collective::AllToAll => comm.all_to_all_into(&x[..], &mut y[..], AllToAll::default()).map(drop),
            Collective::AllGather => {
                comm.all_gather(&x[own], None, Out::Into((&mut y[..]).into()), None).map(drop)
            }
            Collective::AllReduce | Collective::Broadcast => {
                let (input, out) = ViewMut::from(&mut x[..]).in_place();
                match kind {
                    Collective::Broadcast => comm.broadcast(input, 0, out, None).map(drop),
                    _ => comm.all_reduce(input, Reduction::Sum, out, None).map(drop),
                }
            }
            Collective::ReduceScatter | Collective::Reduce => {
                let (splits, to) =
                    if *kind == Collective::Reduce { (Some(&at_root[..]), 0..whole) } else { (None, own) };
                comm.reduce_scatter(&x[..], splits, Reduction::Sum, Out::Into((&mut y[to]).into()), None)
                    .map(drop)
            }
            Collective::Gather => {
                comm.all_to_all_into(&x[own], &mut y[..whole], counted(at_root, of_root)).map(drop)
            }
            Collective::Scatter => {
                comm.all_to_all_into(&x[..whole], &mut y[own], counted(of_root, at_root)).map(drop)
            }
            Collective::Barrier => comm.barrier(None),
        }
    }

    fn is_right(&self, round: usize, index: usize) -> bool {
        let (me, block, [x, y]) =
            (self.comm.rank(), index / self.part, [self.x[index], self.y[index]].map(f64::from));
        let sum = || (0..self.comm.size()).map(|rank| value(rank, round, index)).sum::<f64>();
        match self.kind {
            Collective::AllToAll => y == value(block, round, me * self.part + index % self.part),
            Collective::AllReduce => x == sum(),
            Collective::AllGather => y == value(block, round, index),
            Collective::ReduceScatter => block != me || y == sum(),
            Collective::Broadcast => x == value(0, round, index),
            Collective::Reduce => me > 0 || y == sum(),
            Collective::Gather => me > 0 || y == value(block, round, index),
            Collective::Scatter => block != me || y == value(0, round, index),
            Collective::Barrier => true,
        }
    }
}

pub fn measure(comm: &Communicator, args: &Args, _: Device, bytes: usize, seconds: f64) -> Result<Measured> {
    let (me, size, kind) = (comm.rank(), comm.size(), args.call.unwrap_or(Collective::Barrier));
    let part = (bytes / 4 / size).max(1);
    let to_root = if kind == Collective::Reduce { part * size } else { part };
    let mut subject = Subject {
        comm,
        kind,
        part,
        x: super::buffer::zeros(part * size)?,
        y: super::buffer::zeros(part * size)?,
        at_root: (0..size).map(|rank| if rank == 0 { to_root } else { 0 }).collect(),
        of_root: vec![if me == 0 { part } else { 0 }; size],
    };
    let (mut samples, mut started) = (Vec::new(), Instant::now());
    for round in 0.. {
        for _ in 0..if round == 0 { 2 } else { ((8 << 20) / bytes).clamp(LEAST_CALLS, 20) } {
            comm.barrier(None)?;
            let start = Instant::now();
            subject.call()?;
            samples.extend(
                (round > 0 && samples.len() < MOST_SAMPLES).then(|| start.elapsed().as_nanos() as u64),
            );
        }
        subject.x.iter_mut().enumerate().for_each(|(index, x)| *x = value(me, round, index) as f32);
        subject.call()?;
        let is_right = (0..part * size).all(|index| subject.is_right(round, index));
        ensure!(is_right, "rank {me} got a wrong result from {kind:?} at size {bytes}");
        if round == 0 {
            started = Instant::now();
        } else if !any_rank(comm, started.elapsed().as_secs_f64() < seconds)? {
            break;
        }
    }
    samples.sort_unstable();
    Ok(Measured {
        calls: samples.len(),
        median_nanos: percentile(&samples, 50),
        p99_nanos: percentile(&samples, 99),
        ..Measured::default()
    })
}

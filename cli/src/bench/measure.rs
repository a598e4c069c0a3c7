//! One rank's timing of one size.
//!
//! A round writes a new pattern, meets the other ranks, times a run of calls one by one, and checks the
//! last output.

use std::time::Instant;

use anyhow::{Result, bail, ensure};
use crossdock::{AllToAll, Communicator, Device, Transport};
use crossdock_cuda::{Gpu, Plain};

use super::buffer::Buffer;
use super::{Args, Buffers, pattern};

pub const LEAST_CALLS: usize = 5;
pub const MOST_SAMPLES: usize = 1 << 20;

#[derive(Default)]
pub struct Measured {
    pub calls: usize,
    pub median_nanos: u64,
    pub p99_nanos: u64,
    /// The host memory that the process holds besides its input and output.
    pub extra_memory: u64,
    /// Words, by peer.
    pub sent: Vec<usize>,
    pub received: Vec<usize>,
    pub transports: Vec<Transport>,
    /// The path of the plan, if it was one.
    pub plan: Option<&'static str>,
}

/// Queues a small kernel, as a model would before its exchange.
#[allow(unsafe_code)]
fn keep_gpu_busy(scratch: &Option<(Plain, &'static Gpu)>) -> Result<()> {
    if let Some((memory, gpu)) = scratch {
        // SAFETY: the default stream always exists, and the call that follows waits for the fill.
        unsafe { crossdock_cuda::Stream::new(gpu, 0).fill(memory.span(), 1)? };
    }
    Ok(())
}

/// As a program in torch would, and as benches/compare does for every contender.
#[allow(unsafe_code)]
fn await_gpu(gpu: u32) -> Result<()> {
    // SAFETY: the default stream always exists.
    Ok(unsafe { crossdock_cuda::Stream::new(Gpu::get(gpu)?, 0) }.synchronize()?)
}

/// The process's resident bytes, with each shared page divided among those that map it.
pub fn held_memory() -> Option<u64> {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup").ok()?;
    let kibibytes = rollup.lines().find_map(|line| line.strip_prefix("Pss:"))?.split_whitespace().next()?;
    kibibytes.parse::<u64>().ok().map(|kibibytes| kibibytes << 10)
}

/// How many calls a round times.
pub fn run_length(bytes: usize) -> usize {
    ((32 << 20) / bytes).clamp(5, 200)
}

pub fn any_rank(comm: &Communicator, wants: bool) -> Result<bool> {
    Ok(comm.all_to_all(&vec![u8::from(wants); comm.size()][..], None)?.0.as_slice::<u8>()?.contains(&1))
}

pub fn percentile(sorted: &[u64], percent: usize) -> u64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

pub fn measure(
    comm: &Communicator,
    args: &Args,
    device: Device,
    bytes: usize,
    seconds: f64,
) -> Result<Measured> {
    let (me, size) = (comm.rank(), comm.size());
    let sent = args.splits.of(me, size, bytes / 8);
    let received: Vec<usize> = (0..size).map(|source| args.splits.of(source, size, bytes / 8)[me]).collect();
    let mut input = Buffer::new(comm, device, args.buffers == Buffers::Pool, bytes / 8)?;
    let given = args.buffers == Buffers::Plain;
    let mut output = Buffer::new(comm, device, false, if given { received.iter().sum() } else { 0 })?;
    let scratch = match device {
        Device::Cuda(gpu) if args.touch => Some((Plain::new(Gpu::get(gpu)?, 4096, false)?, Gpu::get(gpu)?)),
        _ => None,
    };
    let (run, touches) = (run_length(bytes), args.touch && device == Device::Cpu);
    let options = AllToAll { splits: Some(&sent), ..AllToAll::default() };
    let (mut samples, mut calls, mut transports, mut started) = (Vec::new(), 0, Vec::new(), Instant::now());
    for round in 0.. {
        input.write(comm, |words| pattern::fill(words, me, &sent, round))?;
        comm.barrier(None)?;
        // The first round opens links and grows pools, and is not counted.
        for _ in 0..if round == 0 { 2 } else { run } {
            args.delay
                .into_iter()
                .for_each(|seconds| std::thread::sleep(std::time::Duration::from_secs_f64(seconds)));
            let start = Instant::now();
            if !given {
                // Freeing the last output is part of what a call costs.
                output = Buffer::Heap(Vec::new());
            }
            keep_gpu_busy(&scratch)?;
            if touches {
                input.write(comm, pattern::dirty_lines)?;
            }
            let counts = if given {
                comm.all_to_all_into(input.view()?, output.view_mut()?, options)?
            } else {
                let (array, counts) = comm.all_to_all_with(input.view()?, options)?;
                output = Buffer::Pool(array);
                counts
            };
            if let Device::Cuda(gpu) = device {
                await_gpu(gpu)?;
            } else if touches {
                output.read(comm, pattern::load_lines)?;
            }
            let nanos = start.elapsed().as_nanos() as u64;
            ensure!(counts == received, "rank {me} was told of {counts:?} words, but {received:?} were sent");
            if round > 0 {
                samples.extend((calls < MOST_SAMPLES).then_some(nanos));
                calls += 1;
            }
        }
        comm.synchronize(None)?;
        if round == 0 {
            (transports, started) = (comm.last_transports(), Instant::now());
        }
        if let Some(source) = output.read(comm, |words| pattern::wrong_source(words, me, &received, round))? {
            bail!("rank {me} received wrong bytes from rank {source} at size {bytes}");
        }
        if !any_rank(comm, calls < LEAST_CALLS || started.elapsed().as_secs_f64() < seconds)? {
            break;
        }
    }
    let arrays = if device == Device::Cpu { bytes + 8 * received.iter().sum::<usize>() } else { 0 };
    // A peer that had already freed its pool would leave this rank with all of its pages.
    let extra_memory = held_memory().unwrap_or(0).saturating_sub(arrays as u64);
    comm.barrier(None)?;
    samples.sort_unstable();
    Ok(Measured {
        calls,
        median_nanos: percentile(&samples, 50),
        p99_nanos: percentile(&samples, 99),
        extra_memory,
        sent,
        received,
        transports,
        plan: None,
    })
}

//! Gathers the ranks' measurements at rank 0, and words them.

use std::fmt;
use std::io::{IsTerminal, Write};

use anyhow::Result;
use crossdock::{Communicator, Transport};
use crossdock_core::units::Bytes;
use serde::Serialize;

use super::Args;
use super::links::Links;
use super::measure::Measured;

#[derive(Serialize)]
struct RankResult {
    rank: usize,
    sent_bytes: u64,
    received_bytes: u64,
    transports: Vec<&'static str>,
    median_us: f64,
    p99_us: f64,
    extra_memory_bytes: u64,
}

/// Times are the slowest rank's.
#[derive(Serialize)]
struct SizeResult {
    bytes: usize,
    calls: usize,
    median_us: f64,
    p99_us: f64,
    gb_per_s: f64,
    /// The mean over the ranks, which share pages.
    extra_memory_bytes: u64,
    ranks: Vec<RankResult>,
}

#[derive(Serialize)]
pub struct Report<'a> {
    group_key: u32,
    size: usize,
    epoch: u64,
    #[serde(flatten)]
    args: &'a Args,
    plan_path: Option<&'static str>,
    results: Vec<SizeResult>,
    /// Each has the ranks of one row of `groupAssignments`, in its order.
    subgroups: Vec<SizeResult>,
    pub links: Links,
    #[serde(skip)]
    shows_progress: bool,
}

/// Every rank's result at rank 0, and nothing elsewhere.
fn gather(comm: &Communicator, own: &Measured) -> Result<Vec<RankResult>> {
    let bytes = |words: &[usize]| words.iter().sum::<usize>() as u64 * 8;
    let used = own.transports.iter().zip(&own.sent).filter(|(_, words)| **words > 0);
    let transports = used.fold(0, |bits, (transport, _)| bits | 1 << *transport as u64);
    let row = [
        bytes(&own.sent),
        bytes(&own.received),
        transports,
        own.median_nanos,
        own.p99_nanos,
        own.extra_memory,
    ];
    let splits: Vec<usize> = (0..comm.size()).map(|rank| if rank == 0 { row.len() } else { 0 }).collect();
    let (rows, _) = comm.all_to_all(&row[..], Some(&splits))?;
    let result =
        |(rank, &[sent_bytes, received_bytes, transports, median, p99, extra]): (usize, &[u64; 6])| {
            RankResult {
                rank,
                sent_bytes,
                received_bytes,
                transports: Transport::ALL
                    .iter()
                    .filter(|&&transport| transports >> transport as u64 & 1 == 1)
                    .map(|transport| transport.label())
                    .collect(),
                median_us: median as f64 / 1e3,
                p99_us: p99 as f64 / 1e3,
                extra_memory_bytes: extra,
            }
        };
    Ok(rows.as_slice::<u64>()?.as_chunks().0.iter().enumerate().map(result).collect())
}

impl SizeResult {
    fn new(bytes: usize, calls: usize, ranks: Vec<RankResult>) -> Self {
        let slowest = |time: fn(&RankResult) -> f64| ranks.iter().map(time).fold(0.0, f64::max);
        let (median_us, p99_us) = (slowest(|rank| rank.median_us), slowest(|rank| rank.p99_us));
        let extra_memory_bytes = ranks.iter().map(|rank| rank.extra_memory_bytes / ranks.len() as u64).sum();
        Self {
            bytes,
            calls,
            median_us,
            p99_us,
            gb_per_s: bytes as f64 / median_us / 1e3,
            extra_memory_bytes,
            ranks,
        }
    }
}

impl<'a> Report<'a> {
    pub fn new(comm: &Communicator, args: &'a Args) -> Self {
        Self {
            group_key: comm.spec().key,
            size: comm.size(),
            epoch: comm.epoch().0,
            args,
            plan_path: None,
            results: Vec::new(),
            subgroups: Vec::new(),
            links: Links::default(),
            shows_progress: comm.rank() == 0 && std::io::stderr().is_terminal(),
        }
    }

    pub fn progress(&self, bytes: usize) {
        if self.shows_progress {
            let (done, all) = (self.results.len(), self.args.sizes.len());
            let _ = write!(
                std::io::stderr(),
                "\x1b[Kmeasuring {} ({} of {all})\r",
                Bytes(bytes as u64),
                done + 1
            );
        }
    }

    pub fn add(&mut self, comm: &Communicator, bytes: usize, own: &Measured) -> Result<()> {
        self.plan_path = own.plan;
        self.results.push(SizeResult::new(bytes, own.calls, gather(comm, own)?));
        if self.shows_progress {
            let _ = write!(std::io::stderr(), "\x1b[K");
        }
        Ok(())
    }

    pub fn add_subgroups(&mut self, comm: &Communicator, bytes: usize, own: &Measured) -> Result<()> {
        let mut ranks: Vec<_> = gather(comm, own)?.into_iter().map(Some).collect();
        for row in &comm.spec().assignments {
            let members = row.iter().filter_map(|rank| ranks.get_mut(rank.index())?.take()).collect();
            self.subgroups.push(SizeResult::new(bytes, own.calls, members));
        }
        Ok(())
    }
}

fn rank_table(f: &mut fmt::Formatter<'_>, ranks: &[RankResult]) -> fmt::Result {
    write!(
        f,
        "\n{:>10} {:>10} {:>10} {:>11} {:>8}  transport",
        "rank", "sent", "received", "median µs", "GB/s"
    )?;
    for rank in ranks {
        let (sent, received, speed) = (
            Bytes(rank.sent_bytes),
            Bytes(rank.received_bytes),
            rank.sent_bytes as f64 / rank.median_us / 1e3,
        );
        write!(
            f,
            "\n{:>10} {sent:>10} {received:>10} {:>11.1} {speed:>8.2}  {}",
            rank.rank,
            rank.median_us,
            rank.transports.join(", ")
        )?;
    }
    Ok(())
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn name(value: &impl clap::ValueEnum) -> String {
            value.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
        }
        let (splits, buffers, device) =
            (name(&self.args.splits), name(&self.args.buffers), name(&self.args.device));
        let call = if self.args.round_trip {
            "Round trips of send and recv".into()
        } else if let Some(call) = self.args.call {
            format!("Calls of {}", name(&call))
        } else if let Some((launch, path)) = self.args.plan.zip(self.plan_path) {
            format!("A plan's calls ({}, by the {path} path) with {splits} splits", name(&launch))
        } else {
            format!("All-to-all with {splits} splits")
        };
        writeln!(
            f,
            "Group {}: {} ranks, epoch {}. {call}, {buffers} buffers on {device}.",
            self.group_key, self.size, self.epoch
        )?;
        writeln!(f, "Every byte was checked. Sizes are each rank's input; times are the slowest rank's.\n")?;
        write!(f, "{:>10} {:>10} {:>10} {:>11} {:>8}", "size", "calls", "median µs", "p99 µs", "GB/s")?;
        for SizeResult { bytes, calls, median_us, p99_us, gb_per_s, .. } in &self.results {
            write!(
                f,
                "\n{:>10} {calls:>10} {median_us:>10.1} {p99_us:>11.1} {gb_per_s:>8.2}",
                Bytes(*bytes as u64)
            )?;
        }
        // Only an exchange says what each rank sent.
        let exchanges = self.args.call.is_none();
        if let Some(largest) = self.results.iter().max_by_key(|result| result.bytes).filter(|_| exchanges) {
            write!(f, "\n\nEach rank at {}:", Bytes(largest.bytes as u64))?;
            rank_table(f, &largest.ranks)?;
        }
        for subgroup in &self.subgroups {
            let members: Vec<usize> = subgroup.ranks.iter().map(|rank| rank.rank).collect();
            write!(f, "\n\nSubgroup {members:?} at {}:", Bytes(subgroup.bytes as u64))?;
            rank_table(f, &subgroup.ranks)?;
        }
        self.links.fmt(f)
    }
}

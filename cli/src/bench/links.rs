//! Times each pair of ranks alone, so that one slow link stands out.

use std::fmt;

use anyhow::{Result, ensure};
use crossdock::{Communicator, Device, Out, Transport};

use super::Args;
use super::measure::measure;

/// Pairs take turns, so the time grows with the square of this.
pub const MOST_RANKS: usize = 64;

#[derive(serde::Serialize)]
struct Link {
    ranks: [usize; 2],
    transport: &'static str,
    median_us: f64,
    gb_per_s: f64,
    /// Under half as fast as the median link of its transport.
    slow: bool,
}

#[derive(Default, serde::Serialize)]
pub struct Links(Vec<Link>);

impl Links {
    pub fn measure(comm: &Communicator, args: &Args, device: Device, bytes: usize) -> Result<Self> {
        ensure!(comm.size() <= MOST_RANKS, "--links is for at most {MOST_RANKS} ranks");
        let mut rows = Vec::new();
        for (a, b) in (0..comm.size()).flat_map(|b| (0..b).map(move |a| (a, b))) {
            if [a, b].contains(&comm.rank()) {
                let measured =
                    measure(&comm.select(&[a as i64, b as i64], "bench")?, args, device, bytes, 0.0)?;
                if comm.rank() == a {
                    rows.extend([
                        a as u64,
                        b as u64,
                        measured.transports[1] as u64,
                        measured.median_nanos,
                        measured.sent[1] as u64 * 8,
                    ]);
                }
            }
            comm.barrier(None)?;
        }
        let all = comm.all_gather(&rows[..], None, Out::Pool, None)?.0;
        let rows = all.as_ref().map(|all| all.as_slice::<u64>()).transpose()?.unwrap_or_default();
        Ok(Self::of(rows.as_chunks().0))
    }

    fn of(rows: &[[u64; 5]]) -> Self {
        let link = |&[a, b, transport, nanos, bytes]: &[u64; 5]| {
            let mut alike: Vec<u64> =
                rows.iter().filter(|row| row[2] == transport).map(|row| row[3]).collect();
            alike.sort_unstable();
            Link {
                ranks: [a as usize, b as usize],
                transport: Transport::ALL
                    .get(transport as usize)
                    .map_or("unknown", |transport| transport.label()),
                median_us: nanos as f64 / 1e3,
                gb_per_s: bytes as f64 / nanos as f64,
                slow: nanos > 2 * alike[(alike.len() - 1) / 2],
            }
        };
        Self(rows.iter().map(link).collect())
    }
}

impl fmt::Display for Links {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.0.is_empty() {
            write!(
                f,
                "\n\nEach link alone:\n{:>10} {:>10} {:>11} {:>8}",
                "ranks", "transport", "median µs", "GB/s"
            )?;
        }
        for Link { ranks: [a, b], transport, median_us, gb_per_s, slow } in &self.0 {
            let (pair, mark) = (format!("{a}-{b}"), if *slow { "  <- slow" } else { "" });
            write!(f, "\n{pair:>10} {transport:>10} {median_us:>11.1} {gb_per_s:>8.2}{mark}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_slow_only_beside_others_of_its_transport() {
        let rows = [[0, 1, 1, 100, 8], [0, 2, 3, 900, 8], [1, 2, 3, 1000, 8], [0, 3, 3, 5000, 8]];
        assert_eq!(
            Links::of(&rows).0.iter().map(|link| link.slow).collect::<Vec<_>>(),
            [false, false, false, true]
        );
    }
}

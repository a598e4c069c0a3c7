//! `crossdock status --watch`: what changed between two looks at the group.

use std::collections::BTreeSet;
use std::fmt::Write;

use crossdock_core::units::Bytes;
use crossdock_proto::v1::{GroupStatus, RankStatus};

/// More would not fit a terminal.
const MOST_ROWS: usize = 32;
const MOST_COLUMNS: usize = 12;
/// How much less of its time than the usual rank a straggler must wait.
const STRAGGLER_GAP: f64 = 0.2;

fn sent(rank: &RankStatus, peer: Option<&str>) -> u64 {
    rank.sent
        .iter()
        .filter(|traffic| peer.is_none_or(|peer| peer == traffic.peer))
        .map(|traffic| traffic.bytes)
        .sum()
}

/// A call that is still waiting has not been counted yet.
fn waited(rank: &RankStatus) -> f64 {
    rank.wait_seconds
        + rank.calls.iter().filter(|call| call.state == "waiting").map(|call| call.seconds).sum::<f64>()
}

pub fn frame(before: &GroupStatus, now: &GroupStatus, seconds: f64) -> String {
    let pairs: Vec<_> =
        before.ranks.iter().zip(&now.ranks).filter(|(old, new)| old.rank == new.rank).collect();
    let rate = |(old, new): &(&RankStatus, &RankStatus), peer| {
        Bytes((sent(new, peer).saturating_sub(sent(old, peer)) as f64 / seconds) as u64)
    };
    let waits =
        |(old, new): &(&RankStatus, &RankStatus)| ((waited(new) - waited(old)) / seconds).clamp(0.0, 1.0);
    let peers: BTreeSet<_> = now
        .ranks
        .iter()
        .flat_map(|rank| &rank.sent)
        .map(|traffic| (traffic.peer.len(), &traffic.peer[..]))
        .collect();
    let peers: Vec<&str> = peers.into_iter().map(|(_, peer)| peer).take(MOST_COLUMNS).collect();

    let total: u64 = pairs.iter().map(|pair| rate(pair, None).0).sum();
    let mut text = format!("group {:?}, epoch {}: {}/s in all\n", now.group, now.epoch, Bytes(total));
    let mut active: Vec<_> = pairs
        .iter()
        .filter(|(_, new)| new.state == "active")
        .map(|pair| (waits(pair), pair.1.rank))
        .collect();
    active.sort_by(|a, b| a.0.total_cmp(&b.0));
    let _ = match (&now.failure, active.first().zip(active.get(active.len() / 2))) {
        (Some(failure), _) => writeln!(text, "failed: {}", failure.message.escape_debug()),
        (_, Some(((least, rank), (usual, _)))) if usual - least > STRAGGLER_GAP => {
            writeln!(
                text,
                "straggler: rank {rank}, which waits {:.0}% of the time while the others wait {:.0}%",
                least * 100.0,
                usual * 100.0
            )
        }
        _ => writeln!(text, "no straggler"),
    };
    let _ = write!(text, "\n{:>5} {:>12} {:>6} {:>11}", "rank", "state", "waits", "sends/s");
    peers.iter().for_each(|peer| _ = write!(text, " {:>11}", format!("to {peer}")));
    for pair in pairs.iter().take(MOST_ROWS) {
        let _ = write!(
            text,
            "\n{:>5} {:>12} {:>5.0}% {:>11}",
            pair.1.rank,
            pair.1.state,
            waits(pair) * 100.0,
            rate(pair, None)
        );
        peers.iter().for_each(|peer| _ = write!(text, " {:>11}", rate(pair, Some(peer))));
    }
    if pairs.len() > MOST_ROWS {
        let _ = write!(text, "\nand {} more ranks", pairs.len() - MOST_ROWS);
    }
    text
}

#[cfg(test)]
mod tests {
    use crossdock_proto::v1::Traffic;

    use super::*;

    fn group(waits: [f64; 3], bytes: u64) -> GroupStatus {
        let sent = vec![Traffic { peer: "1".into(), transport: "shm".into(), bytes }];
        let rank = |(rank, wait_seconds)| RankStatus {
            rank,
            wait_seconds,
            state: "active".into(),
            sent: sent.clone(),
            ..Default::default()
        };
        GroupStatus { ranks: (0..).zip(waits).map(rank).collect(), ..Default::default() }
    }

    #[test]
    fn the_rank_that_waits_least_is_the_straggler() {
        let before = group([5.0; 3], 1024);
        let text = frame(&before, &group([6.8, 5.1, 6.6], 5120), 2.0);
        assert!(
            text.contains("6 KiB/s in all") && text.contains("straggler: rank 1, which waits 5%"),
            "{text}"
        );
        assert!(frame(&before, &group([5.2, 5.1, 5.3], 5120), 2.0).contains("no straggler"));
    }
}

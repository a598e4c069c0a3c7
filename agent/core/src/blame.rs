//! Finds the late rank behind a chain of ranks that wait for each other.

use std::collections::{BTreeMap, BTreeSet};

use crate::Rank;

/// For each rank that is known to be waiting, whom it waits for.
pub type WaitsFor = BTreeMap<Rank, Vec<Rank>>;

/// The ranks reached from `awaited` that wait for no one, sorted. In a deadlock there are none, and
/// `awaited` itself is the answer.
pub fn late_ranks(awaited: &[Rank], waits: &WaitsFor) -> Vec<Rank> {
    let mut seen: BTreeSet<Rank> = awaited.iter().copied().collect();
    let mut queue = awaited.to_vec();
    let mut late = BTreeSet::new();
    while let Some(rank) = queue.pop() {
        match waits.get(&rank) {
            Some(next) if !next.is_empty() => queue.extend(next.iter().filter(|&&rank| seen.insert(rank))),
            _ => drop(late.insert(rank)),
        }
    }
    if late.is_empty() {
        late.extend(awaited);
    }
    late.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_end_of_a_chain_is_late() {
        let waits = WaitsFor::from([
            (Rank(0), vec![Rank(1), Rank(2)]),
            (Rank(1), vec![Rank(3)]),
            (Rank(2), vec![Rank(0)]),
        ]);
        assert_eq!(late_ranks(&[Rank(1), Rank(2)], &waits), [Rank(3)]);
        assert_eq!(
            late_ranks(&[Rank(1)], &WaitsFor::from([(Rank(0), vec![Rank(1)]), (Rank(1), vec![Rank(0)])])),
            [Rank(1)]
        );
    }
}

//! What the agents' samples say of the latest epoch's ranks. It serves people, and no decision rests on it.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crossdock_core::coordinator::View;
use crossdock_core::{Departure, Error, Rank};
use crossdock_proto::diagnosis::{STRAGGLING, located, stragglers, whereabouts};
use crossdock_proto::v1::{RankStatus, Straggler};

use crate::LastCalls;

/// Between two looks for stragglers. A rank is named at the second that finds it.
const LOOK: Duration = Duration::from_secs(2);
/// Every change goes to every agent.
const NOTABLE: f64 = 0.1;
const MOST_LOST: usize = 64;
const MOST_LAST_CALLS: usize = 32;

#[derive(Default)]
pub(crate) struct Casebook {
    ranks: BTreeMap<Rank, RankStatus>,
    /// The epoch's first, of a rank that has then gone.
    last_words: Option<Error>,
    /// Kept until a sample changes it, since a failed epoch is published at every tick.
    last_calls: OnceCell<Vec<LastCalls>>,
    looked: Duration,
    suspects: BTreeSet<u32>,
    pub stragglers: Vec<Straggler>,
}

impl Casebook {
    pub fn hear(&mut self, mut status: RankStatus) {
        if let Some(refusal) =
            status.refusal.clone().filter(|_| ["left", "died"].contains(&&status.state[..]))
        {
            self.last_words.get_or_insert(refusal.into());
        }
        let known = self.ranks.get(&Rank(status.rank));
        // A new process in the rank's pod has no part in this epoch.
        if let Some(known) = known.filter(|_| status.calls.is_empty() && status.recent.is_empty()) {
            let gpu = if status.gpu.is_empty() { known.gpu.clone() } else { status.gpu };
            status = RankStatus { gpu, calls: known.calls.clone(), recent: known.recent.clone(), ..status };
        }
        let shown = |status: &RankStatus| (status.last_calls(), whereabouts([status]));
        if self.last_calls.get().is_some() && known.map(shown) != Some(shown(&status)) {
            self.last_calls.take();
        }
        self.ranks.insert(Rank(status.rank), status);
    }

    pub fn whereabouts(&self, ranks: &[Rank]) -> String {
        whereabouts(ranks.iter().filter_map(|rank| self.ranks.get(rank)))
    }

    pub fn locate(&self, error: Error) -> Error {
        Error { message: located(&error.message, &self.whereabouts(&error.ranks)), ..error }
    }

    pub fn last_words(&self) -> Option<Error> {
        self.last_words.clone().map(|error| self.locate(error))
    }

    pub fn lost(&self, view: &View) -> Vec<RankStatus> {
        let gone = view.gone.iter().filter(|(_, how)| **how != Departure::Left).map(|(rank, _)| rank);
        let lost: BTreeSet<_> = view.failure.iter().flat_map(|failure| &failure.ranks).chain(gone).collect();
        lost.into_iter().filter_map(|rank| self.ranks.get(rank).cloned()).take(MOST_LOST).collect()
    }

    pub fn last_calls(&self) -> Vec<LastCalls> {
        self.last_calls.get_or_init(|| self.group_by_calls()).clone()
    }

    /// Ranks that did the same are put together, and the fewest come first.
    fn group_by_calls(&self) -> Vec<LastCalls> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        self.ranks
            .iter()
            .for_each(|(&rank, status)| alike.entry(status.last_calls()).or_default().push(rank));
        let mut alike: Vec<_> = alike.into_iter().collect();
        alike.sort_by_key(|(_, ranks)| (ranks.len(), ranks[0]));
        let entry = |(calls, ranks): (String, Vec<Rank>)| LastCalls {
            whereabouts: self.whereabouts(&ranks),
            ranks,
            calls,
        };
        alike.into_iter().take(MOST_LAST_CALLS).map(entry).collect()
    }

    /// Once named, a rank stays so until it is well clear of the threshold.
    pub fn look_for_stragglers(&mut self, now: Duration) {
        if now < self.looked + LOOK {
            return;
        }
        let found = stragglers(self.ranks.values(), STRAGGLING / 2.0);
        let name = |found: &Straggler| match self.stragglers.iter().find(|named| named.rank == found.rank) {
            Some(named) => Some(if (named.share - found.share).abs() < NOTABLE { *named } else { *found }),
            None => (found.share > STRAGGLING && self.suspects.contains(&found.rank)).then_some(*found),
        };
        self.stragglers = found.iter().filter_map(name).collect();
        self.stragglers.sort_by_key(|straggler| straggler.rank);
        self.suspects = found.iter().filter(|it| it.share > STRAGGLING).map(|it| it.rank).collect();
        self.looked = now;
    }
}

#[cfg(test)]
mod tests {
    use crossdock_proto::v1::CallStatus;

    use super::*;

    #[test]
    fn last_calls_are_regrouped_only_for_a_new_rank_call_or_place() {
        let mut casebook = Casebook::default();
        for (rank, sequence, node, is_news) in
            [(0, 1, "a", true), (1, 1, "a", true), (1, 1, "a", false), (1, 2, "a", true), (1, 2, "b", true)]
        {
            let recent = vec![CallStatus { sequence, ..Default::default() }];
            casebook.hear(RankStatus { rank, recent, node: node.into(), ..Default::default() });
            assert_eq!(casebook.last_calls.get().is_none(), is_news);
            assert_eq!(casebook.last_calls(), casebook.group_by_calls());
        }
    }
}

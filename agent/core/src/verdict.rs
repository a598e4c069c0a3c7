//! Turns what each rank says about a failed call into one error that all of them raise.

use std::collections::BTreeMap;

use crate::units::clip;
use crate::{Error, ErrorKind, Rank, Ranks};

/// The most bytes in an encoded statement.
pub const MAX_STATEMENT: usize = 2048;
const MAX_TEXT: usize = 1400;
const MAX_SOURCES: usize = 128;

/// A rank's account of a call that cannot go on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Statement {
    /// Its arguments are sound, and these are they: `all_to_all with float32 rows of shape [8]`.
    Called { signature: u64, text: String },
    /// It cannot take part.
    Refuses { kind: ErrorKind, text: String },
    /// What `sources` sent is not what it expected.
    Disputes { sources: Vec<Rank>, text: String },
}

impl Statement {
    pub fn refusal(error: Error) -> Self {
        Self::Refuses { kind: error.kind, text: error.message }
    }

    pub fn encode(&self) -> Vec<u8> {
        let (mut bytes, text) = match self {
            Self::Called { signature, text } => ([&[0][..], &signature.to_le_bytes()].concat(), text),
            Self::Refuses { kind, text } => (vec![1, *kind as u8], text),
            Self::Disputes { sources, text } => {
                let sources = &sources[..sources.len().min(MAX_SOURCES)];
                let mut bytes = vec![2, sources.len() as u8];
                bytes.extend(sources.iter().flat_map(|rank| rank.0.to_le_bytes()));
                (bytes, text)
            }
        };
        bytes.extend(clip(text, MAX_TEXT).as_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        match bytes {
            [0, rest @ ..] => {
                let (signature, rest) = rest.split_first_chunk()?;
                Some(Self::Called { signature: u64::from_le_bytes(*signature), text: text(rest) })
            }
            [1, kind, rest @ ..] => {
                Some(Self::Refuses { kind: ErrorKind::from_code((*kind).into()), text: text(rest) })
            }
            [2, count, rest @ ..] => {
                let (sources, rest) = rest.split_at_checked(usize::from(*count) * 4)?;
                let sources =
                    sources.as_chunks().0.iter().map(|&rank| Rank(u32::from_le_bytes(rank))).collect();
                Some(Self::Disputes { sources, text: text(rest) })
            }
            _ => None,
        }
    }
}

/// The verdict on `statements`. Their order does not matter, so every rank reaches the same one.
pub fn verdict(mut statements: Vec<(Rank, Statement)>) -> Error {
    statements.sort_by_key(|(rank, _)| *rank);
    refusals(&statements, ErrorKind::Mismatch)
        .or_else(|| disagreement(&statements))
        .or_else(|| disputes(&statements))
        .or_else(|| ErrorKind::ALL.iter().find_map(|&kind| refusals(&statements, kind)))
        .unwrap_or_else(|| Error::other("ranks stopped the call without giving a cause"))
}

/// Joins the first few of `parts`, so that a message stays readable in a large group.
fn some_of(parts: impl ExactSizeIterator<Item = String>, separator: &str) -> String {
    const MOST: usize = 4;
    let more = parts.len().saturating_sub(MOST);
    let text = parts.take(MOST).collect::<Vec<_>>().join(separator);
    if more == 0 { text } else { format!("{text} (and {more} more)") }
}

/// Groups ranks by what they said, ordered by each group's first rank.
fn grouped<K: Ord>(said: impl Iterator<Item = (K, Rank)>) -> Vec<(K, Vec<Rank>)> {
    let mut groups = BTreeMap::<K, Vec<Rank>>::new();
    said.for_each(|(key, rank)| groups.entry(key).or_default().push(rank));
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, ranks)| ranks[0]);
    groups
}

fn refusals(statements: &[(Rank, Statement)], wanted: ErrorKind) -> Option<Error> {
    let groups = grouped(statements.iter().filter_map(|(rank, statement)| match statement {
        Statement::Refuses { kind, text } if *kind == wanted => Some((text, *rank)),
        _ => None,
    }));
    let message = some_of(groups.iter().map(|(text, ranks)| format!("on {}, {text}", Ranks(ranks))), "; ");
    (!groups.is_empty()).then(|| Error::new(wanted, groups.into_iter().flat_map(|(_, ranks)| ranks), message))
}

fn disagreement(statements: &[(Rank, Statement)]) -> Option<Error> {
    let mut groups = grouped(statements.iter().filter_map(|(rank, statement)| match statement {
        Statement::Called { signature, text } => Some(((signature, text), *rank)),
        _ => None,
    }));
    groups.sort_by_key(|(_, ranks)| ranks.len());
    let [.., (_, second), (_, largest)] = &groups[..] else { return None };
    let at_fault = groups.len() - usize::from(largest.len() > second.len());
    let mut parts = groups.iter().map(|((_, text), ranks)| format!("{} called {text}", Ranks(ranks)));
    let last = parts.next_back()?;
    let ranks = groups[..at_fault].iter().flat_map(|(_, ranks)| ranks.iter().copied());
    Some(Error::new(ErrorKind::Mismatch, ranks, format!("{}, but {last}", some_of(parts, ", "))))
}

/// A rank that is party to every disputed pair is the minority. One pair alone is a tie.
fn disputes(statements: &[(Rank, Statement)]) -> Option<Error> {
    let mut pairs = Vec::new();
    let mut texts = Vec::new();
    for (rank, statement) in statements {
        if let Statement::Disputes { sources, text } = statement {
            pairs.extend(sources.iter().map(|&source| [source, *rank]));
            texts.push(text.clone());
        }
    }
    let mut ranks = pairs.first()?.to_vec();
    ranks.retain(|rank| pairs.iter().all(|pair| pair.contains(rank)));
    if ranks.is_empty() {
        ranks = pairs.concat();
    }
    Some(Error::new(ErrorKind::Mismatch, ranks, some_of(texts.into_iter(), "; ")))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn judge(statements: Vec<Statement>) -> (Vec<u32>, String) {
        let sent = statements.iter().map(|statement| Statement::decode(&statement.encode()).unwrap());
        let error = verdict((0..).map(Rank).zip(sent).collect());
        (error.ranks.iter().map(|rank| rank.0).collect(), error.message)
    }

    fn called(signature: u64) -> Statement {
        Statement::Called { signature, text: format!("op{signature}") }
    }

    fn disputes(sources: &[u32]) -> Statement {
        Statement::Disputes { sources: sources.iter().copied().map(Rank).collect(), text: "counts".into() }
    }

    #[test]
    fn the_minority_is_at_fault_and_a_tie_names_all() {
        let (ranks, message) = judge([1, 1, 1, 2].map(called).into());
        assert_eq!((ranks, message.as_str()), (vec![3], "rank 3 called op2, but ranks 0-2 called op1"));
        assert_eq!(judge([1, 2, 2, 3].map(called).into()).0, [0, 3]);
        assert_eq!(judge([1, 2, 1, 2].map(called).into()).0, [0, 1, 2, 3]);
    }

    #[test]
    fn a_bad_argument_hides_the_disagreement_that_follows_from_it() {
        let bad = Statement::refusal(Error::invalid("splits sum to 5"));
        assert_eq!(judge(vec![called(1), bad, called(2)]), (vec![1], "on rank 1, splits sum to 5".into()));
    }

    #[test]
    fn disputed_counts_name_the_rank_common_to_them() {
        assert_eq!(judge(vec![disputes(&[]), disputes(&[0])]).0, [0, 1]);
        assert_eq!(judge(vec![disputes(&[]), disputes(&[0, 2])]).0, [1]);
        assert_eq!(judge(vec![disputes(&[2]), disputes(&[2])]).0, [2]);
        assert_eq!(judge(vec![disputes(&[2]), disputes(&[3])]).0, [0, 1, 2, 3]);
    }

    #[test]
    fn the_longest_statement_fits_its_limit() {
        let statement =
            Statement::Disputes { sources: (0..4096).map(Rank).collect(), text: "é".repeat(9000) };
        assert!(statement.encode().len() <= MAX_STATEMENT);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_bytes_are_refused_or_judged(tag in 0..4u8, rest in prop::collection::vec(0..=255u8, 0..64)) {
            if let Some(statement) = Statement::decode(&[&[tag][..], &rest].concat()) {
                prop_assert_eq!(Statement::decode(&statement.encode()), Some(statement.clone()));
                prop_assert!(verdict(vec![(Rank(0), statement)]).ranks.is_sorted());
            }
        }
    }
}

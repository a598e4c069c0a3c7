//! The numbers that name things.

use std::fmt;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($int:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $int);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// A member's number in the whole group.
    Rank(u32)
}
id! {
    /// Counts a group's formations from 1. Zero means that it has never formed.
    Epoch(u64)
}
id! {
    /// A NUMA node, as the kernel numbers it.
    NumaNode(u32)
}
id! {
    /// Tells the communicators of one epoch apart. Zero is the whole group.
    CommId(u64)
}

impl Rank {
    /// The rank as a position in a list.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl CommId {
    /// The id of a subgroup, on which its members agree without talking.
    pub fn child(self, tag: &[u8], members: &[Rank]) -> Self {
        let mut bytes: Vec<u8> = members.iter().flat_map(|rank| rank.0.to_le_bytes()).collect();
        bytes.extend(tag);
        bytes.extend((members.len() as u32).to_le_bytes());
        Self(xxhash_rust::xxh3::xxh3_64_with_seed(&bytes, self.0).max(1))
    }
}

/// Shows sorted ranks as `rank 3` or `ranks 0-2, 5`, cut short so that a message stays small.
pub struct Ranks<'a>(pub &'a [Rank]);

impl fmt::Display for Ranks<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MOST_RUNS: usize = 16;
        f.write_str(match self.0.len() {
            0 => "no rank",
            1 => "rank ",
            _ => "ranks ",
        })?;
        let mut shown = 0;
        for (i, run) in self.0.chunk_by(|a, b| a.0.checked_add(1) == Some(b.0)).enumerate() {
            if i == MOST_RUNS {
                return write!(f, " and {} more", self.0.len() - shown);
            }
            write!(f, "{}{}", if i == 0 { "" } else { ", " }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
            shown += run.len();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(ranks: impl IntoIterator<Item = u32>) -> String {
        Ranks(&ranks.into_iter().map(Rank).collect::<Vec<_>>()).to_string()
    }

    #[test]
    fn ranks_are_shown_as_runs() {
        assert_eq!(shown([3]), "rank 3");
        assert_eq!(shown([0, 1, 2, 5, 7, 8]), "ranks 0-2, 5, 7-8");
        assert!(shown((0..4096).step_by(2)).ends_with("28, 30 and 2032 more"));
    }

    #[test]
    fn a_subgroups_id_depends_on_order_tag_and_parent() {
        let id = |parent, tag: &[u8], a, b| CommId(parent).child(tag, &[Rank(a), Rank(b)]);
        for other in [id(0, b"", 0, 2), id(0, b"x", 2, 0), id(1, b"", 2, 0)] {
            assert_ne!(id(0, b"", 2, 0), other);
        }
    }
}

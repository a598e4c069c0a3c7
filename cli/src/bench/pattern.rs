//! Who sends how much to whom, and what every byte must be.

use crossdock_core::frame::mix;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Splits {
    /// The same for every peer
    Equal,
    /// Shares of 1 to 3 parts
    Uneven,
    /// Zipf's law over half of the peers, and nothing for the rest
    Skewed,
}

impl Splits {
    /// How many of `source`'s `words` go to each of `size` ranks. benches/ repeats this for the peers.
    pub fn of(self, source: usize, size: usize, words: usize) -> Vec<usize> {
        let weight = |target: usize| match (self, (target + size - source - 1) % size) {
            (Self::Equal, _) => 1,
            (Self::Uneven, _) => 1 + (2 * source + target) as u128 % 3,
            (Self::Skewed, place) if place % 2 == 0 => 720_720 / (place as u128 / 2 + 1),
            (Self::Skewed, _) => 0,
        };
        let total: u128 = (0..size).map(weight).sum();
        let (mut weights, mut given) = (0, 0);
        let share = |target| {
            weights += weight(target);
            let end = (words as u128 * weights / total) as usize;
            end - std::mem::replace(&mut given, end)
        };
        (0..size).map(share).collect()
    }
}

/// A block's words. They differ by pair, round and position, so no stale or misplaced word passes.
fn block(source: usize, target: usize, round: u64, len: usize) -> impl Iterator<Item = u64> {
    let seed = mix(mix(source as u64, target as u64), round);
    (0..len as u64).map(move |index| seed.wrapping_add(index.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

pub fn fill(mut input: &mut [u64], source: usize, splits: &[usize], round: u64) {
    for (target, &len) in splits.iter().enumerate() {
        let part = input.split_off_mut(..len).unwrap_or_default();
        part.iter_mut().zip(block(source, target, round, len)).for_each(|(word, value)| *word = value);
    }
}

/// Writes to each cache line and changes nothing, as if the input had just been computed.
#[allow(unsafe_code)]
pub fn dirty_lines(words: &mut [u64]) {
    // SAFETY: the pointer comes from a reference.
    words.iter_mut().step_by(8).for_each(|word| unsafe { std::ptr::write_volatile(word, *word) });
}

/// Reads from each cache line, as whatever uses the output would.
pub fn load_lines(words: &[u64]) {
    std::hint::black_box(words.iter().step_by(8).fold(0, |bits, word| bits ^ word));
}

/// The first source whose block is wrong.
pub fn wrong_source(mut output: &[u64], target: usize, splits: &[usize], round: u64) -> Option<usize> {
    splits.iter().enumerate().position(|(source, &len)| {
        let Some(part) = output.split_off(..len) else { return true };
        part.iter()
            .zip(block(source, target, round, len))
            .fold(0, |bits, (word, value)| bits | (word ^ value))
            != 0
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_share_out_every_word() {
        assert_eq!(Splits::Equal.of(0, 4, 8), [2, 2, 2, 2]);
        assert_eq!(Splits::Uneven.of(1, 3, 60), [30, 10, 20]);
        assert_eq!(Splits::Skewed.of(0, 4, 30), [0, 20, 0, 10]);
        assert_eq!(Splits::Skewed.of(0, 1, 7), [7]);
    }

    #[test]
    fn the_check_finds_one_wrong_bit_a_stale_round_and_a_short_output() {
        let mut words = [0; 5];
        fill(&mut words, 0, &[5], 1);
        assert_eq!(wrong_source(&words, 0, &[5], 1), None);
        assert_eq!(wrong_source(&words, 0, &[5], 2), Some(0));
        assert_eq!(wrong_source(&words[..4], 0, &[5], 1), Some(0));
        words[4] ^= 1 << 40;
        assert_eq!(wrong_source(&words, 0, &[5], 1), Some(0));
    }
}

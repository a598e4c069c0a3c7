//! The fixed-size messages that ranks exchange in a call. Each fills one cache line, whose first
//! word belongs to the link.

/// The words of a frame that the link carries for the engine.
pub type Words = [u64; 7];

/// Folds `value` into `hash`. This guards against mistakes, not against a hostile peer.
#[inline]
pub fn mix(hash: u64, value: u64) -> u64 {
    let z = (hash.rotate_left(23) ^ value).wrapping_add(0x9e37_79b9_7f4a_7c15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ (z >> 31)
}

/// One term of the digest: added by the sender, subtracted by the receiver that expects it.
#[inline]
pub fn pair_digest(src: usize, dst: usize, rows: usize) -> u64 {
    if rows == 0 { 0 } else { mix(mix(0, (src as u64) << 32 | dst as u64), rows as u64) }
}

/// The bits of [`Header::flags`].
pub mod flag {
    /// The rank's own arguments are bad; it says why in the second round.
    pub const INVALID: u32 = 1;
    /// The rank stated what it expects to receive, so its digest counts.
    pub const EXPECTS: u32 = 1 << 1;
    /// Every block that the rank sends rides with its header.
    pub const ALL_INLINE: u32 = 1 << 2;
    pub const IN_DEVICE: u32 = 1 << 3;
    /// Peers on the node can map the input.
    pub const IN_SHARED: u32 = 1 << 4;
    pub const OUT_DEVICE: u32 = 1 << 5;
    /// Peers on the node can map the output, and may write to it.
    pub const OUT_SHARED: u32 = 1 << 6;
    /// The output existed before this exchange.
    pub const OUT_GIVEN: u32 = 1 << 7;
    /// Every link of the rank is shared memory.
    pub const ONE_NODE: u32 = 1 << 8;
    /// Peers on the GPU can map the rank's device pool.
    pub const POOL_SHARED: u32 = 1 << 9;
    /// The rank's host pool is pinned, and large enough to pass a small GPU call through.
    pub const CAN_RELAY: u32 = 1 << 10;
    /// The rank could give this call to NCCL.
    pub const NCCL: u32 = 1 << 11;
    /// The rank's parcels say all that it sends: its bytes, or for NCCL its counts.
    pub const RIDES: u32 = 1 << 12;
    /// The same, but they need a round of their own in which every island speaks to every other.
    pub const CROSSES: u32 = 1 << 13;
    /// The rank is ready to follow a schedule.
    pub const STEPS: u32 = 1 << 14;
    /// Set at the top of the tree, where no two ranks name one GPU.
    pub const DISTINCT_GPUS: u32 = 1 << 15;
    /// The rank sends each peer only its share of a small `all_reduce`, which is void unless all do.
    pub const SHARES_OUT: u32 = 1 << 16;
}

/// The first round: what a rank tells one peer about its call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// A digest of operation, dtype and row shape.
    pub signature: u64,
    /// Rows for this peer.
    pub rows: u64,
    /// The sum of [`pair_digest`] over what the rank sends, minus that over what it expects.
    pub digest: u64,
    /// Bytes in the rank's largest block, saturating.
    pub largest: u32,
    /// Bytes that the rank is sure to have room for; [`Self::ENOUGH`] if it has checked already.
    pub room: u32,
    /// A digest of the GPU's UUID, or zero.
    pub gpu: u64,
    pub flags: u32,
}

impl Header {
    pub const ENOUGH: u32 = u32::MAX;

    #[inline]
    pub fn has(&self, flags: u32) -> bool {
        self.flags & flags == flags
    }

    /// `stamp` ties the frame to its epoch, communicator, call and round.
    #[inline]
    pub fn encode(&self, stamp: u64) -> Words {
        let sizes = u64::from(self.largest) << 32 | u64::from(self.room);
        [stamp, self.signature, self.rows, self.digest, sizes, self.gpu, self.flags.into()]
    }

    #[inline]
    pub fn decode(words: &Words) -> Self {
        let [_, signature, rows, digest, sizes, gpu, flags] = *words;
        Self {
            signature,
            rows,
            digest,
            largest: (sizes >> 32) as u32,
            room: sizes as u32,
            gpu,
            flags: flags as u32,
        }
    }
}

/// A place in a region that its owner has shared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    pub region: u64,
    pub offset: u64,
}

/// The second round: where one peer is to write and read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Answer {
    /// The call cannot go on, and the payload is a [`crate::verdict::Statement`].
    pub objects: bool,
    pub write_to: Place,
    /// How many bytes fit there at a time.
    pub window: u64,
    pub read_from: Place,
    /// If it is not zero, the block is read there in pieces of this many bytes, from two places side by side in turn.
    pub piece: u32,
}

impl Answer {
    pub fn encode(&self, stamp: u64) -> Words {
        let (to, from) = (self.write_to, self.read_from);
        let terms = u64::from(self.piece) << 32 | u64::from(self.objects);
        [stamp, terms, to.region, to.offset, self.window, from.region, from.offset]
    }

    pub fn decode(words: &Words) -> Self {
        Self {
            objects: words[1] & 1 != 0,
            piece: (words[1] >> 32) as u32,
            write_to: Place { region: words[2], offset: words[3] },
            window: words[4],
            read_from: Place { region: words[5], offset: words[6] },
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_words_decode_and_survive_a_round_trip(words: Words) {
            let (header, answer) = (Header::decode(&words), Answer::decode(&words));
            prop_assert_eq!(Header::decode(&header.encode(0)), header);
            prop_assert_eq!(Answer::decode(&answer.encode(0)), answer);
        }
    }
}

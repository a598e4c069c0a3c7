//! Hands out offsets in regions: best fit with coalescing, and no bookkeeping in the memory itself.
//!
//! Free extents lie in bins, 32 to each power of two, with bitmaps of the bins that hold any. So a fit
//! is found in constant time, and is within 1/32 of the tightest.

/// Every offset and length is a multiple of this: what CUDA kernels expect of an allocation.
pub const ALIGN: usize = 256;
const SUB_BITS: u32 = 5;
const LEVELS: usize = 64;
/// How many extents of the request's own bin are compared before a larger bin is tried.
const GLANCE: usize = 4;
const NONE: u32 = u32::MAX;

/// Names an extent.
pub type Handle = u32;

#[derive(Clone, Copy)]
struct Extent {
    region: u32,
    free: bool,
    offset: usize,
    len: usize,
    /// Neighbours in the region.
    before: Handle,
    after: Handle,
    /// Neighbours in the bin.
    previous: Handle,
    next: Handle,
}

pub struct BestFit {
    extents: Vec<Extent>,
    spare: Vec<Handle>,
    heads: Vec<Handle>,
    levels: u64,
    bins: [u32; LEVELS],
}

fn bin_of(len: usize) -> usize {
    let level = len.ilog2();
    (level as usize) << SUB_BITS | (len >> (level - SUB_BITS)) & 31
}

impl BestFit {
    pub fn new() -> Self {
        Self {
            extents: Vec::new(),
            spare: Vec::new(),
            heads: vec![NONE; LEVELS << SUB_BITS],
            levels: 0,
            bins: [0; LEVELS],
        }
    }

    fn at(&mut self, handle: Handle) -> &mut Extent {
        &mut self.extents[handle as usize]
    }

    /// The region, offset and length of an extent.
    pub fn get(&self, handle: Handle) -> (usize, usize, usize) {
        let extent = &self.extents[handle as usize];
        (extent.region as usize, extent.offset, extent.len)
    }

    /// Adds a region as one extent in use. The handle names the region's first extent for good.
    pub fn add_region(&mut self, region: usize, len: usize) -> Handle {
        let region = region as u32;
        self.create(Extent {
            region,
            free: false,
            offset: 0,
            len,
            before: NONE,
            after: NONE,
            previous: NONE,
            next: NONE,
        })
    }

    /// Removes the region that starts with `first`, if nothing in it is in use.
    pub fn remove_if_idle(&mut self, first: Handle) -> bool {
        let idle = self.at(first).free && self.at(first).after == NONE;
        if idle {
            self.unlist(first);
            self.spare.push(first);
        }
        idle
    }

    /// `len` is a positive multiple of [`ALIGN`].
    pub fn allocate(&mut self, len: usize) -> Option<Handle> {
        let bin = bin_of(len);
        let handle = (self.tightest(bin, len, GLANCE))
            .or_else(|| self.first_above(bin))
            .or_else(|| self.tightest(bin, len, usize::MAX))?;
        self.unlist(handle);
        self.shrink(handle, len);
        Some(handle)
    }

    /// Frees all but the first `len` bytes of an extent in use.
    pub fn shrink(&mut self, handle: Handle, len: usize) {
        let extent = *self.at(handle);
        if len < extent.len {
            let rest = self.create(Extent {
                offset: extent.offset + len,
                len: extent.len - len,
                before: handle,
                ..extent
            });
            if extent.after != NONE {
                self.at(extent.after).before = rest;
            }
            (self.at(handle).len, self.at(handle).after) = (len, rest);
            self.free(rest);
        }
    }

    pub fn free(&mut self, mut handle: Handle) {
        let Extent { before, after, .. } = *self.at(handle);
        if after != NONE && self.at(after).free {
            self.unlist(after);
            self.absorb(handle, after);
        }
        if before != NONE && self.at(before).free {
            self.unlist(before);
            self.absorb(before, handle);
            handle = before;
        }
        self.list(handle);
    }

    /// The largest free extent among the first `most` of the highest bin.
    pub fn largest_free(&self, most: usize) -> usize {
        let Some(level) = self.levels.checked_ilog2() else { return 0 };
        let bin = (level << SUB_BITS | self.bins[level as usize].ilog2()) as usize;
        self.in_bin(bin).take(most).map(|(len, _)| len).max().unwrap_or(0)
    }

    fn in_bin(&self, bin: usize) -> impl Iterator<Item = (usize, Handle)> {
        let mut next = self.heads[bin];
        std::iter::from_fn(move || {
            let extent = self.extents.get(next as usize)?;
            Some((extent.len, std::mem::replace(&mut next, extent.next)))
        })
    }

    fn tightest(&self, bin: usize, len: usize, most: usize) -> Option<Handle> {
        let mut best: Option<(usize, Handle)> = None;
        for (size, handle) in self.in_bin(bin).take(most) {
            if size == len {
                return Some(handle);
            } else if size > len && best.is_none_or(|(least, _)| size < least) {
                best = Some((size, handle));
            }
        }
        best.map(|(_, handle)| handle)
    }

    fn first_above(&self, bin: usize) -> Option<Handle> {
        let mut level = bin >> SUB_BITS;
        let mut bins = self.bins[level] & (!1 << (bin & 31));
        if bins == 0 {
            level = (self.levels & (!1 << level)).trailing_zeros() as usize;
            bins = *self.bins.get(level)?;
        }
        Some(self.heads[level << SUB_BITS | bins.trailing_zeros() as usize])
    }

    fn create(&mut self, extent: Extent) -> Handle {
        if let Some(handle) = self.spare.pop() {
            *self.at(handle) = extent;
            return handle;
        }
        self.extents.push(extent);
        self.extents.len() as Handle - 1
    }

    fn absorb(&mut self, first: Handle, second: Handle) {
        let Extent { len, after, .. } = *self.at(second);
        self.at(first).len += len;
        self.at(first).after = after;
        if after != NONE {
            self.at(after).before = first;
        }
        self.spare.push(second);
    }

    fn list(&mut self, handle: Handle) {
        let bin = bin_of(self.at(handle).len);
        let next = std::mem::replace(&mut self.heads[bin], handle);
        let extent = self.at(handle);
        (extent.free, extent.previous, extent.next) = (true, NONE, next);
        if next != NONE {
            self.at(next).previous = handle;
        }
        self.bins[bin >> SUB_BITS] |= 1 << (bin & 31);
        self.levels |= 1 << (bin >> SUB_BITS);
    }

    fn unlist(&mut self, handle: Handle) {
        self.at(handle).free = false;
        let Extent { previous, next, len, .. } = *self.at(handle);
        if next != NONE {
            self.at(next).previous = previous;
        }
        if previous != NONE {
            self.at(previous).next = next;
            return;
        }
        let bin = bin_of(len);
        self.heads[bin] = next;
        if next == NONE {
            self.bins[bin >> SUB_BITS] &= !(1 << (bin & 31));
            if self.bins[bin >> SUB_BITS] == 0 {
                self.levels &= !(1 << (bin >> SUB_BITS));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const UNITS: usize = 2000;

    /// The model is one flag for each unit. These are its free runs, as (start, length).
    fn runs(used: &[bool]) -> Vec<(usize, usize)> {
        let mut start = 0;
        let all = used.chunk_by(|a, b| a == b).map(|run| {
            start += run.len();
            (run[0], (start - run.len(), run.len()))
        });
        all.filter(|(used, _)| !used).map(|(_, run)| run).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn it_behaves_as_a_plain_bitmap_does(steps in prop::collection::vec((0..5u8, 1..300usize), 1..200)) {
            let mut fit = BestFit::new();
            let first = fit.add_region(0, UNITS * ALIGN);
            fit.free(first);
            let mut used = vec![false; UNITS];
            let mut live = Vec::new();
            for (action, n) in steps {
                let free = runs(&used);
                prop_assert_eq!(fit.largest_free(usize::MAX) / ALIGN, free.iter().map(|run| run.1).max().unwrap_or(0));
                if action < 3 || live.is_empty() {
                    let best = free.iter().map(|run| run.1).filter(|&len| len >= n).min();
                    let handle = fit.allocate(n * ALIGN);
                    prop_assert_eq!(handle.is_some(), best.is_some());
                    let (Some(handle), Some(best)) = (handle, best) else { continue };
                    let (_, offset, len) = fit.get(handle);
                    let taken = free.iter().find(|run| run.0 * ALIGN == offset).expect("the start of a free run").1;
                    prop_assert!(len == n * ALIGN && n <= taken && taken <= best + best / 32);
                    used[offset / ALIGN..][..n].fill(true);
                    live.push(handle);
                } else {
                    let handle = live.swap_remove(n % live.len());
                    let (_, offset, len) = fit.get(handle);
                    let kept = if action == 3 { 0 } else { (len / ALIGN).min(n) };
                    used[offset / ALIGN..][kept..len / ALIGN].fill(false);
                    if kept == 0 {
                        fit.free(handle);
                    } else {
                        fit.shrink(handle, kept * ALIGN);
                        live.push(handle);
                    }
                }
            }
            prop_assert!(live.is_empty() || !fit.remove_if_idle(first));
            live.into_iter().for_each(|handle| fit.free(handle));
            prop_assert!(fit.remove_if_idle(first));
            prop_assert_eq!(fit.allocate(ALIGN), None);
        }
    }

    #[test]
    fn extents_over_4_gib_keep_their_size() {
        let mut fit = BestFit::new();
        let first = fit.add_region(0, 1 << 40);
        fit.free(first);
        let handles = [fit.allocate(5 << 30).unwrap(), fit.allocate(ALIGN).unwrap()];
        assert_eq!(handles.map(|handle| fit.get(handle)), [(0, 0, 5 << 30), (0, 5 << 30, ALIGN)]);
    }
}

//! Blocks that a stream or a stopped peer may still write.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use crossdock_memory::Fence;

use crate::support::{Gate, KIB, REGION, plain_pool};

#[test]
fn only_its_own_stream_gets_a_block_that_is_still_in_use() {
    let (_, pool) = plain_pool(REGION);
    let (mut block, gate) = (pool.allocate(8 * KIB, 1).unwrap(), Gate::on_stream(1));
    let freed = block.span();
    gate.fence(&mut block);
    drop(block);
    let (other, own) = (pool.allocate(8 * KIB, 2).unwrap(), pool.allocate(8 * KIB, 1).unwrap());
    gate.open();
    assert!(!other.span().overlaps(freed));
    assert_eq!(own.span(), freed);
}

#[test]
fn a_taint_holds_against_the_blocks_own_stream() {
    let (_, pool) = plain_pool(REGION);
    let (mut block, work, peer) = (pool.allocate(8 * KIB, 1).unwrap(), Gate::on_stream(1), Gate::default());
    let freed = block.span();
    work.fence(&mut block);
    work.open();
    peer.taint(&block);
    drop(block);
    assert!(!pool.allocate(8 * KIB, 1).unwrap().span().overlaps(freed));
    peer.open();
    assert_eq!(pool.allocate(8 * KIB, 1).unwrap().span(), freed);
}

#[test]
fn truncating_gives_away_nothing_that_may_still_be_written() {
    for tainted in [false, true] {
        let (_, pool) = plain_pool(REGION);
        let (mut block, gate) = (pool.allocate(8 * KIB, 1).unwrap(), Gate::default());
        let whole = block.span();
        if tainted {
            gate.taint(&block)
        } else {
            gate.fence(&mut block)
        }
        block.truncate(KIB);
        let while_held = pool.allocate(KIB, 2).unwrap();
        drop(block);
        let once_freed = pool.allocate(KIB, 2).unwrap();
        gate.open();
        assert!(
            !while_held.span().overlaps(whole) && !once_freed.span().overlaps(whole),
            "tainted: {tainted}"
        );
    }
}

#[test]
fn a_full_pool_waits_for_a_stream_before_it_fails() {
    struct PassesAtLook(AtomicU32);
    impl Fence for PassesAtLook {
        fn passed(&mut self) -> bool {
            self.0.fetch_sub(1, SeqCst) == 1
        }

        fn precedes(&self, _: usize) -> bool {
            false
        }
    }
    let (_, pool) = plain_pool(REGION);
    // The first attempt looks three times, and is refused a region.
    pool.allocate(REGION, 0).unwrap().set_fence(Box::new(PassesAtLook(AtomicU32::new(4))));
    assert!(pool.allocate(REGION, 0).is_ok());
}

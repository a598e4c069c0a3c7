//! Each debug mode finds the fault that it is for. `Record` writes to stderr, so the Python tests read it.

use std::sync::Arc;

use crossdock_core::spec::DebugModes;
use crossdock_memory::{Block, Pool};
use proptest::prelude::*;

use crate::support::{ALIGN, Budget, Gate, KIB, REGION, bytes, seeded};

fn pool(set: impl FnOnce(&mut DebugModes)) -> Arc<Pool> {
    let mut modes = DebugModes::default();
    set(&mut modes);
    Budget::new(4 * REGION).pool(modes)
}

/// Writes the byte at `offset`, which may lie in either guard.
fn scribble(block: &Block, offset: isize) {
    assert!((-(ALIGN as isize)..(block.span().len + ALIGN) as isize).contains(&offset));
    // SAFETY: with guards on, the block's region holds both margins.
    unsafe { block.span().pointer().offset(offset).write(0) };
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn guard_names_the_allocation_and_the_side(len in 0..2 * KIB, distance in 0..ALIGN, before: bool, passthrough: bool) {
        let pool = pool(|modes| (modes.guard, modes.passthrough) = (true, passthrough));
        let (first, block, last) = [10, len, 10].map(|len| pool.allocate(len, 0).unwrap()).into();
        scribble(&block, if before { -1 - distance as isize } else { (len + distance) as isize });
        let name = format!("allocation {} ({len} bytes at {:#x}", block.id(), block.span().address);
        let message = block.free().unwrap_err().message;
        prop_assert!(message.starts_with(&name), "{}", message);
        prop_assert!(message.contains(if before { "before its start" } else { "past its end" }), "{}", message);
        prop_assert!(first.free().is_ok() && last.free().is_ok());
    }
}

#[test]
fn guard_reports_a_dropped_block_at_the_next_allocation_and_only_once() {
    let pool = pool(|modes| modes.guard = true);
    scribble(&pool.allocate(100, 0).unwrap(), 100);
    assert!(pool.allocate(1, 0).err().unwrap().message.contains("(100 bytes at"));
    assert!(pool.allocate(1, 0).is_ok());
}

#[test]
fn guard_follows_a_truncated_end_and_forgets_no_earlier_damage() {
    let pool = pool(|modes| modes.guard = true);
    let mut block = pool.allocate(KIB, 0).unwrap();
    block.truncate(10);
    scribble(&block, 10);
    assert!(block.free().is_err());
    for offset in [-1, KIB as isize] {
        let mut block = pool.allocate(KIB, 0).unwrap();
        scribble(&block, offset);
        block.truncate(10);
        drop(block);
        assert!(pool.allocate(1, 0).is_err(), "the write at {offset} was forgotten");
    }
}

#[test]
fn guard_looks_at_a_fenced_block_once_its_work_has_finished() {
    let pool = pool(|modes| modes.guard = true);
    let (mut block, gate) = (pool.allocate(100, 0).unwrap(), Gate::default());
    let (_region, end) = (block.region().clone(), block.span().part(100, 0).pointer());
    gate.fence(&mut block);
    let freed = block.free();
    // SAFETY: the region is held, and the byte is in the parked block's guard.
    unsafe { end.write(0) };
    gate.open();
    pool.trim();
    assert!(freed.is_ok() && pool.allocate(1, 0).err().unwrap().message.contains("past its end"));
}

#[test]
fn nan_fill_shows_a_read_before_the_first_write_and_after_the_free() {
    let pool = pool(|modes| modes.nan_fill = true);
    let all_nan = |bytes: &[u8]| bytes.as_chunks().0.iter().all(|word| f32::from_ne_bytes(*word).is_nan());
    let mut block = pool.allocate(KIB, 0).unwrap();
    assert!(all_nan(bytes(&mut block)));
    bytes(&mut block).fill(0);
    let span = block.span();
    drop(block);
    // SAFETY: the pool keeps its idle region, and nothing else uses it.
    assert!(all_nan(unsafe { std::slice::from_raw_parts(span.pointer(), span.len) }));
}

#[test]
fn passthrough_makes_one_exact_region_for_each_request() {
    let pool = pool(|modes| modes.passthrough = true);
    let blocks = [1, 1000, 1000].map(|len| pool.allocate(len, 0).unwrap());
    assert!(blocks.iter().all(|block| block.region().span() == block.span()));
    assert_eq!(pool.gauges().reserved.get(), 2001);
    drop(blocks);
    assert_eq!(pool.gauges().reserved.get(), 0);
}

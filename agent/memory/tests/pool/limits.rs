//! What a pool takes, and when it gives it back.

use crossdock_core::ErrorKind;
use crossdock_memory::Region;

use crate::model::figures;
use crate::support::{KIB, REGION, bytes, plain_pool};

#[test]
fn a_request_of_any_size_over_the_limit_is_out_of_memory_and_leaves_the_pool_usable() {
    let (_, pool) = plain_pool(REGION);
    let _held = pool.allocate(10 * KIB, 0).unwrap();
    for len in [REGION, 1 << 62, usize::MAX] {
        let error = pool.allocate(len, 0).err().unwrap();
        assert_eq!(error.kind, ErrorKind::OutOfMemory);
        assert_eq!(figures(&error.message), [len, REGION, 10 * KIB, 54 * KIB]);
    }
    assert_eq!(pool.gauges().failures.get(), 3);
    assert!(pool.allocate(54 * KIB, 0).is_ok());
}

#[test]
fn a_reserved_region_stays_until_the_pool_closes() {
    let (budget, pool) = plain_pool(4 * REGION);
    pool.reserve(2 * REGION).unwrap();
    pool.trim();
    assert_eq!(budget.granted(), 2 * REGION);
    assert!(pool.allocate_warm(2 * REGION, 0).is_some());
    pool.close();
    assert_eq!(budget.granted(), 0);
}

#[test]
fn a_block_outlives_its_closed_pool_and_takes_its_region_along() {
    let (budget, pool) = plain_pool(REGION);
    let mut block = pool.allocate(KIB, 0).unwrap();
    let address = block.span().address;
    bytes(&mut block).fill(7);
    pool.close();
    drop(pool);
    assert_eq!((&*bytes(&mut block), budget.granted()), (&[7; KIB][..], REGION));
    // Held so that no other test's region can get this address.
    let region = block.region().clone();
    drop(block);
    assert_eq!(budget.granted(), 0);
    assert!(Region::containing(address, 1).is_none());
    assert_eq!(
        rustix::fs::fstat(region.fd().unwrap()).unwrap().st_blocks,
        0,
        "a peer's mapping would keep these pages"
    );
}

#[test]
fn threads_share_a_pool_without_sharing_a_byte() {
    let (budget, pool) = plain_pool(usize::MAX);
    std::thread::scope(|scope| {
        for thread in 1..=4u8 {
            let pool = &pool;
            scope.spawn(move || {
                for round in 0..300 {
                    let len = (round * 7919 * usize::from(thread)) % (80 * KIB);
                    let mut block = pool.allocate(len, 0).unwrap();
                    bytes(&mut block).fill(thread);
                    if round % 16 == 0 {
                        pool.trim();
                        std::thread::yield_now();
                    }
                    assert!(bytes(&mut block) == vec![thread; len]);
                }
            });
        }
    });
    pool.trim();
    assert_eq!((budget.granted(), pool.gauges().in_use.get()), (0, 0));
}

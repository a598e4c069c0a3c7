//! A second thread for a call's long copies and sums. One core cannot use all of the memory's bandwidth.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Waking it takes about 50 µs, in which the caller has copied this much alone.
const WORTH_WAKING: usize = 512 << 10;
/// It stays awake this long after its work, since a call's rounds follow each other closely.
const LINGER: Duration = Duration::from_micros(200);

/// Room for C's `fenv_t`: a thread's rounding, and whether it flushes denormals.
type FloatMode = [u64; 8];

unsafe extern "C" {
    fn fegetenv(mode: *mut FloatMode) -> i32;
    fn fesetenv(mode: *const FloatMode) -> i32;
}

#[derive(Default)]
struct Desk {
    /// The thread holds this for as long as it works.
    work: Mutex<Option<&'static (dyn Fn() + Sync)>>,
    has_news: AtomicBool,
    is_closed: AtomicBool,
}

pub struct Helper {
    is_wanted: bool,
    desk: Arc<Desk>,
    /// Started at first use. Whoever holds the lock has the thread to itself.
    thread: Mutex<OnceLock<Option<Thread>>>,
}

/// Takes the work back, once the thread has left it.
struct Offer<'a>(&'a Desk);

impl Drop for Offer<'_> {
    fn drop(&mut self) {
        // It is within one piece of the end, which is sooner than a sleeper would wake.
        while self.0.work.try_lock().map(|mut work| *work = None).is_none() {
            std::thread::yield_now();
        }
    }
}

impl Helper {
    /// `CROSSDOCK_COPY_THREADS` overrules `has_spare_cpu`.
    pub fn new(has_spare_cpu: bool) -> Self {
        Self::wanted(match std::env::var("CROSSDOCK_COPY_THREADS").as_deref() {
            Ok("1") => false,
            Ok("2") => true,
            _ => has_spare_cpu,
        })
    }

    fn wanted(is_wanted: bool) -> Self {
        Self { is_wanted, desk: Arc::default(), thread: Mutex::default() }
    }

    /// The size of the pieces in which to share `bytes` of work, if that is worth it.
    pub fn piece_of(&self, bytes: usize) -> Option<usize> {
        let piece = || (bytes / 8).next_power_of_two().clamp(64 << 10, 512 << 10);
        (self.is_wanted && bytes >= WORTH_WAKING).then(piece)
    }

    /// Calls `each` with runs that together are `0..count`, which stands for `bytes` of work, in about `parts` of them.
    pub fn divide(&self, bytes: usize, count: usize, parts: usize, each: impl Fn(Range<usize>) + Sync) {
        let len = count.div_ceil(parts).max(1);
        match self.piece_of(bytes) {
            Some(_) => {
                self.share(count.div_ceil(len), |number| each(number * len..count.min((number + 1) * len)))
            }
            None => each(0..count),
        }
    }

    /// Calls `each` once with every number below `count`, here or on the other thread, and returns when all are done.
    pub fn share(&self, count: usize, each: impl Fn(usize) + Sync) {
        let next = AtomicUsize::new(0);
        let work = || {
            std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&n| n < count).for_each(&each)
        };
        let owned = self.thread.try_lock();
        let Some(thread) = owned.as_ref().and_then(|thread| thread.get_or_init(|| self.start()).as_ref())
        else {
            return work();
        };
        let (mut mode, panic) = (FloatMode::default(), Mutex::new(None));
        // SAFETY: the mode has room, and is set only as it was got. Sums must not depend on which thread makes them.
        unsafe { fegetenv(&mut mode) };
        let theirs = || {
            // SAFETY: as above.
            unsafe { fesetenv(&mode) };
            catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|cause| *panic.lock() = Some(cause));
        };
        let offer = Offer(&self.desk);
        // SAFETY: the offer is dropped before `theirs` is, even in a panic, and then the thread no longer has it.
        let lent = unsafe { std::mem::transmute::<&(dyn Fn() + Sync), &'static (dyn Fn() + Sync)>(&theirs) };
        *self.desk.work.lock() = Some(lent);
        self.desk.has_news.store(true, Release);
        thread.unpark();
        work();
        drop(offer);
        if let Some(cause) = panic.into_inner() {
            resume_unwind(cause);
        }
    }

    fn start(&self) -> Option<Thread> {
        let desk = self.desk.clone();
        let serve = move || {
            let mut worked = Instant::now();
            while !desk.is_closed.load(Relaxed) {
                if desk.has_news.swap(false, Acquire) {
                    desk.work.lock().inspect(|work| work());
                    worked = Instant::now();
                } else if worked.elapsed() < LINGER {
                    std::thread::yield_now();
                } else {
                    std::thread::park();
                }
            }
        };
        Some(std::thread::Builder::new().name("crossdock-copy".into()).spawn(serve).ok()?.thread().clone())
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.desk.is_closed.store(true, Relaxed);
        self.thread.get_mut().get().into_iter().flatten().for_each(Thread::unpark);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn both_threads_work_and_the_caller_waits_for_the_slower() {
        let (helper, caller) = (Helper::wanted(true), std::thread::current().id());
        for pause in [Duration::ZERO, 5 * LINGER] {
            let (both, done) = (Barrier::new(2), AtomicUsize::new(0));
            std::thread::sleep(pause);
            helper.share(2, |_| {
                both.wait();
                if std::thread::current().id() != caller {
                    std::thread::sleep(Duration::from_millis(5));
                }
                done.fetch_add(1, Relaxed);
            });
            assert_eq!(done.into_inner(), 2);
        }
    }

    #[test]
    fn a_panic_on_the_other_thread_is_the_callers() {
        let (helper, caller, both) = (Helper::wanted(true), std::thread::current().id(), Barrier::new(2));
        let work = |_| {
            both.wait();
            assert!(std::thread::current().id() == caller);
        };
        for _ in 0..2 {
            assert!(catch_unwind(AssertUnwindSafe(|| helper.share(2, work))).is_err());
        }
    }

    #[test]
    fn each_piece_is_done_once_however_many_callers_there_are() {
        let helper = Helper::wanted(true);
        let call = || {
            for count in (0..2000).map(|round| round % 9) {
                let times: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                helper.share(count, |number| _ = times[number].fetch_add(1, Relaxed));
                assert!(times.iter().all(|times| times.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(call)));
    }
}

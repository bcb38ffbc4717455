//! Running out of host memory, at which Rust would abort the user's process.
//!
//! The tables that grow with the number of blocks report that by themselves. Every other host
//! allocation is small, and falls back on a reserve. No new block is then given until [`check`]
//! finds memory again, so the reserve only has to last for the calls that are under way.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::UnsafeCell,
    hint, ptr,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use crate::error::{Error, Result};

/// It takes no memory until it is used.
const RESERVE_SIZE: usize = 1 << 20;
/// A larger request is for one of the tables.
const MAX_FROM_RESERVE: usize = RESERVE_SIZE / 16;

struct WithReserve {
    reserve: UnsafeCell<[u8; RESERVE_SIZE]>,
    /// How much of the reserve has been given out. None is ever taken back.
    used: AtomicUsize,
    has_run_out: AtomicBool,
}

// SAFETY: each part of the reserve is given to one caller only.
unsafe impl Sync for WithReserve {}

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve {
    reserve: UnsafeCell::new([0; RESERVE_SIZE]),
    used: AtomicUsize::new(0),
    has_run_out: AtomicBool::new(false),
};

/// Fails while the process has no host memory to spare.
#[inline]
pub fn check() -> Result<()> {
    if ALLOCATOR.has_run_out.load(Relaxed) {
        let mut probe = Vec::<u8>::new();
        hint::black_box(&mut probe)
            .try_reserve(RESERVE_SIZE)
            .map_err(|_| Error::OutOfHostMemory)?;
        ALLOCATOR.has_run_out.store(false, Relaxed);
    }
    Ok(())
}

impl WithReserve {
    #[cold]
    fn take_from_reserve(&self, layout: Layout) -> *mut u8 {
        self.has_run_out.store(true, Relaxed);
        let size = layout.size() + layout.align();
        let take =
            |used| Some(used + size).filter(|end| size <= MAX_FROM_RESERVE && *end <= RESERVE_SIZE);
        let Ok(offset) = self.used.try_update(Relaxed, Relaxed, take) else {
            return ptr::null_mut();
        };
        let start = self.reserve.get().cast::<u8>().wrapping_add(offset);
        start.map_addr(|address| address.next_multiple_of(layout.align()))
    }

    fn is_in_reserve(&self, block: *mut u8) -> bool {
        block.addr().wrapping_sub(self.reserve.get().addr()) < RESERVE_SIZE
    }
}

// SAFETY: a block is either the system's, or a part of the reserve that has the layout and is given
// out only once.
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let block = unsafe { System.alloc(layout) };
        if block.is_null() {
            return self.take_from_reserve(layout);
        }
        block
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if !self.is_in_reserve(block) {
            // SAFETY: the block is the system's, and the caller has promised the rest.
            unsafe { System.dealloc(block, layout) };
        }
    }
}

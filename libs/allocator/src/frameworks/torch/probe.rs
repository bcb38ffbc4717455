//! A mangled name does not say how a result is laid out, so that is tried on a block of PyTorch's own.

use std::{mem::MaybeUninit, ptr, sync::OnceLock};

use super::{
    cache::in_cache,
    device_stats::{ALL, CacheStats, Field, Layout},
    library::{CUDA, DataPtr, Library},
};
use crate::error::warn;

/// What PyTorch rounds a block of one byte to.
const SMALLEST_BLOCK: i64 = 512;

static LAYOUT: OnceLock<Option<Layout>> = OnceLock::new();

/// The layout of the statistics, if it has been found.
#[inline]
pub fn known_layout() -> Option<Layout> {
    *LAYOUT.get()?
}

/// The same, after trying on the current device if that is the first call. It gives nothing unless
/// every struct is as declared.
#[inline]
pub fn layout(torch: &Library, device: i8) -> Option<Layout> {
    *LAYOUT.get_or_init(|| {
        let layout = try_block(torch, device);
        if layout.is_none() {
            warn(
                "Tranche does not know the internals of this build of PyTorch, so every tensor \
                 goes through PyTorch's own cache, which is filled from the shared allocator",
            );
        }
        layout
    })
}

fn try_block(torch: &Library, device: i8) -> Option<Layout> {
    let Library {
        native, allocator, ..
    } = *torch;
    let mut before = CacheStats::read(torch, device);
    let mut place = MaybeUninit::<[DataPtr; 8]>::zeroed();
    // SAFETY: the place is far larger than that struct has ever been.
    let (block, deleter) = unsafe {
        let block = &*(native.allocate)(place.as_mut_ptr().cast(), allocator, 1);
        (block, (native.raw_deleter)(allocator))
    };
    let mut during = CacheStats::read(torch, device);
    let has_deleter = block
        .deleter
        .is_some_and(|own| ptr::fn_addr_eq(own, deleter));
    if !has_deleter || (block.context, block.device) != (block.data, [CUDA, device]) {
        return None;
    }
    // SAFETY: these are PyTorch's own functions, and that one is what it names for the block.
    unsafe {
        deleter(block.data);
        in_cache(|| (native.empty_cache)(allocator, 0, 0));
        (native.reset_peaks)(allocator, device);
        (native.reset_totals)(allocator, device);
    }
    Layout::ALL.into_iter().find(|&layout| {
        let rise = |field| {
            let [before, during] = [&mut before, &mut during].map(|at| at.get(layout, field)[ALL]);
            during.current.wrapping_sub(before.current)
        };
        let fields = [
            Field::AllocatedBytes,
            Field::ActiveBytes,
            Field::RequestedBytes,
        ];
        fields.map(rise) == [SMALLEST_BLOCK, SMALLEST_BLOCK, 1]
    })
}

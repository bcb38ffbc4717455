//! A stream-ordered heap over pages that can be mapped at any address. It knows nothing of CUDA.
//!
//! The heap takes its pages and its fences from an [`Upstream`] resource. A *fence* is a point in a
//! stream's work, and it has *passed* once the work before it is done.
//!
//! Freed memory goes through three states:
//!
//! 1. **Unfenced.** It is on the free list of the stream that freed it, which can reuse it at once.
//! 2. **Pending.** A fence has been placed behind it. Still only that stream can reuse it.
//! 3. **Reusable.** The fence has passed, so any stream can take it, and its pages can be unmapped.
//!
//! Fences are placed only when memory is moving between streams, so a program with one stream pays
//! for none. Small blocks skip all this in a [`StreamCaches`] entry, which needs no lock on the heap.
//!
//! To follow an allocation, start at [`Heap::alloc`]. Each module uses only those listed before it.

#![forbid(unsafe_code)]

// What the heap is made of.
mod error;

mod sizes;

mod label;

mod usage;

mod upstream;

// Address ranges, found by size.
mod span;

mod bins;

mod span_table;

// Which stream may reuse what.
mod free_lists;

mod size_classes;

mod cache;

mod stream_cache;

// The heap: its blocks, its pages, and the allocation that needs both.
mod remap_budget;

mod heap;

mod pages;

mod alloc;

#[cfg(test)]
mod tests;

pub use self::{
    alloc::Request,
    error::Error,
    free_lists::FreeListId,
    heap::{BlockInfo, Heap, Timeout},
    label::{Label, MAX_HOLDERS},
    pages::Reclaim,
    size_classes::SizeClass,
    sizes::{ALIGNMENT, COARSE_PAGE, FINE_PAGE},
    stream_cache::{LockedCache, StreamCaches},
    upstream::{Blocking, Upstream},
    usage::Usage,
};

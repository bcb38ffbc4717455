//! What the heap needs of a card.

use std::time::Duration;

use crate::error::Error;

/// Whether a call may wait for the card to finish some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocking {
    /// It must return at once.
    Forbidden,
    /// It may wait.
    Allowed,
}

/// The resource that supplies a heap with pages and fences, like an upstream resource in RMM.
pub trait Upstream {
    /// What the work behind one free list runs on.
    type Stream;
    /// A point in a stream's work.
    type Fence;
    /// What must be kept alive around the other calls.
    type Entered;
    /// Its errors. A lack of memory must equal the converted [`Error::OutOfMemory`].
    type Error: From<Error> + PartialEq;

    /// Prepares the calling thread for the other calls.
    fn enter(&mut self) -> Result<Self::Entered, Self::Error>;
    /// Maps new pages of size `page` over a range. If it fails, none is left mapped.
    fn map(&mut self, start: u64, size: u64, page: u64) -> Result<(), Self::Error>;
    /// Gives back pages that no work uses any more.
    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<(), Self::Error>;
    /// The bytes that can still be mapped.
    fn available(&mut self) -> Result<u64, Self::Error>;
    /// Has other processes give up idle memory, and fails unless this much is then available.
    fn reclaim(&mut self, bytes: u64) -> Result<(), Self::Error>;
    /// A fence behind all of a stream's work so far, if one can be placed now.
    fn fence(&mut self, stream: &Self::Stream, blocking: Blocking) -> Option<Self::Fence>;
    /// Whether the work before a fence is done. If blocking is allowed, it waits for that work,
    /// unless the work may never end.
    fn has_passed(&mut self, fence: &Self::Fence, blocking: Blocking) -> bool;
    /// The time since any fixed moment.
    fn now(&mut self) -> Duration;
}

//! Sharing a block with another process, by a handle the size of CUDA's own.
//!
//! Pages travel as file descriptors, so a handle names a socket on which the block's owner hands
//! them out. A plain allocation has CUDA's own handle instead.

mod handle;

mod export;
mod import;

pub use self::{
    export::{Extent, export},
    handle::{RawHandle, is_ours},
    import::{close, open},
};

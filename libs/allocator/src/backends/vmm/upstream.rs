//! CUDA's virtual memory and events, as the pool's upstream.

use std::{
    ffi::c_int,
    time::{Duration, Instant},
};

use crate::{
    cuda::{
        self, Context,
        fence::Fence,
        pages::{Kind, Pages},
    },
    error::Result,
    pool::Upstream,
    streams,
};

/// How to place a fence behind a lane's work.
#[derive(Clone, Copy)]
pub struct Stream {
    pub context: Context,
    /// None if the handle cannot be trusted to last, so that the whole context must be fenced.
    pub handle: Option<usize>,
}

pub struct VmmUpstream {
    pub device: c_int,
    pub context: Context,
    pub kind: Kind,
    pub pages: Pages,
    pub born: Instant,
}

impl Upstream for VmmUpstream {
    type Stream = Stream;
    type Fence = Fence;
    type Entered = cuda::Entered;

    fn enter(&mut self) -> Result<cuda::Entered> {
        self.context.enter_primary(self.device)
    }

    fn map(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        self.pages.map(start, size, page, || self.kind.create(page))
    }

    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        self.pages.unmap(start, size, page)
    }

    fn available(&mut self) -> Result<u64> {
        cuda::available()
    }

    /// The guard asks the other processes before it refuses.
    fn demand(&mut self, bytes: u64) -> Result<()> {
        self.kind.try_out(bytes)
    }

    fn fence(&mut self, stream: &Stream, may_block: bool) -> Option<Fence> {
        match stream.handle {
            _ if streams::is_any_capturing() => None,
            Some(handle) => Fence::behind_stream(stream.context, handle).ok(),
            None => Fence::behind_context(stream.context, may_block).ok()?,
        }
    }

    fn has_passed(&mut self, fence: &Fence, wait: bool) -> bool {
        fence.has_passed(wait)
    }

    fn now(&mut self) -> Duration {
        self.born.elapsed()
    }
}

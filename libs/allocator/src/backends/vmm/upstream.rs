//! CUDA's virtual memory and events, as the heap's upstream resource.

use std::{
    ffi::c_int,
    sync::Arc,
    time::{Duration, Instant},
};

use tranche_heap::{Blocking, Upstream};

use crate::{
    cuda::{
        Context, Entered, Fence, memory,
        vmm::{PageProperties, Reservation},
    },
    error::{Error, Result},
    streams,
};

/// What a free list's fences are placed on.
#[derive(Clone, Copy)]
pub struct Stream {
    pub context: Context,
    /// None if the handle cannot be trusted to last, so that the whole context must be fenced.
    pub handle: Option<usize>,
}

pub struct VmmUpstream {
    pub device: c_int,
    /// The device's primary context.
    pub context: Context,
    pub properties: PageProperties,
    pub reservation: Arc<Reservation>,
    pub started_at: Instant,
}

impl Upstream for VmmUpstream {
    type Stream = Stream;
    type Fence = Fence;
    type Entered = Entered;
    type Error = Error;

    fn enter(&mut self) -> Result<Entered> {
        self.context.enter_primary(self.device)
    }

    fn map(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        let next_page = || self.properties.create_page(page);
        self.reservation.map(start, size, page, next_page)
    }

    fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        self.reservation.unmap(start, size, page)
    }

    fn available(&mut self) -> Result<u64> {
        memory::available()
    }

    /// The guard asks the other processes for their idle memory before it refuses a request.
    fn reclaim(&mut self, bytes: u64) -> Result<()> {
        self.properties.probe(bytes)
    }

    fn fence(&mut self, stream: &Stream, blocking: Blocking) -> Option<Fence> {
        if streams::is_any_capturing() {
            return None;
        }
        match stream.handle {
            Some(handle) => Fence::behind_stream(stream.context, handle).ok(),
            None => Fence::behind_context(stream.context, blocking).ok()?,
        }
    }

    fn has_passed(&mut self, fence: &Fence, blocking: Blocking) -> bool {
        fence.has_passed(blocking)
    }

    fn now(&mut self) -> Duration {
        self.started_at.elapsed()
    }
}

//! Copying between a card and ordinary host memory, through a buffer of pinned memory.
//!
//! The driver would do the same, but on one thread, whose speed is a fraction of the bus's.

use std::{ffi::c_void, ptr, slice};

use crate::{
    cuda::{call, get, pointer, sys},
    error::Result,
    streams::PER_THREAD,
};

/// Large enough that the calls cost little, and small enough to stay in a processor's cache.
const BUFFER_SIZE: usize = 2 << 20;

/// One thread's buffer, in the context that is current for as long as it lasts.
pub struct Staging(*mut c_void);

impl Staging {
    pub fn new() -> Result<Self> {
        // SAFETY: it takes only a place for its result.
        unsafe { get!(cuMemHostAlloc(BUFFER_SIZE, 0)) }.map(Self)
    }

    /// Has cudarc look up the functions that are used here, which takes the loader's lock. The thread must
    /// have no context, so that each fails at once.
    pub fn look_up_functions() {
        // SAFETY: these ask for nothing, and copy nothing.
        unsafe {
            let _ = sys::cuMemHostAlloc(&mut ptr::null_mut(), 0, 0);
            let _ = sys::cuMemFreeHost(ptr::null_mut());
            let _ = sys::cuMemcpyDtoHAsync_v2(ptr::dangling_mut(), 1, 0, pointer(PER_THREAD));
            let _ = sys::cuMemcpyHtoDAsync_v2(1, ptr::dangling(), 0, pointer(PER_THREAD));
            let _ = sys::cuStreamSynchronize(pointer(PER_THREAD));
        }
    }

    /// Fills `host` from the card's memory at `address`.
    pub fn read(&mut self, address: u64, host: &mut [u8]) -> Result<()> {
        for (from, piece) in (address..)
            .step_by(BUFFER_SIZE)
            .zip(host.chunks_mut(BUFFER_SIZE))
        {
            // SAFETY: the piece fits the buffer, which is read only once the copy is done.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(
                    self.0,
                    from,
                    piece.len(),
                    pointer(PER_THREAD)
                ))?;
                call!(cuStreamSynchronize(pointer(PER_THREAD)))?;
                piece.copy_from_slice(slice::from_raw_parts(self.0.cast(), piece.len()));
            }
        }
        Ok(())
    }

    /// Copies `host` to the card's memory at `address`.
    pub fn write(&mut self, address: u64, host: &[u8]) -> Result<()> {
        for (to, piece) in (address..)
            .step_by(BUFFER_SIZE)
            .zip(host.chunks(BUFFER_SIZE))
        {
            // SAFETY: the piece fits the buffer, which is written only while no copy is under way.
            unsafe {
                ptr::copy_nonoverlapping(piece.as_ptr(), self.0.cast(), piece.len());
                call!(cuMemcpyHtoDAsync_v2(
                    to,
                    self.0,
                    piece.len(),
                    pointer(PER_THREAD)
                ))?;
                call!(cuStreamSynchronize(pointer(PER_THREAD)))?;
            }
        }
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // SAFETY: the buffer is ours.
        let _ = unsafe { call!(cuMemFreeHost(self.0)) };
    }
}

//! Bytes on pages of their own. The guard has no heap, and must use little of its caller's stack.

use core::{mem, ptr::NonNull, slice};

use tranche_sys as sys;

/// Zeroed bytes, which are unmapped when it is dropped.
pub struct Buffer {
    start: NonNull<u8>,
    length: usize,
}

impl Buffer {
    pub fn new(length: usize) -> Option<Self> {
        let start = sys::map_anonymous(length).ok()?;
        Some(Self { start, length })
    }

    /// The parts, one after another, and a NUL.
    pub fn c_string<'a>(parts: impl Iterator<Item = &'a [u8]> + Clone) -> Option<Self> {
        let length: usize = parts.clone().map(<[u8]>::len).sum();
        let mut buffer = Self::new(length + 1)?;
        for (target, byte) in buffer.bytes().iter_mut().zip(parts.flatten()) {
            *target = *byte;
        }
        Some(buffer)
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and only this value refers to it.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }

    /// Keeps the bytes for the life of the process.
    pub fn leak(self) -> *mut u8 {
        let start = self.start;
        mem::forget(self);
        start.as_ptr()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: no slice of it outlives this value.
        unsafe { sys::unmap(self.start, self.length) }
    }
}

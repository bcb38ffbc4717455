//! Fields of C structures, by offset.

use std::ptr;

/// The address of a structure that a caller has passed.
#[derive(Clone, Copy)]
pub struct Raw(usize);

impl Raw {
    /// # Safety
    ///
    /// Every field that is then read or written must be there, and be a plain number.
    pub unsafe fn new(address: usize) -> Self {
        Self(address)
    }

    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    pub fn get<T: Copy>(self, offset: usize) -> T {
        // SAFETY: the promise made to `new`.
        unsafe { ptr::with_exposed_provenance::<T>(self.0 + offset).read_unaligned() }
    }

    pub fn set<T: Copy>(self, offset: usize, value: T) {
        // SAFETY: the promise made to `new`.
        unsafe { ptr::with_exposed_provenance_mut::<T>(self.0 + offset).write_unaligned(value) }
    }

    /// The structure that a field points to.
    pub fn follow(self, offset: usize) -> Self {
        Self(self.get(offset))
    }

    /// Writes a C string.
    pub fn set_text(self, offset: usize, text: &str) {
        text.bytes()
            .chain([0])
            .enumerate()
            .for_each(|(i, byte)| self.set(offset + i, byte));
    }
}

//! Reading and writing the arguments of the program's ioctls.

use core::{ops::RangeInclusive, ptr};

use tranche_sys::{self as sys, PAGE};

/// A type for which any bits are a valid value.
///
/// # Safety
///
/// Implement it for nothing else.
pub unsafe trait Plain: Copy {}

// SAFETY: an integer.
unsafe impl Plain for u32 {}
// SAFETY: an integer.
unsafe impl Plain for u64 {}

/// Bytes that the program has handed to the driver, and that are known to be mapped.
#[derive(Clone, Copy)]
pub struct Region {
    start: usize,
    length: usize,
}

impl Region {
    /// A region, unless part of it cannot be read. The driver then gives its own error.
    ///
    /// # Safety
    ///
    /// The program must have passed these bytes in the current ioctl, and the region must not
    /// outlive that call.
    pub unsafe fn checked(start: usize, length: usize) -> Option<Self> {
        // As a rule the argument is on the caller's stack, in the very page that we are using.
        let ours = Self {
            start: ptr::from_ref(&start).addr(),
            length: 1,
        };
        // SAFETY: the caller's promise.
        unsafe { ours.checked_nearby(start, length) }
    }

    /// The same, with no need to ask about the pages that this region is in.
    ///
    /// # Safety
    ///
    /// As for [`Self::checked`].
    pub unsafe fn checked_nearby(self, start: usize, length: usize) -> Option<Self> {
        let region = Self { start, length };
        let known = self.pages()?;
        region
            .pages()?
            .all(|page| known.contains(&page) || sys::is_readable(page))
            .then_some(region)
    }

    /// A region that the driver has just filled in without complaint.
    ///
    /// # Safety
    ///
    /// As for [`Self::checked`], and the driver must have done so.
    pub unsafe fn answered(start: usize, length: usize) -> Self {
        Self { start, length }
    }

    pub fn read<T: Plain>(self, offset: usize) -> Option<T> {
        let pointer = self.pointer::<T>(offset)?;
        // SAFETY: the bytes are mapped, and any bits are a `T`.
        Some(unsafe { pointer.read_unaligned() })
    }

    pub fn write<T: Plain>(self, offset: usize, value: T) {
        if let Some(pointer) = self.pointer::<T>(offset) {
            // SAFETY: the bytes are mapped, and the program expects the driver to write them.
            unsafe { pointer.write_unaligned(value) };
        }
    }

    fn pages(self) -> Option<RangeInclusive<usize>> {
        let last_byte = self.start.checked_add(self.length.checked_sub(1)?)?;
        Some(self.start / PAGE..=last_byte / PAGE)
    }

    fn pointer<T>(self, offset: usize) -> Option<*mut T> {
        let fits = offset.checked_add(size_of::<T>())? <= self.length;
        fits.then(|| ptr::with_exposed_provenance_mut(self.start + offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_mapped_bytes_are_touched() {
        let start = sys::map_anonymous(PAGE)
            .unwrap()
            .as_ptr()
            .expose_provenance();
        // SAFETY: the test owns the page, and the other addresses are never mapped.
        let region = |start, length| unsafe { Region::checked(start, length) };
        let page = region(start, PAGE).unwrap();
        page.write(PAGE - 4, 7u32);
        assert_eq!(
            (page.read::<u32>(PAGE - 4), page.read::<u32>(PAGE - 3)),
            (Some(7), None)
        );
        for bad in [0, 8, PAGE, (1 << 47) - 4, usize::MAX - 3] {
            assert!(region(bad, 8).is_none(), "{bad:#x}");
        }
    }
}

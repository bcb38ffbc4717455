//! Reading and writing the arguments of the program's ioctls.

use core::{ops::RangeInclusive, ptr};

use tranche_ledger::sys::{self, Call, Errno, syscall};

use crate::abi;

pub const PAGE: usize = 4096;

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
        let (region, known) = (Self { start, length }, self.pages()?);
        region
            .pages()?
            .all(|page| known.contains(&page) || is_mapped(page))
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

    pub fn len(self) -> usize {
        self.length
    }

    pub fn read<T: Plain>(self, offset: usize) -> Option<T> {
        // SAFETY: the bytes are mapped, and any bits are a `T`.
        self.at(offset)
            .map(|place: *mut T| unsafe { place.read_unaligned() })
    }

    /// Answers as the driver does when the card is full.
    pub fn refuse(self, status: usize) -> sys::Result<usize> {
        self.write(status, abi::NO_MEMORY);
        Ok(0)
    }

    pub fn write<T: Plain>(self, offset: usize, value: T) {
        if let Some(place) = self.at::<T>(offset) {
            // SAFETY: the bytes are mapped, and the program expects the driver to write them.
            unsafe { place.write_unaligned(value) };
        }
    }

    fn pages(self) -> Option<RangeInclusive<usize>> {
        Some(self.start / PAGE..=self.start.checked_add(self.length.checked_sub(1)?)? / PAGE)
    }

    fn at<T>(self, offset: usize) -> Option<*mut T> {
        let fits = offset.checked_add(size_of::<T>())? <= self.length;
        fits.then(|| ptr::with_exposed_provenance_mut(self.start + offset))
    }
}

/// Has the kernel read from a page. It copies a signal mask in before it looks at the operation,
/// so an invalid operation changes nothing and tells a bad address from a good one.
pub fn is_mapped(page: usize) -> bool {
    const NO_SUCH_OPERATION: usize = usize::MAX;
    // SAFETY: the call always fails, and writes nothing.
    let result = unsafe { syscall(Call::RtSigprocmask, [NO_SUCH_OPERATION, page * PAGE, 0, 8]) };
    page != 0 && result != Err(Errno::EFAULT)
}

/// Has the kernel add zero to a page's first word, atomically.
pub fn is_writable(page: usize) -> bool {
    const FUTEX_WAKE_OP_PRIVATE: usize = 133;
    /// Add 0, and wake waiters on that word only if it is both 0xABC and waited on.
    const ADD_ZERO: usize = 1 << 28 | 0xABC;
    let mut unused = 0u32;
    let arguments = [
        sys::out(&mut unused),
        FUTEX_WAKE_OP_PRIVATE,
        0,
        0,
        page * PAGE,
        ADD_ZERO,
    ];
    // SAFETY: no value changes, and whoever waits on a futex must expect to be woken for nothing.
    unsafe { syscall(Call::Futex, arguments) }.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_probed_without_being_changed() {
        let start = sys::map(None, PAGE).unwrap().cast::<u32>();
        let page = start.as_ptr().expose_provenance() / PAGE;
        // SAFETY: the test owns the page, and only reads it once it is read-only.
        unsafe {
            start.write(7);
            assert!(is_writable(page));
            syscall(Call::Mprotect, [page * PAGE, PAGE, 1]).unwrap();
            assert!(is_mapped(page) && !is_writable(page) && start.read() == 7);
        }
    }

    #[test]
    fn only_mapped_bytes_are_touched() {
        let start = sys::map(None, PAGE).unwrap().as_ptr().expose_provenance();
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

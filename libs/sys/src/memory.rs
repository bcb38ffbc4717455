//! Mapping memory, and asking the kernel whether a page can be touched.

use core::ptr::{self, NonNull};

use crate::{
    file::Fd,
    syscall::{Errno, Result, Syscall, out_address, syscall},
};

/// The size of a page of host memory.
pub const PAGE: usize = 4096;

pub(crate) const PROT_READ: usize = 1;
pub(crate) const PROT_WRITE: usize = 2;
pub(crate) const PROT_EXEC: usize = 4;

/// Maps `length` private, writable zeroes.
pub fn map_anonymous(length: usize) -> Result<NonNull<u8>> {
    const MAP_PRIVATE: usize = 0x2;
    const MAP_ANONYMOUS: usize = 0x20;
    map(length, MAP_PRIVATE | MAP_ANONYMOUS, Fd::INVALID)
}

/// Maps the first `length` bytes of a file, writable and shared with other processes.
pub fn map_shared(file: Fd, length: usize) -> Result<NonNull<u8>> {
    const MAP_SHARED: usize = 0x1;
    map(length, MAP_SHARED, file)
}

fn map(length: usize, flags: usize, file: Fd) -> Result<NonNull<u8>> {
    let arguments = [0, length, PROT_READ | PROT_WRITE, flags, file.0, 0];
    // SAFETY: the kernel chooses an unused address, so no memory in use changes.
    let address = unsafe { syscall(Syscall::Mmap, arguments) }?;
    NonNull::new(ptr::with_exposed_provenance_mut(address)).ok_or(Errno::ENOMEM)
}

/// Removes a mapping.
///
/// # Safety
///
/// Nothing may use the mapping afterwards.
pub unsafe fn unmap(start: NonNull<u8>, length: usize) {
    // SAFETY: the caller's promise.
    let _ = unsafe { syscall(Syscall::Munmap, [start.addr().get(), length]) };
}

/// Keeps a mapping out of forked children.
///
/// # Safety
///
/// No child may use the mapping.
pub unsafe fn dont_fork(start: NonNull<u8>, length: usize) -> Result<()> {
    const MADV_DONTFORK: usize = 10;
    // SAFETY: the caller's promise.
    unsafe {
        syscall(
            Syscall::Madvise,
            [start.addr().get(), length, MADV_DONTFORK],
        )
    }
    .map(drop)
}

/// Makes a mapping read as zeroes in forked children. It needs Linux 4.14.
///
/// # Safety
///
/// Zeroes must be valid for whatever is kept there.
pub unsafe fn wipe_on_fork(start: NonNull<u8>, length: usize) -> Result<()> {
    const MADV_WIPEONFORK: usize = 18;
    // SAFETY: the caller's promise.
    unsafe {
        syscall(
            Syscall::Madvise,
            [start.addr().get(), length, MADV_WIPEONFORK],
        )
    }
    .map(drop)
}

/// Whether the page with this number can be read.
///
/// The kernel copies a signal mask in before it looks at the operation, so an invalid operation
/// changes nothing and tells a bad address from a good one.
pub fn is_readable(page: usize) -> bool {
    const NO_SUCH_OPERATION: usize = usize::MAX;
    const MASK_SIZE: usize = 8;
    let arguments = [NO_SUCH_OPERATION, page * PAGE, 0, MASK_SIZE];
    // SAFETY: the call always fails, and writes nothing.
    let result = unsafe { syscall(Syscall::RtSigprocmask, arguments) };
    page != 0 && result != Err(Errno::EFAULT)
}

/// Whether the page with this number can be written. It has the kernel add zero to the page's first
/// word, atomically.
pub fn is_writable(page: usize) -> bool {
    const FUTEX_WAKE_OP_PRIVATE: usize = 133;
    /// Add 0, and wake waiters on that word only if it is both 0xABC and waited on.
    const ADD_ZERO: usize = 1 << 28 | 0xABC;
    let mut unused = 0u32;
    let arguments = [
        out_address(&mut unused),
        FUTEX_WAKE_OP_PRIVATE,
        0,
        0,
        page * PAGE,
        ADD_ZERO,
    ];
    // SAFETY: no value changes, and whoever waits on a futex must expect to be woken for nothing.
    unsafe { syscall(Syscall::Futex, arguments) }.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_probed_without_being_changed() {
        let start = map_anonymous(PAGE).unwrap().cast::<u32>();
        let page = start.as_ptr().expose_provenance() / PAGE;
        // SAFETY: the test owns the page, and only reads it once it is read-only.
        unsafe {
            start.write(7);
            assert!(is_writable(page));
            syscall(Syscall::Mprotect, [page * PAGE, PAGE, PROT_READ]).unwrap();
            assert!(is_readable(page) && !is_writable(page) && start.read() == 7);
        }
    }
}

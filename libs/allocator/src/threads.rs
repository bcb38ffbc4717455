//! Starting the allocator's own threads inside a user's process.

use std::{io, mem, ptr, thread};

/// Starts a thread that receives none of the program's signals.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    // SAFETY: zeroes are a valid signal set, and the calls only read and write these two.
    let former_mask = unsafe {
        let mut all_signals = mem::zeroed();
        let mut former_mask = mem::zeroed();
        libc::sigfillset(&mut all_signals);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all_signals, &mut former_mask);
        former_mask
    };
    // The new thread inherits the mask.
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    // SAFETY: the set is the one that this thread had before.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &former_mask, ptr::null_mut()) };
    spawned.map(drop)
}

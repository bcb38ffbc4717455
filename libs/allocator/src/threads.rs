//! Starting the allocator's own threads inside a user's process.

use std::{ffi::c_void, io, mem, ptr, thread};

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

/// Runs `work` on this thread, and on others up to `count` in all, which have this one's name and signal
/// mask. `work` must not panic.
///
/// A thread of Rust's library takes the loader's lock as it starts. A thread of the program can hold that
/// lock while it waits for these, if a library calls CUDA as it is loaded.
pub fn run_on_several<F: Fn() + Sync>(count: usize, work: &F) {
    extern "C" fn start<F: Fn()>(work: *mut c_void) -> *mut c_void {
        // SAFETY: it is the closure below, which outlives the thread.
        (unsafe { &*work.cast::<F>() })();
        ptr::null_mut()
    }
    let argument = ptr::from_ref(work).cast_mut().cast();
    let create = |_| {
        let mut thread = 0;
        // SAFETY: the closure may be shared between threads, and each is joined below.
        let code = unsafe { libc::pthread_create(&mut thread, ptr::null(), start::<F>, argument) };
        (code == 0).then_some(thread)
    };
    let others: Vec<_> = (1..count).filter_map(create).collect();
    work();
    for thread in others {
        // SAFETY: it was started above, and nobody else joins it.
        unsafe { libc::pthread_join(thread, ptr::null_mut()) };
    }
}

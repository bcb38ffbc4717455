//! Hooks on the locks that the driver's libraries take. No other library is hooked.
//!
//! The driver holds some of them while the process is parked. A call that has not come through the gate
//! blocks there, and the process must wake for it too. NVML's calls are such, and so are those by which
//! NVIDIA's other libraries reach functions that the driver does not export.
//!
//! While the shared allocator copies its pages the driver holds none, so the hooks stop those calls.

use core::{
    ffi::{CStr, c_int, c_void},
    mem,
    sync::atomic::{
        AtomicUsize,
        Ordering::{Relaxed, SeqCst},
    },
};

use tranche_sys::loader;

use super::{gate, threads::is_programs_thread};
use crate::interpose::{find_function, is_driver_library};

const EBUSY: c_int = 16;
const EINVAL: c_int = 22;

/// Each takes a lock, and some a deadline too.
type Function = unsafe extern "C" fn(*mut c_void, usize) -> c_int;

/// The functions that wait, and then those that do not.
const NAMES: [&CStr; 9] = [
    c"pthread_rwlock_rdlock",
    c"pthread_rwlock_timedrdlock",
    c"pthread_rwlock_wrlock",
    c"pthread_rwlock_timedwrlock",
    c"pthread_mutex_lock",
    c"pthread_rwlock_tryrdlock",
    c"pthread_rwlock_trywrlock",
    c"pthread_mutex_trylock",
    c"pthread_rwlock_unlock",
];
const TRY_READ: usize = 5;
const TRY_WRITE: usize = 6;
const TRY_MUTEX: usize = 7;
const UNLOCK: usize = 8;
/// The C library's functions of those names.
static ORIGINALS: [AtomicUsize; 9] = [const { AtomicUsize::new(0) }; _];

/// Hooks the libraries that are loaded now, and says whether it could.
pub fn hook() -> bool {
    for (name, original) in NAMES.iter().zip(&ORIGINALS) {
        if original.load(SeqCst) == 0 {
            original.store(find_function(name, |_| true).unwrap_or(0), SeqCst);
        }
    }
    if ORIGINALS.iter().any(|original| original.load(SeqCst) == 0) {
        return false;
    }
    let hooks: [(&CStr, Function); 5] = [
        (NAMES[0], lock::<0, TRY_READ>),
        (NAMES[1], lock::<1, TRY_READ>),
        (NAMES[2], lock::<2, TRY_WRITE>),
        (NAMES[3], lock::<3, TRY_WRITE>),
        (NAMES[4], lock::<4, TRY_MUTEX>),
    ];
    loader::each_image(|image| {
        if is_driver_library(image) {
            image.redirect_imports(&hooks.map(|(name, hook)| (name, hook as usize)));
        }
    });
    true
}

unsafe extern "C" fn lock<const WAIT: usize, const TRY: usize>(
    lock: *mut c_void,
    deadline: usize,
) -> c_int {
    // SAFETY: the caller's own call.
    unsafe {
        if gate::is_inside() {
            forward(WAIT, lock, deadline)
        } else {
            lock_outside::<WAIT, TRY>(lock, deadline)
        }
    }
}

#[inline(never)]
unsafe fn lock_outside<const WAIT: usize, const TRY: usize>(
    lock: *mut c_void,
    deadline: usize,
) -> c_int {
    // SAFETY: the caller's own call, the same without waiting, or the undoing of it.
    let call = |index| unsafe { forward(index, lock, deadline) };
    loop {
        let result = match call(TRY) {
            // It counts even if the gate is open, as the process may be locked by the time that this blocks.
            EBUSY if is_programs_thread() => gate::blocked(|| call(WAIT)),
            EBUSY => call(WAIT),
            result => result,
        };
        // No call was under way as the copy began, so this is the first of a call's read-write locks.
        if TRY == TRY_MUTEX || result != 0 || !gate::is_copying() || !is_programs_thread() {
            return result;
        }
        call(UNLOCK);
        gate::wait_until_open();
    }
}

/// # Safety
///
/// As for the C library's function.
#[inline]
unsafe fn forward(index: usize, lock: *mut c_void, deadline: usize) -> c_int {
    let address = ORIGINALS.get(index).map_or(0, |found| found.load(Relaxed));
    // SAFETY: it is null or the address of a function, which ignores a deadline if it takes none.
    let original = unsafe { mem::transmute::<usize, Option<Function>>(address) };
    // SAFETY: the caller's promise.
    original.map_or(EINVAL, |original| unsafe { original(lock, deadline) })
}

//! Starting a thread of the guard's own.

use core::{
    ffi::{c_int, c_void},
    mem,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use tranche_sys as sys;

use crate::interpose::find_function;

type ThreadMain = extern "C" fn(*mut c_void) -> *mut c_void;
type PthreadCreate = unsafe extern "C" fn(*mut usize, usize, ThreadMain, usize) -> c_int;

/// For a thread that each process needs, a forked child too.
pub struct OncePerProcess(AtomicU32);

impl OncePerProcess {
    pub const fn new() -> Self {
        Self(AtomicU32::new(0))
    }

    pub fn is_first(&self) -> bool {
        let pid = sys::process_id();
        self.0.swap(pid, SeqCst) != pid
    }
}

/// Says whether it has started. The guard links no thread library, but the driver has loaded one.
pub fn spawn(main: ThreadMain) -> bool {
    let address = find_function(c"pthread_create", |_| true).unwrap_or(0);
    // SAFETY: it is null or the address of that function.
    let create = unsafe { mem::transmute::<usize, Option<PthreadCreate>>(address) };
    // SAFETY: there is a place for the thread's id, and it takes no attributes and no argument.
    let start = |create: PthreadCreate| unsafe { create(&mut 0, 0, main, 0) };
    create.is_some_and(|create| sys::with_signals_blocked(|| start(create)) == 0)
}

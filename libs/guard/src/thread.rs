//! Starting a thread of the guard's own.

use core::{
    ffi::{c_int, c_void},
    mem,
};

use tranche_sys::{self as sys, loader};

type ThreadMain = extern "C" fn(*mut c_void) -> *mut c_void;
type PthreadCreate = unsafe extern "C" fn(*mut usize, usize, ThreadMain, usize) -> c_int;

/// Says whether it has started. The guard links no thread library, but the driver has loaded one.
pub fn spawn(main: ThreadMain) -> bool {
    let mut address = 0;
    loader::each_image(|image| {
        if address == 0 {
            address = image.find_export(c"pthread_create").unwrap_or(0);
        }
    });
    // SAFETY: it is null or the address of that function.
    let create = unsafe { mem::transmute::<usize, Option<PthreadCreate>>(address) };
    // SAFETY: there is a place for the thread's id, and it takes no attributes and no argument.
    let start = |create: PthreadCreate| unsafe { create(&mut 0, 0, main, 0) };
    create.is_some_and(|create| sys::with_signals_blocked(|| start(create)) == 0)
}

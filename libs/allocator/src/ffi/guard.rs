//! What only the guard calls, to park a process. A pod's guard can be of another release than the
//! library that its program has loaded, so a function whose meaning changes must get a new name.

use crate::{
    cuda::{OUT_OF_MEMORY, SUCCESS, sys::CUresult},
    error::Error,
    panic_boundary::catch_ffi,
    parking,
};

/// Called while the program still runs. It says whether the other three are worth calling.
#[unsafe(no_mangle)]
extern "C" fn tranche_guard_prepare() -> bool {
    catch_ffi(|| Ok(parking::prepare())) == Ok(true)
}

/// Called once the program's work is done, and its threads can start no more.
#[unsafe(no_mangle)]
extern "C" fn tranche_guard_copy_out() {
    let _ = catch_ffi(|| {
        parking::copy_out();
        Ok(())
    });
}

/// Called before those threads go on. It gives a CUDA error code.
#[unsafe(no_mangle)]
extern "C" fn tranche_guard_copy_in() -> u32 {
    match catch_ffi(parking::copy_in) {
        Ok(()) => SUCCESS,
        Err(Error::Cuda(_, code)) => code,
        Err(Error::OutOfMemory | Error::OutOfHostMemory) => OUT_OF_MEMORY,
        Err(_) => CUresult::CUDA_ERROR_UNKNOWN as u32,
    }
}

/// Called after that, once the program runs again.
#[unsafe(no_mangle)]
extern "C" fn tranche_guard_finish() {
    parking::finish();
}

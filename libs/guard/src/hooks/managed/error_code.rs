//! Makes `cuMemAllocManaged` say that it is out of memory when the guard has refused it.
//!
//! However its `mmap` or its ioctls fail, CUDA gives another error, as a rule `CUDA_ERROR_UNKNOWN`.
//! So the guard stands between that function and its callers.

use core::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::interpose::HookTable;

const CUDA_ERROR_OUT_OF_MEMORY: u32 = 2;
const CUDA_ERROR_UNKNOWN: u32 = 999;

static HOOKS: HookTable<3> = HookTable::new([
    (c"cuMemAllocManaged", alloc_managed),
    (c"cuGetProcAddress", get_proc_address::<1>),
    (c"cuGetProcAddress_v2", get_proc_address::<2>),
]);
static REFUSALS: AtomicU32 = AtomicU32::new(0);

pub fn note_refusal() {
    REFUSALS.fetch_add(1, SeqCst);
}

pub fn install_hooks() {
    HOOKS.install();
}

unsafe extern "C" fn alloc_managed(a: usize, b: usize, c: usize, d: usize, e: usize) -> u32 {
    let refusals = REFUSALS.load(SeqCst);
    // SAFETY: the caller's own call.
    match unsafe { HOOKS.forward(0, [a, b, c, d, e]) } {
        CUDA_ERROR_UNKNOWN if REFUSALS.load(SeqCst) != refusals => CUDA_ERROR_OUT_OF_MEMORY,
        status => status,
    }
}

unsafe extern "C" fn get_proc_address<const INDEX: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> u32 {
    // SAFETY: the caller's own call.
    unsafe { HOOKS.get_proc_address(INDEX, [a, b, c, d, e]) }
}

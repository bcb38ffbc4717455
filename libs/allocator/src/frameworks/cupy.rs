//! CuPy's `CFunctionAllocator` does not check for null, so a built-in function stands before it.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
    ptr,
    sync::LazyLock,
};

use tranche_heap::ALIGNMENT;

use crate::{allocation, device, entry, holder::Holder, symbols::find};

type Object = *mut c_void;
/// `cupy_backends.cuda.stream.get_stream_ptr`
type CurrentStream = unsafe extern "C" fn(c_int) -> usize;

/// From Python's stable ABI.
struct Python {
    tuple_item: unsafe extern "C" fn(Object, isize) -> Object,
    call: unsafe extern "C" fn(Object, ...) -> Object,
    decref: unsafe extern "C" fn(Object),
}

// SAFETY: those are the functions' types.
static PYTHON: LazyLock<Option<Python>> = LazyLock::new(|| unsafe {
    Some(Python {
        tuple_item: find(libc::RTLD_DEFAULT, c"PyTuple_GetItem")?,
        call: find(libc::RTLD_DEFAULT, c"PyObject_CallFunctionObjArgs")?,
        decref: find(libc::RTLD_DEFAULT, c"Py_DecRef")?,
    })
});

thread_local! {
    /// Whether this thread's last call of [`tranche_cupy_malloc`] failed.
    static FAILED: Cell<bool> = const { Cell::new(false) };
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_cupy_malloc(
    current_stream: CurrentStream,
    size: u64,
    device: c_int,
) -> u64 {
    // SAFETY: CuPy holds the interpreter's lock, and calls for the current device.
    let stream = unsafe { current_stream(device) };
    let allocated = entry::run(|| allocation::alloc(device, size, ALIGNMENT, stream, Holder::Cupy));
    FAILED.set(allocated.is_err());
    allocated.unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn tranche_cupy_free(_: CurrentStream, address: u64, _device: c_int) {
    let _ = entry::run(|| device::free(address, None));
}

/// A `METH_O` function. It calls the first of `pair` with the size, and the second if that fails.
#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_cupy_allocator(pair: Object, size: Object) -> Object {
    let Some(Python {
        tuple_item,
        call,
        decref,
    }) = *PYTHON
    else {
        return ptr::null_mut();
    };
    let end: Object = ptr::null_mut();
    FAILED.set(false);
    // SAFETY: the interpreter's lock is held, and the package made the pair of two callables.
    unsafe {
        let memory = call(tuple_item(pair, 0), size, end);
        if memory.is_null() || !FAILED.get() {
            return memory;
        }
        decref(memory);
        call(tuple_item(pair, 1), size, end)
    }
}

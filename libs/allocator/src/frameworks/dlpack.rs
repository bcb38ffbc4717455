//! Buffers that other libraries take over by DLPack, and may let go of on any thread, at any time.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::{Arc, LazyLock},
};

use tranche_heap::ALIGNMENT;

use crate::{
    allocation, device, entry, error::Result, holder::Holder, streams::ANY, symbols::find,
};

/// `kDLCUDA`
const CUDA: i32 = 2;
/// The `DLDataType` of bytes: unsigned, 8 bits, one lane.
const BYTES: [u8; 4] = [1, 8, 1, 0];
/// A capsule has one of these names until somebody takes what is in it.
const UNVERSIONED: &CStr = c"dltensor";
const VERSIONED: &CStr = c"dltensor_versioned";

type Object = *mut c_void;

/// From Python's stable ABI.
struct Capsules {
    new: unsafe extern "C" fn(*mut c_void, *const c_char, unsafe extern "C" fn(Object)) -> Object,
    is_named: unsafe extern "C" fn(Object, *const c_char) -> c_int,
    contents: unsafe extern "C" fn(Object, *const c_char) -> *mut c_void,
}

// SAFETY: those are the functions' types.
static CAPSULES: LazyLock<Option<Capsules>> = LazyLock::new(|| unsafe {
    Some(Capsules {
        new: find(libc::RTLD_DEFAULT, c"PyCapsule_New")?,
        is_named: find(libc::RTLD_DEFAULT, c"PyCapsule_IsValid")?,
        contents: find(libc::RTLD_DEFAULT, c"PyCapsule_GetPointer")?,
    })
});

/// The package reads its first field.
#[repr(C)]
struct Buffer {
    address: u64,
    device: c_int,
    shape: i64,
    stride: i64,
}

/// `DLTensor`
#[repr(C)]
struct Tensor {
    data: u64,
    device: [i32; 2],
    dimensions: i32,
    kind: [u8; 4],
    shape: *const i64,
    strides: *const i64,
    offset: u64,
}

/// `DLManagedTensor`
#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    owner: Arc<Buffer>,
    deleter: unsafe extern "C" fn(*mut Self),
}

/// `DLManagedTensorVersioned`
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    owner: Arc<Buffer>,
    deleter: unsafe extern "C" fn(*mut Self),
    flags: u64,
    tensor: Tensor,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.address != 0 {
            let _ = entry::run(|| device::free(self.address, Some(ANY)));
        }
    }
}

unsafe extern "C" fn delete<T>(managed: *mut T) {
    // SAFETY: it was boxed below, and DLPack has this called once.
    drop(unsafe { Box::from_raw(managed) });
}

unsafe extern "C" fn delete_unless_taken(capsule: Object) {
    let Some(Capsules {
        is_named, contents, ..
    }) = *CAPSULES
    else {
        return;
    };
    // SAFETY: Python calls this with a capsule, whose name says what it holds.
    unsafe {
        if is_named(capsule, UNVERSIONED.as_ptr()) != 0 {
            delete::<Unversioned>(contents(capsule, UNVERSIONED.as_ptr()).cast());
        } else if is_named(capsule, VERSIONED.as_ptr()) != 0 {
            delete::<Versioned>(contents(capsule, VERSIONED.as_ptr()).cast());
        }
    }
}

/// Allocates a buffer, and returns the package's reference to it.
pub fn new_buffer(size: u64, device: c_int) -> Result<usize> {
    device::index(device)?;
    let address = if size == 0 {
        0
    } else {
        allocation::alloc(device, size, ALIGNMENT, ANY, Holder::Other)?
    };
    let buffer = Buffer {
        address,
        device,
        shape: size.cast_signed(),
        stride: 1,
    };
    Ok(Arc::into_raw(Arc::new(buffer)).expose_provenance())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_buffer_drop(buffer: *const Buffer) {
    // SAFETY: the package gives up, once, what `new_buffer` gave it.
    drop(unsafe { Arc::from_raw(buffer) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tranche_buffer_capsule(buffer: *const Buffer, versioned: bool) -> Object {
    let Some(Capsules { new, .. }) = *CAPSULES else {
        return std::ptr::null_mut();
    };
    // SAFETY: the package still has its own reference.
    let owner = unsafe {
        Arc::increment_strong_count(buffer);
        Arc::from_raw(buffer)
    };
    let tensor = Tensor {
        data: owner.address,
        device: [CUDA, owner.device],
        dimensions: 1,
        kind: BYTES,
        shape: &owner.shape,
        strides: &owner.stride,
        offset: 0,
    };
    let (managed, name) = if versioned {
        let managed = Versioned {
            version: [1, 0],
            owner,
            deleter: delete,
            flags: 0,
            tensor,
        };
        (Box::into_raw(Box::new(managed)).cast(), VERSIONED)
    } else {
        let managed = Unversioned {
            tensor,
            owner,
            deleter: delete,
        };
        (Box::into_raw(Box::new(managed)).cast(), UNVERSIONED)
    };
    // SAFETY: the package calls with the interpreter's lock held, and the name is static.
    unsafe { new(managed, name.as_ptr(), delete_unless_taken) }
}

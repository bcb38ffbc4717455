//! The functions for devices and contexts.
//!
//! The variable `SIMULATED_GPU_LACKS` lists device attributes, by number, that are to be 0.

use std::{
    collections::btree_map::Entry,
    env,
    ffi::{CStr, c_char, c_int},
    sync::{Mutex, atomic::Ordering::Relaxed},
};

use super::{
    memory,
    state::{
        CUDA, Cuda, INVALID_CONTEXT, INVALID_VALUE, NO_DEVICE, OPERATING_SYSTEM, OUT_OF_MEMORY,
        STACK, call, current,
    },
    work,
};
use crate::{cards::TABLE, driver::HAS_HMM, process_lock::IS_CHECKPOINTED};

const PAGEABLE_MEMORY_ACCESS: u32 = 88;

static STACK_SIZE: Mutex<u64> = Mutex::new(1024);

fn end_context(cuda: &Cuda, ordinal: u32) -> Result<(), c_int> {
    let context = ordinal as usize + 1;
    let (objects, _) = cuda
        .contexts
        .lock()
        .unwrap()
        .remove(&context)
        .ok_or(INVALID_CONTEXT)?;
    work::forget_context(context);
    objects
        .into_iter()
        .all(|handle| cuda.client.free(handle))
        .then_some(())
        .ok_or(INVALID_CONTEXT)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> c_int {
    CUDA.get_or_init(Cuda::start)
        .as_ref()
        .map_or(NO_DEVICE, |_| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: &mut u32) -> c_int {
    call(|cuda| {
        cuda.devices
            .len()
            .try_into()
            .map(|n| *count = n)
            .or(Err(INVALID_VALUE))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: &mut u32, ordinal: u32) -> c_int {
    call(|cuda| cuda.device(ordinal).map(|_| *device = ordinal))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: &mut u64, device: u32) -> c_int {
    call(|cuda| cuda.device(device).map(|(_, total)| *bytes = total))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, ordinal: u32) -> c_int {
    call(|cuda| {
        let (device, _) = cuda.device(ordinal)?;
        *context = ordinal as usize + 1;
        match cuda.contexts.lock().unwrap().entry(*context) {
            Entry::Vacant(place) => {
                _ = place.insert((cuda.new_context(device).ok_or(OUT_OF_MEMORY)?, 1))
            }
            Entry::Occupied(mut held) => held.get_mut().1 += 1,
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: u32) -> c_int {
    call(|cuda| {
        let mut contexts = cuda.contexts.lock().unwrap();
        let (_, holders) = contexts
            .get_mut(&(ordinal as usize + 1))
            .ok_or(INVALID_CONTEXT)?;
        *holders -= 1;
        let is_last = *holders == 0;
        drop(contexts);
        if is_last {
            end_context(cuda, ordinal)
        } else {
            Ok(())
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxReset_v2(ordinal: u32) -> c_int {
    call(|cuda| end_context(cuda, ordinal))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxGetState(ordinal: u32, _: usize, active: &mut c_int) -> c_int {
    call(|cuda| {
        *active = cuda
            .contexts
            .lock()
            .unwrap()
            .contains_key(&(ordinal as usize + 1))
            .into();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> c_int {
    STACK.with(|stack| {
        let mut stack = stack.borrow_mut();
        stack.pop();
        stack.push(context);
    });
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPushCurrent_v2(context: usize) -> c_int {
    STACK
        .try_with(|stack| stack.borrow_mut().push(context))
        .map_or(INVALID_CONTEXT, |()| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxPopCurrent_v2(context: &mut usize) -> c_int {
    STACK
        .with(|stack| stack.borrow_mut().pop())
        .map(|popped| *context = popped)
        .map_or(INVALID_CONTEXT, |()| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: &mut usize) -> c_int {
    *context = current();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetDevice(device: &mut u32) -> c_int {
    call(|cuda| {
        cuda.current()
            .map(|_| *device = u32::try_from(current() - 1).unwrap())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetLimit(_limit: u32, value: u64) -> c_int {
    *STACK_SIZE.lock().unwrap() = value;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetLimit(value: &mut u64, _limit: u32) -> c_int {
    *value = *STACK_SIZE.lock().unwrap();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: &mut c_int) -> c_int {
    *version = 13_000;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(value: &mut c_int, attribute: u32, _device: u32) -> c_int {
    let lacks = env::var("SIMULATED_GPU_LACKS").unwrap_or_default();
    let is_offered = attribute != PAGEABLE_MEMORY_ACCESS || HAS_HMM.load(Relaxed);
    *value = (is_offered
        && lacks
            .split(',')
            .all(|number| number.parse() != Ok(attribute)))
    .into();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetUuid(uuid: &mut [u8; 16], ordinal: u32) -> c_int {
    call(|cuda| {
        let digits = TABLE.cards[cuda.device(ordinal)?.0.card as usize].uuid[4..].replace('-', "");
        *uuid = u128::from_str_radix(&digits, 16).unwrap().to_be_bytes();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceCanAccessPeer(can: &mut c_int, device: u32, peer: u32) -> c_int {
    *can = (device != peer).into();
    0
}

/// As in the real driver, it gives the library's own functions, whatever its symbol table says.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuGetProcAddress_v2(
    name: *const c_char,
    function: &mut *const (),
) -> c_int {
    // SAFETY: the caller passes a C string.
    *function = match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"cuMemAlloc" => memory::cuMemAlloc_v2 as *const (),
        b"cuMemAllocManaged" => memory::cuMemAllocManaged as *const (),
        _ => return INVALID_VALUE,
    };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> c_int {
    if IS_CHECKPOINTED.load(Relaxed) {
        return OPERATING_SYSTEM;
    }
    call(|cuda| {
        cuda.current()
            .map(|(device, size)| (*free, *total) = (cuda.client.sizes(device).free, size))
    })
}

//! Lets CUDA's own IPC functions share our blocks.

use super::call::{Call, driver_code};
use crate::{
    cuda::{self, Context},
    device,
    error::Error,
    ipc::{self, Extent, RawHandle},
};

/// The arguments that x86-64 passes in registers. A handle that is passed by value follows them.
const REGISTER_WORDS: usize = 6;

pub fn get_handle(call: &Call) -> u32 {
    if cuda::is_own_call() {
        return call.forward();
    }
    // SAFETY: the first argument is the place for the handle.
    let Some(out) = (unsafe { call.output::<RawHandle>(0) }) else {
        return call.forward();
    };
    // As in CUDA, any address in a block gives the handle of the whole.
    let address = call.arguments[1] as u64;
    let start = device::block_around(address).map_or(address, |block| block.start);
    match ipc::export(start, Extent::Block) {
        Err(Error::NotABlock(_)) => call.forward(),
        exported => driver_code(exported.map(|(handle, _)| *out = handle)),
    }
}

pub fn open_handle(call: &Call) -> u32 {
    let mut handle: RawHandle = [0; 64];
    let (words, _) = handle.as_chunks_mut();
    for (word, argument) in words.iter_mut().zip(&call.arguments[REGISTER_WORDS..]) {
        *word = argument.to_ne_bytes();
    }
    // SAFETY: the first argument is the place for the address.
    let out = unsafe { call.output::<u64>(0) };
    if let Some(context) = Context::current()
        && let Some(out) = out
        && ipc::is_ours(&handle)
    {
        let opened = context
            .device()
            .and_then(|device| ipc::open(&handle, device));
        return driver_code(opened.map(|address| *out = address));
    }
    call.forward()
}

pub fn close_handle(call: &Call) -> u32 {
    if cuda::is_own_call() {
        return call.forward();
    }
    match ipc::close(call.arguments[0] as u64) {
        Err(Error::NotABlock(_)) => call.forward(),
        closed => driver_code(closed),
    }
}

//! Changing PyTorch's native allocator in place.

use super::{
    cache::{self, RUNTIME, Runtime},
    direct,
    library::Library,
    state::LIBRARY,
};
use crate::{
    device,
    error::{Result, Status},
    symbols::{file_at, find, loaded_library},
};

/// Call this once PyTorch is loaded, and before it has used a GPU. If it fails, nothing has changed.
pub fn install() -> Result<()> {
    let lacks = |what: &str| {
        Status::Unsupported.with_message(format_args!("this build of PyTorch lacks {what}"))
    };
    let torch_cuda =
        loaded_library(c"libtorch_cuda.so").ok_or_else(|| lacks("libtorch_cuda.so"))?;
    if let Some(path) = other_hook_of_cuda_malloc() {
        return Err(Status::Unsupported.with_message(format_args!(
            "{path} replaces cudaMalloc, and would miss what came from Tranche"
        )));
    }
    let library = Library::find(torch_cuda).map_err(|what| lacks(&what))?;
    // SAFETY: those are the functions' types.
    let runtime = unsafe { find(torch_cuda, c"cudaGetDevice").zip(find(torch_cuda, c"cudaFree")) };
    let (get_device, free) = runtime.ok_or_else(|| lacks("a shared CUDA runtime"))?;
    if RUNTIME.set(Runtime { get_device, free }).is_ok() {
        let redirections = [
            (c"cudaMalloc", cache::alloc_segment as *const () as usize),
            (c"cudaFree", cache::free_segment as *const () as usize),
        ];
        tranche_sys::loader::each_image(|image| {
            if image.name().ends_with(b"/libc10_cuda.so") {
                image.redirect_imports(&redirections);
            }
        });
        device::set_out_of_memory_callback(cache::flush);
        LIBRARY.get_or_init(|| library).subclass(&direct::METHODS);
    }
    Ok(())
}

/// The library that has `cudaMalloc` ahead of CUDA's runtime, as SGLang's memory saver does.
fn other_hook_of_cuda_malloc() -> Option<String> {
    // SAFETY: only its address is used.
    let address = unsafe { find::<usize>(libc::RTLD_DEFAULT, c"cudaMalloc") }?;
    file_at(address).filter(|name| !name.contains("libcudart"))
}

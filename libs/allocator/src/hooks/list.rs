//! Which of the driver's functions are hooked, and by which handler.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{
    call::{Call, dispatch},
    contexts, ipc, pointers, proxy_pool, retry, streams,
    table::{Hook, get_proc_address},
    xla,
};

/// Makes a hook for each name, with an entry point of its own.
macro_rules! hooks {
    ($($handler:path: $($name:literal)*;)*) => {
        vec![$($({
            static REAL: AtomicUsize = AtomicUsize::new(0);
            extern "C" fn entry(
                a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, g: usize,
                h: usize, i: usize, j: usize, k: usize, l: usize, m: usize, n: usize,
            ) -> u32 {
                let arguments = [a, b, c, d, e, f, g, h, i, j, k, l, m, n];
                dispatch(&Call { function: REAL.load(Relaxed), arguments }, $handler)
            }
            Hook { name: $name, real: &REAL, entry: entry as *const () as usize }
        },)*)*]
    };
}

pub fn all_hooks() -> Vec<Hook> {
    let mut hooks = hooks! {
        get_proc_address: c"cuGetProcAddress" c"cuGetProcAddress_v2";
        streams::create: c"cuStreamCreate" c"cuStreamCreateWithPriority";
        streams::destroy: c"cuStreamDestroy" c"cuStreamDestroy_v2";
        streams::begin_capture:
            c"cuStreamBeginCapture" c"cuStreamBeginCapture_v2" c"cuStreamBeginCaptureToGraph";
        streams::begin_capture_per_thread: c"cuStreamBeginCapture_ptsz"
            c"cuStreamBeginCapture_v2_ptsz" c"cuStreamBeginCaptureToGraph_ptsz";
        streams::end_capture: c"cuStreamEndCapture";
        streams::end_capture_per_thread: c"cuStreamEndCapture_ptsz";
        contexts::create: c"cuCtxCreate_v2" c"cuCtxCreate_v3" c"cuCtxCreate_v4";
        contexts::retain_primary: c"cuDevicePrimaryCtxRetain";
        contexts::destroy: c"cuCtxDestroy" c"cuCtxDestroy_v2";
        contexts::reset_primary: c"cuDevicePrimaryCtxReset" c"cuDevicePrimaryCtxReset_v2";
        contexts::release_primary: c"cuDevicePrimaryCtxRelease" c"cuDevicePrimaryCtxRelease_v2";
        contexts::enable_peer_access: c"cuCtxEnablePeerAccess";
        proxy_pool::alloc: c"cuMemAllocFromPoolAsync";
        proxy_pool::alloc_per_thread: c"cuMemAllocFromPoolAsync_ptsz";
        proxy_pool::free: c"cuMemFreeAsync";
        proxy_pool::free_per_thread: c"cuMemFreeAsync_ptsz";
        proxy_pool::free_synchronously: c"cuMemFree_v2";
        proxy_pool::set_access: c"cuMemPoolSetAccess";
        ipc::get_handle: c"cuIpcGetMemHandle";
        ipc::open_handle: c"cuIpcOpenMemHandle" c"cuIpcOpenMemHandle_v2";
        ipc::close_handle: c"cuIpcCloseMemHandle";
        pointers::address_range: c"cuMemGetAddressRange_v2";
        pointers::attribute: c"cuPointerGetAttribute";
        pointers::attributes: c"cuPointerGetAttributes";
        pointers::set_attribute: c"cuPointerSetAttribute";
        pointers::retain_page: c"cuMemRetainAllocationHandle";
        retry::managed: c"cuMemAllocManaged";
        retry::page: c"cuMemCreate";
        // Code is loaded, and its local memory taken, by whichever of these first needs it.
        retry::after_trimming: c"cuMemAlloc_v2" c"cuMemAllocPitch_v2" c"cuMemAllocAsync" c"cuMemAllocAsync_ptsz"
            c"cuArrayCreate_v2" c"cuArray3DCreate_v2" c"cuMipmappedArrayCreate" c"cuCtxSetLimit"
            c"cuModuleLoad" c"cuModuleLoadData" c"cuModuleLoadDataEx" c"cuModuleLoadFatBinary"
            c"cuModuleGetFunction" c"cuModuleGetGlobal_v2" c"cuLibraryLoadData"
            c"cuLibraryLoadFromFile" c"cuLibraryGetModule" c"cuLibraryGetGlobal"
            c"cuKernelGetFunction" c"cuKernelGetAttribute" c"cuKernelSetAttribute" c"cuFuncLoad"
            c"cuFuncGetAttribute" c"cuFuncSetAttribute" c"cuLaunchKernel" c"cuLaunchKernel_ptsz"
            c"cuLaunchKernelEx" c"cuLaunchKernelEx_ptsz" c"cuLaunchCooperativeKernel"
            c"cuLaunchCooperativeKernel_ptsz" c"cuGraphInstantiate_v2"
            c"cuGraphInstantiateWithFlags" c"cuGraphInstantiateWithParams"
            c"cuGraphInstantiateWithParams_ptsz" c"cuGraphUpload" c"cuGraphUpload_ptsz"
            c"cuGraphLaunch" c"cuGraphLaunch_ptsz";
    };
    hooks.push(xla::default_pool_hook());
    hooks
}

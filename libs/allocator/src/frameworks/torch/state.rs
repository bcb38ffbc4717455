//! What is known of the process's PyTorch.

use std::sync::{
    OnceLock,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;

use super::library::{Library, MempoolId};

pub static LIBRARY: OnceLock<Library> = OnceLock::new();
/// Whether ordinary tensors skip PyTorch's cache.
pub static DIRECT: AtomicBool = AtomicBool::new(false);

/// PyTorch's private pools that are being allocated to, for graphs or by `MemPool`, with their devices.
static PRIVATE_POOLS: Mutex<Vec<(i8, MempoolId)>> = Mutex::new(Vec::new());
/// Their number, which is read on every allocation.
static PRIVATE_POOL_COUNT: AtomicUsize = AtomicUsize::new(0);

#[inline]
pub fn is_private_pool_active() -> bool {
    PRIVATE_POOL_COUNT.load(Relaxed) != 0
}

pub fn add_private_pool(device: i8, id: MempoolId) {
    let mut pools = PRIVATE_POOLS.lock();
    pools.push((device, id));
    PRIVATE_POOL_COUNT.store(pools.len(), Relaxed);
}

pub fn remove_private_pool(device: i8, id: MempoolId) {
    let mut pools = PRIVATE_POOLS.lock();
    pools.retain(|pool| *pool != (device, id));
    PRIVATE_POOL_COUNT.store(pools.len(), Relaxed);
}

/// Turns the direct path on or off.
#[unsafe(no_mangle)]
extern "C" fn tranche_torch_direct(wanted: bool) {
    DIRECT.store(wanted, Relaxed);
}

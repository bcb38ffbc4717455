//! Where a device's blocks come from. Each module uses only those listed before it.

mod interface;

mod driver;
mod vmm;

mod backend;

pub use self::{
    backend::Backend,
    interface::{AllocRequest, BackendControl, LastFence},
    vmm::{FastPath, VmmBackend, check_address_limit},
};

//! One device's backend, of whichever kind.

use std::ffi::c_int;

use tranche_heap::Label;

use super::{
    driver::DriverBackend,
    interface::{AllocRequest, BackendControl},
    vmm::{VmmBackend, check_address_limit},
};
use crate::{
    config::BackendKind,
    cuda::{self, Context},
    error::{Result, Status, warn},
};

#[expect(
    clippy::large_enum_variant,
    reason = "a device has one, and the fast path is in the larger"
)]
pub enum Backend {
    Vmm(VmmBackend),
    Driver(DriverBackend),
}

impl Backend {
    /// Starts a backend of this kind, or else of the next kind that the device supports.
    pub fn start(
        device: c_int,
        context: Context,
        mut kind: BackendKind,
    ) -> Result<(Self, BackendKind)> {
        // A CUDA pool also reserves more addresses than it has memory.
        if kind == BackendKind::Virtual
            && let Err(error) = check_address_limit()
        {
            warn(format_args!(
                "GPU {device} uses the backend plain, not {kind}: {error}"
            ));
            kind = BackendKind::Plain;
        }
        loop {
            let started = match kind {
                BackendKind::Virtual => VmmBackend::start(device, context).map(Self::Vmm),
                _ => DriverBackend::start(device, context, kind).map(Self::Driver),
            };
            let error = match started {
                Ok(backend) => return Ok((backend, kind)),
                Err(error) => error,
            };
            let (Status::Unsupported, Some(fallback)) = (error.status(), kind.fallback()) else {
                return Err(error);
            };
            warn(format_args!(
                "GPU {device} uses the backend {fallback}, not {kind}: {}",
                cuda::describe(error)
            ));
            kind = fallback;
        }
    }

    #[inline]
    pub fn alloc(&mut self, request: AllocRequest) -> Result<u64> {
        match self {
            Self::Vmm(backend) => backend.alloc(request),
            Self::Driver(backend) => backend.alloc(request),
        }
    }

    /// Frees a block on a stream, or else on the one that it was allocated for. Returns its size
    /// and its label.
    #[inline]
    pub fn free(&mut self, address: u64, stream: Option<usize>) -> Result<(u64, Label)> {
        match self {
            Self::Vmm(backend) => backend.free(address, stream),
            Self::Driver(backend) => backend.free(address, stream),
        }
    }

    pub fn control(&mut self) -> &mut dyn BackendControl {
        match self {
            Self::Vmm(backend) => backend,
            Self::Driver(backend) => backend,
        }
    }
}

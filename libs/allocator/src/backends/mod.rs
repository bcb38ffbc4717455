//! Where a device's blocks come from.

mod driver;
mod vmm;

use std::{ffi::c_int, fmt};

pub use self::{
    driver::DriverBackend,
    vmm::{FastPath, VmmBackend},
};
use crate::{
    cuda::Context,
    error::{Result, Status, warn},
    pool::Patience,
    usage::Usage,
};

/// `enum tranche_backend`, in the order of falling back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BackendKind {
    #[default]
    Virtual,
    DefaultPool,
    CurrentPool,
    NewPool,
    GivenPool(usize),
    Plain,
}

impl BackendKind {
    /// In the order of their numbers in the C ABI.
    pub fn all(pool: usize) -> [Self; 6] {
        use BackendKind::*;
        [
            Virtual,
            DefaultPool,
            CurrentPool,
            NewPool,
            GivenPool(pool),
            Plain,
        ]
    }

    pub fn number(self) -> u64 {
        let pool = if let Self::GivenPool(pool) = self {
            pool
        } else {
            0
        };
        Self::all(pool)
            .iter()
            .take_while(|choice| **choice != self)
            .count() as u64
    }

    /// A pool of the user's is never chosen in their stead.
    fn fallback(self) -> Option<Self> {
        match self {
            Self::Virtual => Some(Self::NewPool),
            Self::Plain => None,
            _ => Some(Self::Plain),
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Virtual => "virtual",
            Self::DefaultPool => "default-pool",
            Self::CurrentPool => "current-pool",
            Self::NewPool => "new-pool",
            Self::GivenPool(_) => "given-pool",
            Self::Plain => "plain",
        })
    }
}

/// A block that is wanted. Its size and alignment are multiples of 256.
#[derive(Clone, Copy)]
pub struct AllocRequest {
    pub size: u64,
    pub alignment: u64,
    pub stream: usize,
    /// Whether other processes may be asked for their idle memory.
    pub insist: bool,
    /// Whether it is to be one of its stream's shelf. Its size is then a shelf's.
    pub shelved: bool,
}

/// What every backend does, beside taking and freeing.
pub trait BackendControl {
    fn usage(&mut self) -> &mut Usage;
    /// Keeps a block, once it is freed, from reuse until another stream has caught up too.
    fn record_use(&mut self, address: u64, stream: usize) -> Result<()>;
    /// Whether a live block was taken for one stream, and not for any.
    fn is_for_one_stream(&self, address: u64) -> Result<bool>;
    /// Gives back idle memory. Says whether more will be idle once some work is done.
    fn shrink(&mut self, patience: Patience) -> Result<bool>;
    fn defragment(&mut self) -> Result<()>;
    fn admit_peer(&mut self, peer: c_int) -> Result<()>;
    /// Called before a capture begins, while none is under way.
    fn before_capture(&mut self) {}
    /// A watched handle will soon mean another stream, or none. It may be `usable` until then.
    fn forget_stream(&mut self, stream: usize, usable: bool);
    /// A context is about to be destroyed, and its work is done.
    fn forget_context(&mut self, context: Context);
}

#[expect(
    clippy::large_enum_variant,
    reason = "a device has one, and the fast path is in the larger"
)]
pub enum Backend {
    Vmm(VmmBackend),
    Driver(DriverBackend),
}

impl Backend {
    /// Starts the chosen backend, or else the next that the device supports.
    pub fn start(
        device: c_int,
        context: Context,
        mut choice: BackendKind,
    ) -> Result<(Self, BackendKind)> {
        loop {
            let started = match choice {
                BackendKind::Virtual => VmmBackend::start(device, context).map(Self::Vmm),
                _ => DriverBackend::start(device, context, choice).map(Self::Driver),
            };
            match (started, choice.fallback()) {
                (Err(error), Some(next)) if error.status() == Status::Unsupported => {
                    warn(format_args!(
                        "GPU {device} uses the backend {next}, not {choice}: {error}"
                    ));
                    choice = next;
                }
                (started, _) => return started.map(|backend| (backend, choice)),
            }
        }
    }

    #[inline]
    pub fn alloc(&mut self, want: AllocRequest) -> Result<u64> {
        match self {
            Self::Vmm(paged) => paged.alloc(want),
            Self::Driver(direct) => direct.alloc(want),
        }
    }

    /// Frees a block on a stream, or else on the one that took it. Gives its size.
    #[inline]
    pub fn free(&mut self, address: u64, stream: Option<usize>) -> Result<u64> {
        match self {
            Self::Vmm(paged) => paged.free(address, stream),
            Self::Driver(direct) => direct.free(address, stream),
        }
    }

    pub fn control(&mut self) -> &mut dyn BackendControl {
        match self {
            Self::Vmm(paged) => paged,
            Self::Driver(direct) => direct,
        }
    }
}

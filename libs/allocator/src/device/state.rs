//! One device that has started.

use std::{ffi::c_int, hint, ops::Range, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tranche_core::Bytes;
use tranche_heap::Timeout;

use crate::{
    backends::{Backend, BackendControl, FastPath},
    config::{BackendKind, DeviceConfig},
    cuda::Context,
    error::Result,
    limits,
};

/// No card is this large, and sums of such sizes cannot overflow.
pub const MAX_SIZE: u64 = 1 << 48;

/// A device's configured limit and headroom, in bytes.
pub struct Bounds {
    pub limit: u64,
    pub headroom: u64,
}

impl Bounds {
    pub fn resolve(ordinal: c_int, config: &DeviceConfig) -> Result<Self> {
        let capacity = Bytes(limits::capacity(ordinal)?);
        let limit = config.limit.map_or(u64::MAX, |share| share.of(capacity).0);
        let headroom = config.headroom.map_or(0, |share| share.of(capacity).0);
        Ok(Self {
            limit,
            headroom: headroom.min(MAX_SIZE),
        })
    }
}

pub struct Device {
    pub ordinal: c_int,
    /// The kind that it has after any falling back.
    pub backend_kind: BackendKind,
    /// Its primary context.
    pub context: Context,
    /// Where its blocks can lie.
    pub(super) addresses: Range<u64>,
    pub(super) fast_path: Option<FastPath>,
    backend: Mutex<Backend>,
}

impl Device {
    /// `context` must be the device's primary context, and must have been entered.
    pub(super) fn new(ordinal: c_int, context: Context, config: &DeviceConfig) -> Result<Self> {
        let (backend, backend_kind) = Backend::start(ordinal, context, config.backend)?;
        let (addresses, fast_path) = match &backend {
            Backend::Vmm(vmm) => (vmm.addresses(), Some(vmm.fast_path())),
            Backend::Driver(_) => (0..u64::MAX, None),
        };
        let device = Self {
            ordinal,
            backend_kind,
            context,
            addresses,
            fast_path,
            backend: Mutex::new(backend),
        };
        device.apply(config)?;
        Ok(device)
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Backend> {
        self.backend
            .try_lock()
            .unwrap_or_else(|| self.lock_contended())
    }

    pub(super) fn try_lock_for(&self, timeout: Duration) -> Option<MutexGuard<'_, Backend>> {
        self.backend.try_lock_for(timeout)
    }

    /// Spins with exponential backoff before it sleeps. The lock is held for so short a time that
    /// waking a thread would cost far more, and staying away lets the holder make many calls while
    /// the heap is in its processor's cache.
    #[cold]
    fn lock_contended(&self) -> MutexGuard<'_, Backend> {
        const ATTEMPTS: u32 = 12;
        const FIRST_SPINS: u32 = 64;
        const MAX_DOUBLINGS: u32 = 5;
        for attempt in 0..ATTEMPTS {
            for _ in 0..FIRST_SPINS << attempt.min(MAX_DOUBLINGS) {
                hint::spin_loop();
            }
            if let Some(backend) = self.backend.try_lock() {
                return backend;
            }
        }
        self.backend.lock()
    }

    /// Runs a step on the locked backend.
    pub fn control<T>(&self, step: impl FnOnce(&mut dyn BackendControl) -> T) -> T {
        step(self.lock().control())
    }

    /// Waits for streams to finish with what they have freed, and gives back all idle memory.
    pub fn trim(&self) -> Result<()> {
        self.control(|backend| backend.trim(Timeout::Never))?;
        Ok(())
    }

    pub fn reset_peaks(&self) {
        self.control(|backend| backend.usage().reset_peaks());
    }

    pub(super) fn apply(&self, config: &DeviceConfig) -> Result<()> {
        let Bounds { limit, headroom } = Bounds::resolve(self.ordinal, config)?;
        self.control(|backend| {
            for peer in &config.peers {
                backend.enable_peer_access(*peer)?;
            }
            let usage = backend.usage();
            let is_tighter =
                (limit < usage.limit && limit < usage.held) || headroom > usage.headroom;
            usage.limit = limit;
            usage.headroom = headroom;
            if is_tighter {
                backend.trim(Timeout::Never)?;
            }
            Ok(())
        })
    }
}

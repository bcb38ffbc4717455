//! One device that has started.

use std::{
    ffi::c_int,
    hint,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use spin::mutex::{SpinMutex, SpinMutexGuard};
use tranche_core::{Bytes, Share};
use tranche_heap::{MAX_HOLDERS, Timeout};

use crate::{
    backends::{Backend, BackendControl, FastPath, VmmBackend},
    config::{BackendKind, DeviceConfig},
    cuda::{Context, vmm::Reservation},
    error::{Result, warn},
    limits,
};

/// No card is this large, and sums of such sizes cannot overflow.
pub const MAX_SIZE: u64 = 1 << 48;

/// A device's configured limit and headroom, in bytes.
pub struct Bounds {
    pub limit: u64,
    pub headroom: u64,
    pub limit_by_holder: [u64; MAX_HOLDERS],
}

impl Bounds {
    pub fn resolve(ordinal: c_int, config: &DeviceConfig) -> Result<Self> {
        let capacity = Bytes(limits::capacity(ordinal)?);
        let in_bytes = |limit: Option<Share>| limit.map_or(u64::MAX, |share| share.of(capacity).0);
        let headroom = config.headroom.map_or(0, |share| share.of(capacity).0);
        Ok(Self {
            limit: in_bytes(config.limit),
            limit_by_holder: config.holder_limits.map(in_bytes),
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
    /// The pages of its heap, if it has one.
    pub reservation: Option<Arc<Reservation>>,
    /// Where its blocks can lie.
    pub(super) addresses: Range<u64>,
    /// Where those that belong to a stream's cache can lie.
    pub(super) cacheable: Range<u64>,
    pub(super) fast_path: Option<FastPath>,
    /// Nobody is woken when it is unlocked, which is therefore a plain store.
    backend: SpinMutex<Backend>,
}

impl Device {
    /// `context` must be the device's primary context, and must have been entered.
    pub(super) fn new(ordinal: c_int, context: Context, config: &DeviceConfig) -> Result<Self> {
        let (backend, backend_kind) = Backend::start(ordinal, context, config.backend)?;
        let vmm = match &backend {
            Backend::Vmm(vmm) => Some(vmm),
            Backend::Driver(_) => None,
        };
        let device = Self {
            ordinal,
            backend_kind,
            context,
            reservation: vmm.map(VmmBackend::reservation),
            addresses: vmm.map_or(0..u64::MAX, VmmBackend::addresses),
            cacheable: vmm.map_or(0..0, VmmBackend::fine_addresses),
            fast_path: vmm.map(VmmBackend::fast_path),
            backend: SpinMutex::new(backend),
        };
        device.apply(config)?;
        Ok(device)
    }

    #[inline]
    pub fn lock(&self) -> SpinMutexGuard<'_, Backend> {
        loop {
            let first_try = self.backend.try_lock();
            if let Some(backend) = first_try.or_else(|| self.try_lock_for(Duration::MAX)) {
                return backend;
            }
        }
    }

    /// Spins with exponential backoff before it sleeps. The lock is usually held for so short a time
    /// that sleeping would cost far more, and staying away lets the holder make many calls while the
    /// heap is in its processor's cache.
    #[cold]
    pub(super) fn try_lock_for(&self, timeout: Duration) -> Option<SpinMutexGuard<'_, Backend>> {
        const SPINNING_ATTEMPTS: u32 = 12;
        const FIRST_SPINS: u32 = 64;
        const MAX_DOUBLINGS: u32 = 5;
        const SLEEP: Duration = Duration::from_micros(100);
        let start = Instant::now();
        let mut attempt = 0;
        loop {
            if let Some(backend) = self.backend.try_lock() {
                return Some(backend);
            }
            if attempt < SPINNING_ATTEMPTS {
                (0..FIRST_SPINS << attempt.min(MAX_DOUBLINGS)).for_each(|_| hint::spin_loop());
                attempt += 1;
            } else if start.elapsed() < timeout {
                thread::sleep(SLEEP);
            } else {
                return None;
            }
        }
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

    /// Says so, once for each, when a chosen limit is above the pod's or the card's.
    fn warn_if_beyond_reach(&self, limit: u64) -> Result<()> {
        static LAST_WARNED_OF: AtomicU64 = AtomicU64::new(0);
        let capacity = limits::capacity(self.ordinal)?;
        if (capacity + 1..u64::MAX).contains(&limit) && LAST_WARNED_OF.swap(limit, Relaxed) != limit
        {
            warn(format_args!(
                "the allocator's limit of {} has no effect, because this process can have only {} \
                 of GPU {}",
                Bytes(limit),
                Bytes(capacity),
                self.ordinal
            ));
        }
        Ok(())
    }

    pub(super) fn apply(&self, config: &DeviceConfig) -> Result<()> {
        let Bounds {
            limit,
            headroom,
            limit_by_holder,
        } = Bounds::resolve(self.ordinal, config)?;
        self.warn_if_beyond_reach(limit)?;
        self.control(|backend| {
            for peer in &config.peers {
                backend.enable_peer_access(*peer)?;
            }
            let usage = backend.usage();
            let is_tighter =
                (limit < usage.limit && limit < usage.held) || headroom > usage.headroom;
            usage.limit = limit;
            usage.headroom = headroom;
            usage.limit_by_holder = limit_by_holder;
            if is_tighter {
                backend.trim(Timeout::Never)?;
            }
            Ok(())
        })
    }
}

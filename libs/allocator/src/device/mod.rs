//! One pool for each device, started at its first use and kept to its settings.

mod blocks;
mod trim;

use std::{
    ffi::c_int,
    hint,
    ops::Range,
    sync::{
        OnceLock,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

use parking_lot::{Mutex, MutexGuard};
use tranche_core::Bytes;

pub use self::{
    blocks::{alloc, alloc_quickly, free, free_quickly, with_block},
    trim::{lend, shrink_all},
};
use crate::{
    backends::{Backend, BackendControl, BackendKind, FastPath},
    config::{self, DeviceConfig, MAX_DEVICES},
    cuda::{self, Context, get},
    error::{Result, Status},
    pod,
    pool::Patience,
    usage::Usage,
};

/// No card is this large, and sums of such sizes cannot overflow.
const LARGEST: u64 = 1 << 48;

pub struct Device {
    pub ordinal: c_int,
    pub choice: BackendKind,
    pub context: Context,
    /// Where its blocks can lie.
    addresses: Range<u64>,
    shortcut: Option<FastPath>,
    backend: Mutex<Backend>,
}

static DEVICES: [OnceLock<Box<Device>>; MAX_DEVICES] = [const { OnceLock::new() }; MAX_DEVICES];
/// A bit for each that has started.
static STARTED: AtomicU64 = AtomicU64::new(0);
/// Held while a device starts, or its settings change.
static STARTING: Mutex<()> = Mutex::new(());

#[inline]
pub fn started() -> impl Iterator<Item = &'static Device> {
    let rest = |bits: &u64| Some(bits & (bits - 1)).filter(|rest| *rest != 0);
    let sets = std::iter::successors(Some(STARTED.load(Acquire)).filter(|bits| *bits != 0), rest);
    sets.filter_map(|bits| Some(&**DEVICES.get(bits.trailing_zeros() as usize)?.get()?))
}

#[inline]
pub fn if_started(ordinal: c_int) -> Option<&'static Device> {
    Some(DEVICES.get(usize::try_from(ordinal).ok()?)?.get()?)
}

/// Starts CUDA, and checks that it has this device.
pub fn index(ordinal: c_int) -> Result<usize> {
    let count = cuda::start()?.min(MAX_DEVICES);
    usize::try_from(ordinal)
        .ok()
        .filter(|index| *index < count)
        .ok_or_else(|| {
            Status::Invalid.because(format_args!(
                "there is no GPU {ordinal}; CUDA shows {count}"
            ))
        })
}

/// Changes the settings of some devices, and applies them to those that have started.
pub fn configure(
    indices: Range<usize>,
    change: impl Fn(&mut DeviceConfig, Option<&Device>) -> Result<()>,
) -> Result<()> {
    let _starting = STARTING.lock();
    indices.into_iter().try_for_each(|index| {
        let device = DEVICES[index].get().map(Box::as_ref);
        let mut settings = config::all()?.devices[index].clone();
        change(&mut settings, device)?;
        device.map_or(Ok(()), |device| device.apply(&settings))?;
        config::all()?.devices[index] = settings;
        Ok(())
    })
}

/// Lets `peer` use the blocks of `device`.
pub fn admit_peer(device: c_int, peer: c_int) -> Result<()> {
    let (index, _) = (index(device)?, index(peer)?);
    // SAFETY: it takes only a place for its result.
    if device != peer && unsafe { get!(cuDeviceCanAccessPeer(peer, device)) }? == 0 {
        return Err(
            Status::Unsupported.because(format_args!("GPU {peer} cannot reach GPU {device}"))
        );
    }
    configure(index..index + 1, |settings, _| {
        if device != peer && !settings.peers.contains(&peer) {
            settings.peers.push(peer);
        }
        Ok(())
    })
}

/// What a device's pool holds, and its own bounds. It does not start one.
pub fn usage(ordinal: c_int) -> Result<Usage> {
    let index = index(ordinal)?;
    let mut usage = Usage::default();
    match if_started(ordinal) {
        Some(device) => device.control(|backend| {
            usage = *backend.usage();
            usage.live -= device.shortcut.as_ref().map_or(0, FastPath::idle_bytes);
        }),
        None => {
            let settings = config::all()?.devices[index].clone();
            (usage.limit, usage.headroom) = bounds(ordinal, &settings)?;
        }
    }
    Ok(usage)
}

/// The same with the lowest of all its limits, which takes reading the pod's.
pub fn usage_in_pod(ordinal: c_int) -> Result<Usage> {
    let mut usage = usage(ordinal)?;
    usage.limit = usage.limit.min(whole(ordinal)?);
    Ok(usage)
}

/// The pod's limit on a device, or else its size.
fn whole(ordinal: c_int) -> Result<u64> {
    // SAFETY: these take only places for their results.
    let (card, total) = unsafe {
        (
            get!(cuDeviceGetUuid(ordinal))?,
            get!(cuDeviceTotalMem_v2(ordinal))?,
        )
    };
    Ok(pod::limit(card.bytes.map(i8::cast_unsigned)).unwrap_or(total as u64))
}

/// The limit and the headroom in bytes.
fn bounds(ordinal: c_int, settings: &DeviceConfig) -> Result<(u64, u64)> {
    let whole = Bytes(whole(ordinal)?);
    let [limit, headroom] = [settings.limit, settings.headroom].map(|it| Some(it?.of(whole).0));
    Ok((
        limit.unwrap_or(u64::MAX),
        headroom.unwrap_or(0).min(LARGEST),
    ))
}

#[cold]
fn start(ordinal: c_int) -> Result<&'static Device> {
    let index = index(ordinal)?;
    // Before the lock, because the hooks may make room for it.
    let context = Context::primary(ordinal)?;
    let _starting = STARTING.lock();
    if let Some(device) = DEVICES[index].get() {
        return Ok(device);
    }
    let settings = config::all()?.devices[index].clone();
    let _entered = context.enter()?;
    let (backend, choice) = Backend::start(ordinal, context, settings.backend)?;
    let (addresses, shortcut) = match &backend {
        Backend::Vmm(paged) => (paged.addresses(), Some(paged.shortcut())),
        Backend::Driver(_) => (0..u64::MAX, None),
    };
    let device = Device {
        ordinal,
        choice,
        context,
        addresses,
        shortcut,
        backend: backend.into(),
    };
    device.apply(&settings)?;
    let device = DEVICES[index].get_or_init(|| device.into());
    STARTED.fetch_or(1 << index, Release);
    pod::start_lending();
    Ok(device)
}

impl Device {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, Backend> {
        self.backend
            .try_lock()
            .unwrap_or_else(|| self.lock_contended())
    }

    /// The lock is held for so short a time that waking a thread would cost far more. Staying away
    /// for longer and longer lets the holder make many calls while the books are in its cache.
    #[cold]
    fn lock_contended(&self) -> MutexGuard<'_, Backend> {
        let attempt = |doublings: u32| {
            (0..64 << doublings.min(5)).for_each(|_| hint::spin_loop());
            self.backend.try_lock()
        };
        (0..12)
            .find_map(attempt)
            .unwrap_or_else(|| self.backend.lock())
    }

    pub fn control<T>(&self, step: impl FnOnce(&mut dyn BackendControl) -> T) -> T {
        step(self.lock().control())
    }

    pub fn shrink(&self) -> Result<()> {
        self.control(|it| it.shrink(Patience::Endless)).map(drop)
    }

    fn apply(&self, settings: &DeviceConfig) -> Result<()> {
        let (limit, headroom) = bounds(self.ordinal, settings)?;
        self.control(|backend| {
            settings
                .peers
                .iter()
                .try_for_each(|peer| backend.admit_peer(*peer))?;
            let usage = backend.usage();
            let tighter = (limit < usage.limit && limit < usage.held) || headroom > usage.headroom;
            (usage.limit, usage.headroom) = (limit, headroom);
            if tighter {
                backend.shrink(Patience::Endless).map(drop)
            } else {
                Ok(())
            }
        })
    }
}

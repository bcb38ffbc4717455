//! The functions of `include/tranche.h`, which describes them.
//!
//! Pointers that are only numbers to us are declared as numbers, which x86-64 passes alike.

use std::ffi::{c_char, c_int};

use tranche_core::Share;

use crate::{
    backends::BackendKind,
    config::{self, DeviceConfig, MAX_DEVICES},
    cuda::{self, Context},
    device::{self, Device},
    error::{self, Error, Result, Status},
    hooks,
    ipc::{self, RawHandle},
    panic_boundary::catch_ffi,
    pool::ALIGNMENT,
};

/// `TRANCHE_ALL_DEVICES`
const ALL_DEVICES: c_int = -1;
/// `TRANCHE_LIMIT`
const LIMIT: u32 = 4;
const LARGEST_ALIGNMENT: u64 = 1 << 30;

#[inline]
pub fn status(step: impl FnOnce() -> Result<()>) -> c_int {
    catch_ffi(step).map_or_else(Error::report, |()| 0)
}

/// The same for a step with a result, which is left at its default if it fails.
#[inline]
pub fn answer<T: Default>(out: Option<&mut T>, step: impl FnOnce() -> Result<T>) -> c_int {
    let Some(out) = out else {
        return null_pointer().report();
    };
    *out = T::default();
    status(|| step().map(|value| *out = value))
}

fn null_pointer() -> Error {
    Status::Invalid.because("a pointer that is needed is null")
}

fn chosen(ordinal: c_int) -> Result<impl Iterator<Item = &'static Device>> {
    if ordinal != ALL_DEVICES {
        device::index(ordinal)?;
    }
    Ok(device::started().filter(move |device| [ALL_DEVICES, device.ordinal].contains(&ordinal)))
}

fn configure(
    ordinal: c_int,
    change: impl Fn(&mut DeviceConfig, Option<&Device>) -> Result<()>,
) -> c_int {
    status(|| match ordinal {
        ALL_DEVICES => device::configure(0..MAX_DEVICES, change),
        _ => device::index(ordinal).and_then(|index| device::configure(index..index + 1, change)),
    })
}

pub fn set_limit(ordinal: c_int, limit: impl Fn() -> Result<Option<Share>>) -> c_int {
    configure(ordinal, |settings, _| {
        limit().map(|limit| settings.limit = limit)
    })
}

pub fn set_headroom(ordinal: c_int, headroom: impl Fn() -> Result<Share>) -> c_int {
    configure(ordinal, |settings, _| {
        headroom().map(|it| settings.headroom = Some(it))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_alloc(
    out: Option<&mut u64>,
    size: u64,
    device: c_int,
    stream: usize,
) -> c_int {
    answer(out, || {
        if size == 0 {
            Ok(0)
        } else {
            device::alloc_quickly(device, size, stream)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_alloc_aligned(
    out: Option<&mut u64>,
    size: u64,
    alignment: u64,
    device: c_int,
    stream: usize,
) -> c_int {
    answer(out, || match size {
        _ if !alignment.is_power_of_two() || alignment > LARGEST_ALIGNMENT => Err(Status::Invalid
            .because(format_args!(
                "the alignment {alignment} is not a power of two up to 1 GiB"
            ))),
        0 => Ok(0),
        _ => device::alloc(device, size, alignment.max(ALIGNMENT), stream),
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_free(block: u64, stream: usize) -> c_int {
    status(|| {
        if block == 0 {
            Ok(())
        } else {
            device::free_quickly(block, stream)
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_record_stream(block: u64, stream: usize) -> c_int {
    status(|| {
        device::with_block(block, |_, backend| {
            backend.control().record_use(block, stream)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_shrink(device: c_int) -> c_int {
    status(|| {
        crate::frameworks::flush_caches();
        chosen(device)?.try_for_each(Device::shrink)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_defragment(device: c_int) -> c_int {
    status(|| {
        crate::frameworks::flush_caches();
        chosen(device)?.try_for_each(|device| device.control(|it| it.defragment()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_set_limit(device: c_int, bytes: u64) -> c_int {
    set_limit(device, || {
        Ok((bytes != u64::MAX).then(|| config::amount(bytes)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_set_limit_fraction(device: c_int, fraction: f64) -> c_int {
    set_limit(device, || match fraction {
        0.0..=1.0 => config::parse_share("the limit", &format!("{:.9}", fraction.abs())).map(Some),
        _ => {
            Err(Status::Invalid.because(format_args!("the fraction {fraction} is not from 0 to 1")))
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_set_headroom(device: c_int, bytes: u64) -> c_int {
    set_headroom(device, || Ok(config::amount(bytes)))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_set_backend(device: c_int, backend: u32, pool: usize) -> c_int {
    configure(device, |settings, started| {
        let invalid = |why| Err(Status::Invalid.because(why));
        match BackendKind::all(pool).get(backend as usize) {
            None => invalid("there is no such backend"),
            Some(BackendKind::GivenPool(_)) if pool == 0 || device == ALL_DEVICES => {
                invalid("a given pool needs a handle, and the one device that it is on")
            }
            Some(choice) if started.is_some() && *choice != settings.backend => invalid(
                "the device's pool has started; choose its backend before the first allocation",
            ),
            Some(choice) => {
                settings.backend = *choice;
                Ok(())
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_set_stack_reserve(keep: c_int) -> c_int {
    status(|| {
        let any_active =
            cuda::is_started() && (0..).take(cuda::start()?).any(Context::is_primary_active);
        let mut all = config::all()?;
        if any_active && all.stack_reserve != (keep != 0) {
            return Err(Status::Invalid.because(
                "a context has started; choose the stack reserve before any use of the GPU",
            ));
        }
        all.stack_reserve = keep != 0;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_enable_peer_access(device: c_int, peer: c_int) -> c_int {
    status(|| device::admit_peer(device, peer))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_get(out: Option<&mut u64>, device: c_int, figure: u32) -> c_int {
    answer(out, || {
        let measure = if figure == LIMIT {
            device::usage_in_pod
        } else {
            device::usage
        };
        let (usage, started) = (measure(device)?, device::if_started(device));
        let chosen = config::all()?.devices[device::index(device)?].backend;
        let figures = [
            usage.live,
            usage.peak_live,
            usage.held,
            usage.peak_held,
            usage.limit,
            usage.headroom,
            started.map_or(chosen, |device| device.choice).number(),
            started.is_some().into(),
        ];
        let found = figures.get(figure as usize).copied();
        found.ok_or_else(|| Status::Invalid.because(format_args!("there is no figure {figure}")))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_reset_peaks(device: c_int) -> c_int {
    status(|| {
        chosen(device).map(|all| all.for_each(|it| it.control(|it| it.usage().reset_peaks())))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_cuda_pool(out: Option<&mut usize>, device: c_int) -> c_int {
    answer(out, || hooks::proxy_pool(device))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_share(out: Option<&mut RawHandle>, block: u64) -> c_int {
    status(|| {
        let out = out.ok_or_else(null_pointer)?;
        ipc::share(block).map(|handle| *out = handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn tranche_open(
    out: Option<&mut u64>,
    handle: Option<&RawHandle>,
    device: c_int,
) -> c_int {
    answer(out, || ipc::open(handle.ok_or_else(null_pointer)?, device))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_close(block: u64) -> c_int {
    status(|| ipc::close(block))
}

#[unsafe(no_mangle)]
extern "C" fn tranche_last_error() -> *const c_char {
    error::last_message()
}

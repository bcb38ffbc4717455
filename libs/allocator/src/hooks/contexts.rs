//! Watches contexts come and go.

use super::{
    call::{Call, driver_code},
    retry,
};
use crate::{
    config,
    cuda::{
        self, Context, SUCCESS, call,
        sys::{CUlimit, CUresult},
    },
    device,
    error::{Result, warn},
    streams::{self, WATCHED},
};

pub fn create(call: &Call) -> u32 {
    let code = retry::after_trimming(call);
    if code == SUCCESS {
        on_started(call);
    }
    code
}

pub fn retain_primary(call: &Call) -> u32 {
    let was_active = Context::is_primary_active(call.int(1));
    let code = retry::after_trimming(call);
    if code == SUCCESS && !was_active {
        on_started(call);
    }
    code
}

pub fn destroy(call: &Call) -> u32 {
    let context = call.arguments[0];
    if context != 0 {
        forget(Context(context));
    }
    call.forward()
}

pub fn reset_primary(call: &Call) -> u32 {
    if let Some(context) = active_primary(call.int(0)) {
        forget(context);
    }
    call.forward()
}

/// A device that has started retains its context. Another device's context may end here, with
/// streams that a backend knows.
pub fn release_primary(call: &Call) -> u32 {
    let ordinal = call.int(0);
    if device::if_started(ordinal).is_none()
        && !cuda::is_own_call()
        && let Some(context) = active_primary(ordinal)
        && has_watched_stream(context)
        && device::any_started()
    {
        streams::unless_capturing(|| forget(context));
    }
    call.forward()
}

/// The driver itself opens only plain allocations to the peer.
pub fn enable_peer_access(call: &Call) -> u32 {
    const ALREADY_ENABLED: u32 = CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32;
    let code = call.forward();
    if matches!(code, SUCCESS | ALREADY_ENABLED)
        && !cuda::is_own_call()
        && let Some(Ok(peer)) = Context::current().map(Context::device)
        && let Ok(owner) = Context(call.arguments[0]).device()
        && let Err(error) = device::enable_peer_access(owner, peer)
    {
        return driver_code(Err(error));
    }
    code
}

/// Called after a function has put a new context in its first argument.
fn on_started(call: &Call) {
    // SAFETY: the first argument is the place for the context.
    let context = unsafe { call.output::<usize>(0) };
    let drops_reserve = config::lock().is_ok_and(|config| !config.stack_reserve);
    if drops_reserve
        && let Some(&mut context) = context
        && let Err(error) = drop_stack_reserve(Context(context))
    {
        warn(format_args!(
            "a CUDA context keeps its stack reserve, which was to be turned off: {}",
            cuda::describe(error)
        ));
    }
}

fn drop_stack_reserve(context: Context) -> Result<()> {
    let _entered = context.enter()?;
    // SAFETY: it takes only numbers.
    unsafe { call!(cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, 0)) }
}

/// A device's primary context if it is running, with no reference to it kept.
fn active_primary(device: i32) -> Option<Context> {
    if !Context::is_primary_active(device) {
        return None;
    }
    let context = Context::retain_primary(device).ok()?;
    let _entered = context.enter().ok()?;
    // SAFETY: it gives back the reference that was just taken.
    unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) }.ok()?;
    Some(context)
}

fn has_watched_stream(context: Context) -> bool {
    WATCHED.lock().values().any(|owner| *owner == context)
}

fn forget(context: Context) {
    WATCHED.lock().retain(|_, owner| *owner != context);
    if device::any_started() {
        // If this fails, the context's work will never run.
        let _ = context.synchronize();
        for device in device::started() {
            device.control(|backend| backend.forget_context(context));
        }
    }
}

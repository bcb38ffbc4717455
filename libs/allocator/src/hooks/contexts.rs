//! Watches contexts come and go.

use super::{Call, retry};
use crate::{
    config,
    cuda::{
        self, Context, call,
        sys::{CUlimit, CUresult},
    },
    device,
    error::warn,
    streams::WATCHED,
};

pub fn create(call: &Call) -> u32 {
    let code = retry(call);
    if code == 0 {
        started(call);
    }
    code
}

pub fn retain_primary(call: &Call) -> u32 {
    let was_active = Context::is_primary_active(call.int(1));
    let code = retry(call);
    if code == 0 && !was_active {
        started(call);
    }
    code
}

pub fn destroy(call: &Call) -> u32 {
    if call.arguments[0] != 0 {
        forget(Context(call.arguments[0]));
    }
    call.forward()
}

pub fn reset_primary(call: &Call) -> u32 {
    if let Some(context) = active_primary(call.int(0)) {
        forget(context);
    }
    call.forward()
}

/// A device with a pool keeps its context. Another's may end here, with streams that a pool knows.
pub fn release_primary(call: &Call) -> u32 {
    let unheld = device::if_started(call.int(0)).is_none() && !cuda::is_inside();
    let watched = |context: &Context| WATCHED.lock().values().any(|other| other == context);
    if let Some(context) = unheld
        .then(|| active_primary(call.int(0)))
        .flatten()
        .filter(watched)
        && device::started().next().is_some()
    {
        super::streams::unless_capturing(|| forget(context));
    }
    call.forward()
}

/// The driver opens only plain allocations to the peer.
pub fn enable_peer(call: &Call) -> u32 {
    let code = call.forward();
    if [0, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32].contains(&code)
        && !cuda::is_inside()
        && let Some(Ok(peer)) = Context::current().map(Context::device)
        && let Ok(owner) = Context(call.arguments[0]).device()
    {
        return super::code_of(device::admit_peer(owner, peer).and(cuda::check("", code)));
    }
    code
}

/// Both kinds of call have just put a new context in their first argument.
fn started(call: &Call) {
    // SAFETY: as above.
    let (context, wanted) = (
        unsafe { call.place(0) },
        config::all().map(|all| all.stack_reserve),
    );
    if let (Some(&mut context), Ok(false)) = (context, wanted) {
        // SAFETY: it takes only numbers.
        let drop_stack =
            |_entered| unsafe { call!(cuCtxSetLimit(CUlimit::CU_LIMIT_STACK_SIZE, 0)) };
        if let Err(error) = Context(context).enter().and_then(drop_stack) {
            warn(format_args!("a context keeps its stack reserve: {error}"));
        }
    }
}

fn active_primary(device: i32) -> Option<Context> {
    let context = Context::is_primary_active(device)
        .then(|| Context::primary(device))?
        .ok()?;
    let _entered = context.enter().ok()?;
    // SAFETY: it gives back the reference that was just taken.
    unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) }
        .ok()
        .map(|()| context)
}

fn forget(context: Context) {
    WATCHED.lock().retain(|_, owner| *owner != context);
    if device::started().next().is_some() {
        // If that fails, its work will never run.
        let _ = context.synchronize();
        device::started().for_each(|device| device.control(|it| it.forget_context(context)));
    }
}

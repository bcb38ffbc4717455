//! What becomes of a CUDA call at the gate.
//!
//! Most calls are work, and wake a parked process. But idle programs poll: JAX asks after each of its
//! streams every few seconds. Those calls are no work, and in a parked process their answers are known.

use core::{
    ffi::CStr,
    mem, ptr,
    sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst},
};

use super::{
    gate,
    threads::{is_programs_thread, is_shrinker_thread},
};
use crate::interpose::CUDA_SUCCESS;

pub const CUDA_ERROR_DEINITIALIZED: u32 = 4;
/// A kind with this bit is looked at even while the gate is open.
pub const ALWAYS_SEEN: u8 = 0x80;

const WORK: u8 = 0;
/// It asks whether queued work is done.
const QUERY: u8 = 1;
const IS_CAPTURING: u8 = 2;
const SET_CONTEXT: u8 = 3;
const BEGIN_CAPTURE: u8 = ALWAYS_SEEN;
const END_CAPTURE: u8 = ALWAYS_SEEN | 1;

/// The address of `cuCtxGetCurrent`, which works in a parked process.
static GET_CONTEXT: AtomicUsize = AtomicUsize::new(0);
/// How many streams may be capturing a graph. The answers about those are not known.
static CAPTURES: AtomicU32 = AtomicU32::new(0);

/// The kind of the function with this name and address. None if it is not to pass the gate.
pub fn kind_of(name: &CStr, address: usize) -> Option<u8> {
    let name = name.to_bytes().strip_prefix(b"cu")?;
    let is = |start: &str| name.starts_with(start.as_bytes());
    if name == b"CtxGetCurrent" {
        GET_CONTEXT.store(address, SeqCst);
        return None;
    }
    let needs_no_card = [
        "Checkpoint",
        "GetError",
        "GetProcAddress",
        "DriverGetVersion",
    ];
    if !name.first()?.is_ascii_uppercase() || needs_no_card.into_iter().any(is) {
        return None;
    }
    let kinds = [
        ("StreamQuery", QUERY),
        ("EventQuery", QUERY),
        ("StreamIsCapturing", IS_CAPTURING),
        ("CtxSetCurrent", SET_CONTEXT),
        ("StreamBeginCapture", BEGIN_CAPTURE),
        ("StreamEndCapture", END_CAPTURE),
    ];
    let found = kinds.into_iter().find(|(start, _)| is(start));
    Some(found.map_or(WORK, |(_, kind)| kind))
}

/// Takes a call's first two arguments and its kind, and returns when it may go on. It says whether the call
/// has been answered, with success, and must not reach the driver.
///
/// # Safety
///
/// The program must be making that call, and this thread must be counted in.
pub unsafe extern "C" fn admit(first: usize, second: usize, kind: u8) -> bool {
    let is_poll = matches!(kind, QUERY | IS_CAPTURING | SET_CONTEXT);
    if gate::is_closed() && is_programs_thread() {
        let (status, context) = current_context();
        // The process is exiting. The driver fails every call, and can no longer restore.
        if status == CUDA_ERROR_DEINITIALIZED {
            return false;
        }
        if is_poll && gate::wait_until_open_or_drained() && CAPTURES.load(SeqCst) == 0 {
            let place = ptr::with_exposed_provenance_mut::<u32>(second);
            match kind {
                QUERY => return true,
                SET_CONTEXT if status == CUDA_SUCCESS && context == first => return true,
                IS_CAPTURING if !place.is_null() => {
                    // SAFETY: the second argument is the place for the status, and 0 is "none".
                    unsafe { place.write_unaligned(0) };
                    return true;
                }
                _ => {}
            }
        }
        gate::wait_until_open();
    }
    match kind {
        BEGIN_CAPTURE => _ = CAPTURES.fetch_add(1, SeqCst),
        END_CAPTURE => _ = CAPTURES.fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1)),
        _ => {}
    }
    if !is_poll && !is_shrinker_thread() {
        gate::note_work();
    }
    false
}

/// The status of `cuCtxGetCurrent`, and what it gives.
fn current_context() -> (u32, usize) {
    type Function = unsafe extern "C" fn(*mut usize) -> u32;
    // SAFETY: it is null or the address of that function.
    let function = unsafe { mem::transmute::<usize, Option<Function>>(GET_CONTEXT.load(SeqCst)) };
    let mut context = 0;
    // SAFETY: it takes only a place for its result.
    let status = function.map_or(u32::MAX, |get| unsafe { get(&mut context) });
    (status, context)
}

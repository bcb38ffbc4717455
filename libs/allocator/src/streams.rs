//! What is known of the process's streams and graph captures.
//!
//! A stream's handle can be destroyed and given to another, and a stream can start capturing at any
//! time. Where the hooks see those things happen, a handle needs no check. Otherwise the driver is
//! asked on each call, and the handle is never used outside the call that brought it.

use std::{
    ptr,
    sync::atomic::{
        AtomicU8,
        Ordering::{Relaxed, SeqCst},
    },
};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    cuda::{Context, call, handle, sys},
    error::Result,
};

/// `CU_STREAM_LEGACY`, which null also means.
pub const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`
pub const PER_THREAD: usize = 2;
/// `TRANCHE_ANY_STREAM`
pub const ANY: usize = usize::MAX;

/// The hooks have seen a capture begin, and not end.
const SEEN: u8 = 1;
/// The hooks came too late to be sure of seeing every capture.
const UNSURE: u8 = 2;

static CAPTURES: AtomicU8 = AtomicU8::new(0);
/// The streams that were made through the hooks, and so will be destroyed through them.
pub static WATCHED: Mutex<FxHashMap<usize, Context>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// A capture under way, as seen from one of its streams.
#[derive(Clone, Copy)]
pub struct Capture {
    pub id: u64,
    pub graph: usize,
}

pub fn doubt_captures() {
    CAPTURES.fetch_or(UNSURE, SeqCst);
}

pub fn note_capturing(any: bool) {
    match any {
        true => CAPTURES.fetch_or(SEEN, SeqCst),
        false => CAPTURES.fetch_and(!SEEN, SeqCst),
    };
}

/// While this holds, no fence may be placed: any stream could join the capture at any moment.
pub fn is_any_capturing() -> bool {
    CAPTURES.load(SeqCst) & SEEN != 0
}

/// The capture that a stream is part of.
#[inline]
pub fn capture_of(stream: usize) -> Result<Option<Capture>> {
    if CAPTURES.load(Relaxed) == 0 || !is_capturing(stream)? {
        return Ok(None);
    }
    let (mut status, mut id, mut graph) = (
        sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
        0,
        ptr::null_mut(),
    );
    let (no_nodes, no_count) = (ptr::null_mut(), ptr::null_mut());
    // SAFETY: the caller has brought the stream. The rest are places for results, or may be null.
    unsafe {
        call!(cuStreamGetCaptureInfo_v2(
            handle(stream),
            &mut status,
            &mut id,
            &mut graph,
            no_nodes,
            no_count
        ))?;
    }
    // A capture that has failed has no graph, and its work will never run.
    let active = status == sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
    Ok(active.then(|| Capture {
        id,
        graph: graph.expose_provenance(),
    }))
}

#[inline]
pub fn may_be_capturing(stream: usize) -> bool {
    CAPTURES.load(Relaxed) != 0 && !matches!(is_capturing(stream), Ok(false))
}

#[inline]
pub fn is_capturing(stream: usize) -> Result<bool> {
    if stream <= LEGACY || stream == ANY {
        return Ok(false);
    }
    let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller has brought the stream.
    unsafe { call!(cuStreamIsCapturing(handle(stream), &mut status)) }?;
    Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// A number that no other stream will ever have.
#[inline]
pub fn id_of(stream: usize) -> Result<u64> {
    let mut id = 0;
    // SAFETY: the caller has brought the stream.
    unsafe { call!(cuStreamGetId(handle(stream), &mut id)) }.map(|()| id)
}

/// A number that no other stream has just now.
pub fn name_of(stream: usize) -> usize {
    thread_local!(static PLACE: u8 = const { 0 });
    if stream == PER_THREAD {
        PLACE.with(|place| ptr::from_ref(place).addr())
    } else {
        stream
    }
}

pub fn context_of(stream: usize) -> Result<Context> {
    let mut context = ptr::null_mut();
    // SAFETY: the caller has brought the stream.
    unsafe { call!(cuStreamGetCtx(handle(stream), &mut context)) }?;
    Ok(Context(context.expose_provenance()))
}

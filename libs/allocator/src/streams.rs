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

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::{
    cuda::{Context, call, pointer, sys::CUstreamCaptureStatus},
    error::Result,
};

/// `CU_STREAM_LEGACY`, which null also means.
pub const LEGACY: usize = 1;
/// `CU_STREAM_PER_THREAD`
pub const PER_THREAD: usize = 2;
/// `TRANCHE_ANY_STREAM`
pub const ANY: usize = usize::MAX;

/// A flag: the hooks have seen a capture begin, and not end.
const CAPTURE_SEEN: u8 = 1;
/// A flag: the hooks came too late to be sure of seeing every capture.
const CAPTURES_MAY_BE_MISSED: u8 = 2;

/// While this is zero, no stream is capturing, and the driver need not be asked.
static CAPTURE_FLAGS: AtomicU8 = AtomicU8::new(0);
/// The streams on which the captures under way began, each by its [`unique_handle`].
static CAPTURE_ORIGINS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// The streams that were created through the hooks, and so will be destroyed through them.
pub static WATCHED: Mutex<FxHashMap<usize, Context>> =
    Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

/// A capture under way, as seen from one of its streams.
#[derive(Clone, Copy)]
pub struct Capture {
    pub id: u64,
    pub graph: usize,
}

/// The captures under way. While this is held, none can begin or end through the hooks.
pub struct Captures(MutexGuard<'static, Vec<usize>>);

impl Captures {
    pub fn lock() -> Self {
        Self(CAPTURE_ORIGINS.lock())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes [`is_any_capturing`] hold, before the driver is asked to begin a capture.
    pub fn announce(&mut self) {
        CAPTURE_FLAGS.fetch_or(CAPTURE_SEEN, SeqCst);
    }

    pub fn insert(&mut self, origin: usize) {
        self.0.push(unique_handle(origin));
        self.publish();
    }

    pub fn remove(&mut self, origin: usize) {
        self.0.retain(|other| *other != unique_handle(origin));
        self.publish();
    }

    /// Makes [`is_any_capturing`] agree with the list, which also withdraws an announcement.
    pub fn publish(&mut self) {
        if self.is_empty() {
            CAPTURE_FLAGS.fetch_and(!CAPTURE_SEEN, SeqCst);
        } else {
            CAPTURE_FLAGS.fetch_or(CAPTURE_SEEN, SeqCst);
        }
    }
}

/// Runs a step that would break a capture, unless one is under way. None can begin meanwhile.
pub fn unless_capturing<T>(step: impl FnOnce() -> T) -> Option<T> {
    let captures = Captures::lock();
    captures.is_empty().then(step)
}

/// From now on, the driver is asked on each call whether a stream is capturing.
pub fn note_captures_may_be_missed() {
    CAPTURE_FLAGS.fetch_or(CAPTURES_MAY_BE_MISSED, SeqCst);
}

/// While this holds, no fence may be placed: any stream could join the capture at any moment.
pub fn is_any_capturing() -> bool {
    CAPTURE_FLAGS.load(SeqCst) & CAPTURE_SEEN != 0
}

/// Whether it is sure, without asking the driver, that no stream is capturing.
#[inline]
pub fn is_none_capturing() -> bool {
    CAPTURE_FLAGS.load(Relaxed) == 0
}

/// The capture that a stream is part of.
#[inline]
pub fn capture_of(stream: usize) -> Result<Option<Capture>> {
    if is_none_capturing() || !is_capturing(stream)? {
        return Ok(None);
    }
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    let mut id = 0;
    let mut graph = ptr::null_mut();
    // SAFETY: the caller has brought the stream. The rest are places for results, and the last two,
    // for the capture's dependencies, may be null.
    unsafe {
        call!(cuStreamGetCaptureInfo_v2(
            pointer(stream),
            &mut status,
            &mut id,
            &mut graph,
            ptr::null_mut(),
            ptr::null_mut()
        ))?;
    }
    // A capture that has failed has no graph, and its work will never run.
    let is_active = status == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE;
    Ok(is_active.then(|| Capture {
        id,
        graph: graph.expose_provenance(),
    }))
}

#[inline]
pub fn may_be_capturing(stream: usize) -> bool {
    !is_none_capturing() && !matches!(is_capturing(stream), Ok(false))
}

#[inline]
pub fn is_capturing(stream: usize) -> Result<bool> {
    if stream <= LEGACY || stream == ANY {
        return Ok(false);
    }
    let mut status = CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
    // SAFETY: the caller has brought the stream.
    unsafe { call!(cuStreamIsCapturing(pointer(stream), &mut status)) }?;
    Ok(status != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// A number that no other stream will ever have.
#[inline]
pub fn id_of(stream: usize) -> Result<u64> {
    let mut id = 0;
    // SAFETY: the caller has brought the stream.
    unsafe { call!(cuStreamGetId(pointer(stream), &mut id)) }?;
    Ok(id)
}

/// A number that no other stream has just now. It differs from the handle only for
/// [`PER_THREAD`], which means another stream on each thread.
pub fn unique_handle(stream: usize) -> usize {
    thread_local!(static THREAD_MARKER: u8 = const { 0 });
    if stream == PER_THREAD {
        THREAD_MARKER.with(|marker| ptr::from_ref(marker).addr())
    } else {
        stream
    }
}

pub fn context_of(stream: usize) -> Result<Context> {
    let mut context = ptr::null_mut();
    // SAFETY: the caller has brought the stream.
    unsafe { call!(cuStreamGetCtx(pointer(stream), &mut context)) }?;
    Ok(Context(context.expose_provenance()))
}

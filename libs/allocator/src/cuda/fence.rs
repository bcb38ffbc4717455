//! Learning when a card has finished some work.

use std::{
    ffi::c_void,
    sync::{
        Arc, LazyLock,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
    },
};

use cudarc::driver::sys;
use tranche_heap::Blocking;

use super::{
    api::{call, check, get, optional_function, pointer},
    context::Context,
};
use crate::error::Result;

/// `cuCtxRecordEvent`, which came with driver 555.
type CtxRecordEvent = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> u32;

// SAFETY: that is its type.
static CTX_RECORD_EVENT: LazyLock<Option<CtxRecordEvent>> =
    LazyLock::new(|| unsafe { optional_function("cuCtxRecordEvent") });

/// A point in a card's work.
pub enum Fence {
    Passed,
    Event(Event),
    /// It passes when a graph and all its copies are gone, and have stopped running.
    Graph(Arc<AtomicBool>),
}

/// A `CUevent` of our own.
pub struct Event(usize);

impl Fence {
    /// A fence behind the work of a stream that exists and is not being captured.
    pub fn behind_stream(context: Context, stream: usize) -> Result<Self> {
        // SAFETY: the event is new, and the caller answers for the stream.
        let record = |event| unsafe { call!(cuEventRecord(event, pointer(stream))) };
        Event::record(context, record).map(Self::Event)
    }

    /// A fence behind the work of every stream of a context, in which nothing is being captured.
    /// An old driver can only wait for that work, so there is none unless blocking is allowed.
    pub fn behind_context(context: Context, blocking: Blocking) -> Result<Option<Self>> {
        if let Some(ctx_record_event) = *CTX_RECORD_EVENT {
            let event = Event::record(context, |event| {
                // SAFETY: the event is new, and of that context.
                let code = unsafe { ctx_record_event(pointer(context.0), event) };
                check(&"cuCtxRecordEvent", code)
            })?;
            return Ok(Some(Self::Event(event)));
        }
        if blocking == Blocking::Forbidden {
            return Ok(None);
        }
        context.synchronize()?;
        Ok(Some(Self::Passed))
    }

    /// A fence behind every run of a graph that is being captured.
    pub fn behind_graph(graph: usize) -> Result<Self> {
        unsafe extern "C" fn on_destroyed(is_gone: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer below.
            let is_gone = unsafe { Arc::from_raw(is_gone.cast::<AtomicBool>()) };
            is_gone.store(true, Release);
        }
        let is_gone = Arc::new(AtomicBool::new(false));
        let for_driver = Arc::into_raw(Arc::clone(&is_gone)).cast_mut().cast();
        let no_sync = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let hand_over = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the graph lasts as long as its capture, and takes over the object's one reference.
        unsafe {
            let object = get!(cuUserObjectCreate(
                for_driver,
                Some(on_destroyed),
                1,
                no_sync
            ))?;
            call!(cuGraphRetainUserObject(
                pointer(graph),
                object,
                1,
                hand_over
            ))?;
        }
        Ok(Self::Graph(is_gone))
    }

    /// After an error it has not passed, because nothing is then known of the work.
    pub fn has_passed(&self, blocking: Blocking) -> bool {
        match self {
            Self::Passed => true,
            Self::Graph(is_gone) => is_gone.load(Acquire),
            // SAFETY: the event exists.
            Self::Event(Event(event)) => unsafe {
                match blocking {
                    Blocking::Allowed => call!(cuEventSynchronize(pointer(*event))).is_ok(),
                    Blocking::Forbidden => call!(cuEventQuery(pointer(*event))).is_ok(),
                }
            },
        }
    }
}

impl Event {
    fn record(context: Context, record: impl FnOnce(sys::CUevent) -> Result<()>) -> Result<Self> {
        let _entered = context.enter()?;
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: it takes only a place for its result.
        let raw = unsafe { get!(cuEventCreate(flags)) }?;
        let event = Self(raw.expose_provenance());
        record(raw)?;
        Ok(event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. Fences are dropped before their context is destroyed.
        let _ = unsafe { call!(cuEventDestroy_v2(pointer(self.0))) };
    }
}

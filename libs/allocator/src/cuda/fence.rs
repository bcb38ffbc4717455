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

use super::{Context, call, check, get, handle, optional, sys};
use crate::error::Result;

/// `cuCtxRecordEvent`, which came with driver 555.
type RecordContext = unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> u32;

// SAFETY: that is its type.
static RECORD_CONTEXT: LazyLock<Option<RecordContext>> =
    LazyLock::new(|| unsafe { optional("cuCtxRecordEvent") });

pub enum Fence {
    Passed,
    Event(Event),
    /// It passes when a graph and all its copies are gone, and have stopped running.
    Graph(Arc<AtomicBool>),
}

pub struct Event(usize);

impl Fence {
    /// Behind the work of a stream that exists and is not being captured.
    pub fn behind_stream(context: Context, stream: usize) -> Result<Self> {
        // SAFETY: the event is new, and the caller answers for the stream.
        Event::record(context, |event| unsafe {
            call!(cuEventRecord(event, handle(stream)))
        })
    }

    /// Behind the work of every stream of a context, in which nothing is being captured. An old
    /// driver can only wait for that.
    pub fn behind_context(context: Context, may_block: bool) -> Result<Option<Self>> {
        match *RECORD_CONTEXT {
            Some(record) => Event::record(context, |event| {
                // SAFETY: the event is new, and of that context.
                check("cuCtxRecordEvent", unsafe {
                    record(handle(context.0), event)
                })
            })
            .map(Some),
            None if may_block => context.synchronize().map(|()| Some(Self::Passed)),
            None => Ok(None),
        }
    }

    /// Behind every run of a graph that is being captured.
    pub fn behind_graph(graph: usize) -> Result<Self> {
        unsafe extern "C" fn gone(flag: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer below.
            unsafe { Arc::from_raw(flag.cast::<AtomicBool>()) }.store(true, Release);
        }
        let flag = Arc::new(AtomicBool::new(false));
        let copy = Arc::into_raw(flag.clone()).cast_mut().cast();
        let unsynchronised = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        let hand_over = sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32;
        // SAFETY: the graph lasts as long as its capture, and takes over the object's one reference.
        unsafe {
            let object = get!(cuUserObjectCreate(copy, Some(gone), 1, unsynchronised))?;
            call!(cuGraphRetainUserObject(handle(graph), object, 1, hand_over))?;
        }
        Ok(Self::Graph(flag))
    }

    /// After an error it has not: nothing is then known of the work.
    pub fn has_passed(&self, wait: bool) -> bool {
        match self {
            Self::Passed => true,
            Self::Graph(gone) => gone.load(Acquire),
            // SAFETY: the event exists.
            Self::Event(Event(event)) => unsafe {
                match wait {
                    true => call!(cuEventSynchronize(handle(*event))).is_ok(),
                    false => call!(cuEventQuery(handle(*event))).is_ok(),
                }
            },
        }
    }
}

impl Event {
    fn record(context: Context, record: impl FnOnce(sys::CUevent) -> Result<()>) -> Result<Fence> {
        let _entered = context.enter()?;
        // SAFETY: it takes only a place for its result.
        let raw = unsafe {
            get!(cuEventCreate(
                sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32
            ))
        }?;
        let event = Self(raw.expose_provenance());
        record(raw).map(|()| Fence::Event(event))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is ours. Fences are dropped before their context is destroyed.
        let _ = unsafe { call!(cuEventDestroy_v2(handle(self.0))) };
    }
}

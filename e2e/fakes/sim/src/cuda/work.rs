//! Streams, events and graphs.
//!
//! Work runs as late as it can: only when somebody asks after it. A destroyed stream's handle is
//! the next to be given out, and a call that the real driver would crash on or punish aborts.

use std::{
    cell::Cell,
    collections::{BTreeMap, VecDeque},
    ffi::c_int,
    ptr, slice,
    sync::{Arc, Mutex, MutexGuard},
    thread,
    time::Duration,
};

use super::{
    pieces,
    state::{INVALID_VALUE, current},
};
use crate::process_lock;

const NOT_READY: c_int = 600;
const PER_THREAD: usize = 2;
const FIRST_HANDLE: usize = 0x1000;

#[derive(Clone)]
pub enum Step {
    /// Until a word of the host's has at least this value.
    Wait(usize, u32),
    Fill {
        address: usize,
        value: u32,
        count: usize,
    },
    Copy {
        to: usize,
        from: usize,
        bytes: usize,
    },
    Free(u64),
    /// The end of a run of a graph, which keeps the graph's objects alive.
    Ran(#[expect(dead_code, reason = "it is only dropped")] Vec<Arc<UserObject>>),
}

pub struct UserObject(extern "C" fn(usize), usize);

impl Drop for UserObject {
    fn drop(&mut self) {
        self.0(self.1);
    }
}

#[derive(Default)]
struct Queue {
    context: usize,
    steps: VecDeque<Step>,
    done: usize,
    /// The graph that it is capturing into.
    capture: Option<usize>,
}

#[derive(Clone, Default)]
struct Graph {
    steps: Vec<Step>,
    objects: Vec<Arc<UserObject>>,
}

struct Work {
    /// By id.
    queues: Vec<Queue>,
    /// The queues of streams that exist, by handle. A context's default one has its context's.
    streams: BTreeMap<usize, usize>,
    /// Each event's context, and how far it needs which queues to have got.
    events: BTreeMap<usize, (usize, Vec<(usize, usize)>)>,
    graphs: BTreeMap<usize, Graph>,
    objects: BTreeMap<usize, UserObject>,
    last_handle: usize,
}

fn work() -> MutexGuard<'static, Work> {
    static WORK: Mutex<Work> = Mutex::new(Work {
        queues: Vec::new(),
        streams: BTreeMap::new(),
        events: BTreeMap::new(),
        graphs: BTreeMap::new(),
        objects: BTreeMap::new(),
        last_handle: 0,
    });
    WORK.lock().unwrap()
}

impl Work {
    fn new_queue(&mut self) -> usize {
        self.queues.push(Queue {
            context: current(),
            ..Queue::default()
        });
        self.queues.len() - 1
    }

    fn new_handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    fn id(&mut self, stream: usize) -> usize {
        thread_local!(static OWN: Cell<Option<usize>> = const { Cell::new(None) });
        if stream == PER_THREAD {
            let id = OWN.get().unwrap_or_else(|| self.new_queue());
            OWN.set(Some(id));
            return id;
        }
        if stream < PER_THREAD && !self.streams.contains_key(&current()) {
            let id = self.new_queue();
            self.streams.insert(current(), id);
        }
        *self
            .streams
            .get(&if stream < PER_THREAD {
                current()
            } else {
                stream
            })
            .expect("a stream that exists")
    }

    fn queue(&mut self, stream: usize) -> &mut Queue {
        let id = self.id(stream);
        &mut self.queues[id]
    }

    fn ends_of(&self, ids: impl Iterator<Item = usize>) -> Vec<(usize, usize)> {
        let end = |id: usize| {
            assert!(self.queues[id].capture.is_none(), "a capture was broken");
            (id, self.queues[id].done + self.queues[id].steps.len())
        };
        ids.map(end).collect()
    }

    fn ends_of_context(&self, context: usize) -> Vec<(usize, usize)> {
        self.ends_of((0..self.queues.len()).filter(|id| self.queues[*id].context == context))
    }

    fn has_reached(&mut self, ends: &[(usize, usize)]) -> bool {
        self.queues.iter_mut().for_each(Queue::run);
        ends.iter().all(|(id, end)| self.queues[*id].done >= *end)
    }
}

impl Queue {
    fn run(&mut self) {
        while let Some(step) = self.steps.front() {
            // SAFETY: none. As on a card, a wrong address is a fault.
            unsafe {
                match *step {
                    Step::Wait(word, least) if at::<u32>(word).read_volatile() < least => return,
                    Step::Fill {
                        address,
                        value,
                        count,
                    } => slice::from_raw_parts_mut(at(address), count).fill(value),
                    Step::Copy { to, from, bytes } => ptr::copy(at::<u8>(from), at(to), bytes),
                    Step::Free(address) => _ = pieces::free(address),
                    Step::Wait(..) | Step::Ran(_) => {}
                }
            }
            self.steps.pop_front();
            self.done += 1;
        }
    }
}

fn at<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

fn wait_for(ends: impl FnOnce(&mut Work) -> Vec<(usize, usize)>) -> c_int {
    process_lock::crash_if_checkpointed();
    process_lock::during_call(|| {
        let ends = ends(&mut work());
        crate::scheduling::wait_until_running();
        while !work().has_reached(&ends) {
            thread::sleep(Duration::from_micros(100));
        }
    });
    0
}

/// Runs the work that is queued, and says whether none is left. It is for a thread that has locked the
/// process.
pub fn finish_what_can() -> bool {
    let mut work = work();
    work.has_reached(&[]);
    work.queues.iter().all(|queue| queue.steps.is_empty())
}

pub fn run_what_can() {
    work().has_reached(&[]);
}

pub fn enqueue(stream: usize, step: Step) -> c_int {
    process_lock::during_call(|| {
        let mut work = work();
        match (work.queue(stream).capture, step) {
            // A graph's own memory is simply kept.
            (Some(_), Step::Free(_)) => {}
            (Some(graph), step) => work.graphs.get_mut(&graph).unwrap().steps.push(step),
            (None, step) => work.queue(stream).steps.push_back(step),
        }
    });
    0
}

pub fn forget_context(context: usize) {
    let Work {
        queues,
        streams,
        events,
        ..
    } = &mut *work();
    streams.retain(|_, id| queues[*id].context != context);
    events.retain(|_, (owner, _)| *owner != context);
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: &mut usize) -> c_int {
    let mut work = work();
    let id = work.new_queue();
    *stream = (FIRST_HANDLE..)
        .find(|handle| !work.streams.contains_key(handle))
        .unwrap();
    work.streams.insert(*stream, id);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> c_int {
    work().streams.remove(&stream).map_or(INVALID_VALUE, |_| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetId(stream: usize, id: &mut usize) -> c_int {
    *id = work().id(stream);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetCtx(stream: usize, context: &mut usize) -> c_int {
    *context = work().queue(stream).context;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> c_int {
    wait_for(|work| {
        let id = work.id(stream);
        work.ends_of([id].into_iter())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> c_int {
    wait_for(|work| work.ends_of_context(current()))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemHostAlloc(address: &mut *mut libc::c_void, bytes: usize) -> c_int {
    // SAFETY: it takes only sizes.
    *address = unsafe { libc::calloc(bytes, 1) };
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemFreeHost(address: *mut libc::c_void) -> c_int {
    // SAFETY: the caller got it from `cuMemHostAlloc`, or it is null.
    unsafe { libc::free(address) };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitValue32_v2(stream: usize, word: usize, least: u32) -> c_int {
    enqueue(stream, Step::Wait(word, least))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD32Async(
    address: usize,
    value: u32,
    count: usize,
    stream: usize,
) -> c_int {
    enqueue(
        stream,
        Step::Fill {
            address,
            value,
            count,
        },
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoHAsync_v2(
    to: usize,
    from: usize,
    bytes: usize,
    stream: usize,
) -> c_int {
    enqueue(stream, Step::Copy { to, from, bytes })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyHtoDAsync_v2(to: usize, from: usize, size: usize, on: usize) -> c_int {
    cuMemcpyDtoHAsync_v2(to, from, size, on)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: &mut usize) -> c_int {
    let mut work = work();
    *event = work.new_handle();
    work.events.insert(*event, (current(), Vec::new()));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: usize) -> c_int {
    work().events.remove(&event).expect("an event that exists");
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> c_int {
    let mut work = work();
    let id = work.id(stream);
    assert_eq!(work.events[&event].0, work.queues[id].context);
    work.events.get_mut(&event).unwrap().1 = work.ends_of([id].into_iter());
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxRecordEvent(context: usize, event: usize) -> c_int {
    let mut work = work();
    work.events.get_mut(&event).unwrap().1 = work.ends_of_context(context);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: usize) -> c_int {
    process_lock::crash_if_checkpointed();
    let mut work = work();
    let id = work.id(stream);
    let ends = work.ends_of([id].into_iter());
    if work.has_reached(&ends) {
        0
    } else {
        NOT_READY
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: usize) -> c_int {
    let mut work = work();
    let ends = work.events[&event].1.clone();
    if work.has_reached(&ends) {
        0
    } else {
        NOT_READY
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> c_int {
    wait_for(|work| work.events[&event].1.clone())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuThreadExchangeStreamCaptureMode() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: usize) -> c_int {
    let mut work = work();
    let graph = work.new_handle();
    work.graphs.insert(graph, Graph::default());
    work.queue(stream).capture = Some(graph);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: usize, graph: &mut usize) -> c_int {
    work()
        .queue(stream)
        .capture
        .take()
        .map(|captured| *graph = captured)
        .map_or(INVALID_VALUE, |()| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamIsCapturing(stream: usize, status: &mut u32) -> c_int {
    *status = work().queue(stream).capture.is_some().into();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamGetCaptureInfo_v2(
    stream: usize,
    status: &mut u32,
    id: &mut usize,
    graph: &mut usize,
) -> c_int {
    let capture = work().queue(stream).capture;
    (*status, *id, *graph) = (
        capture.is_some().into(),
        capture.unwrap_or(0),
        capture.unwrap_or(0),
    );
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuUserObjectCreate(
    object: &mut usize,
    data: usize,
    destroy: extern "C" fn(usize),
) -> c_int {
    let mut work = work();
    *object = work.new_handle();
    work.objects.insert(*object, UserObject(destroy, data));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphRetainUserObject(graph: usize, object: usize) -> c_int {
    let Work {
        graphs, objects, ..
    } = &mut *work();
    graphs
        .get_mut(&graph)
        .unwrap()
        .objects
        .push(objects.remove(&object).unwrap().into());
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(executable: &mut usize, graph: usize) -> c_int {
    let mut work = work();
    *executable = work.new_handle();
    let copy = work.graphs[&graph].clone();
    work.graphs.insert(*executable, copy);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> c_int {
    let mut work = work();
    let Graph { steps, objects } = work.graphs[&executable].clone();
    work.queue(stream)
        .steps
        .extend(steps.into_iter().chain([Step::Ran(objects)]));
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: usize) -> c_int {
    work().graphs.remove(&graph).map_or(INVALID_VALUE, |_| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphExecDestroy(executable: usize) -> c_int {
    work()
        .graphs
        .remove(&executable)
        .map_or(INVALID_VALUE, |_| 0)
}

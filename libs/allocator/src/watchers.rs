//! What follows each allocation and free while a user wants it: peaks, and a log.
//!
//! While anything watches, no block is added to a stream's cache, so that every call passes here.

use std::{
    ffi::c_int,
    fs::File,
    io::{self, BufWriter, Write},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;

use crate::{config::MAX_DEVICES, holder::Holder, streams};

const LOG_HEADER: &str = "seconds,thread,action,framework,device,address,size,stream,live";

#[derive(Clone, Copy)]
pub enum Action {
    Allocate,
    Free,
    Refuse,
}

pub struct Event {
    pub action: Action,
    pub holder: Holder,
    pub device: c_int,
    pub address: u64,
    pub size: u64,
    /// None for a free on the stream that the block was allocated for.
    pub stream: Option<usize>,
    /// The device's live bytes afterwards.
    pub live: u64,
}

struct Log {
    file: BufWriter<File>,
    started_at: Instant,
    /// After an error, nothing more is written.
    written: io::Result<()>,
}

pub struct Watcher {
    /// The most live bytes that it has seen on each device.
    peaks: Vec<u64>,
    log: Option<Log>,
}

static IS_ANY: AtomicBool = AtomicBool::new(false);
/// By their numbers. It may be locked while a backend is, but not the other way round.
static WATCHERS: Mutex<Vec<Option<Watcher>>> = Mutex::new(Vec::new());

#[inline]
pub fn is_any() -> bool {
    IS_ANY.load(Relaxed)
}

/// Adds a watcher, and returns its number.
pub fn add(log_file: Option<File>) -> usize {
    let watcher = Watcher {
        peaks: vec![0; MAX_DEVICES],
        log: log_file.map(Log::start),
    };
    let mut watchers = WATCHERS.lock();
    watchers.push(Some(watcher));
    IS_ANY.store(true, Relaxed);
    watchers.len() - 1
}

/// Removes a watcher. It fails if some of its log could not be written.
pub fn remove(number: usize) -> io::Result<()> {
    let mut watchers = WATCHERS.lock();
    let removed = watchers.get_mut(number).and_then(Option::take);
    while watchers.pop_if(|last| last.is_none()).is_some() {}
    IS_ANY.store(!watchers.is_empty(), Relaxed);
    match removed.and_then(|watcher| watcher.log) {
        Some(mut log) => log.written.and_then(|()| log.file.flush()),
        None => Ok(()),
    }
}

pub fn peak(number: usize, device: usize) -> Option<u64> {
    let watchers = WATCHERS.lock();
    watchers.get(number)?.as_ref()?.peaks.get(device).copied()
}

/// Tells every watcher a device's live bytes.
pub fn note_live(device: c_int, live: u64) {
    for watcher in WATCHERS.lock().iter_mut().flatten() {
        if let Some(peak) = watcher.peaks.get_mut(device.unsigned_abs() as usize) {
            *peak = live.max(*peak);
        }
    }
}

#[cold]
pub fn note(event: &Event) {
    note_live(event.device, event.live);
    for watcher in WATCHERS.lock().iter_mut().flatten() {
        if let Some(log) = &mut watcher.log
            && log.written.is_ok()
        {
            log.written = log.write(event);
        }
    }
}

impl Log {
    fn start(file: File) -> Self {
        let mut file = BufWriter::new(file);
        Self {
            written: writeln!(file, "{LOG_HEADER}"),
            file,
            started_at: Instant::now(),
        }
    }

    fn write(&mut self, event: &Event) -> io::Result<()> {
        let Event {
            holder,
            device,
            address,
            size,
            live,
            ..
        } = event;
        let seconds = self.started_at.elapsed().as_secs_f64();
        let thread = rustix::thread::gettid().as_raw_pid();
        let action = match event.action {
            Action::Allocate => "allocate",
            Action::Free => "free",
            Action::Refuse => "refuse",
        };
        let stream = match event.stream {
            None => String::new(),
            Some(streams::ANY) => "any".into(),
            Some(stream) => format!("{stream:#x}"),
        };
        writeln!(
            self.file,
            "{seconds:.6},{thread},{action},{holder},{device},{address:#x},{size},{stream},{live}"
        )
    }
}

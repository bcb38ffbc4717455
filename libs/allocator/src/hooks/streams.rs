//! Watches streams come and go, and captures begin and end.

use parking_lot::Mutex;

use super::{Call, retry};
use crate::{
    cuda::Context,
    device,
    streams::{self, WATCHED},
};

/// The streams on which the captures under way began.
static ORIGINS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

pub fn create(call: &Call) -> u32 {
    let code = retry(call);
    // SAFETY: the first argument is the place for the stream.
    let place = unsafe { call.place(0) };
    if let (0, Some(&mut stream), Some(context)) = (code, place, Context::current()) {
        // The last stream with this handle was destroyed unseen.
        if WATCHED.lock().insert(stream, context).is_some() {
            device::started()
                .for_each(|device| device.control(|it| it.forget_stream(stream, false)));
        }
    }
    code
}

pub fn destroy(call: &Call) -> u32 {
    let stream = call.arguments[0];
    if WATCHED.lock().remove(&stream).is_some() {
        let usable = streams::is_capturing(stream) == Ok(false);
        device::started().for_each(|device| device.control(|it| it.forget_stream(stream, usable)));
    }
    // First, because another thread may be given the handle as soon as the driver has it back.
    ended(&mut ORIGINS.lock(), stream);
    call.forward()
}

pub fn begin_capture(call: &Call) -> u32 {
    begin(call, call.arguments[0])
}

pub fn begin_capture_per_thread(call: &Call) -> u32 {
    begin(call, call.per_thread_stream(0))
}

pub fn end_capture(call: &Call) -> u32 {
    end(call, call.arguments[0])
}

pub fn end_capture_per_thread(call: &Call) -> u32 {
    end(call, call.per_thread_stream(0))
}

/// Runs a step that would break a capture, unless one is under way. None can begin meanwhile.
pub fn unless_capturing<T>(step: impl FnOnce() -> T) -> Option<T> {
    ORIGINS.lock().is_empty().then(step)
}

fn begin(call: &Call, stream: usize) -> u32 {
    let mut origins = ORIGINS.lock();
    if origins.is_empty() {
        // These are the last fences until the capture ends, and let it use what is idle now.
        device::started().for_each(|device| device.control(|it| it.before_capture()));
        streams::note_capturing(true);
        // A thread that has not seen that yet holds its pool's lock.
        device::started().for_each(|device| drop(device.lock()));
    }
    let code = call.forward();
    if code == 0 {
        origins.push(streams::name_of(stream));
    }
    streams::note_capturing(!origins.is_empty());
    code
}

fn end(call: &Call, stream: usize) -> u32 {
    let mut origins = ORIGINS.lock();
    let code = call.forward();
    // Some errors end the capture, and some leave it going.
    if code == 0 || streams::is_capturing(stream) == Ok(false) {
        ended(&mut origins, stream);
    }
    code
}

fn ended(origins: &mut Vec<usize>, stream: usize) {
    origins.retain(|origin| *origin != streams::name_of(stream));
    streams::note_capturing(!origins.is_empty());
}

//! Watches streams come and go, and captures begin and end.

use super::{call::Call, retry};
use crate::{
    backends::LastFence,
    cuda::{Context, SUCCESS},
    device,
    streams::{self, Captures, WATCHED},
};

pub fn create(call: &Call) -> u32 {
    let code = retry::after_trimming(call);
    // SAFETY: the first argument is the place for the stream.
    let stream = unsafe { call.output::<usize>(0) };
    let context = Context::current();
    if code == SUCCESS
        && let Some(&mut stream) = stream
        && let Some(context) = context
    {
        // If the handle is known, the last stream that had it was destroyed unseen.
        let was_known = WATCHED.lock().insert(stream, context).is_some();
        if was_known {
            forget(stream, LastFence::Impossible);
        }
    }
    code
}

pub fn destroy(call: &Call) -> u32 {
    let stream = call.arguments[0];
    let was_watched = WATCHED.lock().remove(&stream).is_some();
    if was_watched {
        let last_fence = match streams::is_capturing(stream) {
            Ok(false) => LastFence::Possible,
            _ => LastFence::Impossible,
        };
        forget(stream, last_fence);
    }
    // This comes first, because another thread may be given the handle once the driver has it back.
    Captures::lock().remove(stream);
    call.forward()
}

pub fn begin_capture(call: &Call) -> u32 {
    begin_capture_on(call, call.arguments[0])
}

pub fn begin_capture_per_thread(call: &Call) -> u32 {
    begin_capture_on(call, call.per_thread_stream(0))
}

pub fn end_capture(call: &Call) -> u32 {
    end_capture_on(call, call.arguments[0])
}

pub fn end_capture_per_thread(call: &Call) -> u32 {
    end_capture_on(call, call.per_thread_stream(0))
}

fn forget(stream: usize, last_fence: LastFence) {
    for device in device::started() {
        device.control(|backend| backend.forget_stream(stream, last_fence));
    }
}

fn begin_capture_on(call: &Call, stream: usize) -> u32 {
    let mut captures = Captures::lock();
    if captures.is_empty() {
        // These are the last fences until the capture ends, and they let it use what is idle now.
        for device in device::started() {
            device.control(|backend| backend.before_capture());
        }
        captures.announce();
        // A thread that has not seen the announcement holds its backend's lock, so wait for that.
        for device in device::started() {
            drop(device.lock());
        }
    }
    let code = call.forward();
    if code == SUCCESS {
        captures.insert(stream);
    } else {
        captures.publish();
    }
    code
}

fn end_capture_on(call: &Call, stream: usize) -> u32 {
    let mut captures = Captures::lock();
    let code = call.forward();
    // Some errors end the capture, and some leave it going.
    if code == SUCCESS || streams::is_capturing(stream) == Ok(false) {
        captures.remove(stream);
    }
    code
}

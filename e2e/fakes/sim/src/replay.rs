//! Lets a test have the driver give an answer that was recorded on a real card.

use std::sync::Mutex;

use crate::raw::Raw;

struct Answer {
    number: usize,
    argument: Vec<u8>,
    parameters: Vec<u8>,
}

static NEXT: Mutex<Option<Answer>> = Mutex::new(None);

/// Sets the answer to the next ioctl with this number: its argument, and what that points to.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn simulatedAnswer(
    number: usize,
    argument: *const u8,
    size: usize,
    parameters: *const u8,
    length: usize,
) {
    // SAFETY: the caller passes buffers with their sizes.
    let copy = |start, length| unsafe { std::slice::from_raw_parts(start, length) }.to_vec();
    *NEXT.lock().unwrap() = Some(Answer {
        number,
        argument: copy(argument, size),
        parameters: copy(parameters, length),
    });
}

/// Gives the answer that has been set for this call, if one has.
pub fn answer(number: usize, size: usize, call: Raw) -> bool {
    let found = NEXT
        .lock()
        .unwrap()
        .take_if(|next| (next.number, next.argument.len()) == (number, size));
    let Some(Answer {
        argument,
        parameters,
        ..
    }) = found
    else {
        return false;
    };
    argument
        .into_iter()
        .enumerate()
        .for_each(|(i, byte)| call.set(i, byte));
    parameters
        .into_iter()
        .enumerate()
        .for_each(|(i, byte)| call.follow(16).set(i, byte));
    true
}

//! The calls that free objects. A charge is released only once the driver has freed its memory.
//!
//! The lock is not held during the call, so another thread may be given the same handle before this
//! one has it again. Objects that are newer than the call are therefore spared.

use tranche_sys::Fd;

use crate::{
    abi::{self, NVOS00_PARAMETERS},
    client::RmClient,
    ioctl::{Reply, RmCall},
    state::{Key, with_state},
};

/// `NV_ESC_RM_FREE`
pub fn rm_free(call: &RmCall) -> Option<Reply> {
    let request: NVOS00_PARAMETERS = call.argument.read(0)?;
    Some(free(call, Key::new(request.hRoot, request.hObjectOld)))
}

/// `NVOS32_FUNCTION_FREE`
pub fn vid_heap_free(call: &RmCall, client: u32) -> Option<Reply> {
    let handle = call.argument.read(abi::NVOS32_HMEMORY_OFFSET)?;
    Some(free(call, Key::new(client, handle)))
}

/// Frees an object that the driver has just made, and that the program is to be refused.
pub fn free_refused_object(fd: Fd, parent: u32, key: Key) {
    let newest_serial = with_state(|state| state.tracker.newest_serial());
    RmClient::new(fd, key.client).free(parent, key.handle);
    with_state(|state| state.tracker.remove_up_to(key, newest_serial));
}

fn free(call: &RmCall, key: Key) -> Reply {
    let newest_serial = with_state(|state| {
        state.note_free();
        state.tracker.newest_serial()
    });
    let outcome = call.forward();
    if outcome.succeeded {
        with_state(|state| state.tracker.remove_up_to(key, newest_serial));
    }
    outcome.reply
}

//! Opening another client's block by its handle, as CUDA's legacy IPC does.

use crate::{
    abi::{NVOS55_PARAMETERS, NVOS57_PARAMETERS},
    client::RmClient,
    hooks::{
        charge::{charge_or_report, charge_or_shrink},
        free::free_refused_object,
    },
    ioctl::{Reply, RmCall},
    state::{
        Key,
        sharing::{self, ImportedBlock},
        with_state,
    },
};

/// `NV_ESC_RM_SHARE`, which lets other clients open an object.
pub fn share_by_handle(call: &RmCall) -> Option<Reply> {
    let request: NVOS57_PARAMETERS = call.argument.read(0)?;
    if !prepare(Key::new(request.hClient, request.hObject)) {
        return Some(call.refuse());
    }
    Some(call.forward().reply)
}

/// `NV_ESC_RM_DUP_OBJECT`. Within one process it needs no [`share_by_handle`] first.
pub fn open_by_handle(call: &RmCall) -> Option<Reply> {
    let request: NVOS55_PARAMETERS = call.argument.read(0)?;
    let source = Key::new(request.hClientSrc, request.hObjectSrc);
    if !prepare(source) {
        return Some(call.refuse());
    }
    let fd = call.ioctl.fd;
    let outcome = call.forward();
    if outcome.succeeded
        && let Some(answer) = call.argument.read::<NVOS55_PARAMETERS>(0)
        && let Some(bytes) = RmClient::new(fd, answer.hClient).video_bytes(answer.hObject)
    {
        let origin = with_state(|state| sharing::origin_of(&mut state.tracker, source));
        let block = ImportedBlock {
            key: Key::new(answer.hClient, answer.hObject),
            parent: answer.hParent,
            holder: fd,
            bytes,
            origin: Some(origin),
            source: None,
        };
        if charge_or_shrink(|state| sharing::import(&mut state.tracker, block)).is_none() {
            free_refused_object(fd, block.parent, block.key);
            return Some(call.refuse());
        }
    }
    Some(outcome.reply)
}

/// Says whether the block may be shared.
fn prepare(key: Key) -> bool {
    charge_or_report(|state| sharing::prepare_share_by_handle(&mut state.tracker, key)).is_some()
}

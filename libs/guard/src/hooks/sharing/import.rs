//! Importing blocks from a descriptor. Their sizes are known only once the driver has imported them,
//! so those that do not fit are freed again.

use tranche_sys::Fd;

use super::{
    control::{Blocks, read_parameters, refuse_unknown_size},
    origin::Origin,
};
use crate::{
    abi::{
        NV0000_CTRL_OS_UNIX_IMPORT_OBJECT_FROM_FD_PARAMS,
        NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS, NVOS54_PARAMETERS,
    },
    client::RmClient,
    hooks::{charge::charge_or_shrink, free::free_refused_object},
    ioctl::{Reply, RmCall},
    state::sharing::{self, ImportedBlock},
};

/// `NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECT_FROM_FD`
pub fn import_object(call: &RmCall, control: NVOS54_PARAMETERS) -> Reply {
    type Parameters = NV0000_CTRL_OS_UNIX_IMPORT_OBJECT_FROM_FD_PARAMS;
    if let Some(refused) = refuse_unknown_size::<Parameters>(call, control) {
        return refused;
    }
    let outcome = call.forward();
    if outcome.succeeded
        && let Some(Parameters { fd, object }) = read_parameters(control)
    {
        let blocks = Blocks {
            client: control.hClient,
            handles: &[object.hObject],
            first_index: 0,
        };
        if !charge_or_free(call.ioctl.fd, Fd(fd as usize), object.hParent, blocks) {
            return call.refuse();
        }
    }
    outcome.reply
}

/// `NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD`
pub fn import_objects(call: &RmCall, control: NVOS54_PARAMETERS) -> Reply {
    type Parameters = NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS;
    if let Some(refused) = refuse_unknown_size::<Parameters>(call, control) {
        return refused;
    }
    let outcome = call.forward();
    if outcome.succeeded
        && let Some(parameters) = read_parameters::<Parameters>(control)
        && let Some(handles) = parameters.objects.get(..parameters.numObjects.into())
    {
        let blocks = Blocks {
            client: control.hClient,
            handles,
            first_index: parameters.index,
        };
        let source = Fd(parameters.fd as usize);
        if !charge_or_free(call.ioctl.fd, source, parameters.hParent, blocks) {
            return call.refuse();
        }
    }
    outcome.reply
}

/// Charges for all the blocks that have come from `source`, or else frees them all. Says whether
/// they were charged.
fn charge_or_free(holder: Fd, source: Fd, parent: u32, blocks: Blocks<'_>) -> bool {
    // Each container may have its own file for the control device, and a reference lock is on the
    // creator's.
    let is_other_file = holder.file_id() != source.file_id();
    let client = RmClient::new(holder, blocks.client);
    let all_fit = blocks.with_indices().all(|(key, index)| {
        let Some(bytes) = client.video_bytes(key.handle) else {
            return true;
        };
        let mut block = ImportedBlock {
            key,
            parent,
            holder,
            bytes,
            origin: None,
            source: None,
        };
        match Origin::of(source, index) {
            Origin::NoLock => {}
            Origin::Lock(lock) => {
                block.origin = Some(lock);
                block.source = is_other_file.then_some(source);
            }
            Origin::LocksNotListed => {
                block.bytes = 0;
                block.source = Some(source);
            }
        }
        charge_or_shrink(|state| sharing::import(&mut state.tracker, block)).is_some()
    });
    if !all_fit {
        for key in blocks.keys().filter(|key| key.handle != 0) {
            free_refused_object(holder, parent, key);
        }
    }
    all_fit
}

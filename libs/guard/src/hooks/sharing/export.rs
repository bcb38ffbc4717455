//! Exporting blocks to a descriptor.

use tranche_sys::Fd;

use super::control::{Blocks, read_parameters, refuse_unknown_size};
use crate::{
    abi::{
        NV0000_CTRL_OS_UNIX_EXPORT_OBJECT_TO_FD_PARAMS,
        NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS, NVOS54_PARAMETERS,
    },
    hooks::charge::charge_or_report,
    ioctl::{Reply, RmCall},
    state::{sharing, with_state},
};

/// `NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECT_TO_FD`
pub fn export_object(call: &RmCall, control: NVOS54_PARAMETERS) -> Option<Reply> {
    type Parameters = NV0000_CTRL_OS_UNIX_EXPORT_OBJECT_TO_FD_PARAMS;
    if let Some(refused) = refuse_unknown_size::<Parameters>(call, control) {
        return Some(refused);
    }
    let parameters: Parameters = read_parameters(control)?;
    let blocks = Blocks {
        client: control.hClient,
        handles: &[parameters.object.hObject],
        first_index: 0,
    };
    Some(export(call, blocks, Fd(parameters.fd as usize)))
}

/// `NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD`
pub fn export_objects(call: &RmCall, control: NVOS54_PARAMETERS) -> Option<Reply> {
    type Parameters = NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS;
    if let Some(refused) = refuse_unknown_size::<Parameters>(call, control) {
        return Some(refused);
    }
    let parameters: Parameters = read_parameters(control)?;
    let blocks = Blocks {
        client: control.hClient,
        handles: parameters.objects.get(..parameters.numObjects.into())?,
        first_index: parameters.index,
    };
    Some(export(call, blocks, Fd(parameters.fd as usize)))
}

fn export(call: &RmCall, blocks: Blocks<'_>, target: Fd) -> Reply {
    let prepared = charge_or_report(|state| {
        blocks
            .with_indices()
            .try_for_each(|(key, index)| sharing::prepare_export(&mut state.tracker, key, index))
    });
    if prepared.is_none() {
        return call.refuse();
    }
    let outcome = call.forward();
    if outcome.succeeded {
        with_state(|state| {
            for (key, index) in blocks.with_indices() {
                sharing::finish_export(&mut state.tracker, key, index, target);
            }
        });
    }
    outcome.reply
}

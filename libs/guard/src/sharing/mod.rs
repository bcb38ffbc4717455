//! The ioctls by which memory passes to other processes: through a descriptor, or by its handle.
//!
//! Such memory is charged once to the pool that made it, and once to each other pool that holds it.
//! See `tranche_ledger::reference_lock`.

mod origin;

use core::mem::offset_of;

use tranche_ledger::{
    reference_lock::Probe,
    sys::{self, Fd},
};

use self::origin::Origin;
use crate::{
    abi::{Control, Duplicate, ExportMany, ExportOne, ImportMany, ImportOne, Share, command},
    driver::{Client, Ioctl},
    memory::{Plain, Region},
    objects::Key,
    process::with_state,
    reclaim::{charge_with_reclaim, discard},
    report::{Refusal, Refused},
    state::Arrival,
};

const CONTROL_STATUS: usize = offset_of!(Control, status);

/// Makes a control call that exports or imports. Others are not for us.
pub fn control(call: Ioctl, argument: Region, control: Control) -> Option<sys::Result<usize>> {
    let client = control.client;
    let known_size = match control.command {
        command::EXPORT_ONE => size_of::<ExportOne>(),
        command::EXPORT_MANY => size_of::<ExportMany>(),
        command::IMPORT_ONE => size_of::<ImportOne>(),
        command::IMPORT_MANY => size_of::<ImportMany>(),
        _ => return None,
    };
    if control.size as usize != known_size {
        let why = Refusal::UnknownCall {
            number: control.command,
        };
        with_state(|state| state.report(Refused { bytes: 0, why }));
        return Some(argument.refuse(CONTROL_STATUS));
    }
    Some(match control.command {
        command::EXPORT_ONE => {
            let ExportOne { fd, handle, .. } = parameters(control)?;
            export(call, argument, client, fd, 0, &[handle])
        }
        command::EXPORT_MANY => {
            let ExportMany {
                fd,
                handles,
                count,
                first,
                ..
            } = parameters(control)?;
            export(
                call,
                argument,
                client,
                fd,
                first,
                handles.get(..count.into())?,
            )
        }
        command::IMPORT_ONE => import(call, argument, || {
            let ImportOne {
                fd, parent, handle, ..
            } = parameters(control)?;
            Some(take_in(call, client, parent, fd, 0, &[handle]))
        }),
        command::IMPORT_MANY => import(call, argument, || {
            let ImportMany {
                fd,
                parent,
                handles,
                count,
                first,
                ..
            } = parameters(control)?;
            Some(take_in(
                call,
                client,
                parent,
                fd,
                first,
                handles.get(..count.into())?,
            ))
        }),
        _ => return None,
    })
}

fn parameters<T: Plain>(control: Control) -> Option<T> {
    // SAFETY: the call names these parameters and their size.
    unsafe { Region::checked(control.parameters, size_of::<T>()) }?.read(0)
}

fn export(
    call: Ioctl,
    argument: Region,
    client: u32,
    fd: u32,
    first: u16,
    handles: &[u32],
) -> sys::Result<usize> {
    let blocks = || {
        handles
            .iter()
            .map(|&handle| Key { client, handle })
            .zip(first..=u16::MAX)
    };
    if !with_state(|state| blocks().all(|(key, place)| state.offer_export(key, place))) {
        return argument.refuse(CONTROL_STATUS);
    }
    let (result, exported) = call.attempt(argument, CONTROL_STATUS);
    if exported {
        with_state(|state| {
            blocks().for_each(|(key, place)| state.exported(key, place, Fd(fd as usize)))
        });
    }
    result
}

/// `fits` charges for what the driver has imported, or else frees it.
fn import(
    call: Ioctl,
    argument: Region,
    fits: impl FnOnce() -> Option<bool>,
) -> sys::Result<usize> {
    let (result, imported) = call.attempt(argument, CONTROL_STATUS);
    if imported && fits() == Some(false) {
        argument.refuse(CONTROL_STATUS)
    } else {
        result
    }
}

/// Charges for the blocks that have come from a descriptor's places: for all of them, or for none.
fn take_in(call: Ioctl, client: u32, parent: u32, fd: u32, first: u16, handles: &[u32]) -> bool {
    let (holder, source) = (call.fd, Fd(fd as usize));
    // Each container may have its own file for the control device, and a beacon is on the maker's.
    let is_other_file = Probe::through(holder).device != Probe::through(source).device;
    let keys = handles.iter().map(|&handle| Key { client, handle });
    let fits = keys.clone().zip(first..=u16::MAX).all(|(key, place)| {
        let Some(bytes) = Client {
            fd: holder,
            handle: client,
        }
        .video_bytes(key.handle) else {
            return true;
        };
        let unmarked = Arrival {
            key,
            parent,
            holder,
            bytes,
            origin: None,
            source: None,
        };
        let arrival = match Origin::of(source, place) {
            Origin::Unmarked => unmarked,
            Origin::Marked(beacon) => Arrival {
                origin: Some(beacon),
                source: is_other_file.then_some(source),
                ..unmarked
            },
            Origin::Hidden => Arrival {
                bytes: 0,
                source: Some(source),
                ..unmarked
            },
        };
        charge_with_reclaim(|state| state.import(arrival)).is_some()
    });
    if !fits {
        keys.filter(|key| key.handle != 0)
            .for_each(|key| discard(call, parent, key));
    }
    fits
}

/// Lets other clients open an object by its handle.
pub fn share(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    let Share { client, handle, .. } = argument.read(0)?;
    let allowed = with_state(|state| state.offer_by_handle(Key { client, handle }));
    Some(if allowed {
        call.forward()
    } else {
        argument.refuse(offset_of!(Share, status))
    })
}

/// Opens an object by its handle. Within one process that needs no [`share`].
pub fn duplicate(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    const STATUS: usize = offset_of!(Duplicate, status);
    let request: Duplicate = argument.read(0)?;
    let source = Key {
        client: request.source_client,
        handle: request.source,
    };
    if !with_state(|state| state.offer_by_handle(source)) {
        return Some(argument.refuse(STATUS));
    }
    let (result, opened) = call.attempt(argument, STATUS);
    if let Some(Duplicate {
        client,
        parent,
        handle,
        ..
    }) = argument.read(0).filter(|_| opened)
        && let Some(bytes) = (Client {
            fd: call.fd,
            handle: client,
        })
        .video_bytes(handle)
    {
        let (key, origin) = (
            Key { client, handle },
            with_state(|state| state.origin_of(source)),
        );
        let arrival = Arrival {
            key,
            parent,
            holder: call.fd,
            bytes,
            origin: Some(origin),
            source: None,
        };
        if charge_with_reclaim(|state| state.import(arrival)).is_none() {
            discard(call, parent, key);
            return Some(argument.refuse(STATUS));
        }
    }
    Some(result)
}

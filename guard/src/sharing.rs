//! The ioctls by which memory passes to other processes: through a descriptor, or by its handle.
//!
//! Such memory stays charged, once, to the pool that made it. See `tranche_ledger::beacon`.

use core::mem::offset_of;

use tranche_ledger::sys::{self, Fd};

use crate::{
    abi::{Control, Duplicate, ExportMany, ExportOne, ImportMany, ImportOne, Share, command},
    driver::Ioctl,
    memory::{Plain, Region},
    objects::Key,
    process::with_books,
};

const CONTROL_STATUS: usize = offset_of!(Control, status);

/// Makes a control call that exports or imports. Others are not for us.
pub fn control(call: Ioctl, argument: Region, control: Control) -> Option<sys::Result<usize>> {
    let client = control.client;
    Some(match control.command {
        command::EXPORT_ONE => {
            let ExportOne { fd, handle, .. } = parameters(control)?;
            export(call, argument, client, fd, 0, &[handle])
        }
        command::EXPORT_MANY => {
            let ExportMany { fd, handles, count, first, .. } = parameters(control)?;
            export(call, argument, client, fd, first, handles.get(..count.into())?)
        }
        command::IMPORT_ONE => import(call, argument, || {
            let ImportOne { fd, parent, handle, .. } = parameters(control)?;
            with_books(|books| books.imported(Key { client, handle }, parent, Fd(fd as usize)));
            Some(())
        }),
        command::IMPORT_MANY => import(call, argument, || {
            let ImportMany { fd, parent, handles, kinds, count, .. } = parameters(control)?;
            for (handle, kind) in handles.into_iter().zip(kinds).take(count.into()) {
                if kind == ImportMany::VIDEO_MEMORY {
                    with_books(|books| {
                        books.imported(Key { client, handle }, parent, Fd(fd as usize))
                    });
                }
            }
            Some(())
        }),
        _ => return None,
    })
}

fn parameters<T: Plain>(control: Control) -> Option<T> {
    // SAFETY: the call names these parameters and their size.
    unsafe { Region::checked(control.parameters, size_of::<T>().min(control.size as usize)) }?
        .read(0)
}

fn export(
    call: Ioctl,
    argument: Region,
    client: u32,
    fd: u32,
    first: u16,
    handles: &[u32],
) -> sys::Result<usize> {
    let blocks = || handles.iter().map(|&handle| Key { client, handle }).zip(first..=u16::MAX);
    if !with_books(|books| blocks().all(|(key, place)| books.offer_export(key, place))) {
        return argument.refuse(CONTROL_STATUS);
    }
    let (result, exported) = call.attempt(argument, CONTROL_STATUS);
    if exported {
        with_books(|books| {
            blocks().for_each(|(key, place)| books.exported(key, place, Fd(fd as usize)))
        });
    }
    result
}

fn import(
    call: Ioctl,
    argument: Region,
    record: impl FnOnce() -> Option<()>,
) -> sys::Result<usize> {
    let (result, imported) = call.attempt(argument, CONTROL_STATUS);
    imported.then(record);
    result
}

/// Lets other clients open an object by its handle.
pub fn share(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    let Share { client, handle, .. } = argument.read(0)?;
    let allowed = with_books(|books| books.offer_by_handle(Key { client, handle }));
    Some(if allowed { call.forward() } else { argument.refuse(offset_of!(Share, status)) })
}

/// Opens an object by its handle. Within one process that needs no [`share`].
pub fn duplicate(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    const STATUS: usize = offset_of!(Duplicate, status);
    let request: Duplicate = argument.read(0)?;
    let source = Key { client: request.source_client, handle: request.source };
    if !with_books(|books| books.offer_by_handle(source)) {
        return Some(argument.refuse(STATUS));
    }
    let (result, opened) = call.attempt(argument, STATUS);
    if let Some(Duplicate { client, parent, handle, .. }) = argument.read(0).filter(|_| opened) {
        with_books(|books| books.opened(Key { client, handle }, parent, source, call.fd));
    }
    Some(result)
}

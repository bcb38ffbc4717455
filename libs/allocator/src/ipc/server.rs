//! The thread that hands a block's pages to whoever shows its ticket.

use std::{
    io::{self, IoSlice, Read},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::{UnixListener, UnixStream},
    },
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use rustix::{
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
    rand::{GetRandomFlags, getrandom},
};

use super::handle::IpcHandle;
use crate::{
    backends::Backend,
    cuda, device,
    error::{Error, Result, Status},
    panic_boundary, pod,
};

/// How long one caller can keep the others waiting, for each message.
const PATIENCE: Duration = Duration::from_secs(2);

/// The last one that was given out.
static LAST: Mutex<Option<IpcHandle>> = Mutex::new(None);

pub fn ticket(address: u64, size: u64, page: u64) -> Result<IpcHandle> {
    let mut last = LAST.lock();
    let before = last.map_or_else(start, Ok);
    let before = before.map_err(|error| {
        Status::Unsupported.because(format_args!("cannot open a socket to share on: {error}"))
    })?;
    Ok(*last.insert(IpcHandle {
        serial: before.serial + 1,
        address,
        size,
        page,
        ..before
    }))
}

fn start() -> io::Result<IpcHandle> {
    let mut random = [[0; 8]; 3];
    getrandom(random.as_flattened_mut(), GetRandomFlags::empty())?;
    let [owner, secret @ ..] = random.map(u64::from_ne_bytes);
    let ticket = IpcHandle {
        owner,
        secret,
        serial: 0,
        address: 0,
        size: 0,
        page: 0,
    };
    let listener = UnixListener::bind_addr(&ticket.socket()?)?;
    let serve_all = move || {
        for caller in listener.incoming() {
            match caller {
                Ok(caller) => _ = panic_boundary::catch_ffi(|| Ok(serve(&caller, secret))),
                // Out of descriptors, as a rule.
                Err(_) => thread::sleep(PATIENCE),
            }
        }
    };
    pod::spawn("tranche-sharing", serve_all)
        .then_some(ticket)
        .ok_or(io::ErrorKind::OutOfMemory.into())
}

/// Any failure just closes the connection, which the caller reports.
fn serve(mut caller: &UnixStream, secret: [u64; 2]) -> Option<()> {
    caller
        .set_read_timeout(Some(PATIENCE))
        .and(caller.set_write_timeout(Some(PATIENCE)))
        .ok()?;
    let mut handle = [0; 64];
    caller.read_exact(&mut handle).ok()?;
    let ticket = IpcHandle::from_handle(&handle)
        .ok()?
        .filter(|ticket| ticket.secret == secret)?;
    // The block may be freed between two pages, so each looks it up afresh.
    let export = |page: Option<u64>| {
        let exported = device::with_block(ticket.address, |device, backend| match backend {
            Backend::Vmm(paged)
                if paged.describe(ticket.address)? == (ticket.size, ticket.page) =>
            {
                let _entered = device.context.enter()?;
                page.map(|page| paged.export(page)).transpose()
            }
            _ => Err(Error::NotABlock(ticket.address)),
        });
        exported.ok()
    };
    export(None)?;
    send(caller, &[])?;
    let mut pages = ticket.pages().step_by(cuda::word(ticket.page));
    pages.try_for_each(|page| send(caller, &[export(Some(page))??.as_fd()]))
}

fn send(caller: &UnixStream, descriptors: &[BorrowedFd]) -> Option<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    sendmsg(
        caller,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::NOSIGNAL,
    )
    .ok()
    .map(drop)
}

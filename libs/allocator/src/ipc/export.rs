//! The owner's side: making a handle, and the thread that sends the pages to whoever shows one.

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

use super::handle::{IpcHandle, RawHandle};
use crate::{
    backends::{Backend, VmmBackend},
    cuda, device,
    error::{Error, Result, Status},
    panic_boundary::catch_ffi,
    threads,
};

/// How long one client can keep the others waiting, for each message.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long to pause when no client can be accepted, which as a rule is for want of descriptors.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// A handle for no block, with the name and the secret of the thread. That starts at the first use.
static TEMPLATE: Mutex<Option<IpcHandle>> = Mutex::new(None);

/// What a handle opens.
#[derive(Clone, Copy)]
pub enum Extent {
    Block,
    /// All of the pages that the block lies on. Small neighbours then have the same handle.
    Pages,
}

/// Makes a handle by which another process can open a live block, and also returns the block's
/// offset in what that opens. The same extent has the same handle for as long as it is shared.
pub fn export(address: u64, extent: Extent) -> Result<(RawHandle, u64)> {
    device::with_block(address, |_, backend| match backend {
        Backend::Vmm(vmm) => {
            let handle = new_handle(vmm, address, extent)?;
            Ok((handle.encode(), address - handle.address))
        }
        Backend::Driver(driver) => {
            let handle = driver.ipc_handle(address)?;
            Ok((handle.reserved.map(i8::cast_unsigned), 0))
        }
    })
}

fn new_handle(vmm: &mut VmmBackend, address: u64, extent: Extent) -> Result<IpcHandle> {
    let block = vmm.block_info(address)?;
    let for_block = IpcHandle {
        address,
        size: block.size,
        page_size: block.page_size,
        ..template()?
    };
    let range = match extent {
        Extent::Block => address..address + block.size,
        Extent::Pages => for_block.pages(),
    };
    Ok(IpcHandle {
        address: range.start,
        size: range.end - range.start,
        serial: vmm.share(address, range)?,
        ..for_block
    })
}

fn template() -> Result<IpcHandle> {
    let mut template = TEMPLATE.lock();
    if let Some(template) = *template {
        return Ok(template);
    }
    let started = start_server().map_err(|error| {
        Status::Unsupported.with_message(format_args!(
            "the block cannot be shared, because no socket could be opened to send it on: {error}"
        ))
    })?;
    Ok(*template.insert(started))
}

/// Returns a handle for no block, which has the server's name and secret.
fn start_server() -> io::Result<IpcHandle> {
    let mut random = [[0; 8]; 3];
    getrandom(random.as_flattened_mut(), GetRandomFlags::empty())?;
    let [owner, secret @ ..] = random.map(u64::from_ne_bytes);
    let template = IpcHandle {
        owner,
        secret,
        serial: 0,
        address: 0,
        size: 0,
        page_size: 0,
    };
    let listener = UnixListener::bind_addr(&template.socket_address()?)?;
    threads::spawn("tranche-ipc", move || {
        for client in listener.incoming() {
            match client {
                Ok(client) => _ = catch_ffi(|| Ok(serve(&client, secret))),
                Err(_) => thread::sleep(ACCEPT_RETRY_INTERVAL),
            }
        }
    })?;
    Ok(template)
}

/// Reads a handle, and answers with one byte if it is valid and then with one message for each
/// page. Any failure just closes the connection, which the client reports.
fn serve(mut client: &UnixStream, secret: [u64; 2]) -> Option<()> {
    client.set_read_timeout(Some(CLIENT_TIMEOUT)).ok()?;
    client.set_write_timeout(Some(CLIENT_TIMEOUT)).ok()?;
    let mut raw = [0; 64];
    client.read_exact(&mut raw).ok()?;
    let handle = IpcHandle::decode(&raw).ok()??;
    if handle.secret != secret {
        return None;
    }
    with_shared_block(&handle, |_| Ok(())).ok()?;
    send(client, &[])?;
    for page in handle.pages().step_by(cuda::to_usize(handle.page_size)) {
        // The block may be freed between two pages, so it is looked up afresh for each.
        let descriptor = with_shared_block(&handle, |vmm| vmm.export_page(page)).ok()?;
        send(client, &[descriptor.as_fd()])?;
    }
    Some(())
}

/// Runs a step on the backend that still shares just what the handle describes.
fn with_shared_block<T>(handle: &IpcHandle, step: impl Fn(&VmmBackend) -> Result<T>) -> Result<T> {
    device::with_block(handle.address, |device, backend| {
        let Backend::Vmm(vmm) = backend else {
            return Err(Error::NotABlock(handle.address));
        };
        let range = handle.address..handle.address.saturating_add(handle.size);
        if vmm.serial_of(&range) != Some(handle.serial)
            || vmm.page_size_at(handle.address) != handle.page_size
        {
            return Err(Error::NotABlock(handle.address));
        }
        let _entered = device.context.enter()?;
        step(vmm)
    })
}

fn send(client: &UnixStream, descriptors: &[BorrowedFd]) -> Option<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let one_byte = [IoSlice::new(&[0])];
    sendmsg(client, &one_byte, &mut control, SendFlags::NOSIGNAL).ok()?;
    Some(())
}

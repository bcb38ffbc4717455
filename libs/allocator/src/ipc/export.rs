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
use tranche_heap::BlockInfo;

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

/// The last handle that was made. The thread starts with the first.
static LAST_HANDLE: Mutex<Option<IpcHandle>> = Mutex::new(None);

/// Makes a handle by which another process can open a live block.
pub fn export(address: u64) -> Result<RawHandle> {
    device::with_block(address, |_, backend| match backend {
        Backend::Vmm(vmm) => Ok(new_handle(address, vmm.block_info(address)?)?.encode()),
        Backend::Driver(driver) => Ok(driver.ipc_handle(address)?.reserved.map(i8::cast_unsigned)),
    })
}

fn new_handle(address: u64, block: BlockInfo) -> Result<IpcHandle> {
    let mut last_handle = LAST_HANDLE.lock();
    let previous = match *last_handle {
        Some(handle) => handle,
        None => start_server().map_err(|error| {
            Status::Unsupported.with_message(format_args!(
                "the block cannot be shared, because no socket could be opened to send it on: \
                 {error}"
            ))
        })?,
    };
    Ok(*last_handle.insert(IpcHandle {
        serial: previous.serial + 1,
        address,
        size: block.size,
        page_size: block.page_size,
        ..previous
    }))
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

/// Runs a step on the backend that has a live block just as the handle describes it.
fn with_shared_block<T>(handle: &IpcHandle, step: impl Fn(&VmmBackend) -> Result<T>) -> Result<T> {
    device::with_block(handle.address, |device, backend| {
        let Backend::Vmm(vmm) = backend else {
            return Err(Error::NotABlock(handle.address));
        };
        let block = vmm.block_info(handle.address)?;
        if block.size != handle.size || block.page_size != handle.page_size {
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

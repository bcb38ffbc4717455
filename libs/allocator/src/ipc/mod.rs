//! Sharing a block with another process, by a handle the size of CUDA's own.
//!
//! Pages travel as descriptors, so a handle names a socket on which the block's owner hands them
//! out. A plain allocation has CUDA's own handle instead.

mod handle;
mod server;

use std::{
    ffi::c_int,
    io::{IoSliceMut, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
    time::Duration,
};

use parking_lot::Mutex;
use rustc_hash::{FxBuildHasher, FxHashMap};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use self::handle::IpcHandle;
pub use self::handle::{RawHandle, is_ours};
use crate::{
    backends::Backend,
    cuda::{
        Context, call, get,
        pages::{self, Pages},
        sys,
    },
    device,
    error::{Error, Result, Status},
    hooks,
};

/// The owner may be in the middle of a long wait for its own streams.
const PATIENCE: Duration = Duration::from_secs(60);

struct Opened {
    context: Context,
    /// None if CUDA opened it.
    pages: Option<Pages>,
}

/// By the address that was given out.
static OPENED: Mutex<FxHashMap<u64, Opened>> = Mutex::new(FxHashMap::with_hasher(FxBuildHasher));

pub fn share(address: u64) -> Result<RawHandle> {
    device::with_block(address, |device, backend| match backend {
        Backend::Vmm(paged) => {
            let (size, page) = paged.describe(address)?;
            Ok(server::ticket(address, size, page)?.to_handle())
        }
        Backend::Driver(direct) if direct.plain_base(address)? == address => {
            let _entered = device.context.enter()?;
            // SAFETY: it takes only a place for its result.
            let handle = unsafe { get!(cuIpcGetMemHandle(address)) }?;
            Ok(handle.reserved.map(i8::cast_unsigned))
        }
        Backend::Driver(_) => {
            Err(Status::Unsupported
                .because("a plain allocation cannot be shared once it is realigned"))
        }
    })
}

/// Maps another process's block for a device of this one.
pub fn open(handle: &RawHandle, device: c_int) -> Result<u64> {
    device::index(device)?;
    let context = Context::primary(device)?;
    let _entered = context.enter()?;
    let (address, pages) = match IpcHandle::from_handle(handle)? {
        Some(ticket) => fetch(&ticket, device).map(|(address, pages)| (address, Some(pages)))?,
        None => {
            let handle = sys::CUipcMemHandle {
                reserved: handle.map(u8::cast_signed),
            };
            let lazily = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            // SAFETY: the driver checks the handle.
            (
                unsafe { get!(cuIpcOpenMemHandle_v2(handle, lazily)) }?,
                None,
            )
        }
    };
    OPENED.lock().insert(address, Opened { context, pages });
    Ok(address)
}

/// Unmaps what [`open`] gave, once this process's work is done.
pub fn close(address: u64) -> Result<()> {
    let context = OPENED
        .lock()
        .get(&address)
        .ok_or(Error::NotABlock(address))?
        .context;
    hooks::unless_capturing(|| context.synchronize()).unwrap_or_else(|| {
        Err(Status::Unsupported
            .because("a shared block cannot be closed while a graph is being captured"))
    })?;
    let _entered = context.enter()?;
    let opened = OPENED
        .lock()
        .remove(&address)
        .ok_or(Error::NotABlock(address))?;
    // SAFETY: CUDA opened it.
    opened.pages.map_or_else(
        || unsafe { call!(cuIpcCloseMemHandle(address)) },
        |_| Ok(()),
    )
}

fn fetch(ticket: &IpcHandle, device: c_int) -> Result<(u64, Pages)> {
    let gone = || {
        Status::Invalid.because(
            "the shared block cannot be reached: it was freed, or its process has ended or is outside this network namespace",
        )
    };
    let mut socket = ticket
        .socket()
        .and_then(|name| UnixStream::connect_addr(&name))
        .map_err(|_| gone())?;
    socket
        .set_read_timeout(Some(PATIENCE))
        .and_then(|()| socket.write_all(&ticket.to_handle()))
        .map_err(|_| gone())?;
    // The first byte says that the ticket is good, and so that its sizes can be believed.
    socket.read_exact(&mut [0]).map_err(|_| gone())?;
    let range = ticket.pages();
    let size = range.end - range.start;
    let mut pages = Pages::reserve(size, device)?;
    let next = || pages::import(receive(&socket).ok_or_else(gone)?.as_fd());
    pages.map(pages.start, size, ticket.page, next)?;
    Ok((pages.start + (ticket.address - range.start), pages))
}

fn receive(socket: &UnixStream) -> Option<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let receive = || {
        recvmsg(
            socket,
            &mut [IoSliceMut::new(&mut [0])],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
    };
    rustix::io::retry_on_intr(receive).ok()?;
    control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    })
}

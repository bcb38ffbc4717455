//! The other process's side: mapping a shared block by its handle, and unmapping it.

use std::{
    ffi::c_int,
    io::{self, IoSliceMut, Read, Write},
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

use super::handle::{IpcHandle, RawHandle};
use crate::{
    cuda::{
        Context, call, get, sys,
        vmm::{Reservation, import_page},
    },
    device,
    error::{Error, Result, Status},
    streams,
};

/// How long to wait for the owner, which may be in the middle of a long wait for its own streams.
const OWNER_TIMEOUT: Duration = Duration::from_secs(60);

struct Imported {
    context: Context,
    /// None if CUDA opened it.
    reservation: Option<Reservation>,
    handle: RawHandle,
    /// How often it has been opened, and not closed.
    count: usize,
}

struct Imports {
    /// By the address that [`open`] returned.
    by_address: FxHashMap<u64, Imported>,
    addresses: FxHashMap<(RawHandle, Context), u64>,
}

static IMPORTS: Mutex<Imports> = Mutex::new(Imports {
    by_address: FxHashMap::with_hasher(FxBuildHasher),
    addresses: FxHashMap::with_hasher(FxBuildHasher),
});

impl Imports {
    fn open_again(&mut self, handle: &RawHandle, context: Context) -> Option<u64> {
        let address = *self.addresses.get(&(*handle, context))?;
        self.by_address.get_mut(&address)?.count += 1;
        Some(address)
    }

    /// Returns what is to be unmapped, if that was the last use.
    fn close(&mut self, address: u64) -> Option<Imported> {
        let imported = self.by_address.get_mut(&address)?;
        imported.count -= 1;
        if imported.count > 0 {
            return None;
        }
        self.addresses.remove(&(imported.handle, imported.context));
        self.by_address.remove(&address)
    }
}

/// Maps another process's block for a device of this one, and returns its address here. As in CUDA, a
/// handle that is open already gives the same address, and must then be closed once more.
pub fn open(raw: &RawHandle, device: c_int) -> Result<u64> {
    device::index(device)?;
    let context = Context::retain_primary(device)?;
    if let Some(address) = IMPORTS.lock().open_again(raw, context) {
        return Ok(address);
    }
    let _entered = context.enter()?;
    let (address, reservation) = match IpcHandle::decode(raw)? {
        Some(handle) => {
            let reservation = map_pages(&handle, device)?;
            let offset = handle.address - handle.pages().start;
            (reservation.start + offset, Some(reservation))
        }
        None => (open_cuda_handle(raw)?, None),
    };
    let imported = Imported {
        context,
        reservation,
        handle: *raw,
        count: 1,
    };
    let mut imports = IMPORTS.lock();
    // Another thread may have opened it meanwhile.
    if let Some(address) = imports.open_again(raw, context) {
        return Ok(address);
    }
    imports.addresses.insert((*raw, context), address);
    imports.by_address.insert(address, imported);
    Ok(address)
}

/// Unmaps what [`open`] returned, once this process's work is done.
pub fn close(address: u64) -> Result<()> {
    let not_open = Error::NotABlock(address);
    let context = IMPORTS
        .lock()
        .by_address
        .get(&address)
        .ok_or(not_open)?
        .context;
    let Some(synchronized) = streams::unless_capturing(|| context.synchronize()) else {
        return Err(Status::Unsupported.with_message(
            "a shared block cannot be closed while a CUDA graph is being captured; close it after \
             the capture",
        ));
    };
    synchronized?;
    let _entered = context.enter()?;
    let Some(imported) = IMPORTS.lock().close(address) else {
        return Ok(());
    };
    match imported.reservation {
        Some(reservation) => drop(reservation),
        // SAFETY: CUDA opened it.
        None => unsafe { call!(cuIpcCloseMemHandle(address)) }?,
    }
    Ok(())
}

fn open_cuda_handle(raw: &RawHandle) -> Result<u64> {
    let handle = sys::CUipcMemHandle {
        reserved: raw.map(u8::cast_signed),
    };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the driver checks the handle.
    unsafe { get!(cuIpcOpenMemHandle_v2(handle, flags)) }
}

fn map_pages(handle: &IpcHandle, device: c_int) -> Result<Reservation> {
    let unreachable_error = || {
        Status::Invalid.with_message(
            "the shared block cannot be reached: it was freed, or its process has ended or is \
             outside this network namespace",
        )
    };
    let socket = connect(handle).map_err(|_| unreachable_error())?;
    let pages = handle.pages();
    let size = pages.end - pages.start;
    let reservation = Reservation::new(size, device)?;
    let next_page = || {
        let descriptor = receive_descriptor(&socket).ok_or_else(unreachable_error)?;
        import_page(descriptor.as_fd())
    };
    reservation.map(reservation.start, size, handle.page_size, next_page)?;
    Ok(reservation)
}

/// Succeeds only if the owner accepts the handle, whose sizes can then be believed.
fn connect(handle: &IpcHandle) -> io::Result<UnixStream> {
    let mut socket = UnixStream::connect_addr(&handle.socket_address()?)?;
    socket.set_read_timeout(Some(OWNER_TIMEOUT))?;
    socket.write_all(&handle.encode())?;
    socket.read_exact(&mut [0])?;
    Ok(socket)
}

fn receive_descriptor(socket: &UnixStream) -> Option<OwnedFd> {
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

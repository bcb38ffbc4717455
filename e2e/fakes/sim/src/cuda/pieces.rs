//! The card's memory. Each piece is a range of one sparse file, so that another process can map it,
//! and touching what is not mapped is a fault.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::c_int,
    fs::File,
    os::fd::{AsRawFd, FromRawFd},
    sync::{LazyLock, Mutex, MutexGuard},
};

use super::state::{Cuda, INVALID_VALUE, OUT_OF_MEMORY, call};
use crate::client::Device;

pub const PAGE: u64 = 2 << 20;
pub const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

pub struct Piece {
    /// The driver's handle, unless it is another process's.
    pub object: Option<u32>,
    /// Another process's file.
    pub file: Option<File>,
    pub offset: u64,
    pub size: u64,
    pub pool: usize,
}

pub struct Memory {
    pub file: File,
    pub end: u64,
    /// By handle or by address.
    pub pieces: BTreeMap<u64, Piece>,
    /// Each new pool's device.
    pub pools: Vec<u32>,
    /// Which device may use which page.
    pub access: BTreeSet<(u64, u32)>,
}

pub fn memory() -> MutexGuard<'static, Memory> {
    static MEMORY: LazyLock<Mutex<Memory>> = LazyLock::new(|| {
        // SAFETY: the descriptor is new.
        let file =
            unsafe { File::from_raw_fd(libc::memfd_create(c"gpu".as_ptr(), libc::MFD_CLOEXEC)) };
        file.set_len(1 << 50).unwrap();
        let (pieces, pools, access) = Default::default();
        Memory {
            file,
            end: PAGE,
            pieces,
            pools,
            access,
        }
        .into()
    });
    MEMORY.lock().unwrap()
}

/// Maps a piece, or else nothing, at an address or anywhere.
pub fn map(address: u64, size: u64, source: Option<(&File, u64)>, access: c_int) -> u64 {
    let (kind, fd, offset) = source.map_or(
        (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0),
        |(file, offset)| (libc::MAP_SHARED, file.as_raw_fd(), offset),
    );
    let flags = kind | libc::MAP_NORESERVE | if address == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: a fixed address is one that this file has reserved. The guard watches `mmap` itself.
    let mapped = unsafe { libc::syscall(libc::SYS_mmap, address, size, access, flags, fd, offset) };
    mapped.try_into().expect("addresses")
}

impl Memory {
    pub fn create(&mut self, object: u32, size: u64, pool: usize) -> Piece {
        let offset = self.end;
        self.end += size.next_multiple_of(PAGE);
        Piece {
            object: Some(object),
            file: None,
            offset,
            size,
            pool,
        }
    }

    pub fn map(&self, address: u64, piece: &Piece, access: c_int) -> u64 {
        map(
            address,
            piece.size,
            Some((piece.file.as_ref().unwrap_or(&self.file), piece.offset)),
            access,
        )
    }

    pub fn open(&mut self, piece: Piece) -> u64 {
        let address = self.map(0, &piece, READ_WRITE);
        self.pieces.insert(address, piece);
        address
    }
}

pub fn allocate(cuda: &Cuda, device: Device, size: u64, pool: usize) -> Result<u64, c_int> {
    let object = cuda
        .client
        .alloc_video_memory(device, size)
        .ok_or(OUT_OF_MEMORY)?;
    cuda.client.announce_mapping();
    let mut memory = memory();
    let piece = memory.create(object, size, pool);
    Ok(memory.open(piece))
}

pub fn release(cuda: &Cuda, key: u64) -> Result<u64, c_int> {
    let piece = memory().pieces.remove(&key).ok_or(INVALID_VALUE)?;
    piece
        .object
        .is_none_or(|object| cuda.client.free(object))
        .then_some(piece.size)
        .ok_or(INVALID_VALUE)
}

pub fn free(address: u64) -> c_int {
    // SAFETY: the piece was mapped there.
    let unmap = |size: u64| _ = unsafe { libc::syscall(libc::SYS_munmap, address, size) };
    call(|cuda| release(cuda, address).map(unmap))
}

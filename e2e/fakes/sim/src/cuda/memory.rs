//! The functions for plain allocations, CUDA pools and virtual memory.

use std::{
    ffi::c_int,
    fs::File,
    io::{Seek, SeekFrom},
    mem::ManuallyDrop,
    os::fd::{AsRawFd, FromRawFd, IntoRawFd},
    process, ptr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::{
    pieces::{PAGE, Piece, READ_WRITE, allocate, free, map, memory, release},
    state::{CUDA, INVALID_VALUE, MANAGED, OUT_OF_MEMORY, UNKNOWN, call, current},
    work::{self, Step},
};
use crate::driver;

/// A device's default pool is its number plus 1.
const FIRST_NEW_POOL: usize = 100;

static MANAGED_RANGES: AtomicU64 = AtomicU64::new(0);

pub fn has_managed_ranges() -> bool {
    MANAGED_RANGES.load(Relaxed) != 0
}

fn reopen(process: u32, fd: c_int) -> Result<File, c_int> {
    File::options()
        .read(true)
        .write(true)
        .open(format!("/proc/{process}/fd/{fd}"))
        .or(Err(INVALID_VALUE))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(pointer: &mut u64, bytes: u64) -> c_int {
    call(|cuda| allocate(cuda, cuda.current()?.0, bytes, 0).map(|address| *pointer = address))
}

/// Managed memory is an address range, which takes none of a card until it is prefetched. As in
/// the real library, a range that the driver will not validate gives an unknown error.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocManaged(pointer: &mut u64, bytes: u64, _flags: u32) -> c_int {
    static NEXT: AtomicU64 = AtomicU64::new(MANAGED);
    let length = bytes.next_multiple_of(PAGE);
    *pointer = NEXT.fetch_add(length, Relaxed);
    call(|cuda| {
        cuda.client
            .validate_range(*pointer, length)
            .then(|| _ = MANAGED_RANGES.fetch_add(1, Relaxed))
            .ok_or(UNKNOWN)
    })
}

/// It moves a whole range. Device -1 is the host.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPrefetchAsync(pointer: u64, bytes: u64, device: c_int) -> c_int {
    call(|cuda| {
        let device = u32::try_from(device)
            .ok()
            .map(|ordinal| cuda.device(ordinal))
            .transpose()?;
        let card = device.map(|(device, _)| device.card);
        driver::move_managed(pointer, bytes.next_multiple_of(PAGE), card);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(pointer: u64) -> c_int {
    if !(MANAGED..2 * MANAGED).contains(&pointer) {
        return free(pointer);
    }
    driver::move_managed(pointer, 0, None);
    MANAGED_RANGES.fetch_sub(1, Relaxed);
    // SAFETY: nothing is mapped in that part of the address space.
    unsafe {
        libc::munmap(
            ptr::without_provenance_mut(pointer.try_into().unwrap()),
            4096,
        )
    }
    .abs()
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcGetMemHandle(handle: &mut [u64; 4], address: u64) -> c_int {
    let memory = memory();
    let Some(piece) = memory.pieces.get(&address) else {
        return INVALID_VALUE;
    };
    *handle = [
        process::id().into(),
        memory.file.as_raw_fd().unsigned_abs().into(),
        piece.offset,
        piece.size,
    ];
    0
}

#[repr(C)]
pub struct IpcHandle([u64; 8]);

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcOpenMemHandle_v2(address: &mut u64, handle: IpcHandle) -> c_int {
    let [process, fd, offset, size, ..] = handle.0;
    call(|_| {
        let file = reopen(process.try_into().unwrap_or(0), fd.try_into().unwrap_or(0))?;
        *address = memory().open(Piece {
            object: None,
            file: Some(file),
            offset,
            size,
            pool: 0,
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuIpcCloseMemHandle(address: u64) -> c_int {
    free(address)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetDefaultMemPool(pool: &mut usize, device: u32) -> c_int {
    *pool = device as usize + 1;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetMemPool(pool: &mut usize, device: u32) -> c_int {
    *pool = device as usize + 1;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolCreate(pool: &mut usize, properties: &[u32; 4]) -> c_int {
    let pools = &mut memory().pools;
    *pool = FIRST_NEW_POOL + pools.len();
    pools.push(properties[3]);
    0
}

/// Pools keep nothing, so no setting matters.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAttribute() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAccess() -> c_int {
    0
}

/// Whatever is asked, it gives what the pool holds.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolGetAttribute(pool: usize, _: u32, value: &mut u64) -> c_int {
    *value = memory()
        .pieces
        .values()
        .filter(|piece| piece.pool == pool)
        .map(|piece| piece.size)
        .sum();
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolTrimTo(pool: usize) -> c_int {
    assert!(pool >= FIRST_NEW_POOL, "a default pool was trimmed");
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocFromPoolAsync(
    pointer: &mut u64,
    bytes: u64,
    pool: usize,
    stream: usize,
) -> c_int {
    let made_for = pool
        .checked_sub(FIRST_NEW_POOL)
        .map(|index| memory().pools[index]);
    let ordinal = made_for.unwrap_or_else(|| u32::try_from(pool - 1).unwrap());
    let mut capturing = 0;
    work::cuStreamIsCapturing(stream, &mut capturing);
    // A graph's memory is no part of the pool's.
    let pool = if capturing == 0 { pool } else { 0 };
    work::run_what_can();
    call(|cuda| {
        allocate(cuda, cuda.device(ordinal)?.0, bytes, pool).map(|address| *pointer = address)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(pointer: u64, stream: usize) -> c_int {
    let known = memory().pieces.contains_key(&pointer);
    if known {
        work::enqueue(stream, Step::Free(pointer))
    } else {
        INVALID_VALUE
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAllocationGranularity(size: &mut u64) -> c_int {
    *size = PAGE;
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressReserve(address: &mut u64, size: u64, alignment: u64) -> c_int {
    *address = map(0, size + alignment, None, libc::PROT_NONE).next_multiple_of(alignment);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAddressFree(address: u64, size: u64) -> c_int {
    // SAFETY: the caller reserved it.
    unsafe { libc::syscall(libc::SYS_munmap, address, size) };
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemCreate(handle: &mut u64, size: u64, properties: &[u32; 4]) -> c_int {
    call(|cuda| {
        let object = cuda
            .client
            .alloc_video_memory(cuda.device(properties[3])?.0, size);
        let mut memory = memory();
        let piece = memory.create(object.ok_or(OUT_OF_MEMORY)?, size, 0);
        *handle = piece.offset / PAGE;
        memory.pieces.insert(*handle, piece);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemRelease(handle: u64) -> c_int {
    call(|cuda| release(cuda, handle).map(drop))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemMap(address: u64, size: u64, _offset: u64, handle: u64) -> c_int {
    let mut memory = memory();
    let Some(piece) = memory.pieces.get_mut(&handle) else {
        return INVALID_VALUE;
    };
    // An imported piece learns its size here.
    piece.size = size;
    memory.map(address, &memory.pieces[&handle], libc::PROT_NONE);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemUnmap(address: u64, size: u64) -> c_int {
    if size == 0 {
        return INVALID_VALUE;
    }
    map(address, size, None, libc::PROT_NONE);
    let access = &mut memory().access;
    access
        .extract_if((address, 0)..(address + size, 0), |_| true)
        .count();
    0
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemSetAccess(
    address: u64,
    size: u64,
    list: *const [u32; 3],
    count: usize,
) -> c_int {
    if let Some(Some(cuda)) = CUDA.get() {
        cuda.client.announce_mapping();
    }
    // SAFETY: the caller passes that many entries, and has mapped the range.
    unsafe {
        for [_, device, _] in std::slice::from_raw_parts(list, count) {
            memory()
                .access
                .extend((0..size / PAGE).map(|page| (address + page * PAGE, *device)));
        }
        libc::syscall(libc::SYS_mprotect, address, size, READ_WRITE);
    }
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetAccess(flags: &mut u64, location: &[u32; 2], address: u64) -> c_int {
    *flags = 3 * u64::from(
        memory()
            .access
            .contains(&(address / PAGE * PAGE, location[1])),
    );
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxEnablePeerAccess(peer: usize) -> c_int {
    if peer == current() { INVALID_VALUE } else { 0 }
}

/// The descriptor's position says which piece it stands for.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemExportToShareableHandle(fd: &mut c_int, handle: u64) -> c_int {
    call(|_| {
        let memory = memory();
        let mut file = reopen(process::id(), memory.file.as_raw_fd())?;
        file.seek(SeekFrom::Start(
            memory.pieces.get(&handle).ok_or(INVALID_VALUE)?.offset,
        ))
        .unwrap();
        *fd = file.into_raw_fd();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemImportFromShareableHandle(handle: &mut u64, fd: c_int) -> c_int {
    // SAFETY: the caller keeps the descriptor open, and it is not closed here.
    let mut file = ManuallyDrop::new(unsafe { File::from_raw_fd(fd) })
        .try_clone()
        .unwrap();
    let (offset, mut memory) = (file.stream_position().unwrap(), memory());
    *handle = memory.end / PAGE;
    memory.end += PAGE;
    memory.pieces.insert(
        *handle,
        Piece {
            object: None,
            file: Some(file),
            offset,
            size: 0,
            pool: 0,
        },
    );
    0
}

//! CUDA's virtual memory: pages of a card, mapped into a range of addresses.

use std::{
    ffi::c_int,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use rustc_hash::FxHashMap;

use super::{
    access, call, get, handle, location, supports,
    sys::{self, CUdevice_attribute::*},
    word,
};
use crate::{
    error::{Result, Status},
    pool::{COARSE_PAGE, FINE_PAGE},
};

const DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A reserved range of addresses, and the pages that are mapped in it.
pub struct Pages {
    pub start: u64,
    pub size: u64,
    /// The devices that can use them.
    access: Vec<c_int>,
    /// Each page's handle and size, by its address.
    mapped: FxHashMap<u64, (u64, u64)>,
}

/// What a device's pages are to be like.
pub struct Kind(sys::CUmemAllocationProp);

// SAFETY: its one pointer is null.
unsafe impl Send for Kind {}

impl Kind {
    pub fn of(device: c_int) -> Result<Self> {
        let has = |feature| supports(device, feature);
        if !has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED) {
            return Err(Status::Unsupported.because("the card has no virtual memory management"));
        }
        let can_export = has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED);
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: match can_export {
                true => DESCRIPTOR,
                false => sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            },
            location: location(device),
            win32HandleMetaData: std::ptr::null_mut(),
            allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                // So that network cards can reach them, as they can reach what `cudaMalloc` gives.
                gpuDirectRDMACapable: has(
                    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                )
                .into(),
                usage: 0,
                reserved: [0; 4],
            },
        };
        let least = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the properties are only read.
        match unsafe { get!(cuMemGetAllocationGranularity(&properties, least)) }? as u64 {
            size if FINE_PAGE.is_multiple_of(size) => Ok(Self(properties)),
            _ => Err(Status::Unsupported.because("the card's pages are larger than 2 MiB")),
        }
    }

    pub fn create(&self, size: u64) -> Result<u64> {
        // SAFETY: the properties are only read.
        unsafe { get!(cuMemCreate(word(size), &self.0, 0)) }
    }

    /// Whether the driver will give this much just now.
    pub fn try_out(&self, size: u64) -> Result<()> {
        // SAFETY: the handle is new.
        self.create(size)
            .and_then(|page| unsafe { call!(cuMemRelease(page)) })
    }
}

/// The page that another process has exported to a descriptor.
pub fn import(source: BorrowedFd) -> Result<u64> {
    let number = handle(source.as_raw_fd().unsigned_abs() as usize);
    // SAFETY: the driver takes the descriptor's number in place of a pointer.
    unsafe { get!(cuMemImportFromShareableHandle(number, DESCRIPTOR)) }
}

impl Pages {
    pub fn reserve(size: u64, device: c_int) -> Result<Self> {
        // SAFETY: it takes only a place for its result.
        let start = unsafe { get!(cuMemAddressReserve(word(size), word(COARSE_PAGE), 0, 0)) }?;
        Ok(Self {
            start,
            size,
            access: vec![device],
            mapped: FxHashMap::default(),
        })
    }

    /// Fills an empty part of the range with pages from `next`, or else leaves it empty.
    pub fn map(
        &mut self,
        start: u64,
        size: u64,
        page: u64,
        mut next: impl FnMut() -> Result<u64>,
    ) -> Result<()> {
        let mapped = (start..start + size)
            .step_by(word(page))
            .try_for_each(|address| {
                let handle = next()?;
                // SAFETY: the addresses are ours and empty, and the handle is new.
                unsafe {
                    call!(cuMemMap(address, word(page), 0, handle, 0))
                        .inspect_err(|_| _ = call!(cuMemRelease(handle)))?;
                }
                self.mapped.insert(address, (handle, page));
                Ok(())
            });
        let opened = mapped.and_then(|()| open_to(&self.access, start, size));
        opened.inspect_err(|_| _ = self.unmap(start, size, page))
    }

    /// Gives back whichever of these pages are mapped. The driver does not wait for work that uses
    /// them.
    pub fn unmap(&mut self, start: u64, size: u64, page: u64) -> Result<()> {
        (start..start + size)
            .step_by(word(page))
            .try_for_each(|address| {
                let Some(&(handle, _)) = self.mapped.get(&address) else {
                    return Ok(());
                };
                // SAFETY: the page is ours, and the caller answers for its being unused.
                unsafe {
                    call!(cuMemUnmap(address, word(page)))?;
                    self.mapped.remove(&address);
                    call!(cuMemRelease(handle))
                }
            })
    }

    /// Lets another device use every page, now and later.
    pub fn admit(&mut self, peer: c_int) -> Result<()> {
        if !self.access.contains(&peer) {
            self.mapped
                .iter()
                .try_for_each(|(start, (_, size))| open_to(&[peer], *start, *size))?;
            self.access.push(peer);
        }
        Ok(())
    }

    pub fn export(&self, address: u64) -> Result<OwnedFd> {
        let (page, _) = self
            .mapped
            .get(&address)
            .ok_or(crate::error::Error::NotABlock(address))?;
        let (mut fd, kind) = (-1, DESCRIPTOR);
        // SAFETY: for this kind the driver writes a new descriptor, which is then ours.
        unsafe {
            call!(cuMemExportToShareableHandle(
                (&raw mut fd).cast(),
                *page,
                kind,
                0
            ))?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        for (address, (_, page)) in self.mapped.clone() {
            let _ = self.unmap(address, page, page);
        }
        // SAFETY: the range is ours.
        let _ = unsafe { call!(cuMemAddressFree(self.start, word(self.size))) };
    }
}

fn open_to(devices: &[c_int], start: u64, size: u64) -> Result<()> {
    let list: Vec<_> = devices.iter().copied().map(access).collect();
    // SAFETY: the list has that many entries.
    unsafe { call!(cuMemSetAccess(start, word(size), list.as_ptr(), list.len())) }
}

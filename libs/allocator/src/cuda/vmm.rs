//! CUDA's virtual memory management (VMM): pages of a card, mapped into a range of addresses.

use std::{
    ffi::c_int,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
};

use cudarc::driver::sys::{self, CUdevice_attribute::*};
use rustc_hash::FxHashMap;
use tranche_heap::{COARSE_PAGE, FINE_PAGE};

use super::{
    api::{call, get, pointer, supports, to_usize},
    memory::{location, read_write_access},
};
use crate::error::{Error, Result, Status};

const FILE_DESCRIPTOR: sys::CUmemAllocationHandleType =
    sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// The driver's handle for a page of physical memory.
pub type PageHandle = sys::CUmemGenericAllocationHandle;

/// What a device's pages are created with.
pub struct PageProperties(sys::CUmemAllocationProp);

// SAFETY: its one pointer is null.
unsafe impl Send for PageProperties {}

impl PageProperties {
    pub fn for_device(device: c_int) -> Result<Self> {
        let has = |feature| supports(device, feature);
        if !has(CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED) {
            return Err(
                Status::Unsupported.with_message("the card has no virtual memory management")
            );
        }
        let handle_type = if has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED) {
            FILE_DESCRIPTOR
        } else {
            sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE
        };
        // Network cards can reach what `cudaMalloc` gives, so they must reach these pages too.
        let has_rdma = has(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let properties = sys::CUmemAllocationProp {
            type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            requestedHandleTypes: handle_type,
            location: location(device),
            win32HandleMetaData: ptr::null_mut(),
            allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
                compressionType: 0,
                gpuDirectRDMACapable: has_rdma.into(),
                usage: 0,
                reserved: [0; 4],
            },
        };
        let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        // SAFETY: the properties are only read.
        let granularity = unsafe { get!(cuMemGetAllocationGranularity(&properties, minimum)) }?;
        if !FINE_PAGE.is_multiple_of(granularity as u64) {
            return Err(Status::Unsupported.with_message("the card's pages are larger than 2 MiB"));
        }
        Ok(Self(properties))
    }

    pub fn create_page(&self, size: u64) -> Result<PageHandle> {
        // SAFETY: the properties are only read.
        unsafe { get!(cuMemCreate(to_usize(size), &self.0, 0)) }
    }

    /// Fails unless the driver will give this much just now.
    pub fn probe(&self, size: u64) -> Result<()> {
        let page = self.create_page(size)?;
        // SAFETY: the handle is new.
        unsafe { call!(cuMemRelease(page)) }
    }
}

/// The page that another process has exported to a descriptor.
pub fn import_page(source: BorrowedFd) -> Result<PageHandle> {
    let number = pointer(source.as_raw_fd().unsigned_abs() as usize);
    // SAFETY: the driver takes the descriptor's number in place of a pointer.
    unsafe { get!(cuMemImportFromShareableHandle(number, FILE_DESCRIPTOR)) }
}

#[derive(Clone, Copy)]
struct Page {
    handle: PageHandle,
    size: u64,
}

/// A reserved range of addresses, and the pages that are mapped in it.
pub struct Reservation {
    pub start: u64,
    pub size: u64,
    /// The devices that can use its pages.
    devices: Vec<c_int>,
    /// By address.
    pages: FxHashMap<u64, Page>,
}

impl Reservation {
    pub fn new(size: u64, device: c_int) -> Result<Self> {
        let alignment = to_usize(COARSE_PAGE);
        // SAFETY: it takes only a place for its result.
        let start = unsafe { get!(cuMemAddressReserve(to_usize(size), alignment, 0, 0)) }?;
        Ok(Self {
            start,
            size,
            devices: vec![device],
            pages: FxHashMap::default(),
        })
    }

    /// Fills an empty part of the range with pages from `next_page`, or else leaves it empty.
    pub fn map(
        &mut self,
        start: u64,
        size: u64,
        page_size: u64,
        mut next_page: impl FnMut() -> Result<PageHandle>,
    ) -> Result<()> {
        let count = to_usize(size / page_size);
        let reserved = self.pages.try_reserve(count);
        reserved.map_err(|_| Error::OutOfHostMemory)?;
        let result = (start..start + size)
            .step_by(to_usize(page_size))
            .try_for_each(|address| self.map_page(address, page_size, next_page()?))
            .and_then(|()| set_access(&self.devices, start, size));
        if result.is_err() {
            let _ = self.unmap(start, size, page_size);
        }
        result
    }

    /// Gives back whichever of these pages are mapped. The driver does not wait for work that uses
    /// them.
    pub fn unmap(&mut self, start: u64, size: u64, page_size: u64) -> Result<()> {
        for address in (start..start + size).step_by(to_usize(page_size)) {
            let Some(&page) = self.pages.get(&address) else {
                continue;
            };
            // SAFETY: the page is ours, and the caller answers for its being unused.
            unsafe { call!(cuMemUnmap(address, to_usize(page_size))) }?;
            self.pages.remove(&address);
            // SAFETY: the handle is ours, and has just been forgotten.
            unsafe { call!(cuMemRelease(page.handle)) }?;
        }
        Ok(())
    }

    /// Lets another device use every page, now and later.
    pub fn enable_peer_access(&mut self, peer: c_int) -> Result<()> {
        if !self.devices.contains(&peer) {
            for (address, page) in &self.pages {
                set_access(&[peer], *address, page.size)?;
            }
            self.devices.push(peer);
        }
        Ok(())
    }

    /// A descriptor by which another process can import the page at this address.
    pub fn export_page(&self, address: u64) -> Result<OwnedFd> {
        let page = self.pages.get(&address).ok_or(Error::NotABlock(address))?;
        let mut descriptor = -1;
        // SAFETY: for this type of handle the driver writes a new descriptor, which is then ours.
        unsafe {
            call!(cuMemExportToShareableHandle(
                (&raw mut descriptor).cast(),
                page.handle,
                FILE_DESCRIPTOR,
                0
            ))?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    /// Takes over the handle, and releases it if it cannot be mapped.
    fn map_page(&mut self, address: u64, size: u64, handle: PageHandle) -> Result<()> {
        // SAFETY: the addresses are ours and empty, and the handle is new.
        if let Err(error) = unsafe { call!(cuMemMap(address, to_usize(size), 0, handle, 0)) } {
            // SAFETY: nothing else has the handle.
            let _ = unsafe { call!(cuMemRelease(handle)) };
            return Err(error);
        }
        self.pages.insert(address, Page { handle, size });
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for (address, page) in self.pages.clone() {
            let _ = self.unmap(address, page.size, page.size);
        }
        // SAFETY: the range is ours.
        let _ = unsafe { call!(cuMemAddressFree(self.start, to_usize(self.size))) };
    }
}

fn set_access(devices: &[c_int], start: u64, size: u64) -> Result<()> {
    let list: Vec<_> = devices.iter().copied().map(read_write_access).collect();
    // SAFETY: the list has that many entries.
    unsafe {
        call!(cuMemSetAccess(
            start,
            to_usize(size),
            list.as_ptr(),
            list.len()
        ))
    }
}

//! CUDA's virtual memory management (VMM): pages of a card, mapped into a range of addresses.

use std::{
    ffi::c_int,
    os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
    ptr,
    sync::{Mutex, MutexGuard, PoisonError},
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
// SAFETY: the same, and it is never changed.
unsafe impl Sync for PageProperties {}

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

/// A page that is mapped.
#[derive(Clone, Copy)]
pub struct Page {
    pub address: u64,
    pub size: u64,
    handle: PageHandle,
}

impl Page {
    /// Takes over the handle, and releases it if it cannot be mapped.
    fn map(address: u64, size: u64, handle: PageHandle) -> Result<Self> {
        // SAFETY: the addresses are ours and empty, and the handle is new.
        if let Err(error) = unsafe { call!(cuMemMap(address, to_usize(size), 0, handle, 0)) } {
            // SAFETY: nothing else has the handle.
            let _ = unsafe { call!(cuMemRelease(handle)) };
            return Err(error);
        }
        Ok(Self {
            address,
            size,
            handle,
        })
    }

    /// Gives it back to the driver, which does not wait for work that uses it. If this fails, the page
    /// is still mapped.
    pub fn unmap(self) -> Result<()> {
        // SAFETY: the page and its handle are ours, and the caller answers for its being unused.
        unsafe {
            call!(cuMemUnmap(self.address, to_usize(self.size)))?;
            let _ = call!(cuMemRelease(self.handle));
        }
        Ok(())
    }
}

/// A reserved range of addresses, and the pages that are mapped in it.
///
/// A process may be parked while one of its threads is in any of these functions, and parking replaces
/// the pages in the table. So a thread takes a page out of the table for as long as it uses the handle,
/// and never calls the driver while it has the table locked.
pub struct Reservation {
    pub start: u64,
    pub size: u64,
    table: Mutex<Table>,
}

struct Table {
    /// The devices that can use the pages.
    devices: Vec<c_int>,
    /// By address. None is a page that [`Reservation::take_all`] has taken.
    pages: FxHashMap<u64, Option<Page>>,
}

impl Reservation {
    pub fn new(size: u64, device: c_int) -> Result<Self> {
        let alignment = to_usize(COARSE_PAGE);
        // SAFETY: it takes only a place for its result.
        let start = unsafe { get!(cuMemAddressReserve(to_usize(size), alignment, 0, 0)) }?;
        let table = Mutex::new(Table {
            devices: vec![device],
            pages: FxHashMap::default(),
        });
        Ok(Self { start, size, table })
    }

    /// Fills an empty part of the range with pages from `next_page`, or else leaves it empty.
    pub fn map(
        &self,
        start: u64,
        size: u64,
        page_size: u64,
        mut next_page: impl FnMut() -> Result<PageHandle>,
    ) -> Result<()> {
        let count = to_usize(size / page_size);
        let mut mapped = Vec::new();
        let reserved = self.table().pages.try_reserve(count);
        let reserved = reserved.and_then(|()| mapped.try_reserve(count));
        reserved.map_err(|_| Error::OutOfHostMemory)?;
        let devices = self.table().devices.clone();
        let result = (start..start + size)
            .step_by(to_usize(page_size))
            .try_for_each(|address| {
                Page::map(address, page_size, next_page()?).map(|page| mapped.push(page))
            })
            .and_then(|()| set_access(&devices, start, size));
        match result {
            Ok(()) => self.put(&mapped),
            Err(_) => mapped.into_iter().for_each(|page| _ = page.unmap()),
        }
        result
    }

    /// Gives back whichever of these pages are mapped. The driver does not wait for work that uses
    /// them.
    pub fn unmap(&self, start: u64, size: u64, page_size: u64) -> Result<()> {
        for address in (start..start + size).step_by(to_usize(page_size)) {
            if let Some(page) = self.take(address)? {
                page.unmap().inspect_err(|_| self.put(&[page]))?;
            }
        }
        Ok(())
    }

    /// Lets another device use every page, now and later.
    pub fn enable_peer_access(&self, peer: c_int) -> Result<()> {
        let mut table = self.table();
        if table.devices.contains(&peer) {
            return Ok(());
        }
        // This comes first, so that a page which is mapped again meanwhile gets the access too.
        table.devices.push(peer);
        let pages: Vec<_> = table.pages.values().flatten().copied().collect();
        drop(table);
        let allow = |page: &Page| set_access(&[peer], page.address, page.size);
        let allowed = pages.iter().try_for_each(allow);
        allowed.inspect_err(|_| self.table().devices.retain(|device| *device != peer))
    }

    /// A descriptor by which another process can import the page at this address.
    pub fn export_page(&self, address: u64) -> Result<OwnedFd> {
        let page = self.take(address)?.ok_or(Error::NotABlock(address))?;
        let mut descriptor = -1;
        // SAFETY: for this type of handle the driver writes a new descriptor, which is then ours.
        let exported = unsafe {
            call!(cuMemExportToShareableHandle(
                (&raw mut descriptor).cast(),
                page.handle,
                FILE_DESCRIPTOR,
                0
            ))
            .map(|()| OwnedFd::from_raw_fd(descriptor))
        };
        self.put(&[page]);
        exported
    }

    pub fn is_empty(&self) -> bool {
        self.table().pages.is_empty()
    }

    /// Takes the pages in order to park them. Each must be put back, or be mapped again, before the
    /// process wakes.
    pub fn take_all(&self) -> Result<Vec<Page>> {
        let mut table = self.table();
        let mut pages = Vec::new();
        let reserved = pages.try_reserve(table.pages.len());
        reserved.map_err(|_| Error::OutOfHostMemory)?;
        pages.extend(table.pages.values_mut().filter_map(Option::take));
        Ok(pages)
    }

    pub fn put(&self, pages: &[Page]) {
        let entries = pages.iter().map(|page| (page.address, Some(*page)));
        self.table().pages.extend(entries);
    }

    fn take(&self, address: u64) -> Result<Option<Page>> {
        loop {
            let mut table = self.table();
            if !matches!(table.pages.get(&address), Some(None)) {
                return Ok(table.pages.remove(&address).flatten());
            }
            drop(table);
            // The page is parked. Any call wakes the process, and returns once it is awake.
            // SAFETY: it takes only a place for its result.
            unsafe { get!(cuDeviceGetCount()) }?;
        }
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        for (_, page) in self.table().pages.drain() {
            let _ = page.map(Page::unmap);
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

//! PyTorch's `DeviceStats`, in either of the layouts that it has had.

use std::mem::MaybeUninit;

use super::library::{Library, RawStats};

/// The places in one of PyTorch's arrays of statistics, as in its `StatType`.
pub const ALL: usize = 0;
pub const SMALL: usize = 1;
pub const LARGE: usize = 2;

/// `c10::CachingAllocator::Stat`
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Stat {
    pub current: i64,
    pub peak: i64,
    pub allocated: i64,
    pub freed: i64,
}

pub type StatArray = [Stat; 3];

/// The fields that are used, each by the number of arrays before it.
#[derive(Clone, Copy)]
pub enum Field {
    Allocation = 0,
    Active = 2,
    AllocatedBytes = 4,
    ReservedBytes = 5,
    ActiveBytes = 6,
    RequestedBytes = 8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Arrays,
    /// From 2.13, a hash map follows `reserved_bytes`. Its first word is its table, which it owns.
    WithMap,
}

impl Layout {
    pub const ALL: [Self; 2] = [Self::Arrays, Self::WithMap];
    const MAP_OFFSET: usize = Field::ActiveBytes as usize * size_of::<StatArray>();
    const MAP_SIZE: usize = 32;

    /// # Safety
    ///
    /// `stats` must point to a `DeviceStats` of this layout, which nothing else is using.
    pub unsafe fn field<'a>(self, stats: *mut RawStats, field: Field) -> &'a mut StatArray {
        let mut offset = field as usize * size_of::<StatArray>();
        if self == Self::WithMap && offset >= Self::MAP_OFFSET {
            offset += Self::MAP_SIZE;
        }
        // SAFETY: the caller's promise.
        unsafe { &mut *stats.byte_add(offset).cast() }
    }
}

/// A copy of the figures of PyTorch's own cache.
pub struct CacheStats(MaybeUninit<RawStats>);

impl CacheStats {
    /// Until the layout is known, so that [`Self::destroy`] can be called, each copy may leak a little.
    pub fn read(torch: &Library, device: i8) -> Self {
        let mut place = MaybeUninit::zeroed();
        // SAFETY: it is PyTorch's own function, and the place is far larger than its result.
        unsafe { (torch.native.stats)(place.as_mut_ptr(), torch.allocator, device) };
        Self(place)
    }

    pub fn get(&mut self, layout: Layout, field: Field) -> StatArray {
        // SAFETY: under either layout the field lies within the place, which is all initialised.
        *unsafe { layout.field(self.0.as_mut_ptr(), field) }
    }

    /// # Safety
    ///
    /// `layout` must be the one that this PyTorch has.
    pub unsafe fn destroy(self, torch: &Library, layout: Layout) {
        if layout == Layout::WithMap {
            // SAFETY: the table came from `operator new`, and its entries have no destructors.
            unsafe {
                let table = self.0.as_ptr().byte_add(Layout::MAP_OFFSET).cast::<usize>();
                (torch.operator_delete)(*table);
            }
        }
    }
}

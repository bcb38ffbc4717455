//! What is used of PyTorch's C++ libraries. Each function is found by its mangled name, which says
//! what it takes, so no compiler is needed and a change of signature cannot go unnoticed.

use std::{
    ffi::{CString, c_void},
    mem,
    ops::Range,
    slice,
};

use crate::{cuda, symbols::find};

/// A `CUDAAllocator`, whose first word points to its table of virtual functions.
pub type This = *mut *const usize;
pub type Deleter = unsafe extern "C-unwind" fn(u64);
/// `MempoolId_t`
pub type MempoolId = [u64; 2];

/// `c10::DataPtr`
#[repr(C)]
pub struct DataPtr {
    pub data: u64,
    pub deleter: Option<Deleter>,
    pub context: u64,
    /// Its type and index.
    pub device: [i8; 2],
}

/// `c10::DeviceType::CUDA`
pub const CUDA: i8 = 1;

/// `c10::cuda::CUDAStream`
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Stream([u64; 2]);

/// Room for PyTorch's `DeviceStats`, which has never been half as large.
pub type RawStats = [u64; 320];

/// `ShareableHandle`, with libstdc++'s `std::string`.
#[repr(C)]
pub struct ShareableHandle {
    pub offset: i64,
    pub text: *mut c_void,
    pub length: usize,
    pub capacity: [usize; 2],
}

/// Declares the allocator's virtual functions that are overridden, each with its mangled name.
macro_rules! methods {
    ($($field:ident = $name:literal: fn($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[derive(Clone, Copy)]
        pub struct Methods {
            $(pub $field: unsafe extern "C-unwind" fn($($argument),*) $(-> $result)?,)*
        }

        impl Methods {
            const NAMES: &[&str] = &[$($name),*];

            /// # Safety
            ///
            /// The addresses must be of the functions that are named, in that order.
            unsafe fn from_addresses(mut addresses: impl Iterator<Item = usize>) -> Option<Self> {
                // SAFETY: the caller's promise.
                Some(Self { $($field: unsafe { mem::transmute_copy(&addresses.next()?) },)* })
            }

            fn addresses(&self) -> Vec<usize> {
                vec![$(self.$field as usize),*]
            }
        }
    };
}

// A result with a destructor, or a large one, is written to a first argument, which is returned.
methods! {
    allocate = "8allocateEm": fn(*mut DataPtr, This, u64) -> *mut DataPtr;
    raw_alloc = "9raw_allocEm": fn(This, u64) -> u64;
    raw_alloc_on = "21raw_alloc_with_streamEmP11CUstream_st": fn(This, u64, usize) -> u64;
    raw_delete = "10raw_deleteEPv": fn(This, u64);
    base_of = "17getBaseAllocationEPvPm": fn(This, u64, *mut u64) -> u64;
    raw_deleter = "11raw_deleterEv": fn(This) -> Deleter;
    record_stream = "12recordStreamERKN3c107DataPtrENS3_4cuda10CUDAStreamE": fn(This, *const DataPtr, Stream);
    empty_cache = "10emptyCacheESt4pairIyyE": fn(This, u64, u64);
    begin_pool = "19beginAllocateToPoolEaSt4pairIyyESt8functionIFbP11CUstream_stEE": fn(This, i8, u64, u64, usize);
    end_pool = "17endAllocateToPoolEaSt4pairIyyE": fn(This, i8, u64, u64);
    stats = "14getDeviceStatsEa": fn(*mut RawStats, This, i8) -> *mut RawStats;
    reset_peaks = "14resetPeakStatsEa": fn(This, i8);
    reset_totals = "21resetAccumulatedStatsEa": fn(This, i8);
    cache_info = "9cacheInfoEaPm": fn(This, i8, *mut u64);
    set_fraction = "17setMemoryFractionEda": fn(This, f64, i8);
    share = "14shareIpcHandleEPv": fn(*mut ShareableHandle, This, u64) -> *mut ShareableHandle;
    copy = "11memcpyAsyncEPviPKvimP11CUstream_stb": fn(This, u64, i32, u64, i32, u64, usize, bool) -> u32;
}

pub struct Library {
    pub allocator: This,
    /// The functions that the allocator came with.
    pub native: Methods,
    /// The index of each in its table of virtual functions.
    slots: Vec<usize>,
    table_length: usize,
    pub current_device: unsafe extern "C-unwind" fn() -> i8,
    pub current_stream: unsafe extern "C-unwind" fn(i8) -> Stream,
    pub stream_handle: unsafe extern "C-unwind" fn(&Stream) -> usize,
    pub is_profiling: unsafe extern "C-unwind" fn() -> bool,
    pub memcpy_peer: unsafe extern "C" fn(u64, i32, u64, i32, u64, usize) -> u32,
    pub operator_delete: unsafe extern "C" fn(usize),
    /// The addresses of `libtorch_python.so`.
    pub python_bindings: Range<usize>,
}

// SAFETY: PyTorch's allocator lasts as long as the process, and is thread-safe.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}

/// The pluggable allocator has the same base class, and unlike the native one it exports its names.
const PLUGGABLE: &str = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator";
/// A table of virtual functions starts with an offset and a type, before where objects point.
const TABLE_HEAD: usize = 2;

impl Library {
    /// `torch_cuda` is an open `libtorch_cuda.so`. Fails with the name of what it lacks.
    pub fn find(torch_cuda: *mut c_void) -> Result<Self, String> {
        /// # Safety
        ///
        /// As for `find`.
        unsafe fn require<F>(library: *mut c_void, name: &str) -> Result<F, String> {
            let text = CString::new(name).unwrap_or_default();
            // SAFETY: the caller's promise.
            unsafe { find(library, &text) }.ok_or_else(|| name.into())
        }
        // SAFETY: each type is what the mangled name says. The table's symbol gives its size, and
        // the native allocator's table has the base class's functions in the same slots.
        unsafe {
            let pluggable_table: *const usize = require(torch_cuda, &format!("_ZTVN{PLUGGABLE}E"))?;
            let pluggable_table = slice::from_raw_parts(
                pluggable_table,
                symbol_size(pluggable_table.cast()) / size_of::<usize>(),
            );
            let slot_of = |name: &&str| {
                let address = require::<usize>(torch_cuda, &format!("_ZN{PLUGGABLE}{name}"))
                    .or_else(|_| require(torch_cuda, &format!("_ZNK{PLUGGABLE}{name}")))?;
                // The linker may have folded functions that do the same into one.
                let mut found =
                    (0..pluggable_table.len()).filter(|slot| pluggable_table[*slot] == address);
                found
                    .next()
                    .filter(|_| found.next().is_none())
                    .ok_or_else(|| name.to_string())
            };
            let slots = Methods::NAMES
                .iter()
                .map(slot_of)
                .collect::<Result<Vec<_>, _>>()?;
            let allocator = *require::<*const This>(
                torch_cuda,
                "_ZN3c104cuda20CUDACachingAllocator9allocatorE",
            )?;
            let table = (*allocator).sub(TABLE_HEAD);
            let native = Methods::from_addresses(slots.iter().map(|slot| *table.add(*slot)));
            Ok(Self {
                allocator,
                native: native.ok_or("its functions")?,
                slots,
                table_length: pluggable_table.len(),
                current_device: require(torch_cuda, "_ZN3c104cuda14current_deviceEv")?,
                current_stream: require(torch_cuda, "_ZN3c104cuda20getCurrentCUDAStreamEa")?,
                stream_handle: require(torch_cuda, "_ZNK3c104cuda10CUDAStream6streamEv")?,
                is_profiling: require(torch_cuda, "_ZN3c1022memoryProfilingEnabledEv")?,
                memcpy_peer: require(torch_cuda, "cudaMemcpyPeerAsync")?,
                // One that the program has preloaded comes first.
                operator_delete: require(libc::RTLD_DEFAULT, "_ZdlPv")
                    .or_else(|_| require(torch_cuda, "_ZdlPv"))?,
                python_bindings: addresses_of(b"/libtorch_python.so"),
            })
        }
    }

    /// Makes the native allocator an object of a subclass with these functions.
    pub fn subclass(&self, methods: &Methods) {
        // The native class may add virtual functions of its own after those of the base.
        const MAX_OWN_METHODS: usize = 16;
        // SAFETY: the table is among other read-only data of its library. The new one is never
        // freed, and no thread is using the allocator yet.
        unsafe {
            let old = slice::from_raw_parts(
                (*self.allocator).sub(TABLE_HEAD),
                self.table_length + MAX_OWN_METHODS,
            );
            let new = old.to_vec().leak();
            for (slot, address) in self.slots.iter().zip(methods.addresses()) {
                new[*slot] = address;
            }
            self.allocator.write(new[TABLE_HEAD..].as_ptr());
        }
    }
}

fn addresses_of(name: &[u8]) -> Range<usize> {
    let mut addresses = 0..0;
    tranche_sys::loader::each_image(|image| {
        if image.name().ends_with(name) {
            addresses = image.extent();
        }
    });
    addresses
}

fn symbol_size(address: *const c_void) -> usize {
    const RTLD_DL_SYMENT: i32 = 1;
    let mut symbol: *const libc::Elf64_Sym = std::ptr::null();
    // SAFETY: with that flag it gives the symbol's entry, which lasts as long as its library.
    unsafe {
        libc::dladdr1(
            address,
            &mut mem::zeroed(),
            (&raw mut symbol).cast(),
            RTLD_DL_SYMENT,
        );
        symbol
            .as_ref()
            .map_or(0, |symbol| cuda::to_usize(symbol.st_size))
    }
}

//! As much of CUDA's driver API as takes and counts memory. A context is its device's number plus 1.

use std::{
    cell::Cell,
    collections::BTreeMap,
    env,
    ffi::c_int,
    ptr,
    sync::{
        Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::{
    cards::TABLE,
    client::{Client, Device},
};

const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const NOT_INITIALIZED: c_int = 3;
const NO_DEVICE: c_int = 100;
const INVALID_DEVICE: c_int = 101;
const INVALID_CONTEXT: c_int = 201;
const UNKNOWN: c_int = 999;
/// Where managed ranges start: far from anything that is really mapped.
const MANAGED: u64 = 1 << 44;
/// Less than a real context, so that the smallest shares can be tested.
const CONTEXT_BYTES: u64 = 64 << 20;

struct Cuda {
    client: Client,
    /// The visible devices in CUDA's order, each with its size as it was at `cuInit`.
    devices: Vec<(Device, u64)>,
    /// The objects of each device's primary context.
    contexts: Mutex<BTreeMap<usize, [u32; 2]>>,
}

static CUDA: OnceLock<Option<Cuda>> = OnceLock::new();

thread_local! {
    static CURRENT: Cell<usize> = const { Cell::new(0) };
}

impl Cuda {
    fn start() -> Option<Self> {
        let client = Client::connect()?;
        let find = |name: &str| match name.parse::<usize>() {
            Ok(index) => client.devices.get(index),
            Err(_) => {
                client.devices.iter().find(|device| TABLE.cards[device.card as usize].uuid == name)
            }
        };
        let chosen = match env::var("CUDA_VISIBLE_DEVICES") {
            Ok(names) => names.split(',').map_while(find).copied().collect(),
            Err(_) => client.devices.clone(),
        };
        let devices: Vec<_> =
            chosen.into_iter().map(|device| (device, client.sizes(device).heap)).collect();
        (!devices.is_empty()).then(|| Self { client, devices, contexts: Mutex::default() })
    }

    fn device(&self, ordinal: u32) -> Result<(Device, u64), c_int> {
        self.devices.get(ordinal as usize).copied().ok_or(INVALID_DEVICE)
    }

    fn current(&self) -> Result<(Device, u64), c_int> {
        self.devices.get(CURRENT.get().wrapping_sub(1)).copied().ok_or(INVALID_CONTEXT)
    }

    fn new_context(&self, device: Device) -> Option<[u32; 2]> {
        let group = self.client.alloc(device.handle, 0xA06C, &mut ())?;
        let share = self.client.alloc(group, 0x9067, &mut ());
        let memory = share.and_then(|_| self.client.alloc_video_memory(device, CONTEXT_BYTES));
        match memory {
            Some(_) => self.client.validate_range(MANAGED / 2, 2 << 20),
            None => self.client.free(group),
        };
        Some([group, memory?])
    }
}

fn call(step: impl FnOnce(&Cuda) -> Result<(), c_int>) -> c_int {
    CUDA.get().and_then(Option::as_ref).ok_or(NOT_INITIALIZED).and_then(step).err().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: u32) -> c_int {
    CUDA.get_or_init(Cuda::start).as_ref().map_or(NO_DEVICE, |_| 0)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: &mut u32) -> c_int {
    call(|cuda| cuda.devices.len().try_into().map(|n| *count = n).or(Err(INVALID_VALUE)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(device: &mut u32, ordinal: u32) -> c_int {
    call(|cuda| cuda.device(ordinal).map(|_| *device = ordinal))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceTotalMem_v2(bytes: &mut u64, device: u32) -> c_int {
    call(|cuda| cuda.device(device).map(|(_, total)| *bytes = total))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, ordinal: u32) -> c_int {
    call(|cuda| {
        let (device, _) = cuda.device(ordinal)?;
        *context = ordinal as usize + 1;
        if let std::collections::btree_map::Entry::Vacant(place) =
            cuda.contexts.lock().unwrap().entry(*context)
        {
            place.insert(cuda.new_context(device).ok_or(OUT_OF_MEMORY)?);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: u32) -> c_int {
    call(|cuda| {
        let objects =
            cuda.contexts.lock().unwrap().remove(&(ordinal as usize + 1)).ok_or(INVALID_CONTEXT)?;
        objects
            .into_iter()
            .all(|handle| cuda.client.free(handle))
            .then_some(())
            .ok_or(INVALID_CONTEXT)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> c_int {
    CURRENT.set(context);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemGetInfo_v2(free: &mut u64, total: &mut u64) -> c_int {
    call(|cuda| {
        cuda.current()
            .map(|(device, size)| (*free, *total) = (cuda.client.sizes(device).free, size))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(pointer: &mut u64, bytes: u64) -> c_int {
    call(|cuda| {
        *pointer =
            cuda.client.alloc_video_memory(cuda.current()?.0, bytes).ok_or(OUT_OF_MEMORY)?.into();
        Ok(())
    })
}

/// Managed memory is an address range, and takes none of the simulated card.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocManaged(pointer: &mut u64, bytes: u64, _flags: u32) -> c_int {
    static NEXT: AtomicU64 = AtomicU64::new(MANAGED);
    let length = bytes.next_multiple_of(2 << 20);
    *pointer = NEXT.fetch_add(length, Relaxed);
    call(|cuda| cuda.client.validate_range(*pointer, length).then_some(()).ok_or(UNKNOWN))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(pointer: u64) -> c_int {
    call(|cuda| {
        let freed = match pointer.try_into() {
            Ok(handle) => cuda.client.free(handle),
            // SAFETY: nothing is mapped in that part of the address space.
            Err(_) => unsafe {
                libc::munmap(ptr::without_provenance_mut(pointer.try_into().unwrap()), 4096) == 0
            },
        };
        freed.then_some(()).ok_or(INVALID_VALUE)
    })
}

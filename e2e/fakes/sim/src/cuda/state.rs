//! The devices and contexts of this process, and CUDA's error codes. A context is its device's number
//! plus 1.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    env,
    ffi::c_int,
    mem::ManuallyDrop,
    sync::{Mutex, OnceLock},
};

use crate::{
    cards::TABLE,
    client::{Client, Device},
    process_lock,
};

pub const INVALID_VALUE: c_int = 1;
pub const OUT_OF_MEMORY: c_int = 2;
pub const NOT_INITIALIZED: c_int = 3;
pub const NO_DEVICE: c_int = 100;
pub const INVALID_DEVICE: c_int = 101;
pub const INVALID_CONTEXT: c_int = 201;
pub const OPERATING_SYSTEM: c_int = 304;
pub const UNKNOWN: c_int = 999;
/// Where managed ranges start: far from anything that is really mapped.
pub const MANAGED: u64 = 1 << 44;
/// Less than a real context, so that the smallest shares can be tested.
const CONTEXT_BYTES: u64 = 64 << 20;

pub struct Cuda {
    pub client: Client,
    /// The visible devices in CUDA's order, each with its size as it was at `cuInit`.
    pub devices: Vec<(Device, u64)>,
    /// The objects of each device's primary context, and how many hold it.
    pub contexts: Mutex<BTreeMap<usize, ([u32; 2], u32)>>,
}

pub static CUDA: OnceLock<Option<Cuda>> = OnceLock::new();

thread_local! {
    /// It has no destructor, since registering one takes the loader's lock.
    pub static STACK: ManuallyDrop<RefCell<Vec<usize>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

pub fn current() -> usize {
    STACK.with(|stack| stack.borrow().last().copied().unwrap_or(0))
}

impl Cuda {
    pub fn start() -> Option<Self> {
        let client = Client::connect()?;
        client.start_uvm();
        let find = |name: &str| match name.parse::<usize>() {
            Ok(index) => client.devices.get(index),
            Err(_) => client
                .devices
                .iter()
                .find(|device| TABLE.cards[device.card as usize].uuid == name),
        };
        let chosen = match env::var("CUDA_VISIBLE_DEVICES") {
            Ok(names) => names.split(',').map_while(find).copied().collect(),
            Err(_) => client.devices.clone(),
        };
        let devices: Vec<_> = chosen
            .into_iter()
            .map(|device| (device, client.sizes(device).heap))
            .collect();
        (!devices.is_empty()).then(|| Self {
            client,
            devices,
            contexts: Mutex::default(),
        })
    }

    pub fn device(&self, ordinal: u32) -> Result<(Device, u64), c_int> {
        self.devices
            .get(ordinal as usize)
            .copied()
            .ok_or(INVALID_DEVICE)
    }

    pub fn current(&self) -> Result<(Device, u64), c_int> {
        self.devices
            .get(current().wrapping_sub(1))
            .copied()
            .ok_or(INVALID_CONTEXT)
    }

    pub fn new_context(&self, device: Device) -> Option<[u32; 2]> {
        let group = self
            .client
            .alloc(device.handle, 0xA06C, &mut [0u32, 0, 0, 1, 0])?;
        self.client.alloc(group, 0xC86F, &mut ())?;
        let share = self.client.alloc(group, 0x9067, &mut ());
        let memory = share.and_then(|_| self.client.alloc_video_memory(device, CONTEXT_BYTES));
        match memory {
            Some(_) => self.client.validate_range(MANAGED / 2, 2 << 20),
            None => self.client.free(group),
        };
        Some([group, memory?])
    }
}

pub fn call(step: impl FnOnce(&Cuda) -> Result<(), c_int>) -> c_int {
    CUDA.get()
        .and_then(Option::as_ref)
        .ok_or(NOT_INITIALIZED)
        .and_then(|cuda| process_lock::during_call(|| step(cuda)))
        .err()
        .unwrap_or(0)
}

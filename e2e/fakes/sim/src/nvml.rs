//! As much of NVML as Tranche uses. A device handle is the device's index plus 1.

use std::{
    ffi::{CStr, c_char, c_int},
    path::Path,
    sync::OnceLock,
};

use crate::{
    cards::{self, Card, TABLE},
    client::{Client, Device},
    driver, process_lock,
    raw::Raw,
    utilization,
};

const UNINITIALIZED: c_int = 1;
const INVALID_ARGUMENT: c_int = 2;
const NOT_SUPPORTED: c_int = 3;
const NOT_FOUND: c_int = 6;
const INSUFFICIENT_SIZE: c_int = 7;
const DRIVER_NOT_LOADED: c_int = 9;
const TIMEOUT: c_int = 10;
const GPU_IS_LOST: c_int = 15;

static CLIENT: OnceLock<Client> = OnceLock::new();

/// `nvmlMemory_v2_t`
#[repr(C)]
pub struct Memory {
    version: u32,
    total: u64,
    reserved: u64,
    free: u64,
    used: u64,
}

/// `nvmlProcessInfo_t`
#[repr(C)]
pub struct Process {
    pid: i32,
    bytes: u64,
    instances: [u32; 2],
}

fn with_device(handle: usize, step: impl FnOnce(&Client, Device, &Card) -> c_int) -> c_int {
    process_lock::before_nvml_call();
    let Some(client) = CLIENT.get() else {
        return UNINITIALIZED;
    };
    let device = client.devices.get(handle.wrapping_sub(1));
    match device {
        Some(device) if has(*device, "lost") => GPU_IS_LOST,
        Some(device) => step(client, *device, &TABLE.cards[device.card as usize]),
        None => INVALID_ARGUMENT,
    }
}

fn has(device: Device, fault: &str) -> bool {
    cards::faults(device.card).iter().any(|line| line == fault)
}

fn give<T>(place: &mut T, value: T) -> c_int {
    *place = value;
    0
}

fn give_text(buffer: usize, size: u32, text: &str) -> c_int {
    if text.len() >= size as usize {
        return INSUFFICIENT_SIZE;
    }
    // SAFETY: the caller's buffer has `size` bytes.
    unsafe { Raw::new(buffer) }.set_text(0, text);
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlInit_v2() -> c_int {
    if CLIENT.get().is_none() {
        let Some(client) = Client::connect() else {
            return DRIVER_NOT_LOADED;
        };
        let _ = CLIENT.set(client);
    }
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlShutdown() -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlSystemGetDriverVersion(buffer: usize, size: u32) -> c_int {
    give_text(buffer, size, &TABLE.version)
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetCount_v2(count: &mut u32) -> c_int {
    CLIENT.get().map_or(UNINITIALIZED, |client| {
        give(count, client.devices.len().try_into().unwrap())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: &mut usize) -> c_int {
    with_device(index as usize + 1, |_, _, _| {
        give(handle, index as usize + 1)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUUID(handle: usize, buffer: usize, size: u32) -> c_int {
    with_device(handle, |_, _, card| give_text(buffer, size, &card.uuid))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetName(handle: usize, buffer: usize, size: u32) -> c_int {
    with_device(handle, |_, _, card| give_text(buffer, size, &card.model))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMinorNumber(handle: usize, minor: &mut u32) -> c_int {
    with_device(handle, |_, device, _| give(minor, device.card))
}

/// A model whose name contains `MIG` is in MIG mode. Others know nothing of it.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMigMode(
    handle: usize,
    current: &mut u32,
    pending: &mut u32,
) -> c_int {
    with_device(handle, |_, device, card| {
        match card.model.contains("MIG") || has(device, "mig") {
            true => give(current, 1) | give(pending, 1),
            false => NOT_SUPPORTED,
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetMemoryInfo_v2(handle: usize, memory: &mut Memory) -> c_int {
    with_device(handle, |client, device, _| {
        let sizes = client.sizes(device);
        let (reserved, used) = (sizes.total - sizes.heap, sizes.heap - sizes.free);
        let version = memory.version;
        give(
            memory,
            Memory {
                version,
                total: sizes.total,
                reserved,
                free: sizes.free,
                used,
            },
        )
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(
    handle: usize,
    count: &mut u32,
    list: *mut Process,
) -> c_int {
    with_device(handle, |_, device, _| {
        let holders = driver::holders(device.card);
        if (std::mem::replace(count, holders.len().try_into().unwrap()) as usize) < holders.len() {
            return INSUFFICIENT_SIZE;
        }
        for (i, (pid, bytes)) in holders.into_iter().enumerate() {
            // SAFETY: the caller's list has room for the count that it passed.
            unsafe {
                list.add(i).write(Process {
                    pid,
                    bytes,
                    instances: [u32::MAX; 2],
                })
            };
        }
        0
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(
    handle: usize,
    count: &mut u32,
    _: usize,
) -> c_int {
    with_device(handle, |_, _, _| give(count, 0))
}

/// `nvmlFieldValue_t`
#[repr(C)]
pub struct Field {
    id: u32,
    scope: u32,
    times: [i64; 2],
    kind: u32,
    status: c_int,
    value: u64,
}

/// Only the action that a card needs, which release 565 brought.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetFieldValues(
    handle: usize,
    count: c_int,
    field: &mut Field,
) -> c_int {
    assert_eq!(count, 1);
    with_device(handle, |_, device, _| {
        let is_known = field.id == 230 && TABLE.version.as_str() >= "565";
        let actions = [
            ("reset", 1),
            ("drain-p2p", 3),
            ("bus-reset", 6),
            ("reboot", 7),
        ];
        let action = actions.into_iter().find(|(fault, _)| has(device, fault));
        field.kind = 1;
        field.value = action.map_or(0, |(_, number)| number);
        give(&mut field.status, if is_known { 0 } else { NOT_SUPPORTED })
    })
}

/// One card's XIDs, and how many of them are old.
#[derive(Default)]
pub struct EventSet {
    handle: usize,
    card: u32,
    seen: usize,
}

impl EventSet {
    fn xids(&self) -> Vec<u64> {
        cards::faults(self.card)
            .iter()
            .filter_map(|line| line.strip_prefix("xid ")?.parse().ok())
            .collect()
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetCreate(set: &mut *mut EventSet) -> c_int {
    give(set, Box::into_raw(Box::default()))
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetFree(_: Box<EventSet>) -> c_int {
    0
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceRegisterEvents(handle: usize, _: u64, set: &mut EventSet) -> c_int {
    with_device(handle, |_, device, _| {
        (set.handle, set.card) = (handle, device.card);
        let old = set.xids().len();
        give(&mut set.seen, old)
    })
}

/// It never waits. The event is an `nvmlEventData_t`.
#[unsafe(no_mangle)]
pub extern "C" fn nvmlEventSetWait_v2(set: &mut EventSet, event: &mut [u64; 4], _: u32) -> c_int {
    const XID: u64 = 8;
    let xids = set.xids();
    let next = xids.get(set.seen);
    set.seen = xids.len().min(set.seen + 1);
    next.map_or(TIMEOUT, |xid| {
        give(event, [set.handle as u64, XID, *xid, u64::MAX])
    })
}

/// `nvmlSetMemoryLimits_v1_t`
#[repr(C)]
pub struct Limits {
    cgroup: *const c_char,
    soft: u64,
    hard: u64,
}

/// From release 615. It checks its arguments and reports them on standard error, but limits nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceSetMemoryLimits_v1(handle: usize, limits: &Limits) -> c_int {
    const OPERATING_SYSTEM: c_int = 17;
    // SAFETY: the caller passes a C string.
    let cgroup = unsafe { CStr::from_ptr(limits.cgroup) }.to_string_lossy();
    with_device(handle, |_, _, card| {
        if TABLE.version.as_str() < "615" {
            NOT_SUPPORTED
        } else if limits.soft > limits.hard || limits.hard > card.total {
            INVALID_ARGUMENT
        } else if !Path::new(&*cgroup).join("cgroup.procs").exists() {
            OPERATING_SYSTEM
        } else {
            eprintln!(
                "simulated limit: {} {cgroup} {} {}",
                card.uuid, limits.soft, limits.hard
            );
            0
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn nvmlDeviceGetUtilizationRates(handle: usize, rates: &mut [u32; 2]) -> c_int {
    with_device(handle, |_, device, _| {
        give(rates, [utilization::read(device.card), 0])
    })
}

/// `nvmlProcessUtilizationSample_t`
#[repr(C)]
pub struct ProcessSample {
    pid: i32,
    timestamp: u64,
    percentages: [u32; 4],
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn nvmlDeviceGetProcessUtilization(
    handle: usize,
    list: *mut ProcessSample,
    count: &mut u32,
    since: u64,
) -> c_int {
    with_device(handle, |_, device, _| {
        let (timestamp, processes) = utilization::by_process(device.card, since);
        if processes.is_empty() {
            return NOT_FOUND;
        }
        let needed = processes.len().try_into().unwrap();
        if std::mem::replace(count, needed) < needed || list.is_null() {
            return INSUFFICIENT_SIZE;
        }
        for (i, (pid, percent)) in processes.into_iter().enumerate() {
            let sample = ProcessSample {
                pid,
                timestamp,
                percentages: [percent, 0, 0, 0],
            };
            // SAFETY: the caller's list has room for the count that it passed.
            unsafe { list.add(i).write(sample) };
        }
        0
    })
}

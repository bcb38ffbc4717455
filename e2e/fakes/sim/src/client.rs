//! The libraries' side of the driver's protocol.

use std::{
    fs::File,
    os::fd::{IntoRawFd, RawFd},
    ptr,
};

use crate::{cards, driver::Holding, trap};

/// A connection to the driver, with every visible card open.
pub struct Client {
    fd: RawFd,
    handle: u32,
    pub devices: Vec<Device>,
}

#[derive(Clone, Copy)]
pub struct Device {
    pub card: u32,
    pub handle: u32,
    subdevice: u32,
}

/// A card's figures, in bytes.
pub struct Sizes {
    pub total: u64,
    pub heap: u64,
    pub free: u64,
}

fn halves<T>(value: &mut T) -> [u32; 2] {
    let address = ptr::from_mut(value).expose_provenance();
    [address & 0xFFFF_FFFF, address >> 32].map(|half| half.try_into().unwrap())
}

impl Client {
    pub fn connect() -> Option<Self> {
        let fd = File::open(cards::device("nvidiactl")).ok()?.into_raw_fd();
        let mut client = Self {
            fd,
            handle: 0,
            devices: Vec::new(),
        };
        client.handle = client.alloc(0, 0x41, &mut ())?;
        for card in cards::visible() {
            let handle = client.alloc(client.handle, 0x80, &mut [card, 0, 0, 0])?;
            let subdevice = client.alloc(handle, 0x2080, &mut 0u32)?;
            client.devices.push(Device {
                card,
                handle,
                subdevice,
            });
        }
        Some(client)
    }

    pub fn handle(&self) -> u32 {
        self.handle
    }

    pub fn alloc<T>(&self, parent: u32, class: u32, parameters: &mut T) -> Option<u32> {
        self.alloc_as(0, parent, class, parameters)
    }

    /// Makes an object again, with the handle that it had.
    pub fn restore(&self, held: &Holding) -> Option<u32> {
        let mut parameters = [0; 16];
        parameters[8] = held.bytes;
        self.alloc_as(held.handle, held.parent, held.class, &mut parameters)
    }

    /// With a handle of 0, the driver chooses one.
    fn alloc_as<T>(&self, handle: u32, parent: u32, class: u32, parameters: &mut T) -> Option<u32> {
        let [low, high] = halves(parameters);
        let answer = self.ioctl(
            0x2B,
            [
                self.handle,
                parent,
                handle,
                class,
                low,
                high,
                0,
                0,
                0,
                0,
                0,
                0,
            ],
        );
        (answer[10] == 0).then_some(answer[2])
    }

    pub fn alloc_video_memory(&self, device: Device, bytes: u64) -> Option<u32> {
        let mut parameters = [0; 16];
        parameters[8] = bytes;
        let class = if cards::TABLE.version.starts_with("999") {
            cards::FUTURE_MEMORY_CLASS
        } else {
            0x40
        };
        self.alloc(device.handle, class, &mut parameters)
    }

    pub fn start_uvm(&self) {
        // SAFETY: the argument has the size that this request takes.
        let result = unsafe { libc::ioctl(self.fd, 0x3000_0001, &mut [0u64; 2]) };
        assert_eq!(result, 0);
    }

    pub fn validate_range(&self, start: u64, length: u64) -> bool {
        trap::arm();
        // SAFETY: the argument has the size that this request takes.
        unsafe { libc::ioctl(self.fd, 72, &mut [start, length, 0]) == 0 }
    }

    /// The call by which CUDA has memory mapped. Only the guard heeds it.
    pub fn announce_mapping(&self) {
        // SAFETY: the simulated control device knows no such request, so nothing is read.
        unsafe { libc::ioctl(self.fd, 33, &mut [0u64; 4]) };
    }

    pub fn free(&self, handle: u32) -> bool {
        self.ioctl(0x29, [self.handle, 0, handle, 0])[3] == 0
    }

    pub fn sizes(&self, device: Device) -> Sizes {
        let mut list = [0u32; 257];
        list[..7].copy_from_slice(&[3, 0x8, 0, 0x9, 0, 0x16, 0]);
        let [low, high] = halves(&mut list);
        let answer = self.ioctl(
            0x2A,
            [
                self.handle,
                device.subdevice,
                0x2080_1303,
                0,
                low,
                high,
                1028,
                0,
            ],
        );
        assert_eq!(answer[7], 0);
        let [total, heap, free] = [2, 4, 6].map(|i| u64::from(list[i]) << 10);
        Sizes { total, heap, free }
    }

    fn ioctl<const N: usize>(&self, number: u64, mut argument: [u32; N]) -> [u32; N] {
        trap::arm();
        let request = 0xC000_4600 | (4 * N as u64) << 16 | number;
        // SAFETY: the request carries the argument's size, and what the argument points to is live.
        assert_eq!(unsafe { libc::ioctl(self.fd, request, &mut argument) }, 0);
        argument
    }
}

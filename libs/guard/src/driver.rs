//! Calls into the kernel driver: the program's own, and the guard's few questions.

use core::{
    ffi::{c_int, c_ulong},
    sync::atomic::AtomicUsize,
};

use tranche_ledger::{
    limit::Uuid,
    sys::{self, Call, Fd},
};

use crate::{
    abi::{
        self, AttachedIds, Control, FbInfo, FbInfoList, Free, IdInfo, Transfer, UuidFromId,
        command, escape, surface, uvm,
    },
    memory::Region,
};

/// An ioctl that the program is making.
#[derive(Clone, Copy)]
pub struct Ioctl {
    pub fd: Fd,
    request: c_ulong,
    argument: usize,
}

/// A call that the guard must see.
#[derive(Clone, Copy)]
pub enum Request {
    /// One of the control device's, with its number and argument.
    Control(u32, Region),
    /// One of those that can take memory, with an argument of a size that the guard does not know.
    Unknown(u32),
    StartUvm(Region),
    Map,
    ManagedRange(Region),
}

impl Ioctl {
    /// # Safety
    ///
    /// The program must be making this call, and the value must not outlive it.
    pub unsafe fn new(fd: c_int, request: c_ulong, argument: usize) -> Self {
        Self {
            fd: Fd(fd.cast_unsigned() as usize),
            request,
            argument,
        }
    }

    pub fn decode(self) -> Option<Request> {
        use escape::*;
        let [number, kind, size_low, size_high, ..] = self.request.to_le_bytes();
        let size = usize::from(u16::from_le_bytes([size_low, size_high]) & 0x3FFF);
        // SAFETY: these are the call's argument, or what a wrapping call names as its argument.
        let region = |start, size| unsafe { Region::checked(start, size) };
        if kind != abi::IOCTL_TYPE {
            return match u32::try_from(self.request).ok()? {
                uvm::INITIALIZE => region(self.argument, size_of::<u64>()).map(Request::StartUvm),
                uvm::MAP_EXTERNAL_ALLOCATION => Some(Request::Map),
                uvm::VALIDATE_VA_RANGE => region(self.argument, size_of::<abi::ValidateRange>())
                    .map(Request::ManagedRange),
                _ => None,
            };
        }
        let (number, size, start) = match (number.into(), size) {
            (TRANSFER, 16) => {
                let inner: Transfer = region(self.argument, size)?.read(0)?;
                (inner.number, inner.size as usize, inner.argument)
            }
            (number, _) => (number, size, self.argument),
        };
        match (number, size) {
            (ALLOC, 32 | 48)
            | (HEAP, 184)
            | (FREE, 16)
            | (CONTROL, 32)
            | (DUPLICATE, 28)
            | (SHARE, 24) => Some(Request::Control(number, region(start, size)?)),
            // A framebuffer's ioctls have this type too, but no size.
            (ALLOC | HEAP | DUPLICATE | TRANSFER, 1..) => Some(Request::Unknown(number)),
            _ => None,
        }
    }

    /// Hands the call to the kernel, and tells whether the driver then reports success at `status`.
    pub fn attempt(self, argument: Region, status: usize) -> (sys::Result<usize>, bool) {
        let result = self.forward();
        (
            result,
            result.is_ok() && argument.read(status) == Some(abi::OK),
        )
    }

    /// Hands the call to the kernel as it is.
    pub fn forward(self) -> sys::Result<usize> {
        #[expect(clippy::cast_possible_truncation, reason = "the two have one width")]
        let request = self.request as usize;
        // SAFETY: the program asked for exactly this.
        unsafe { sys::syscall(Call::Ioctl, [self.fd.0, request, self.argument]) }
    }
}

/// The descriptor that the program last used to reach the driver's control device.
pub static CONTROL_FD: AtomicUsize = AtomicUsize::new(usize::MAX);

/// One of the program's connections to the driver.
#[derive(Clone, Copy)]
pub struct Client {
    pub fd: Fd,
    pub handle: u32,
}

impl Client {
    /// The physical card that the driver calls device `instance`.
    pub fn card(self, instance: u32) -> Option<Uuid> {
        let attached = self.ask(
            command::ATTACHED_IDS,
            AttachedIds {
                ids: [u32::MAX; 32],
            },
        )?;
        let id = attached
            .ids
            .into_iter()
            .take_while(|id| *id != u32::MAX)
            .find(|&id| {
                let info = self.ask(
                    command::ID_INFO,
                    IdInfo {
                        id,
                        flags: 0,
                        device_instance: 0,
                        rest: [0; 5],
                    },
                );
                info.is_some_and(|info| info.device_instance == instance)
            })?;
        let answer = self.ask(
            command::UUID_FROM_ID,
            UuidFromId {
                id,
                flags: 0,
                text: [0; 256],
                length: 0,
            },
        )?;
        Uuid::parse(answer.text.split(|byte| *byte == 0).next()?)
    }

    /// Frees an object that the program has not yet been told of.
    pub fn free(self, parent: u32, handle: u32) {
        self.call(
            escape::FREE,
            &mut Free {
                client: self.handle,
                parent,
                handle,
                status: 0,
            },
        );
    }

    /// The size of an object, if it is video memory.
    pub fn video_bytes(self, handle: u32) -> Option<u64> {
        let mut list =
            [surface::SIZE, surface::ADDRESS_SPACE].map(|index| FbInfo { index, value: 0 });
        let question = FbInfoList {
            count: 2,
            list: sys::out(&mut list),
        };
        self.ask_of(handle, command::SURFACE_INFO, question)?;
        let [size, space] = list.map(|info| info.value);
        (space == surface::VIDEO_MEMORY).then(|| u64::from(size) * surface::SIZE_UNIT)
    }

    fn ask<T>(self, command: u32, question: T) -> Option<T> {
        self.ask_of(self.handle, command, question)
    }

    fn ask_of<T>(self, object: u32, command: u32, mut question: T) -> Option<T> {
        let mut control = Control {
            client: self.handle,
            object,
            command,
            flags: 0,
            parameters: sys::out(&mut question),
            size: size_of::<T>().try_into().ok()?,
            status: u32::MAX,
        };
        self.call(escape::CONTROL, &mut control);
        (control.status == abi::OK).then_some(question)
    }

    fn call<T>(self, number: u32, argument: &mut T) {
        const READ_AND_WRITE: usize = 3 << 30;
        let request = READ_AND_WRITE
            | size_of::<T>() << 16
            | usize::from(abi::IOCTL_TYPE) << 8
            | number as usize;
        // SAFETY: the driver writes only the argument and the parameters that it names. Both are
        // plain numbers, and carry their own sizes.
        let _ = unsafe { sys::syscall(Call::Ioctl, [self.fd.0, request, sys::out(argument)]) };
    }
}

//! An ioctl that the program is making: telling what it is, and forwarding or refusing it.

use core::{
    ffi::{c_int, c_ulong},
    mem::offset_of,
};

use tranche_sys::{self as sys, Fd, Syscall};

use crate::{
    abi::{
        self, NVOS00_PARAMETERS, NVOS21_PARAMETERS, NVOS32_PARAMETERS, NVOS54_PARAMETERS,
        NVOS55_PARAMETERS, NVOS57_PARAMETERS, NVOS64_PARAMETERS, UVM_INITIALIZE_PARAMS,
        UVM_VALIDATE_VA_RANGE_PARAMS, nv_ioctl_xfer_t,
    },
    region::Region,
};

/// What an ioctl returns to the program.
pub type Reply = sys::Result<usize>;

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
    /// A call to RM, with its `NV_ESC_*` number.
    Rm(u32, RmCall),
    /// A call to RM that can take memory, with an argument of a size that the guard does not know.
    UnknownSize(u32),
    UvmInitialize(Region),
    UvmMapExternalAllocation,
    UvmValidateVaRange(Region),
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

    /// Hands the call to the kernel as it is.
    pub fn forward(self) -> Reply {
        #[expect(clippy::cast_possible_truncation, reason = "the two have one width")]
        let request = self.request as usize;
        // SAFETY: the program asked for exactly this.
        unsafe { sys::syscall(Syscall::Ioctl, [self.fd.0, request, self.argument]) }
    }

    /// Gives nothing for a call that does not concern the guard, or whose argument cannot be read.
    #[inline]
    pub fn decode(self) -> Option<Request> {
        const SIZE_MASK: u16 = 0x3FFF;
        let [number, magic, size_low, size_high, ..] = self.request.to_le_bytes();
        if magic != abi::NV_IOCTL_MAGIC {
            return self.decode_uvm();
        }
        let size = u16::from_le_bytes([size_low, size_high]) & SIZE_MASK;
        self.decode_rm(number.into(), size.into())
    }

    fn decode_uvm(self) -> Option<Request> {
        // SAFETY: it is the call's own argument.
        let argument = |size| unsafe { Region::checked(self.argument, size) };
        match u32::try_from(self.request).ok()? {
            abi::UVM_INITIALIZE => {
                argument(size_of::<UVM_INITIALIZE_PARAMS>()).map(Request::UvmInitialize)
            }
            abi::UVM_MAP_EXTERNAL_ALLOCATION => Some(Request::UvmMapExternalAllocation),
            abi::UVM_VALIDATE_VA_RANGE => {
                argument(size_of::<UVM_VALIDATE_VA_RANGE_PARAMS>()).map(Request::UvmValidateVaRange)
            }
            _ => None,
        }
    }

    fn decode_rm(self, mut number: u32, mut size: usize) -> Option<Request> {
        let mut start = self.argument;
        if number == abi::NV_ESC_IOCTL_XFER_CMD && size == size_of::<nv_ioctl_xfer_t>() {
            // SAFETY: it is the call's own argument.
            let wrapped: nv_ioctl_xfer_t = unsafe { Region::checked(start, size) }?.read(0)?;
            number = wrapped.cmd;
            size = wrapped.size as usize;
            start = wrapped.ptr;
        }
        let Some(status_offset) = status_offset(number, size) else {
            // A framebuffer's ioctls have this type too, but no size.
            return (size != 0 && can_take_memory(number)).then_some(Request::UnknownSize(number));
        };
        // SAFETY: it is the call's own argument, or what a wrapping call names as its argument.
        let argument = unsafe { Region::checked(start, size) }?;
        Some(Request::Rm(
            number,
            RmCall {
                ioctl: self,
                argument,
                status_offset,
            },
        ))
    }
}

/// Where the driver writes its status, for each call and size of argument that the guard knows.
fn status_offset(number: u32, size: usize) -> Option<usize> {
    macro_rules! if_size_matches {
        ($layout:ty) => {
            (size == size_of::<$layout>()).then_some(offset_of!($layout, status))
        };
    }
    match number {
        abi::NV_ESC_RM_ALLOC => {
            if_size_matches!(NVOS21_PARAMETERS).or(if_size_matches!(NVOS64_PARAMETERS))
        }
        abi::NV_ESC_RM_VID_HEAP_CONTROL => if_size_matches!(NVOS32_PARAMETERS),
        abi::NV_ESC_RM_FREE => if_size_matches!(NVOS00_PARAMETERS),
        abi::NV_ESC_RM_CONTROL => if_size_matches!(NVOS54_PARAMETERS),
        abi::NV_ESC_RM_DUP_OBJECT => if_size_matches!(NVOS55_PARAMETERS),
        abi::NV_ESC_RM_SHARE => if_size_matches!(NVOS57_PARAMETERS),
        _ => None,
    }
}

fn can_take_memory(number: u32) -> bool {
    matches!(
        number,
        abi::NV_ESC_RM_ALLOC
            | abi::NV_ESC_RM_VID_HEAP_CONTROL
            | abi::NV_ESC_RM_DUP_OBJECT
            | abi::NV_ESC_IOCTL_XFER_CMD
    )
}

/// A call to RM, which reports its errors in a status inside the argument.
#[derive(Clone, Copy)]
pub struct RmCall {
    pub ioctl: Ioctl,
    pub argument: Region,
    status_offset: usize,
}

/// What came of forwarding an [`RmCall`].
pub struct Outcome {
    pub reply: Reply,
    /// Whether both the ioctl and RM's own status say so.
    pub succeeded: bool,
}

impl RmCall {
    pub fn forward(&self) -> Outcome {
        let reply = self.ioctl.forward();
        let succeeded = reply.is_ok() && self.argument.read(self.status_offset) == Some(abi::NV_OK);
        Outcome { reply, succeeded }
    }

    /// Answers as the driver does when the card is full.
    pub fn refuse(&self) -> Reply {
        self.argument
            .write(self.status_offset, abi::NV_ERR_NO_MEMORY);
        Ok(0)
    }
}

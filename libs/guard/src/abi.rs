//! The kernel driver's numbers and layouts, as far as the guard needs them.
//!
//! Each names its counterpart in NVIDIA's open-gpu-kernel-modules. They hold for the releases in
//! `tranche_node_agent::driver::KNOWN_RELEASES`.

use core::mem::offset_of;

use crate::memory::Plain;

/// Declares a layout of plain numbers, and asserts its size and the offsets of its fields.
macro_rules! layout {
    ($(#[$doc:meta])* $name:ident = $size:literal { $($field:ident: $type:ty = $offset:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }
        const _: () = assert!(size_of::<$name>() == $size $(&& offset_of!($name, $field) == $offset)*);
        // SAFETY: every field is an integer or an array of them.
        unsafe impl Plain for $name {}
    };
}

/// The type byte of the driver's ioctls. Framebuffers share it, but not these numbers and sizes.
pub const IOCTL_TYPE: u8 = b'F';

/// Ioctl numbers: `NV_ESC_*` in `nv_escape.h` and `nv-ioctl-numbers.h`.
///
/// `NV_ESC_RM_ALLOC_MEMORY` is not among them. For video memory it only reports the card's extent.
pub mod escape {
    pub const FREE: u32 = 0x29;
    pub const CONTROL: u32 = 0x2A;
    pub const ALLOC: u32 = 0x2B;
    pub const DUPLICATE: u32 = 0x34;
    pub const SHARE: u32 = 0x35;
    pub const HEAP: u32 = 0x4A;
    pub const TRANSFER: u32 = 211;
}

/// Object classes, from `class/cl*.h`.
pub mod class {
    pub const CLIENTS: [u32; 3] = [0x0, 0x1, 0x41];
    pub const VIDEO_MEMORY: u32 = 0x40;
    pub const DEVICE: u32 = 0x80;
    pub const SUBDEVICE: u32 = 0x2080;
    pub const CONTEXT_SHARE: u32 = 0x9067;
    pub const ADDRESS_SPACE: u32 = 0x90F1;
    pub const CHANNEL_GROUP: u32 = 0xA06C;
}

/// Control commands, from `ctrl0000gpu.h`, `ctrl0000unix.h`, `ctrl0041.h` and `ctrl2080fb.h`.
pub mod command {
    pub const ATTACHED_IDS: u32 = 0x201;
    pub const ID_INFO: u32 = 0x205;
    pub const UUID_FROM_ID: u32 = 0x275;
    pub const EXPORT_ONE: u32 = 0x3D05;
    pub const IMPORT_ONE: u32 = 0x3D06;
    pub const EXPORT_MANY: u32 = 0x3D0B;
    pub const IMPORT_MANY: u32 = 0x3D0C;
    pub const SURFACE_INFO: u32 = 0x41_0110;
    pub const FB_INFO: u32 = 0x2080_1301;
    pub const FB_INFO_V2: u32 = 0x2080_1303;
}

/// `NV_OK`
pub const OK: u32 = 0;
/// `NV_ERR_NO_MEMORY`
pub const NO_MEMORY: u32 = 0x51;

layout! {
    /// `nv_ioctl_xfer_t`: another ioctl, wrapped.
    Transfer = 16 { number: u32 = 0, size: u32 = 4, argument: usize = 8, }
}

layout! {
    /// `NVOS00_PARAMETERS`
    Free = 16 { client: u32 = 0, parent: u32 = 4, handle: u32 = 8, status: u32 = 12, }
}

layout! {
    /// What `NVOS21_PARAMETERS` and `NVOS64_PARAMETERS` have in common.
    Alloc = 24 {
        client: u32 = 0, parent: u32 = 4, handle: u32 = 8, class: u32 = 12, parameters: usize = 16,
    }
}

impl Alloc {
    /// The offset of the status, given the size of the whole argument.
    pub fn status_offset(size: usize) -> Option<usize> {
        match size {
            32 => Some(28),
            48 => Some(40),
            _ => None,
        }
    }
}

/// The offset of `size` in `NV_MEMORY_ALLOCATION_PARAMS`.
pub const MEMORY_SIZE_OFFSET: usize = 64;

layout! {
    /// `NVOS32_PARAMETERS`. What follows `flags` depends on the function.
    Heap = 184 {
        client: u32 = 0, parent: u32 = 4, function: u32 = 8, space: [u32; 2] = 12, status: u32 = 20,
        total: u64 = 24, free: u64 = 32,
        owner: u32 = 40, handle: u32 = 44, kind: u32 = 48, flags: u32 = 52, words: [u64; 16] = 56,
    }
}

impl Heap {
    pub const FREE: u32 = 3;
    pub const INFO: u32 = 5;
    const ALLOC_SIZE: u32 = 2;
    const ALLOC_TILED: u32 = 6;
    const ALLOC_RANGE: u32 = 14;

    /// The size that an allocating function asks of video memory, or has been given.
    pub fn video_bytes(&self) -> Option<u64> {
        const VIRTUAL: u32 = 0x8_0000;
        const LOCATION: u64 = 3 << 25;
        let [at_56, at_64, _, at_80, at_88, ..] = self.words;
        let (attributes, size) = match self.function {
            Self::ALLOC_SIZE => (at_56, at_88),
            Self::ALLOC_RANGE => (at_56, at_80),
            // Height times pitch, until the driver writes the size back.
            Self::ALLOC_TILED => (at_64, at_88.max((at_56 & 0xFFFF_FFFF) * (at_56 >> 32))),
            _ => return None,
        };
        (self.flags & VIRTUAL == 0 && attributes & LOCATION == 0).then_some(size)
    }
}

layout! {
    /// `NVOS54_PARAMETERS`
    Control = 32 {
        client: u32 = 0, object: u32 = 4, command: u32 = 8, flags: u32 = 12,
        parameters: usize = 16, size: u32 = 24, status: u32 = 28,
    }
}

layout! {
    /// `NV2080_CTRL_FB_GET_INFO_PARAMS`. In the second version the list follows the count.
    /// `NV0041_CTRL_GET_SURFACE_INFO_PARAMS` is the same.
    FbInfoList = 16 { count: u32 = 0, list: usize = 8, }
}

layout! {
    /// `NV2080_CTRL_FB_INFO`. Sizes are in KiB.
    FbInfo = 8 { index: u32 = 0, value: u32 = 4, }
}

impl FbInfo {
    /// `NV2080_CTRL_FB_INFO_MAX_LIST_SIZE`, at its largest.
    pub const MAX_COUNT: u32 = 0x80;
    /// RAM, total RAM, heap, mappable heap and usable RAM.
    pub const TOTALS: [u32; 5] = [0x7, 0x8, 0x9, 0xA, 0x20];
    pub const LARGEST_FREE: u32 = 0x12;
    pub const FREE: u32 = 0x16;
}

/// Indices of `NV0041_CTRL_SURFACE_INFO`, which has the layout of [`FbInfo`].
pub mod surface {
    pub const SIZE: u32 = 7;
    pub const SIZE_UNIT: u64 = 4096;
    pub const ADDRESS_SPACE: u32 = 9;
    /// `NV0000_CTRL_CMD_CLIENT_GET_ADDR_SPACE_TYPE_VIDMEM`
    pub const VIDEO_MEMORY: u32 = 2;
}

layout! {
    /// `NV0000_CTRL_GPU_GET_ATTACHED_IDS_PARAMS`. The list ends at `u32::MAX`.
    AttachedIds = 128 { ids: [u32; 32] = 0, }
}

layout! {
    /// `NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS`
    IdInfo = 32 { id: u32 = 0, flags: u32 = 4, device_instance: u32 = 8, rest: [u32; 5] = 12, }
}

layout! {
    /// `NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS`. No flags means text.
    UuidFromId = 268 { id: u32 = 0, flags: u32 = 4, text: [u8; 256] = 8, length: u32 = 264, }
}

layout! {
    /// `NVOS55_PARAMETERS`
    Duplicate = 28 {
        client: u32 = 0, parent: u32 = 4, handle: u32 = 8,
        source_client: u32 = 12, source: u32 = 16, flags: u32 = 20, status: u32 = 24,
    }
}

layout! {
    /// `NVOS57_PARAMETERS`
    Share = 24 { client: u32 = 0, handle: u32 = 4, policy: [u32; 3] = 8, status: u32 = 20, }
}

layout! {
    /// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECT_TO_FD_PARAMS`
    ExportOne = 24 {
        kind: u32 = 0, device: u32 = 4, parent: u32 = 8, handle: u32 = 12, fd: u32 = 16, flags: u32 = 20,
    }
}

layout! {
    /// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECT_FROM_FD_PARAMS`
    ImportOne = 20 { fd: u32 = 0, kind: u32 = 4, device: u32 = 8, parent: u32 = 12, handle: u32 = 16, }
}

layout! {
    /// `NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS`. It fills the descriptor's places from `first`.
    ExportMany = 2128 {
        fd: u32 = 0, device: u32 = 4, places: u16 = 8, metadata: [u8; 64] = 10,
        handles: [u32; 512] = 76, count: u16 = 2124, first: u16 = 2126,
    }
}

layout! {
    /// `NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS`
    ImportMany = 652 {
        fd: u32 = 0, parent: u32 = 4, handles: [u32; 128] = 8, kinds: [u8; 128] = 520,
        count: u16 = 648, first: u16 = 650,
    }
}

/// Ioctls of `/dev/nvidia-uvm`, from `uvm_ioctl.h` and `uvm_linux_ioctl.h`. Each is the whole
/// request, with no type or size.
pub mod uvm {
    pub const INITIALIZE: u32 = 0x3000_0001;
    pub const MAP_EXTERNAL_ALLOCATION: u32 = 33;
    pub const VALIDATE_VA_RANGE: u32 = 72;
    /// `UVM_INIT_FLAGS_DISABLE_HMM`, in the first word of `UVM_INITIALIZE_PARAMS`.
    pub const DISABLE_HMM: u64 = 1;
}

layout! {
    /// `UVM_VALIDATE_VA_RANGE_PARAMS`
    ValidateRange = 24 { start: usize = 0, length: u64 = 8, status: u32 = 16, }
}

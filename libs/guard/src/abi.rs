//! The kernel driver's numbers and layouts, as far as the guard needs them.
//!
//! The names are those of NVIDIA's open-gpu-kernel-modules, release 595.45.04, so that they can be
//! searched for there. The layouts hold for every release in the node agent's `KNOWN_RELEASES`.
//! *RM* is the driver's resource manager, behind `/dev/nvidiactl`. *UVM* is its unified memory
//! module, behind `/dev/nvidia-uvm`.

#![allow(non_camel_case_types, non_snake_case, reason = "NVIDIA's own names")]

use core::mem::offset_of;

use crate::region::Plain;

/// Declares a layout of plain numbers, and asserts its size and the offsets of its fields.
macro_rules! layout {
    (
        $(#[$doc:meta])*
        $name:ident in $header:literal, size $size:literal {
            $($field:ident: $type:ty = $offset:literal,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }

        const _: () = assert!(
            size_of::<$name>() == $size $(&& offset_of!($name, $field) == $offset)*,
            concat!(stringify!($name), " does not match ", $header),
        );

        // SAFETY: every field is an integer, an array of them, or another such layout.
        unsafe impl Plain for $name {}
    };
}

// Statuses, from `nvstatuscodes.h`.

pub const NV_OK: u32 = 0;
pub const NV_ERR_NO_MEMORY: u32 = 0x51;

// RM's ioctls, from `nv_escape.h` and `nv-ioctl-numbers.h`. `NV_ESC_RM_ALLOC_MEMORY` is not among
// them: for video memory it only reports the card's extent.

/// The type byte of RM's ioctls. Framebuffers share it, but not these numbers and sizes.
pub const NV_IOCTL_MAGIC: u8 = b'F';
pub const NV_ESC_RM_FREE: u32 = 0x29;
pub const NV_ESC_RM_CONTROL: u32 = 0x2A;
pub const NV_ESC_RM_ALLOC: u32 = 0x2B;
pub const NV_ESC_RM_DUP_OBJECT: u32 = 0x34;
pub const NV_ESC_RM_SHARE: u32 = 0x35;
pub const NV_ESC_RM_VID_HEAP_CONTROL: u32 = 0x4A;
pub const NV_ESC_IOCTL_XFER_CMD: u32 = 211;

layout! {
    /// The argument of `NV_ESC_IOCTL_XFER_CMD`: another ioctl, wrapped.
    nv_ioctl_xfer_t in "nv-ioctl.h", size 16 {
        cmd: u32 = 0,
        size: u32 = 4,
        ptr: usize = 8,
    }
}

layout! {
    /// The argument of `NV_ESC_RM_FREE`.
    NVOS00_PARAMETERS in "nvos.h", size 16 {
        hRoot: u32 = 0,
        hObjectParent: u32 = 4,
        hObjectOld: u32 = 8,
        status: u32 = 12,
    }
}

layout! {
    /// The shorter argument of `NV_ESC_RM_ALLOC`.
    NVOS21_PARAMETERS in "nvos.h", size 32 {
        hRoot: u32 = 0,
        hObjectParent: u32 = 4,
        hObjectNew: u32 = 8,
        hClass: u32 = 12,
        pAllocParms: usize = 16,
        paramsSize: u32 = 24,
        status: u32 = 28,
    }
}

layout! {
    /// The longer argument of `NV_ESC_RM_ALLOC`. The two agree as far as `pAllocParms`.
    NVOS64_PARAMETERS in "nvos.h", size 48 {
        hRoot: u32 = 0,
        hObjectParent: u32 = 4,
        hObjectNew: u32 = 8,
        hClass: u32 = 12,
        pAllocParms: usize = 16,
        pRightsRequested: usize = 24,
        paramsSize: u32 = 32,
        flags: u32 = 36,
        status: u32 = 40,
    }
}

layout! {
    /// The argument of `NV_ESC_RM_CONTROL`.
    NVOS54_PARAMETERS in "nvos.h", size 32 {
        hClient: u32 = 0,
        hObject: u32 = 4,
        cmd: u32 = 8,
        flags: u32 = 12,
        params: usize = 16,
        paramsSize: u32 = 24,
        status: u32 = 28,
    }
}

layout! {
    /// The argument of `NV_ESC_RM_DUP_OBJECT`.
    NVOS55_PARAMETERS in "nvos.h", size 28 {
        hClient: u32 = 0,
        hParent: u32 = 4,
        hObject: u32 = 8,
        hClientSrc: u32 = 12,
        hObjectSrc: u32 = 16,
        flags: u32 = 20,
        status: u32 = 24,
    }
}

layout! {
    /// The argument of `NV_ESC_RM_SHARE`.
    NVOS57_PARAMETERS in "nvos.h", size 24 {
        hClient: u32 = 0,
        hObject: u32 = 4,
        sharePolicy: [u32; 3] = 8,
        status: u32 = 20,
    }
}

// The classes that `NV_ESC_RM_ALLOC` can make, from `nvos.h` and `class/cl*.h`.

pub const NV01_ROOT: u32 = 0x0;
pub const NV01_ROOT_NON_PRIV: u32 = 0x1;
pub const NV01_ROOT_CLIENT: u32 = 0x41;
/// Video memory.
pub const NV01_MEMORY_LOCAL_USER: u32 = 0x40;
pub const NV01_DEVICE_0: u32 = 0x80;
pub const NV20_SUBDEVICE_0: u32 = 0x2080;
/// CUDA makes one for each context.
pub const FERMI_CONTEXT_SHARE_A: u32 = 0x9067;
/// An address space on a card.
pub const FERMI_VASPACE_A: u32 = 0x90F1;
pub const KEPLER_CHANNEL_GROUP_A: u32 = 0xA06C;

layout! {
    /// The parameters of `NV01_MEMORY_LOCAL_USER`, as far as `size`.
    NV_MEMORY_ALLOCATION_PARAMS in "nvos.h", size 72 {
        owner: u32 = 0,
        r#type: u32 = 4,
        flags: u32 = 8,
        width: u32 = 12,
        height: u32 = 16,
        pitch: u32 = 20,
        attr: u32 = 24,
        attr2: u32 = 28,
        format: u32 = 32,
        comprCovg: u32 = 36,
        zcullCovg: u32 = 40,
        rangeLo: u64 = 48,
        rangeHi: u64 = 56,
        size: u64 = 64,
    }
}

layout! {
    /// The parameters of `NV01_DEVICE_0`, as far as `deviceId`.
    NV0080_ALLOC_PARAMETERS in "cl0080.h", size 4 {
        deviceId: u32 = 0,
    }
}

// `NV_ESC_RM_VID_HEAP_CONTROL`, the older way to ask for memory, from `nvos.h`.

pub const NVOS32_FUNCTION_ALLOC_SIZE: u32 = 2;
pub const NVOS32_FUNCTION_FREE: u32 = 3;
pub const NVOS32_FUNCTION_INFO: u32 = 5;
pub const NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT: u32 = 6;
pub const NVOS32_FUNCTION_ALLOC_SIZE_RANGE: u32 = 14;
/// The call asks for addresses, and no memory.
pub const NVOS32_ALLOC_FLAGS_VIRTUAL: u32 = 0x8_0000;
/// The bits of `attr` that say where the memory is to be.
pub const NVOS32_ATTR_LOCATION: u32 = 3 << 25;
pub const NVOS32_ATTR_LOCATION_VIDMEM: u32 = 0;

layout! {
    /// The argument of `NV_ESC_RM_VID_HEAP_CONTROL`. `data` is a union, chosen by `function`.
    NVOS32_PARAMETERS in "nvos.h", size 184 {
        hRoot: u32 = 0,
        hObjectParent: u32 = 4,
        function: u32 = 8,
        hVASpace: u32 = 12,
        ivcHeapNumber: i16 = 16,
        status: u32 = 20,
        total: u64 = 24,
        free: u64 = 32,
        data: [u64; 18] = 40,
    }
}

layout! {
    /// `data.AllocSize` of [`NVOS32_PARAMETERS`], as far as `size`.
    NVOS32_AllocSize in "nvos.h", size 56 {
        owner: u32 = 0,
        hMemory: u32 = 4,
        r#type: u32 = 8,
        flags: u32 = 12,
        attr: u32 = 16,
        format: u32 = 20,
        comprCovg: u32 = 24,
        zcullCovg: u32 = 28,
        partitionStride: u32 = 32,
        width: u32 = 36,
        height: u32 = 40,
        size: u64 = 48,
    }
}

layout! {
    /// `data.AllocTiledPitchHeight` of [`NVOS32_PARAMETERS`], as far as `size`.
    NVOS32_AllocTiledPitchHeight in "nvos.h", size 56 {
        owner: u32 = 0,
        hMemory: u32 = 4,
        r#type: u32 = 8,
        flags: u32 = 12,
        height: u32 = 16,
        pitch: u32 = 20,
        attr: u32 = 24,
        width: u32 = 28,
        format: u32 = 32,
        comprCovg: u32 = 36,
        zcullCovg: u32 = 40,
        partitionStride: u32 = 44,
        size: u64 = 48,
    }
}

layout! {
    /// `data.AllocSizeRange` of [`NVOS32_PARAMETERS`], as far as `size`.
    NVOS32_AllocSizeRange in "nvos.h", size 48 {
        owner: u32 = 0,
        hMemory: u32 = 4,
        r#type: u32 = 8,
        flags: u32 = 12,
        attr: u32 = 16,
        format: u32 = 20,
        comprCovg: u32 = 24,
        zcullCovg: u32 = 28,
        partitionStride: u32 = 32,
        size: u64 = 40,
    }
}

/// Where `hMemory` is in [`NVOS32_PARAMETERS`], for the three members above and for `data.Free`.
pub const NVOS32_HMEMORY_OFFSET: usize =
    offset_of!(NVOS32_PARAMETERS, data) + offset_of!(NVOS32_AllocSize, hMemory);

// Controls that say which card a device is, from `ctrl0000gpu.h`.

pub const NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS: u32 = 0x201;
pub const NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2: u32 = 0x205;
pub const NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID: u32 = 0x275;
pub const NV0000_CTRL_GPU_INVALID_ID: u32 = u32::MAX;

layout! {
    /// The list ends at [`NV0000_CTRL_GPU_INVALID_ID`].
    NV0000_CTRL_GPU_GET_ATTACHED_IDS_PARAMS in "ctrl0000gpu.h", size 128 {
        gpuIds: [u32; 32] = 0,
    }
}

layout! {
    #[derive(Default)]
    NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS in "ctrl0000gpu.h", size 32 {
        gpuId: u32 = 0,
        gpuFlags: u32 = 4,
        deviceInstance: u32 = 8,
        subDeviceInstance: u32 = 12,
        sliStatus: u32 = 16,
        boardId: u32 = 20,
        gpuInstance: u32 = 24,
        numaId: i32 = 28,
    }
}

layout! {
    /// With no flags, the UUID comes as text.
    NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS in "ctrl0000gpu.h", size 268 {
        gpuId: u32 = 0,
        flags: u32 = 4,
        gpuUuid: [u8; 256] = 8,
        uuidStrLen: u32 = 264,
    }
}

// Controls that give a card's sizes, in KiB, from `ctrl2080fb.h`.

pub const NV2080_CTRL_CMD_FB_GET_INFO: u32 = 0x2080_1301;
/// Its parameters are a count, followed by the list itself.
pub const NV2080_CTRL_CMD_FB_GET_INFO_V2: u32 = 0x2080_1303;
/// The largest value in any release.
pub const NV2080_CTRL_FB_INFO_MAX_LIST_SIZE: u32 = 0x80;
pub const NV2080_CTRL_FB_INFO_INDEX_RAM_SIZE: u32 = 0x7;
pub const NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE: u32 = 0x8;
pub const NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE: u32 = 0x9;
pub const NV2080_CTRL_FB_INFO_INDEX_MAPPABLE_HEAP_SIZE: u32 = 0xA;
pub const NV2080_CTRL_FB_INFO_INDEX_LARGEST_FREE_REGION_SIZE_KB: u32 = 0x12;
pub const NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE: u32 = 0x16;
pub const NV2080_CTRL_FB_INFO_INDEX_USABLE_RAM_SIZE: u32 = 0x20;

layout! {
    NV2080_CTRL_FB_GET_INFO_PARAMS in "ctrl2080fb.h", size 16 {
        fbInfoListSize: u32 = 0,
        fbInfoList: usize = 8,
    }
}

layout! {
    /// An entry in a list of questions: `NV2080_CTRL_FB_INFO` or `NV0041_CTRL_SURFACE_INFO`.
    NVXXXX_CTRL_XXX_INFO in "ctrlxxxx.h", size 8 {
        index: u32 = 0,
        data: u32 = 4,
    }
}

// The control that describes a block of memory, from `ctrl0041.h` and `ctrl0000client.h`.

pub const NV0041_CTRL_CMD_GET_SURFACE_INFO: u32 = 0x41_0110;
/// The answer is in units of 4 KiB.
pub const NV0041_CTRL_SURFACE_INFO_INDEX_PHYS_SIZE: u32 = 7;
pub const NV0041_CTRL_SURFACE_INFO_INDEX_ADDR_SPACE_TYPE: u32 = 9;
pub const NV0000_CTRL_CMD_CLIENT_GET_ADDR_SPACE_TYPE_VIDMEM: u32 = 2;

layout! {
    NV0041_CTRL_GET_SURFACE_INFO_PARAMS in "ctrl0041.h", size 16 {
        surfaceInfoListSize: u32 = 0,
        surfaceInfoList: usize = 8,
    }
}

// Controls that pass memory through a descriptor, from `ctrl0000unix.h`.

pub const NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECT_TO_FD: u32 = 0x3D05;
pub const NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECT_FROM_FD: u32 = 0x3D06;
pub const NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD: u32 = 0x3D0B;
pub const NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD: u32 = 0x3D0C;

layout! {
    /// The three handles are `data.rmObject`, the only member of a union.
    NV0000_CTRL_OS_UNIX_EXPORT_OBJECT in "ctrl0000unix.h", size 16 {
        r#type: u32 = 0,
        hDevice: u32 = 4,
        hParent: u32 = 8,
        hObject: u32 = 12,
    }
}

layout! {
    NV0000_CTRL_OS_UNIX_EXPORT_OBJECT_TO_FD_PARAMS in "ctrl0000unix.h", size 24 {
        object: NV0000_CTRL_OS_UNIX_EXPORT_OBJECT = 0,
        fd: u32 = 16,
        flags: u32 = 20,
    }
}

layout! {
    NV0000_CTRL_OS_UNIX_IMPORT_OBJECT_FROM_FD_PARAMS in "ctrl0000unix.h", size 20 {
        fd: u32 = 0,
        object: NV0000_CTRL_OS_UNIX_EXPORT_OBJECT = 4,
    }
}

layout! {
    /// The objects are exported at consecutive indices of the descriptor, from `index`.
    NV0000_CTRL_OS_UNIX_EXPORT_OBJECTS_TO_FD_PARAMS in "ctrl0000unix.h", size 2128 {
        fd: u32 = 0,
        hDevice: u32 = 4,
        maxObjects: u16 = 8,
        metadata: [u8; 64] = 10,
        objects: [u32; 512] = 76,
        numObjects: u16 = 2124,
        index: u16 = 2126,
    }
}

layout! {
    NV0000_CTRL_OS_UNIX_IMPORT_OBJECTS_FROM_FD_PARAMS in "ctrl0000unix.h", size 652 {
        fd: u32 = 0,
        hParent: u32 = 4,
        objects: [u32; 128] = 8,
        objectTypes: [u8; 128] = 520,
        numObjects: u16 = 648,
        index: u16 = 650,
    }
}

// UVM's ioctls, from `uvm_ioctl.h` and `uvm_linux_ioctl.h`. Each number is the whole request, with
// no type or size.

pub const UVM_INITIALIZE: u32 = 0x3000_0001;
pub const UVM_MAP_EXTERNAL_ALLOCATION: u32 = 33;
pub const UVM_VALIDATE_VA_RANGE: u32 = 72;
pub const UVM_INIT_FLAGS_DISABLE_HMM: u64 = 1;

layout! {
    /// The argument of `UVM_INITIALIZE`, as far as `flags`.
    UVM_INITIALIZE_PARAMS in "uvm_linux_ioctl.h", size 8 {
        flags: u64 = 0,
    }
}

layout! {
    UVM_VALIDATE_VA_RANGE_PARAMS in "uvm_ioctl.h", size 24 {
        base: usize = 0,
        length: u64 = 8,
        rmStatus: u32 = 16,
    }
}

// Scheduling a context's channels.

/// `NV2080_ENGINE_TYPE_GRAPHICS`, the engine that runs kernels.
pub const NV2080_ENGINE_TYPE_GRAPHICS: u32 = 1;

/// Whether a class is that of a channel, such as `HOPPER_CHANNEL_GPFIFO_A`. Each generation has its own.
pub fn is_channel_class(class: u32) -> bool {
    (0xA000..=0xFFFF).contains(&class) && class & 0xFF == 0x6F
}

layout! {
    NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS in "nvos.h", size 20 {
        hObjectError: u32 = 0,
        hObjectEccError: u32 = 4,
        hVASpace: u32 = 8,
        engineType: u32 = 12,
        bIsCallingContextVgpuPlugin: u8 = 16,
    }
}

/// The parameter of these two is the slice in microseconds, as a `u64`.
pub const NVA06C_CTRL_CMD_SET_TIMESLICE: u32 = 0xA06C_0103;
pub const NVA06C_CTRL_CMD_GET_TIMESLICE: u32 = 0xA06C_0104;

pub const NVA06C_CTRL_CMD_PREEMPT: u32 = 0xA06C_0105;

layout! {
    NVA06C_CTRL_PREEMPT_PARAMS in "ctrla06c.h", size 8 {
        bWait: u8 = 0,
        bManualTimeout: u8 = 1,
        timeoutUs: u32 = 4,
    }
}

pub const NV2080_CTRL_CMD_FIFO_DISABLE_CHANNELS: u32 = 0x2080_110B;
pub const NV2080_CTRL_FIFO_DISABLE_CHANNELS_MAX_ENTRIES: usize = 64;

layout! {
    NV2080_CTRL_FIFO_DISABLE_CHANNELS_PARAMS in "ctrl2080fifo.h", size 536 {
        bDisable: u8 = 0,
        numChannels: u32 = 4,
        bOnlyDisableScheduling: u8 = 8,
        bRewindGpPut: u8 = 9,
        pRunlistPreemptEvent: usize = 16,
        hClientList: [u32; NV2080_CTRL_FIFO_DISABLE_CHANNELS_MAX_ENTRIES] = 24,
        hChannelList: [u32; NV2080_CTRL_FIFO_DISABLE_CHANNELS_MAX_ENTRIES] = 280,
    }
}

pub const NV2080_CTRL_CMD_GR_GET_CTXSW_STATS: u32 = 0x2080_1215;

layout! {
    /// How often the engine has switched to a channel group, and how it has left it: between kernels
    /// (`wfi`), or by preempting one (`cta` and `cilp`).
    #[derive(Default)]
    NV2080_CTRL_GR_GET_CTXSW_STATS_PARAMS in "ctrl2080gr.h", size 32 {
        hChannel: u32 = 0,
        flags: u32 = 4,
        saveCnt: u32 = 8,
        restoreCnt: u32 = 12,
        wfiSaveCnt: u32 = 16,
        ctaSaveCnt: u32 = 20,
        cilpSaveCnt: u32 = 24,
        gfxpSaveCnt: u32 = 28,
    }
}

//! The few calls that the guard makes to the driver itself, through the program's RM client.

use tranche_ledger::limit::Uuid;
use tranche_sys::{self as sys, Fd, Syscall};

use crate::{
    abi::{
        self, NV0000_CTRL_GPU_GET_ATTACHED_IDS_PARAMS, NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS,
        NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS, NV0041_CTRL_GET_SURFACE_INFO_PARAMS,
        NVOS00_PARAMETERS, NVOS54_PARAMETERS, NVXXXX_CTRL_XXX_INFO,
    },
    units::KIB,
};

/// One of the program's connections to RM. Every object belongs to a client.
#[derive(Clone, Copy)]
pub struct RmClient {
    fd: Fd,
    handle: u32,
}

impl RmClient {
    pub fn new(fd: Fd, handle: u32) -> Self {
        Self { fd, handle }
    }

    /// The physical card that the driver calls device `instance`.
    pub fn card(self, instance: u32) -> Option<Uuid> {
        let question = NV0000_CTRL_GPU_GET_ATTACHED_IDS_PARAMS {
            gpuIds: [abi::NV0000_CTRL_GPU_INVALID_ID; 32],
        };
        let attached = self.control(
            self.handle,
            abi::NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS,
            question,
        )?;
        let gpu_id = attached
            .gpuIds
            .into_iter()
            .take_while(|gpu_id| *gpu_id != abi::NV0000_CTRL_GPU_INVALID_ID)
            .find(|gpu_id| self.device_instance(*gpu_id) == Some(instance))?;
        self.uuid(gpu_id)
    }

    /// The size of an object, if it is video memory.
    pub fn video_bytes(self, object: u32) -> Option<u64> {
        let indices = [
            abi::NV0041_CTRL_SURFACE_INFO_INDEX_PHYS_SIZE,
            abi::NV0041_CTRL_SURFACE_INFO_INDEX_ADDR_SPACE_TYPE,
        ];
        let mut list = indices.map(|index| NVXXXX_CTRL_XXX_INFO { index, data: 0 });
        let question = NV0041_CTRL_GET_SURFACE_INFO_PARAMS {
            surfaceInfoListSize: 2,
            surfaceInfoList: sys::out_address(&mut list),
        };
        self.control(object, abi::NV0041_CTRL_CMD_GET_SURFACE_INFO, question)?;
        let [pages, address_space] = list.map(|info| info.data);
        let is_video_memory =
            address_space == abi::NV0000_CTRL_CMD_CLIENT_GET_ADDR_SPACE_TYPE_VIDMEM;
        is_video_memory.then(|| u64::from(pages) * 4 * KIB)
    }

    /// Frees an object that the program has not yet been told of.
    pub fn free(self, parent: u32, object: u32) {
        let mut argument = NVOS00_PARAMETERS {
            hRoot: self.handle,
            hObjectParent: parent,
            hObjectOld: object,
            status: 0,
        };
        self.call(abi::NV_ESC_RM_FREE, &mut argument);
    }

    fn device_instance(self, gpu_id: u32) -> Option<u32> {
        let question = NV0000_CTRL_GPU_GET_ID_INFO_V2_PARAMS {
            gpuId: gpu_id,
            ..Default::default()
        };
        let answer = self.control(
            self.handle,
            abi::NV0000_CTRL_CMD_GPU_GET_ID_INFO_V2,
            question,
        )?;
        Some(answer.deviceInstance)
    }

    fn uuid(self, gpu_id: u32) -> Option<Uuid> {
        let question = NV0000_CTRL_GPU_GET_UUID_FROM_GPU_ID_PARAMS {
            gpuId: gpu_id,
            flags: 0,
            gpuUuid: [0; 256],
            uuidStrLen: 0,
        };
        let answer = self.control(
            self.handle,
            abi::NV0000_CTRL_CMD_GPU_GET_UUID_FROM_GPU_ID,
            question,
        )?;
        Uuid::parse(answer.gpuUuid.split(|byte| *byte == 0).next()?)
    }

    /// Gives the parameters back as the driver has filled them in.
    pub fn control<T>(self, object: u32, command: u32, mut parameters: T) -> Option<T> {
        let mut argument = NVOS54_PARAMETERS {
            hClient: self.handle,
            hObject: object,
            cmd: command,
            flags: 0,
            params: sys::out_address(&mut parameters),
            paramsSize: size_of::<T>().try_into().ok()?,
            status: u32::MAX,
        };
        self.call(abi::NV_ESC_RM_CONTROL, &mut argument);
        (argument.status == abi::NV_OK).then_some(parameters)
    }

    fn call<T>(self, number: u32, argument: &mut T) {
        const READ_AND_WRITE: usize = 3 << 30;
        let request = READ_AND_WRITE
            | size_of::<T>() << 16
            | usize::from(abi::NV_IOCTL_MAGIC) << 8
            | number as usize;
        let arguments = [self.fd.0, request, sys::out_address(argument)];
        // SAFETY: the driver writes only the argument and the parameters that it names. Both are
        // plain numbers, and carry their own sizes.
        let _ = unsafe { sys::syscall(Syscall::Ioctl, arguments) };
    }
}

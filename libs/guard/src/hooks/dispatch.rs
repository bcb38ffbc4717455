//! Sends each of the driver's ioctls to its hook.

use tranche_sys::Errno;

use super::{allocate, free, managed, sharing, sizes};
use crate::{
    abi::{self, NVOS32_PARAMETERS, NVOS54_PARAMETERS},
    ioctl::{Ioctl, Reply, Request, RmCall},
    pools,
    refusal::Reason,
    state::with_state,
};

/// Makes the program's ioctl, within its limit.
pub fn handle(ioctl: Ioctl) -> Reply {
    let hooked = ioctl.decode().and_then(|request| run_hook(ioctl, request));
    hooked.unwrap_or_else(|| ioctl.forward())
}

/// Not inlined, so that other ioctls need little stack.
#[inline(never)]
fn run_hook(ioctl: Ioctl, request: Request) -> Option<Reply> {
    match request {
        Request::Rm(number, call) => rm_call(number, &call),
        Request::UnknownSize(number) => {
            with_state(|state| state.report(Reason::UnknownCall { number }.refusing(0)));
            Some(Err(Errno::ENOMEM))
        }
        Request::UvmInitialize(argument) => managed::initialize_uvm(ioctl, argument),
        Request::UvmValidateVaRange(argument) => managed::validate_range(ioctl, argument),
        Request::UvmMapExternalAllocation => {
            with_state(|state| state.note_mapping(ioctl.fd));
            None
        }
    }
}

fn rm_call(number: u32, call: &RmCall) -> Option<Reply> {
    pools::note_control_fd(call.ioctl.fd);
    match number {
        abi::NV_ESC_RM_ALLOC => allocate::rm_alloc(call),
        abi::NV_ESC_RM_FREE => free::rm_free(call),
        abi::NV_ESC_RM_SHARE => sharing::share_by_handle(call),
        abi::NV_ESC_RM_DUP_OBJECT => sharing::open_by_handle(call),
        abi::NV_ESC_RM_CONTROL => rm_control(call),
        abi::NV_ESC_RM_VID_HEAP_CONTROL => vid_heap_control(call),
        _ => None,
    }
}

fn rm_control(call: &RmCall) -> Option<Reply> {
    let control: NVOS54_PARAMETERS = call.argument.read(0)?;
    match control.cmd {
        abi::NV2080_CTRL_CMD_FB_GET_INFO | abi::NV2080_CTRL_CMD_FB_GET_INFO_V2 => {
            Some(sizes::fb_get_info(call, control))
        }
        abi::NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECT_TO_FD => sharing::export_object(call, control),
        abi::NV0000_CTRL_CMD_OS_UNIX_EXPORT_OBJECTS_TO_FD => sharing::export_objects(call, control),
        abi::NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECT_FROM_FD => {
            Some(sharing::import_object(call, control))
        }
        abi::NV0000_CTRL_CMD_OS_UNIX_IMPORT_OBJECTS_FROM_FD => {
            Some(sharing::import_objects(call, control))
        }
        _ => None,
    }
}

fn vid_heap_control(call: &RmCall) -> Option<Reply> {
    let heap: NVOS32_PARAMETERS = call.argument.read(0)?;
    match heap.function {
        abi::NVOS32_FUNCTION_FREE => free::vid_heap_free(call, heap.hRoot),
        abi::NVOS32_FUNCTION_INFO => Some(sizes::vid_heap_info(call)),
        _ => allocate::vid_heap_alloc(call, heap),
    }
}

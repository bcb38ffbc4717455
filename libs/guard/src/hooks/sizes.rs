//! Makes the driver's answers about a card's size describe the pool instead.

use core::mem::offset_of;

use crate::{
    abi::{
        self, NV2080_CTRL_FB_GET_INFO_PARAMS, NVOS32_PARAMETERS, NVOS54_PARAMETERS,
        NVXXXX_CTRL_XXX_INFO,
    },
    ioctl::{Reply, RmCall},
    pools::MemoryInfo,
    region::Region,
    state::{Key, with_state},
    units::KIB,
};

const ENTRY_SIZE: usize = size_of::<NVXXXX_CTRL_XXX_INFO>();

/// Both versions of `NV2080_CTRL_CMD_FB_GET_INFO`.
pub fn fb_get_info(call: &RmCall, control: NVOS54_PARAMETERS) -> Reply {
    let outcome = call.forward();
    if outcome.succeeded {
        correct_fb_info(control);
    }
    outcome.reply
}

/// `NVOS32_FUNCTION_INFO`, the older call for the same figures.
pub fn vid_heap_info(call: &RmCall) -> Reply {
    let outcome = call.forward();
    if outcome.succeeded
        && let Some(answer) = call.argument.read::<NVOS32_PARAMETERS>(0)
    {
        let pool = memory_info(answer.hRoot, answer.hObjectParent);
        let total = pool.total.min(answer.total);
        call.argument
            .write(offset_of!(NVOS32_PARAMETERS, total), total);
        call.argument
            .write(offset_of!(NVOS32_PARAMETERS, free), pool.free);
    }
    outcome.reply
}

fn correct_fb_info(control: NVOS54_PARAMETERS) -> Option<()> {
    // SAFETY: the driver has just written its answer to each of these.
    let answered = |start, length| unsafe { Region::answered(start, length) };
    let parameters = answered(control.params, control.paramsSize as usize);
    let count = parameters
        .read::<u32>(0)?
        .min(abi::NV2080_CTRL_FB_INFO_MAX_LIST_SIZE) as usize;
    let (list, first_offset) = if control.cmd == abi::NV2080_CTRL_CMD_FB_GET_INFO {
        let header: NV2080_CTRL_FB_GET_INFO_PARAMS = parameters.read(0)?;
        (answered(header.fbInfoList, count * ENTRY_SIZE), 0)
    } else {
        (parameters, size_of::<u32>())
    };

    // The ledger is read only if some entry needs it, and then once.
    let mut cached = None;
    let mut pool = || *cached.get_or_insert_with(|| memory_info(control.hClient, control.hObject));
    for position in 0..count {
        let offset = first_offset + position * ENTRY_SIZE;
        let mut entry: NVXXXX_CTRL_XXX_INFO = list.read(offset)?;
        entry.data = match entry.index {
            abi::NV2080_CTRL_FB_INFO_INDEX_HEAP_FREE => kib(pool().free),
            abi::NV2080_CTRL_FB_INFO_INDEX_LARGEST_FREE_REGION_SIZE_KB => {
                entry.data.min(kib(pool().free))
            }
            abi::NV2080_CTRL_FB_INFO_INDEX_RAM_SIZE
            | abi::NV2080_CTRL_FB_INFO_INDEX_TOTAL_RAM_SIZE
            | abi::NV2080_CTRL_FB_INFO_INDEX_HEAP_SIZE
            | abi::NV2080_CTRL_FB_INFO_INDEX_MAPPABLE_HEAP_SIZE
            | abi::NV2080_CTRL_FB_INFO_INDEX_USABLE_RAM_SIZE => entry.data.min(kib(pool().total)),
            _ => continue,
        };
        list.write(offset, entry);
    }
    Some(())
}

fn memory_info(client: u32, handle: u32) -> MemoryInfo {
    with_state(|state| state.memory_info(Key::new(client, handle)))
}

fn kib(bytes: u64) -> u32 {
    u32::try_from(bytes / KIB).unwrap_or(u32::MAX)
}

//! Makes the driver's answers about a card's size describe the pool instead.

use core::mem::offset_of;

use tranche_ledger::sys;

use crate::{
    abi::{self, Control, FbInfo, FbInfoList, Heap, command},
    driver::Ioctl,
    memory::Region,
    objects::Key,
    pools::View,
    process::with_state,
};

/// Makes a control call that asks for sizes, and corrects the answer. Others are not for us.
pub fn control(call: Ioctl, argument: Region, control: Control) -> Option<sys::Result<usize>> {
    if ![command::FB_INFO, command::FB_INFO_V2].contains(&control.command) {
        return None;
    }
    let (result, answered) = call.attempt(argument, offset_of!(Control, status));
    if answered {
        correct(control);
    }
    Some(result)
}

fn correct(control: Control) -> Option<()> {
    // SAFETY: the driver has just written its answer to each of these.
    let region = |start, length| unsafe { Region::answered(start, length) };
    let parameters = region(control.parameters, control.size as usize);
    let count = parameters.read::<u32>(0)?.min(FbInfo::MAX_COUNT) as usize;
    let (list, start) = match control.command {
        command::FB_INFO => (
            region(
                parameters.read::<FbInfoList>(0)?.list,
                count * size_of::<FbInfo>(),
            ),
            0,
        ),
        _ => (parameters, size_of::<u32>()),
    };
    let mut view = None;
    let mut view = || *view.get_or_insert_with(|| view_of(control.client, control.object));
    let kib = |bytes: u64| u32::try_from(bytes / 1024).unwrap_or(u32::MAX);
    for offset in (0..count).map(|i| start + i * size_of::<FbInfo>()) {
        let FbInfo { index, value } = list.read(offset)?;
        let value = match index {
            FbInfo::FREE => kib(view().free),
            FbInfo::LARGEST_FREE => value.min(kib(view().free)),
            _ if FbInfo::TOTALS.contains(&index) => value.min(kib(view().total)),
            _ => continue,
        };
        list.write(offset, FbInfo { index, value });
    }
    Some(())
}

/// Makes the older call for the same figures, and corrects the answer.
pub fn heap_info(call: Ioctl, argument: Region) -> sys::Result<usize> {
    let result = call.forward();
    if let Some(answer) = argument
        .read::<Heap>(0)
        .filter(|answer| result.is_ok() && answer.status == abi::OK)
    {
        let View { total, free } = view_of(answer.client, answer.parent);
        argument.write(
            0,
            Heap {
                total: total.min(answer.total),
                free,
                ..answer
            },
        );
    }
    result
}

fn view_of(client: u32, handle: u32) -> View {
    with_state(|state| state.view(Key { client, handle }))
}

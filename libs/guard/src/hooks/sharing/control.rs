//! What the controls that export and import have in common.

use crate::{
    abi::NVOS54_PARAMETERS,
    ioctl::{Reply, RmCall},
    refusal::Reason,
    region::{Plain, Region},
    state::{Key, with_state},
};

/// Refuses a control whose parameters do not have the size of `T`. Otherwise it gives nothing.
pub fn refuse_unknown_size<T>(call: &RmCall, control: NVOS54_PARAMETERS) -> Option<Reply> {
    if control.paramsSize as usize == size_of::<T>() {
        return None;
    }
    let reason = Reason::UnknownCall {
        number: control.cmd,
    };
    with_state(|state| state.report(reason.refusing(0)));
    Some(call.refuse())
}

/// Reads the parameters of a control that [`refuse_unknown_size`] has let through.
pub fn read_parameters<T: Plain>(control: NVOS54_PARAMETERS) -> Option<T> {
    // SAFETY: the call names these parameters and their size.
    unsafe { Region::checked(control.params, size_of::<T>()) }?.read(0)
}

/// Blocks at consecutive indices of a descriptor.
#[derive(Clone, Copy)]
pub struct Blocks<'a> {
    pub client: u32,
    pub handles: &'a [u32],
    pub first_index: u16,
}

impl Blocks<'_> {
    pub fn keys(self) -> impl Iterator<Item = Key> {
        self.handles
            .iter()
            .map(move |handle| Key::new(self.client, *handle))
    }

    pub fn with_indices(self) -> impl Iterator<Item = (Key, u16)> {
        self.keys().zip(self.first_index..=u16::MAX)
    }
}

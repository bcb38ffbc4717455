//! The channel groups in which this process's contexts run their kernels.

use tranche_ledger::limit::Uuid;
use tranche_sys::Fd;

use super::{
    object_table::{Key, Object, Role},
    tracker::Tracker,
};
use crate::abi::NV2080_CTRL_FIFO_DISABLE_CHANNELS_MAX_ENTRIES as MAX_CHANNELS;

/// The contexts of a process beyond this many run as the driver schedules them.
pub const MAX_GROUPS: usize = 32;

/// What is needed to schedule one context.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ComputeGroup {
    pub key: Key,
    /// Tells it from any other that has had the same handle.
    pub serial: u64,
    pub card: Uuid,
    pub fd: Fd,
    pub subdevice: u32,
    channels: [u32; MAX_CHANNELS],
    channel_count: usize,
}

impl ComputeGroup {
    pub fn channels(&self) -> &[u32] {
        self.channels.get(..self.channel_count).unwrap_or_default()
    }
}

/// A list of the groups, so that finding them takes no search through every object.
pub struct ComputeGroups {
    list: [Option<Listed>; MAX_GROUPS],
}

#[derive(Clone, Copy)]
struct Listed {
    key: Key,
    serial: u64,
    /// Whether it has got a channel since it was last described.
    has_changed: bool,
}

impl ComputeGroups {
    pub const fn new() -> Self {
        Self {
            list: [None; MAX_GROUPS],
        }
    }

    /// Records a group that the driver has just made under a device.
    pub fn add(&mut self, tracker: &mut Tracker, key: Key, device: u32, fd: Fd) {
        tracker.add_uncharged(key, device, Role::ComputeGroup { fd });
        let is_vacant = |place: &&mut Option<Listed>| {
            place.is_none_or(|listed| find(tracker, listed).is_none())
        };
        if let Some(place) = self.list.iter_mut().find(is_vacant) {
            *place = Some(Listed {
                key,
                serial: tracker.newest_serial(),
                has_changed: true,
            });
        }
    }

    /// Records a channel, if it is in one of the groups.
    pub fn add_channel(&mut self, tracker: &mut Tracker, key: Key, group: Key) {
        for listed in self.list.iter_mut().flatten() {
            if listed.key == group && find(tracker, *listed).is_some() {
                tracker.add_uncharged(key, group.handle, Role::Channel);
                listed.has_changed = true;
            }
        }
    }

    /// The group in one place of the list. `known` is what the last call gave for that place. A group
    /// that CUDA may still be setting up is left out until the next call.
    pub fn get(
        &mut self,
        tracker: &mut Tracker,
        place: usize,
        known: Option<&ComputeGroup>,
    ) -> Option<ComputeGroup> {
        let listed = self.list.get_mut(place)?.as_mut()?;
        let object = find(tracker, *listed)?;
        if core::mem::take(&mut listed.has_changed) {
            return None;
        }
        match known {
            Some(known) if known.serial == object.serial => Some(*known),
            _ => describe(tracker, object),
        }
    }
}

fn find(tracker: &mut Tracker, listed: Listed) -> Option<Object> {
    let object = tracker.get(listed.key)?;
    (object.serial == listed.serial && object.role.is_compute_group()).then_some(object)
}

fn describe(tracker: &mut Tracker, object: Object) -> Option<ComputeGroup> {
    let Role::ComputeGroup { fd } = object.role else {
        return None;
    };
    let is_subdevice = |other: &&Object| {
        other.role == Role::Subdevice && other.parent_key() == object.parent_key()
    };
    let mut group = ComputeGroup {
        key: object.key,
        serial: object.serial,
        card: object.card,
        fd,
        subdevice: tracker.objects().find(is_subdevice)?.key.handle,
        channels: [0; MAX_CHANNELS],
        channel_count: 0,
    };
    let is_channel =
        |other: &&Object| other.role == Role::Channel && other.parent_key() == object.key;
    for (place, channel) in group
        .channels
        .iter_mut()
        .zip(tracker.objects().filter(is_channel))
    {
        *place = channel.key.handle;
        group.channel_count += 1;
    }
    (group.channel_count > 0).then_some(group)
}

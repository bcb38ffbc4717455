//! The books' part in sharing memory between processes.

use tranche_ledger::{
    Import,
    reference_lock::{ReferenceLock, ReferenceLocks},
    sys::{self, Fd},
};

use super::ProcessState;
use crate::{
    objects::{Key, NO_COPY, Object, Role},
    report::{Refusal, Refused},
};

/// `select` takes no descriptor from this number on.
const FD_SETSIZE: usize = 1024;

/// A block of video memory that the driver has just given this process a handle to.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub key: Key,
    pub parent: u32,
    /// The descriptor of the control device that the handle belongs to.
    pub holder: Fd,
    /// Zero if it is not to be charged.
    pub bytes: u64,
    /// The beacon by which its maker's pool knows it, if one does.
    pub origin: Option<ReferenceLock>,
    /// The descriptor that it came through, if only a copy of that can keep the beacon lit.
    pub source: Option<Fd>,
}

impl ProcessState {
    /// Readies a block for export to a place in a descriptor. Fails if it must not be shared.
    pub fn offer_export(&mut self, key: Key, place: u16) -> bool {
        self.offer(key, |beacons, serial| {
            if beacons.exported == ReferenceLock::NONE {
                beacons.exported =
                    ReferenceLock::exported(place, u64::from(key.client) << 32 ^ serial);
            }
        })
    }

    /// Notes that a place in a descriptor now holds this block, and no longer what it held before.
    pub fn exported(&mut self, key: Key, place: u16, holder: Fd) {
        ReferenceLock::clear_place(holder, place);
        match self.objects.get(key).map(|object| object.role) {
            Some(Role::Own { beacons, .. }) => _ = beacons.exported.hold(holder, 0),
            Some(Role::Imported { import, .. }) => _ = import.origin.hold(holder, 0),
            _ => {}
        }
    }

    /// Readies a block for being opened by its handle. Fails if it must not be shared.
    pub fn offer_by_handle(&mut self, key: Key) -> bool {
        self.offer(key, |beacons, _| {
            beacons.by_handle = ReferenceLock::by_handle(key.client, key.handle)
        })
    }

    /// The beacon by which the maker of a block knows it, given a handle to it.
    pub fn origin_of(&mut self, key: Key) -> ReferenceLock {
        match self.objects.get(key) {
            Some(Object {
                role: Role::Imported { import, .. },
                ..
            }) => import.origin,
            _ => ReferenceLock::by_handle(key.client, key.handle),
        }
    }

    /// Keeps a block charged to its maker's pool, and charges it to each other pool of this process.
    pub fn import(&mut self, arrival: Arrival) -> Result<(), Refused> {
        let Arrival {
            key,
            parent,
            holder,
            bytes,
            origin,
            source,
        } = arrival;
        let refused = |why| Refused { bytes, why };
        let Some(Object { card, .. }) = self.objects.get(Key {
            handle: parent,
            ..key
        }) else {
            return if bytes == 0 {
                Ok(())
            } else {
                Err(refused(Refusal::UnknownCard))
            };
        };
        let origin = origin.unwrap_or(ReferenceLock::by_handle(key.client, key.handle));
        let import = Import {
            origin,
            bytes,
            holder,
            holder_id: self.serial + 1,
        };
        let copy = source.and_then(copy_out_of_the_way).unwrap_or(NO_COPY);
        if !self.add(key, parent, card, Role::Imported { import, copy }) {
            copy.close();
            return Err(refused(Refusal::NoHostMemory));
        }
        origin.hold(holder, import.holder_id);
        if bytes == 0 {
            return Ok(());
        }
        let charged = self.pools.import(card, import).map_err(refused);
        charged.inspect_err(|_| self.remove(key, u64::MAX))
    }

    /// Does nothing for an object that this process was not charged for.
    fn offer(&mut self, key: Key, add_beacon: impl FnOnce(&mut ReferenceLocks, u64)) -> bool {
        let Some(
            object @ Object {
                role:
                    Role::Own {
                        bytes,
                        beacons: before,
                    },
                ..
            },
        ) = self.objects.get(key)
        else {
            return true;
        };
        let mut beacons = before;
        add_beacon(&mut beacons, object.serial);
        if before == ReferenceLocks::NONE {
            if let Err(why) = self.pools.share(object.card, bytes, beacons) {
                self.report(Refused { bytes, why });
                return false;
            }
        } else if beacons != before {
            self.pools.add_beacon(before, beacons);
        }
        self.objects.replace(Object {
            role: Role::Own { bytes, beacons },
            ..object
        });
        true
    }
}

/// A copy with a number that the program would be the last to get, and `select` could not take. The
/// program keeps all the numbers below those, and half of the rest.
fn copy_out_of_the_way(source: Fd) -> Option<Fd> {
    let limit = sys::descriptor_limit();
    let lowest = FD_SETSIZE.min(limit / 2);
    let copy = source.duplicate(lowest).ok()?;
    if copy.0 >= lowest + (limit - lowest) / 2 {
        copy.close();
        return None;
    }
    Some(copy)
}

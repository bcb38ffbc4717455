//! The books' part in sharing memory between processes.

use tranche_ledger::{
    beacon::{Beacon, Beacons},
    sys::{self, Fd},
};

use super::Books;
use crate::{
    objects::{Key, Object, Role},
    report::Refused,
};

impl Books {
    /// Readies a block for export to a place in a descriptor. Fails if it must not be shared.
    pub fn offer_export(&mut self, key: Key, place: u16) -> bool {
        self.offer(key, |beacons, serial| {
            if beacons.exported == Beacon::NONE {
                beacons.exported = Beacon::exported(place, u64::from(key.client) << 32 ^ serial);
            }
        })
    }

    /// Notes that a place in a descriptor now holds this block, and no longer what it held before.
    pub fn exported(&mut self, key: Key, place: u16, holder: Fd) {
        Beacon::clear_place(holder, place);
        if let Some(Object { role: Role::Own { beacons, .. }, .. }) = self.objects.get(key) {
            beacons.exported.light(holder, 0);
        }
    }

    /// Readies a block for being opened by its handle. Fails if it must not be shared.
    pub fn offer_by_handle(&mut self, key: Key) -> bool {
        self.offer(key, |beacons, _| beacons.by_handle = Beacon::by_handle(key.client, key.handle))
    }

    /// Notes a block that came out of a descriptor. It is charged to its maker's pool, whichever
    /// that is, for as long as a copy of the descriptor is open.
    pub fn imported(&mut self, key: Key, parent: u32, source: Fd) {
        if let Some(Object { card, .. }) = self.objects.get(Key { handle: parent, ..key })
            && let Ok(copy) = source.duplicate()
            // The program must never run out of descriptors on our account.
            && (copy.0 > sys::descriptor_limit() / 2 || !self.add(key, parent, card, Role::Imported { copy }))
        {
            copy.close();
        }
    }

    /// Notes a block that was opened by its maker's handle, through `holder`.
    pub fn opened(&mut self, key: Key, parent: u32, source: Key, holder: Fd) {
        let beacon = Beacon::by_handle(source.client, source.handle);
        if let Some(Object { card, .. }) = self.objects.get(Key { handle: parent, ..key })
            && self.add(key, parent, card, Role::Opened { holder, beacon })
        {
            beacon.light(holder, self.serial);
        }
    }

    /// Does nothing for an object that this process was not charged for.
    fn offer(&mut self, key: Key, add_beacon: impl FnOnce(&mut Beacons, u64)) -> bool {
        let Some(object @ Object { role: Role::Own { bytes, beacons: before }, .. }) =
            self.objects.get(key)
        else {
            return true;
        };
        let mut beacons = before;
        add_beacon(&mut beacons, object.serial);
        if before == Beacons::NONE {
            if let Err(why) = self.pools.share(object.card, bytes, beacons) {
                self.report(Refused { bytes, why });
                return false;
            }
        } else if beacons != before {
            self.pools.add_beacon(before, beacons);
        }
        self.objects.replace(Object { role: Role::Own { bytes, beacons }, ..object });
        true
    }
}

//! Keeps the pools' charges in step with the process's RM objects.
//!
//! RM's objects form a tree: a client has devices, and memory is made under a device or under one
//! of its descendants. Freeing an object frees all that is under it.

use tranche_ledger::{limit::Uuid, reference_lock::ReferenceLocks};
use tranche_sys::Fd;

use super::object_table::{Key, Object, ObjectTable, Role};
use crate::{
    pools::Pools,
    refusal::{Reason, Refusal},
};

/// The most generations between a device and an object that is tracked.
const MAX_DEPTH: usize = 3;

/// Memory that has been charged for an object that the driver has yet to make.
#[must_use]
pub struct Reservation {
    card: Uuid,
    bytes: u64,
}

pub struct Tracker {
    table: ObjectTable,
    pub pools: Pools,
    newest_serial: u64,
}

impl Tracker {
    pub const fn new() -> Self {
        Self {
            table: ObjectTable::new(),
            pools: Pools::new(),
            newest_serial: 0,
        }
    }

    /// Leaves the charges to the parent process, and keeps what is known of its devices.
    pub fn reset_after_fork(&mut self) {
        self.pools.reset_after_fork();
        self.table.remove_all(
            |_, object| !object.role.is_parent() || object.role.is_compute_group(),
            drop,
        );
    }

    /// The serial number of the newest object, or zero if there has been none.
    pub fn newest_serial(&self) -> u64 {
        self.newest_serial
    }

    pub fn get(&mut self, key: Key) -> Option<Object> {
        self.table.get(key)
    }

    /// Every object, in no order.
    pub fn objects(&mut self) -> impl Iterator<Item = &Object> {
        self.table.iter()
    }

    /// The device that an object is, or is under.
    pub fn device_of(&mut self, key: Key) -> Option<Object> {
        let mut object = self.table.get(key)?;
        for _ in 0..MAX_DEPTH {
            if !matches!(object.role, Role::Device { .. }) {
                object = self.table.get(object.parent_key())?;
            }
        }
        Some(object)
    }

    /// Records an object that the driver has just made. Fails if the table cannot grow.
    pub fn add(&mut self, key: Key, parent: u32, card: Uuid, role: Role) -> Result<(), Reason> {
        // The driver has reused the handle, so whatever had it is gone.
        self.remove(key);
        self.newest_serial += 1;
        let object = Object {
            key,
            parent,
            card,
            role,
            serial: self.newest_serial,
        };
        if self.table.insert(object) {
            Ok(())
        } else {
            Err(Reason::NoHostMemory)
        }
    }

    /// Records a device. One that is not recorded, as when its card is unknown, gets no memory.
    pub fn add_device(&mut self, key: Key, card: Option<Uuid>) {
        self.pools.note_control_device();
        let role = Role::Device {
            first_total: 0,
            has_context: false,
        };
        match card {
            Some(card) => _ = self.add(key, key.client, card, role),
            None => self.remove(key),
        }
    }

    /// Records an object that takes no memory itself.
    pub fn add_uncharged(&mut self, key: Key, parent: u32, role: Role) {
        if let Some(Object { card, .. }) = self.table.get(key.with_handle(parent)) {
            let _ = self.add(key, parent, card, role);
        }
    }

    pub fn set_role(&mut self, object: Object, role: Role) {
        self.table.replace(Object { role, ..object });
    }

    /// Charges for a child of `parent`, which is being asked for through `fd`.
    pub fn reserve(&mut self, fd: Fd, parent: Key, bytes: u64) -> Result<Reservation, Refusal> {
        let Some(Object { card, .. }) = self.table.get(parent) else {
            return Err(Reason::UnknownCard.refusing(bytes));
        };
        self.pools.track_driver_fd(fd);
        self.pools.charge(card, bytes)?;
        Ok(Reservation { card, bytes })
    }

    pub fn cancel(&mut self, reservation: Reservation) {
        self.pools.release(reservation.card, reservation.bytes);
    }

    /// Turns a reservation into an object of the size that the driver granted. Fails, with nothing
    /// left charged, if that does not fit after all.
    pub fn commit(
        &mut self,
        reservation: Reservation,
        key: Key,
        parent: u32,
        granted: u64,
    ) -> Result<(), Refusal> {
        let card = reservation.card;
        if granted <= reservation.bytes {
            self.pools.release(card, reservation.bytes - granted);
        } else if let Err(refusal) = self.pools.charge(card, granted - reservation.bytes) {
            self.cancel(reservation);
            return Err(refusal);
        }
        let role = Role::Owned {
            bytes: granted,
            locks: ReferenceLocks::NONE,
        };
        if let Err(reason) = self.add(key, parent, card, role) {
            self.pools.release(card, granted);
            return Err(reason.refusing(granted));
        }
        Ok(())
    }

    /// Forgets one object and gives it back, without releasing any charge.
    pub fn take(&mut self, key: Key) -> Option<Object> {
        self.table.remove(key)
    }

    /// Forgets an object and its descendants, and releases their charges.
    pub fn remove(&mut self, key: Key) {
        self.remove_up_to(key, u64::MAX);
    }

    /// The same, but it spares objects that were made after `newest_serial`.
    pub fn remove_up_to(&mut self, key: Key, newest_serial: u64) {
        let Self { table, pools, .. } = self;
        let is_candidate =
            |object: &Object| object.key.client == key.client && object.serial <= newest_serial;
        if key.is_client() {
            table.remove_all(
                |_, object| is_candidate(object),
                |object| release(pools, object),
            );
            return;
        }
        let Some(object) = table.get(key).filter(is_candidate) else {
            return;
        };
        table.remove(key);
        release(pools, object);
        // Memory has no children that are tracked, so its release takes constant time.
        if object.role.is_parent() {
            for _ in 0..MAX_DEPTH {
                table.remove_all(
                    |table, object| is_candidate(object) && is_orphan(table, object),
                    |object| release(pools, object),
                );
            }
        }
    }
}

fn release(pools: &mut Pools, object: Object) {
    match object.role {
        Role::Parent
        | Role::Device { .. }
        | Role::Subdevice
        | Role::ComputeGroup { .. }
        | Role::Channel
        | Role::Managed { .. } => {}
        Role::Owned {
            bytes,
            locks: ReferenceLocks::NONE,
        } => pools.release(object.card, bytes),
        Role::Owned { locks, .. } => pools.release_shared(locks),
        Role::Imported {
            import,
            source_copy,
        } => {
            import.origin.release(import.holder, import.holder_id);
            if source_copy != Fd::INVALID {
                source_copy.close();
            }
            pools.end_import(import);
        }
    }
}

fn is_orphan(table: &mut ObjectTable, object: &Object) -> bool {
    let parent = object.parent_key();
    !parent.is_client() && table.get(parent).is_none()
}

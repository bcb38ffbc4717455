//! What this process holds: its objects, and their charges in its pools.

mod managed;
mod refusals;
mod sharing;
mod totals;

use tranche_ledger::{limit::Uuid, reference_lock::ReferenceLocks, sys::Fd};

pub use self::sharing::Arrival;
use self::{managed::Managed, totals::UnmappedRuns};
use crate::{
    objects::{Key, NO_COPY, Object, Objects, Role},
    pools::Pools,
    report::{Refusal, Refused, Reporter},
};

/// The most generations between a device and an object that is tracked.
const DEPTH: usize = 3;

/// Memory that has been charged for an object that the driver has yet to make.
#[must_use]
pub struct Charge {
    card: Uuid,
    bytes: u64,
}

pub struct ProcessState {
    objects: Objects,
    pub pools: Pools,
    reporter: Reporter,
    /// When a refusal was last counted.
    last_refusal: Option<u64>,
    serial: u64,
    managed: Managed,
    unmapped: UnmappedRuns,
}

impl ProcessState {
    pub const fn new() -> Self {
        Self {
            objects: Objects::new(),
            pools: Pools::new(),
            reporter: Reporter::new(),
            last_refusal: None,
            serial: 0,
            managed: Managed::new(),
            unmapped: UnmappedRuns::new(),
        }
    }

    /// Leaves the charges to the parent process, and keeps what is known of its devices.
    pub fn start_in_child(&mut self) {
        self.pools.start_in_child();
        self.managed.start_in_child();
        self.objects
            .remove_all(|_, object| !object.role.is_parent(), drop);
    }

    /// The serial number of the newest object.
    pub fn newest(&self) -> u64 {
        self.serial
    }

    /// Records a device. One whose card is unknown gets no memory.
    pub fn add_device(&mut self, key: Key, card: Option<Uuid>) {
        self.pools.note_control_device();
        let role = Role::Device {
            first_total: 0,
            has_context: false,
        };
        match card {
            Some(card) => _ = self.add(key, key.client, card, role),
            None => self.remove(key, u64::MAX),
        }
    }

    /// Records an object under which memory can be made.
    pub fn add_parent(&mut self, key: Key, parent: u32) {
        if let Some(Object { card, .. }) = self.objects.get(Key {
            handle: parent,
            ..key
        }) {
            self.add(key, parent, card, Role::Parent);
        }
    }

    /// Charges for a child of `parent`, which is being asked for through `fd`.
    pub fn reserve(&mut self, fd: Fd, parent: Key, bytes: u64) -> Result<Charge, Refused> {
        let Object { card, .. } = self.objects.get(parent).ok_or(Refused {
            bytes,
            why: Refusal::UnknownCard,
        })?;
        self.pools.track_driver_fd(fd);
        self.pools
            .charge(card, bytes)
            .map_err(|why| Refused { bytes, why })?;
        self.extend_unmapped_run(parent, bytes)
            .inspect_err(|_| self.pools.release(card, bytes))?;
        Ok(Charge { card, bytes })
    }

    /// Notes that this thread is having memory mapped for CUDA, which `uvm` will then keep.
    pub fn note_mapping(&mut self, uvm: Fd) {
        self.end_unmapped_run();
        // Other devices may have an ioctl of that number.
        if self.serial != 0 {
            self.pools.track_driver_fd(uvm);
        }
    }

    pub fn cancel(&mut self, charge: Charge) {
        self.pools.release(charge.card, charge.bytes);
    }

    /// Turns a charge into an object of the size that the driver granted. Fails, with nothing left
    /// charged, if that does not fit after all.
    pub fn commit(&mut self, mut charge: Charge, key: Key, parent: u32, granted: u64) -> bool {
        if granted <= charge.bytes {
            self.pools.release(charge.card, charge.bytes - granted);
        } else if let Err(refused) = self.charge(charge.card, granted - charge.bytes) {
            self.report(refused);
            self.cancel(charge);
            return false;
        }
        charge.bytes = granted;
        let added = self.add(
            key,
            parent,
            charge.card,
            Role::Own {
                bytes: granted,
                beacons: ReferenceLocks::NONE,
            },
        );
        if !added {
            self.cancel(charge);
        }
        added
    }

    /// Forgets an object and its descendants, except those made after `newest`.
    pub fn remove(&mut self, key: Key, newest: u64) {
        let Self { objects, pools, .. } = self;
        let mut release = |object: Object| match object.role {
            Role::Parent | Role::Device { .. } | Role::Managed { .. } => {}
            Role::Own {
                bytes,
                beacons: ReferenceLocks::NONE,
            } => pools.release(object.card, bytes),
            Role::Own { beacons, .. } => pools.release_shared(beacons),
            Role::Imported { import, copy } => {
                import.origin.release(import.holder, import.holder_id);
                if copy != NO_COPY {
                    copy.close();
                }
                pools.end_import(import);
            }
        };
        let of_then = |object: &Object| object.key.client == key.client && object.serial <= newest;
        if key.handle == key.client {
            objects.remove_all(|_, object| of_then(object), release);
        } else if let Some(object) = objects.get(key).filter(of_then) {
            objects.remove(key);
            release(object);
            // Memory has no children that are tracked, so its release takes constant time.
            for _ in (0..DEPTH).filter(|_| object.role.is_parent()) {
                objects.remove_all(
                    |objects, object| of_then(object) && is_orphan(objects, object),
                    &mut release,
                );
            }
        }
    }

    fn charge(&mut self, card: Uuid, bytes: u64) -> Result<Charge, Refused> {
        self.pools
            .charge(card, bytes)
            .map_err(|why| Refused { bytes, why })?;
        Ok(Charge { card, bytes })
    }

    fn add(&mut self, key: Key, parent: u32, card: Uuid, role: Role) -> bool {
        // The driver has reused the handle, so whatever had it is gone.
        self.remove(key, u64::MAX);
        self.serial += 1;
        self.objects.insert(Object {
            key,
            parent,
            card,
            role,
            serial: self.serial,
        })
    }
}

fn is_orphan(objects: &mut Objects, object: &Object) -> bool {
    object.parent != object.key.client
        && objects
            .get(Key {
                handle: object.parent,
                ..object.key
            })
            .is_none()
}

//! Who owns a slot, and whether the driver still keeps its memory.
//!
//! A forked child inherits the lock on its parent's slot, along with the driver's files. If it closes
//! those files, the memory goes when the parent does, although the slot stays locked. So an owner
//! also leaves three signs:
//!
//! - a lock on the slot's [`LIFE`] byte, which no child inherits;
//! - a beacon on each of the driver's descriptors through which it holds memory;
//! - a lock at [`declaration`], which says on which files those beacons are.

use core::{ffi::CStr, ptr::NonNull, sync::atomic::Ordering::SeqCst};

use super::{Account, Count, Effort, Error, MOST_SLOTS, going_round};
use crate::{
    layout::{SLOTS, slot_offset},
    reference_lock::{Probe, ReferenceLock, scatter},
    sys::{self, Fd, FileId, Lock, Locking},
};

/// The bytes of a slot that are locked: by its owner and that one's children, by its owner alone,
/// and by whoever is claiming or clearing it.
const OWNED: u64 = 0;
const LIFE: u64 = 2;
pub(super) const CHANGING: u64 = 4;
/// Past the end of the file, each slot has a range of this width for its declaration.
const DECLARATIONS: u64 = 1 << 52;
/// Besides the control device, this one keeps memory that has been mapped for CUDA.
const UVM_DEVICE: &CStr = c"/dev/nvidia-uvm";

fn byte_of(slot: usize, purpose: u64) -> u64 {
    slot_offset(slot) as u64 + purpose
}

fn declarations(slot: usize) -> u64 {
    (slot as u64 + 1) * DECLARATIONS
}

fn declaration(slot: usize, files: [Option<FileId>; 2]) -> u64 {
    let keys = files
        .into_iter()
        .flatten()
        .map(|file| scatter(file.key(), DECLARATIONS));
    declarations(slot) + keys.sum::<u64>() % DECLARATIONS
}

/// What ties an account to its process and to the driver's files.
pub struct Tethers {
    /// A mapping that keeps the lock on [`LIFE`].
    life: NonNull<u8>,
    /// The files that have its beacon. None if one could not be lit.
    files: Option<[Option<FileId>; 2]>,
}

impl Tethers {
    /// Without them, a slot counts for as long as it is locked.
    pub fn new(path: &CStr, ledger: FileId, slot: usize) -> Option<Self> {
        let fd = Fd::open(path, true).ok()?;
        let locked = fd.stat().is_ok_and(|(file, _)| file == ledger)
            && fd
                .lock(Locking::TryAsDescription, Lock::Write, byte_of(slot, LIFE))
                .is_ok();
        let life = if locked {
            sys::map(Some(fd), 1).ok()
        } else {
            None
        };
        fd.close();
        let tethers = Self {
            life: life?,
            files: Some([None; 2]),
        };
        // SAFETY: the mapping is never read, and a child forgets the account that it inherits.
        unsafe { sys::withhold_from_children(tethers.life, 1) }
            .ok()
            .map(|()| tethers)
    }
}

impl Drop for Tethers {
    fn drop(&mut self) {
        // SAFETY: the mapping is never read.
        unsafe { sys::unmap(self.life, 1) };
    }
}

impl Account {
    /// Notes a descriptor of the driver's, before the process takes memory through it.
    pub fn track_driver_fd(&mut self, path: &CStr, driver: Fd) -> Result<(), Error> {
        self.keep_open(path)?;
        let Some(Tethers {
            files: noted @ Some(_),
            ..
        }) = &mut self.tethers
        else {
            return Ok(());
        };
        let is_lit = ReferenceLock::private(self.file, self.slot as u64).hold(driver, 0);
        let file = Probe::through(driver).device.filter(|_| is_lit);
        let files = match *noted {
            _ if file.is_none() => None,
            Some(files) if files.contains(&file) => return Ok(()),
            Some([first, None]) => Some([file, first]),
            _ => None,
        };
        let (how, start) = (Locking::TryAsDescription, declarations(self.slot));
        self.fd.lock_range(how, Lock::Unlock, start, DECLARATIONS)?;
        *noted = files;
        if let Some(files) = files {
            self.fd
                .lock(how, Lock::Write, declaration(self.slot, files))?;
        }
        Ok(())
    }

    pub(super) fn claim_slot(&self) -> Result<usize, Error> {
        for slot in 0..SLOTS {
            if self.is_locked(byte_of(slot, OWNED), 1)? {
                continue;
            }
            let claim = || {
                if self.is_locked(byte_of(slot, OWNED), 1)? {
                    return Ok(None);
                }
                // First, so that the last owner's figures never look alive.
                self.clear_slot(slot);
                self.fd
                    .lock(Locking::TryAsDescription, Lock::Write, byte_of(slot, OWNED))?;
                self.ledger().slots_seen.fetch_max(slot as u64 + 1, SeqCst);
                Ok(Some(slot))
            };
            if let Some(slot) = self.try_changing(byte_of(slot, CHANGING), claim)? {
                return Ok(slot);
            }
        }
        Err(Error::Full)
    }

    /// It takes the slots that it does not test to be alive.
    pub(super) fn count_slots(
        &self,
        column: usize,
        probe: Probe,
        effort: Effort,
    ) -> Result<Count, Error> {
        let (ledger, mut count) = (self.ledger(), Count::default());
        for (slot, figures) in going_round(ledger.seen(), &ledger.next_slot) {
            let bytes = figures.get(column).map_or(0, |figure| figure.load(SeqCst));
            if bytes == 0 {
                continue;
            }
            let is_tested = effort == Effort::Full || count.holders < MOST_SLOTS;
            if !is_tested || self.holds_memory(slot, probe)? {
                count.bytes = count.bytes.saturating_add(bytes);
                count.holders += 1;
                if count.holders == MOST_SLOTS {
                    ledger.next_slot.store(slot as u64 + 1, SeqCst);
                }
            } else {
                self.try_changing(byte_of(slot, CHANGING), || {
                    Ok((!self.holds_memory(slot, probe)?).then(|| self.clear_slot(slot)))
                })?;
            }
        }
        Ok(count)
    }

    /// Whether the driver may still keep the memory of a slot's owner.
    pub(super) fn holds_memory(&self, slot: usize, probe: Probe) -> Result<bool, Error> {
        if slot == self.slot || self.is_locked(byte_of(slot, LIFE), 1)? {
            return Ok(true);
        }
        if !self.is_locked(byte_of(slot, OWNED), 1)? {
            return Ok(false);
        }
        // A new owner may have come since the first test. It locks `LIFE` before it declares.
        if !self.is_locked(declarations(slot), DECLARATIONS)?
            || self.is_locked(byte_of(slot, LIFE), 1)?
        {
            return Ok(true);
        }
        let beacon = ReferenceLock::private(self.file, slot as u64);
        if probe.may_be_held(beacon) {
            return Ok(true);
        }
        if self.is_locked(declaration(slot, [probe.device, None]), 1)? {
            return Ok(false);
        }
        let Ok(fd) = Fd::open(UVM_DEVICE, false) else {
            return Ok(true);
        };
        let uvm = Probe::through(fd);
        let is_lit = uvm.may_be_held(beacon);
        fd.close();
        Ok(is_lit || !self.is_locked(declaration(slot, [probe.device, uvm.device]), 1)?)
    }

    fn clear_slot(&self, slot: usize) {
        self.orphan_blocks_of(slot);
        let figures = self.ledger().slots.get(slot).into_iter().flatten();
        figures.for_each(|figure| figure.store(0, SeqCst));
    }

    fn is_locked(&self, start: u64, length: u64) -> sys::Result<bool> {
        self.fd
            .lock_range(Locking::Test, Lock::Write, start, length)
    }
}

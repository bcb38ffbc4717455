//! Reading from outside what an elastic pool holds and needs. As in [`reader`](crate::reader), nothing
//! here maps the ledger, waits for the pool or trusts its figures.

use core::{ffi::CStr, mem::offset_of};

use tranche_sys::{self as sys, Access, ByteRange, Fd, LockOwner, LockType};

use crate::{
    account::SlotByte,
    layout::{Ledger, SIGNATURE, SIZE, SLOTS, Slot},
    limit::MAX_CARDS,
    members::{Entry, Members, Obstacle, Phase},
    reader::{LOCK_TEST_TIMEOUT_MS, words},
};

/// A pool's figures on one card, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CardDemand {
    /// What it has charged.
    pub held: u64,
    /// The part of that which is for processes that are being restored, and may not be in use yet.
    pub restoring: u64,
    /// What it would hold if every process that waits had its way.
    pub needed: u64,
    /// What is in host memory.
    pub parked: u64,
}

/// What an elastic pool says of itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    /// By the card's index.
    pub cards: [CardDemand; MAX_CARDS],
    /// For how long none of its awake processes has made a CUDA call. None if it has no such process.
    pub idle_ms: Option<u64>,
    /// Whether some process is parked, waiting to wake, or on its way back.
    pub is_parked: bool,
    /// If some process waits for leave to wake: the number of the pool's last request for that.
    pub wake_number: Option<u64>,
    /// Whether some process is on its way back.
    pub is_restoring: bool,
    /// Whether some thread waits for a grant inside the driver, so that its process cannot be parked.
    pub waits_in_driver: bool,
    /// Whether some process has had a [shrinker](crate::Shrinker).
    pub has_shrinker: bool,
    /// What keeps some process from parking.
    pub obstacle: Option<Obstacle>,
    /// Whether some process has yet to deal with the order.
    pub is_obeying: bool,
    /// Why some process did not obey it.
    pub refusal: Option<Obstacle>,
}

/// A ledger's figures, unless it is missing or damaged. `order_number` is that of the last order.
pub fn read(path: &CStr, order_number: u64) -> Option<Demand> {
    let fd = Fd::open(path, Access::ReadOnly).ok()?;
    let demand = read_open(fd, order_number);
    fd.close();
    demand
}

fn read_open(fd: Fd, order_number: u64) -> Option<Demand> {
    let mut buffer = [0; offset_of!(Ledger, shrinker_slots)];
    let header = fd.read_at(0, &mut buffer).ok()?;
    if !header.starts_with(SIGNATURE) {
        return None;
    }
    let [slots_used] = words(header, offset_of!(Ledger, slots_used))?;
    let shared: [u64; MAX_CARDS] = words(header, offset_of!(Ledger, shared_totals))?;
    let [wake_requests] = words(fd.read_at(SIZE, &mut [0; 8]).ok()?, 0)?;
    let shrinker_slots_used = header.get(offset_of!(Ledger, shrinker_slots_used)..)?;
    let mut demand = Demand {
        has_shrinker: shrinker_slots_used != [0; 4],
        ..Demand::default()
    };
    for (card, bytes) in demand.cards.iter_mut().zip(shared) {
        (card.held, card.needed) = (bytes, bytes);
    }

    let started = sys::monotonic_ms();
    let is_locked = |byte: ByteRange| {
        sys::monotonic_ms().wrapping_sub(started) > LOCK_TEST_TIMEOUT_MS
            || fd.lock_conflicts(LockOwner::Description, LockType::Write, byte) != Ok(false)
    };
    for slot in 0..usize::try_from(slots_used).unwrap_or(SLOTS).min(SLOTS) {
        if !is_locked(SlotByte::Owned.of(slot)) {
            continue;
        }
        // The figures come first. Read after the entry, they could already include what it needs.
        let mut buffer = [0; size_of::<Slot>()];
        let figures = words(fd.read_at(Ledger::slot_offset(slot), &mut buffer).ok()?, 0)?;
        // A forked child keeps a dead process's slot, and perhaps its memory, but asks for nothing.
        let mut entry = [0; size_of::<Entry>()];
        if is_locked(SlotByte::Alive.of(slot)) {
            let offset = SIZE + offset_of!(Members, entries) + slot * size_of::<Entry>();
            fd.read_at(offset, &mut entry).ok()?;
        }
        demand.add(figures, &entry, order_number, wake_requests)?;
    }
    Some(demand)
}

impl Demand {
    fn add(
        &mut self,
        figures: [u64; MAX_CARDS],
        entry: &[u8],
        order_number: u64,
        wake_requests: u64,
    ) -> Option<()> {
        let [phase, obstacle, answered, refusal, idle_ms, driver_waiters] = words(entry, 0)?;
        let needs: [u64; MAX_CARDS] = words(entry, offset_of!(Entry, needs))?;
        let parked: [u64; MAX_CARDS] = words(entry, offset_of!(Entry, parked))?;
        let phase = Phase::from_word(phase);
        let is_returning = matches!(phase, Phase::Waking | Phase::Restoring);
        for (card, ((held, needs), parked)) in self
            .cards
            .iter_mut()
            .zip(figures.into_iter().zip(needs).zip(parked))
        {
            let needed = held.max(needs).max(if is_returning { parked } else { 0 });
            card.held = card.held.saturating_add(held);
            card.needed = card.needed.saturating_add(needed);
            card.parked = card.parked.saturating_add(parked.saturating_sub(held));
            if phase == Phase::Restoring {
                card.restoring = card.restoring.saturating_add(held);
            }
        }

        self.is_parked |= is_returning || phase == Phase::Parked;
        self.is_restoring |= phase == Phase::Restoring;
        self.waits_in_driver |= driver_waiters != 0;
        self.obstacle = self.obstacle.max(Obstacle::from_word(obstacle));
        if phase == Phase::Waking {
            self.wake_number = Some(wake_requests);
        }
        if matches!(phase, Phase::Awake | Phase::Parking | Phase::Restoring) {
            self.idle_ms = Some(self.idle_ms.unwrap_or(u64::MAX).min(idle_ms));
            if answered == order_number {
                self.refusal = self.refusal.max(Obstacle::from_word(refusal));
            } else {
                self.is_obeying = true;
            }
        }
        Some(())
    }
}

//! What follows the [ledger](crate::layout) of an elastic pool, in the same file: what each process
//! needs, and how far it has got with parking. The agent answers in the [grant file](crate::grant).
//!
//! A process's entry has the index of its slot, and means nothing once the process has gone.

use core::{
    mem::offset_of,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
};

use crate::{
    layout::{SIZE, SLOTS},
    limit::MAX_CARDS,
};

/// The size of an elastic pool's ledger.
pub const ELASTIC_SIZE: usize = SIZE + size_of::<Members>();

/// Where a process's GPU memory is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// The process has made no CUDA context, so it takes no orders.
    #[default]
    NoContext = 0,
    /// On its cards.
    Awake = 1,
    /// On its way to host memory.
    Parking = 2,
    /// In host memory.
    Parked = 3,
    /// In host memory, while the process waits for leave to wake.
    Waking = 4,
    /// On its way back.
    Restoring = 5,
}

impl Phase {
    pub(crate) fn from_word(word: u64) -> Self {
        match word {
            1 => Self::Awake,
            2 => Self::Parking,
            3 => Self::Parked,
            4 => Self::Waking,
            5 => Self::Restoring,
            _ => Self::NoContext,
        }
    }
}

/// Why a process does not park.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// It has GPU work, or a call under way that did not end in time.
    Busy = 1,
    /// The driver gave an error.
    Driver = 2,
    /// The pool holds memory that is shared between processes.
    SharedMemory = 3,
    /// The process has managed memory.
    ManagedMemory = 4,
    /// The driver has no checkpoint functions, as before release 570.
    OldDriver = 5,
    /// The guard could not start its thread, or hook the driver's functions.
    NoThread = 6,
    /// The driver cannot move something that the process has.
    Unsupported = 7,
}

impl Obstacle {
    pub(crate) fn from_word(word: u64) -> Option<Self> {
        Some(match word {
            0 => return None,
            1 => Self::Busy,
            3 => Self::SharedMemory,
            4 => Self::ManagedMemory,
            5 => Self::OldDriver,
            6 => Self::NoThread,
            7 => Self::Unsupported,
            _ => Self::Driver,
        })
    }

    fn to_word(obstacle: Option<Self>) -> u64 {
        obstacle.map_or(0, |obstacle| obstacle as u64)
    }
}

#[repr(C)]
pub(crate) struct Members {
    /// How many requests to wake have been made.
    pub wake_requests: AtomicU64,
    reserved: [AtomicU64; 511],
    pub entries: [Entry; SLOTS],
}

/// Only its own process writes it.
#[repr(C)]
pub(crate) struct Entry {
    pub phase: AtomicU64,
    /// What would keep it from parking now.
    pub obstacle: AtomicU64,
    /// The number of the last order that it has dealt with.
    pub answered: AtomicU64,
    /// Why it did not obey that order.
    pub refusal: AtomicU64,
    /// For how long it has made no CUDA call, in milliseconds.
    pub idle_ms: AtomicU64,
    /// How many of its threads wait for a grant inside the driver.
    pub driver_waiters: AtomicU64,
    reserved: [AtomicU64; 2],
    /// While it waits for a grant: all that it would then hold.
    pub needs: [AtomicU64; MAX_CARDS],
    /// What it held as it began to park, until it has been restored.
    pub parked: [AtomicU64; MAX_CARDS],
}

const _: () = {
    assert!(offset_of!(Members, entries) == 4096);
    assert!(offset_of!(Entry, needs) == 64);
    assert!(size_of::<Entry>() == 320);
    assert!(ELASTIC_SIZE == 991_232);
};

/// A process's own entry.
#[derive(Clone, Copy)]
pub struct Member {
    members: &'static Members,
    entry: &'static Entry,
}

impl Member {
    /// Takes over the entry of a slot that this process owns.
    pub(crate) fn new(members: &'static Members, slot: usize) -> Option<Self> {
        let entry = members.entries.get(slot)?;
        let words = [
            &entry.phase,
            &entry.obstacle,
            &entry.answered,
            &entry.refusal,
            &entry.idle_ms,
            &entry.driver_waiters,
        ];
        for word in words.into_iter().chain(&entry.needs).chain(&entry.parked) {
            word.store(0, SeqCst);
        }
        Some(Self { members, entry })
    }

    pub(crate) fn entries(self) -> &'static [Entry] {
        &self.members.entries
    }

    /// Says where the process's memory is.
    pub fn set_phase(self, phase: Phase) {
        self.entry.phase.store(phase as u64, SeqCst);
    }

    /// Says how long the process has been idle.
    pub fn set_idle(self, idle_ms: u64) {
        self.entry.idle_ms.store(idle_ms, SeqCst);
    }

    /// Says what would keep the process from parking.
    pub fn set_obstacle(self, obstacle: Option<Obstacle>) {
        let obstacle = Obstacle::to_word(obstacle);
        self.entry.obstacle.store(obstacle, SeqCst);
    }

    /// Says that an order has been obeyed, or why not.
    pub fn answer(self, order_number: u64, refusal: Option<Obstacle>) {
        self.entry.refusal.store(Obstacle::to_word(refusal), SeqCst);
        self.entry.answered.store(order_number, SeqCst);
    }

    /// Asks for a grant under which this process could hold `bytes` of a card in all.
    pub fn need(self, card_index: usize, bytes: u64) {
        if let Some(needs) = self.entry.needs.get(card_index) {
            needs.fetch_max(bytes, SeqCst);
        }
    }

    /// Withdraws that. Any other thread that still waits asks again.
    pub fn end_need(self, card_index: usize) {
        if let Some(needs) = self.entry.needs.get(card_index) {
            needs.store(0, SeqCst);
        }
    }

    /// Runs `wait`, during which a thread is inside the driver, so that the process cannot be parked.
    pub fn waiting_in_driver<T>(self, wait: impl FnOnce() -> T) -> T {
        self.entry.driver_waiters.fetch_add(1, SeqCst);
        let result = wait();
        self.entry.driver_waiters.fetch_sub(1, SeqCst);
        result
    }

    /// Whether some thread is in [`Self::waiting_in_driver`].
    pub fn waits_in_driver(self) -> bool {
        self.entry.driver_waiters.load(SeqCst) != 0
    }

    /// Records what the process will need of a card in order to wake.
    pub fn set_parked(self, card_index: usize, bytes: u64) {
        if let Some(parked) = self.entry.parked.get(card_index) {
            parked.store(bytes, SeqCst);
        }
    }

    /// Asks for leave to wake, and gives the request's number. The phase comes first, so that an
    /// agent which has seen the number sees what the process needs.
    pub fn request_wake(self) -> u64 {
        self.set_phase(Phase::Waking);
        let before = self.members.wake_requests.fetch_add(1, SeqCst);
        before.wrapping_add(1)
    }
}

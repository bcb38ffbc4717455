//! One context that is held to a part of its card's time.

use tranche_ledger::{
    activity::{Activity, INTERVAL_US},
    compute::{CardTime, Sharing, Window, scale_slice},
};

use super::driver::Switches;
use crate::state::{ComputeGroup, with_state};

/// So many switches in an interval mean that a context is busy, though its kernels may be too short
/// ever to be preempted.
const BUSY_SWITCHES: u32 = 60;
/// A context that runs alone in its turn shows few signs of being busy, so each counts for this long.
const BUSY_INTERVALS: u64 = 3_000_000 / INTERVAL_US;

/// What the driver would not do.
#[derive(Clone, Copy)]
pub enum Refused {
    Slice,
    Pause,
}

/// Dropping it gives the context back to the driver's own schedule.
pub struct Context {
    pub group: ComputeGroup,
    /// The slice that CUDA gave it.
    own_slice_us: Option<u64>,
    window: Window,
    is_paused: bool,
    switches: Option<Switches>,
    /// The last interval in which it counts as busy.
    busy_until: Option<u64>,
    /// Its place among its pool's busy contexts, in the interval before this one.
    rank: Option<u32>,
}

impl Context {
    pub fn new(group: ComputeGroup) -> Self {
        Self {
            group,
            own_slice_us: group.slice_us(),
            window: Window::ALWAYS,
            is_paused: false,
            switches: None,
            busy_until: None,
            rank: None,
        }
    }

    /// Call this as each interval begins. It reports the context's work, and takes its part of `time`.
    pub fn begin_interval(&mut self, interval: u64, time: CardTime) -> Result<(), Refused> {
        let last_rank = self.rank;
        let pool = self.report(interval);
        let mut slice_us = time.slice_us;
        self.window = time.window;
        match time.sharing {
            Sharing::Whole => {}
            Sharing::Divided => {
                slice_us = scale_slice(slice_us, 100, pool.contexts_in_hundredths().max(100));
            }
            Sharing::Turns => {
                if let Some(rank) = last_rank.filter(|rank| *rank < pool.busy_contexts) {
                    self.window = time.window.part(rank, pool.busy_contexts);
                }
            }
        }
        // A new slice can take the context off the card, so a small change is not worth it.
        let is_close = |current: u64| current.abs_diff(slice_us.into()) * 50 <= slice_us.into();
        if self.group.slice_us().is_some_and(is_close) {
            return Ok(());
        }
        self.group
            .set_slice_us(slice_us.into())
            .ok_or(Refused::Slice)
    }

    /// Pauses or resumes the channels as the window says. Gives the time until that next changes.
    pub fn follow_window(&mut self, now_us: u64) -> (u64, Result<(), Refused>) {
        let (is_open, lasts_us) = self.window.at(now_us);
        let mut result = Ok(());
        if is_open && self.is_paused {
            self.group.resume();
        } else if !is_open && !self.is_paused {
            result = self.group.pause().ok_or(Refused::Pause);
        }
        // A call that has failed may still have paused some of them.
        self.is_paused = !is_open;
        (lasts_us, result)
    }

    /// Adds this context's work to the ledger. Gives the pool's sums for the interval before.
    fn report(&mut self, interval: u64) -> Activity {
        let (before, now) = (self.switches, self.group.switches());
        self.switches = now;
        let (switches, was_preempted) = match before.zip(now) {
            Some((before, now)) => (
                now.all.wrapping_sub(before.all),
                now.preempted != before.preempted,
            ),
            None => (0, false),
        };
        if was_preempted || switches >= BUSY_SWITCHES {
            self.busy_until = Some(interval + BUSY_INTERVALS);
        }
        let is_busy = self.busy_until.is_some_and(|last| interval <= last);
        let card = self.group.card;
        let sums = with_state(|state| {
            state
                .tracker
                .pools
                .add_activity(card, interval, switches, is_busy)
        });
        let (so_far, last) = sums.unwrap_or_default();
        self.rank = is_busy.then_some(so_far.busy_contexts);
        last
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.is_paused {
            self.group.resume();
        }
        if let Some(slice_us) = self.own_slice_us {
            self.group.set_slice_us(slice_us);
        }
    }
}

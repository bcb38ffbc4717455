//! The thread that parks this process when the agent orders it, and restores it at its next CUDA call.

use core::{ffi::c_void, mem, ptr};

use tranche_ledger::{Member, Obstacle, Phase, grant::Order};
use tranche_sys as sys;

use super::{checkpoint::Checkpointer, gate, moves::Stopped, threads::GUARD_THREAD};
use crate::{
    pools::CardBytes,
    state::{with_elastic, with_state},
    thread::{OncePerProcess, spawn},
};

/// How often an awake process looks for an order.
const ORDER_INTERVAL_MS: u64 = 100;
/// How often a process that waits to wake looks at its grant.
const WAKE_INTERVAL_MS: u64 = 10;
/// A process that has made a call within this time has stopped being idle since the agent looked.
const RECENT_MS: u64 = 1000;
/// An idle process locks within a few milliseconds, unless its kernels are still running.
const IDLE_LOCK_TIMEOUT_MS: u32 = 200;
/// The time that a busy process gets to end its calls, and again to finish what it has queued.
const BUSY_LOCK_TIMEOUT_MS: u32 = 8000;

/// Starts the thread, once in each process. `can_wake` says whether the driver's functions and locks are hooked.
pub fn start(can_wake: bool) {
    static STARTED: OncePerProcess = OncePerProcess::new();
    if !STARTED.is_first() {
        return;
    }
    gate::reset();
    if !(can_wake && spawn(thread_main)) {
        with_elastic(|pool| pool.member().set_obstacle(Some(Obstacle::NoThread)));
    }
}

extern "C" fn thread_main(_: *mut c_void) -> *mut c_void {
    sys::set_thread_name(GUARD_THREAD);
    let joined = with_elastic(|pool| (pool.member(), *pool.grant()));
    if let Some((member, grant)) = joined {
        let last_order = grant.order_number;
        // An order that is older than the process was given without it in mind.
        member.answer(last_order, Some(Obstacle::Busy));
        member.set_phase(Phase::Awake);
        let parker = Parker {
            member,
            last_order,
            last_shrink: grant.shrink_number,
            active_at: sys::monotonic_ms(),
            lasting_obstacle: Checkpointer::find().err(),
        };
        parker.run();
    }
    ptr::null_mut()
}

struct Parker {
    member: Member,
    /// The number of the last order that has been answered.
    last_order: u64,
    last_shrink: u64,
    /// When the program was last seen to use the GPU.
    active_at: u64,
    lasting_obstacle: Option<Obstacle>,
}

impl Parker {
    fn run(mut self) -> ! {
        loop {
            sys::sleep_ms(ORDER_INTERVAL_MS);
            if gate::take_work() {
                self.note_activity();
            }
            let obstacle = self.lasting_obstacle.or_else(obstacle_in_memory);
            self.member.set_idle(self.idle_ms());
            self.member.set_obstacle(obstacle);
            let Some(grant) = with_elastic(|pool| *pool.grant()) else {
                continue;
            };
            if mem::replace(&mut self.last_shrink, grant.shrink_number) != grant.shrink_number {
                with_state(|state| state.tracker.pools.request_shrink());
            }
            let (order, number) = (grant.order, grant.order_number);
            if order == Order::None || number == self.last_order {
                continue;
            }
            self.last_order = number;
            match obstacle.map_or_else(|| self.park(order), Err) {
                Ok((stopped, parked)) => {
                    self.member.answer(number, None);
                    self.member.set_phase(Phase::Parked);
                    gate::wait_for_a_call();
                    self.wake(stopped, &parked);
                }
                Err(refusal) => {
                    if refusal == Obstacle::Busy {
                        self.note_activity();
                    }
                    self.member.answer(number, Some(refusal));
                }
            }
        }
    }

    fn note_activity(&mut self) {
        self.active_at = sys::monotonic_ms();
        self.member.set_idle(0);
    }

    fn idle_ms(&self) -> u64 {
        sys::monotonic_ms().wrapping_sub(self.active_at)
    }

    /// Gives what the process held. A failure leaves it running as it was.
    fn park(&self, order: Order) -> Result<(Stopped, CardBytes), Obstacle> {
        let only_if_idle = order == Order::ParkIfIdle;
        if self.member.waits_in_driver() || (only_if_idle && self.idle_ms() < RECENT_MS) {
            return Err(Obstacle::Busy);
        }
        let mut stopped = Stopped::within(if only_if_idle {
            IDLE_LOCK_TIMEOUT_MS
        } else {
            BUSY_LOCK_TIMEOUT_MS
        })?;
        // The program ran on until it was locked.
        if let Some(obstacle) = obstacle_in_memory() {
            return Err(obstacle);
        }
        let held = with_elastic(|pool| pool.record_parked()).ok_or(Obstacle::Driver)?;
        self.member.set_phase(Phase::Parking);
        stopped.move_out().inspect_err(|_| {
            with_elastic(|pool| pool.end_parked());
            self.member.set_phase(Phase::Awake);
        })?;
        Ok((stopped, held))
    }

    /// A restore that meets a full card ruins the process. So it waits, for as long as it takes, until
    /// the agent has checked the driver's figures and all of its memory is charged.
    fn wake(&mut self, mut stopped: Stopped, parked: &CardBytes) {
        self.note_activity();
        let mut request = self.member.request_wake();
        loop {
            if with_elastic(|pool| pool.grant().wake_number >= request) == Some(true) {
                self.member.set_phase(Phase::Restoring);
                if with_elastic(|pool| pool.prepay(parked)) == Some(true) {
                    break;
                }
                // The grant has been lowered again, or another process of the pool has used it.
                request = self.member.request_wake();
            }
            sys::sleep_ms(WAKE_INTERVAL_MS);
        }
        stopped.move_in();
        with_elastic(|pool| pool.end_parked());
        self.note_activity();
        self.member.set_phase(Phase::Awake);
    }
}

/// The driver cannot park managed memory. It would park memory that is shared between processes, but
/// the others would go on using what was left behind.
fn obstacle_in_memory() -> Option<Obstacle> {
    if with_state(|state| state.has_managed_memory()) {
        return Some(Obstacle::ManagedMemory);
    }
    with_elastic(|pool| pool.has_shared_blocks())?.then_some(Obstacle::SharedMemory)
}

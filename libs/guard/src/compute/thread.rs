//! The thread that follows the compute file. While there is none, it only looks for one now and then.

use core::ffi::c_void;

use tranche_ledger::activity::INTERVAL_US;
use tranche_sys::{self as sys, Fd};

use super::context::{Context, Refused};
use crate::{
    state::{ComputeGroup, MAX_GROUPS, with_state},
    thread::{OncePerProcess, spawn},
};

/// Starts the thread, once in each process.
pub fn start() {
    static STARTED: OncePerProcess = OncePerProcess::new();
    if STARTED.is_first() && !spawn(thread_main) {
        let _ = Fd::STDERR.write(
            b"tranche: no thread could be started, so no compute weight or limit will apply to \
              this process. Look for a limit on the number of processes.\n",
        );
    }
}

extern "C" fn thread_main(_: *mut c_void) -> *mut c_void {
    sys::set_thread_name(c"tranche-compute");
    let mut scheduler = Scheduler {
        groups: [None; _],
        contexts: [const { None }; _],
        has_warned: [false; _],
    };
    let mut last_interval = None;
    loop {
        // A window that closes as the interval begins must not wait for the rest.
        scheduler.follow_windows();
        let interval = sys::monotonic_us() / INTERVAL_US;
        if last_interval.replace(interval) != Some(interval) {
            scheduler.begin_interval(interval);
        }
        let wake_at = scheduler.follow_windows().min((interval + 1) * INTERVAL_US);
        sys::sleep_us(wake_at.saturating_sub(sys::monotonic_us()));
    }
}

/// Its lists are by each group's place in the process's list.
struct Scheduler {
    groups: [Option<ComputeGroup>; MAX_GROUPS],
    /// Those of the groups whose card is in the compute file.
    contexts: [Option<Context>; MAX_GROUPS],
    /// By what was refused.
    has_warned: [bool; 2],
}

impl Scheduler {
    fn begin_interval(&mut self, interval: u64) {
        let places = self.groups.iter_mut().zip(&mut self.contexts);
        for (place, (group, context)) in places.enumerate() {
            *group = look_up(place, group.as_ref());
            let time = group
                .and_then(|group| with_state(|state| state.tracker.pools.card_time(group.card)));
            context.take_if(|context| time.is_none() || Some(context.group) != *group);
            if let Some((group, time)) = group.zip(time) {
                let context = context.get_or_insert_with(|| Context::new(group));
                let result = context.begin_interval(interval, time);
                warn_once(&mut self.has_warned, result, place, &group);
            }
        }
    }

    /// Gives the time at which some window next opens or closes.
    fn follow_windows(&mut self) -> u64 {
        let mut next_change = u64::MAX;
        for (place, context) in self.contexts.iter_mut().enumerate() {
            let Some(context) = context else { continue };
            let now = sys::monotonic_us();
            let (lasts_us, result) = context.follow_window(now);
            next_change = next_change.min(now.saturating_add(lasts_us));
            warn_once(&mut self.has_warned, result, place, &context.group);
        }
        next_change
    }
}

fn look_up(place: usize, known: Option<&ComputeGroup>) -> Option<ComputeGroup> {
    with_state(|state| state.compute_groups.get(&mut state.tracker, place, known))
}

fn warn_once(
    has_warned: &mut [bool; 2],
    result: Result<(), Refused>,
    place: usize,
    group: &ComputeGroup,
) {
    let Err(refused) = result else { return };
    // Calls also fail while CUDA ends a context, or the driver parks it. The group is then soon gone.
    let is_gone = || {
        sys::sleep_ms(1);
        with_state(|state| state.tracker.pools.is_moving)
            || look_up(place, Some(group)) != Some(*group)
    };
    if let Some(has_warned @ false) = has_warned.get_mut(refused as usize)
        && !is_gone()
    {
        *has_warned = true;
        let _ = Fd::STDERR.write(match refused {
            Refused::Slice => b"tranche: the NVIDIA driver refused to change a time slice, so compute weights do not apply to this process.\n",
            Refused::Pause => b"tranche: the NVIDIA driver refused to pause a context, so compute limits do not apply to this process.\n",
        });
    }
}

//! The steps that take a process's GPU memory off its cards, and bring it back.

use tranche_ledger::Obstacle;
use tranche_sys::{self as sys, Fd};

use super::{
    allocator::Allocator, calls::CUDA_ERROR_DEINITIALIZED, checkpoint::Checkpointer, gate,
};
use crate::{state::with_state, text::Text};

/// Nothing runs on the card by the time that the allocator has copied its pages.
const RELOCK_TIMEOUT_MS: u32 = 2000;
const EXIT_TIMEOUT_MS: u64 = 30_000;
/// `EX_SOFTWARE`, for a process that has lost its GPU state.
const RUINED: u8 = 70;

/// A process whose threads are held at the gate, and whose work is done. Dropping it lets them go on.
pub struct Stopped {
    driver: Checkpointer,
    allocator: Option<Allocator>,
}

impl Stopped {
    /// The process gets the time to end its calls, and again to finish what it has queued.
    pub fn within(timeout_ms: u32) -> Result<Self, Obstacle> {
        let mut stopped = Self {
            driver: Checkpointer::find()?,
            allocator: Allocator::prepare(),
        };
        if !gate::close(timeout_ms.into()) {
            return Err(Obstacle::Busy);
        }
        stopped.driver.lock(timeout_ms)?;
        gate::note_drained();
        Ok(stopped)
    }

    /// A failure leaves the memory on the cards.
    pub fn move_out(&mut self) -> Result<(), Obstacle> {
        moving(|| {
            let moved = self.copy_out().and_then(|()| self.driver.checkpoint());
            moved.inspect_err(|_| self.copy_in())
        })
    }

    /// A failure ends the process.
    pub fn move_in(&mut self) {
        moving(|| {
            or_give_up(self.driver.restore());
            self.copy_in();
        });
    }

    fn copy_out(&mut self) -> Result<(), Obstacle> {
        let Some(allocator) = &self.allocator else {
            return Ok(());
        };
        gate::note_copying(true);
        or_give_up(self.driver.unlock());
        allocator.copy_out();
        self.driver.lock(RELOCK_TIMEOUT_MS)?;
        gate::note_copying(false);
        Ok(())
    }

    fn copy_in(&mut self) {
        if let Some(allocator) = &self.allocator {
            gate::note_copying(true);
            or_give_up(self.driver.unlock().and_then(|()| allocator.copy_in()));
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        or_give_up(self.driver.unlock());
        gate::open();
    }
}

/// Runs `step`, during which no request for memory is refused.
fn moving<T>(step: impl FnOnce() -> T) -> T {
    with_state(|state| state.tracker.pools.is_moving = true);
    let result = step();
    with_state(|state| state.tracker.pools.is_moving = false);
    result
}

/// After a failure, every CUDA call would block for ever. An exit at least has the container restarted.
fn or_give_up(result: Result<(), u32>) {
    let Err(status) = result else { return };
    // The process is exiting already, and must keep its own exit status.
    if status == CUDA_ERROR_DEINITIALIZED {
        gate::open();
        sys::sleep_ms(EXIT_TIMEOUT_MS);
    }
    let line = Text::<256>::format(format_args!(
        "tranche: the NVIDIA driver could not resume this parked process (CUDA error {status}), so \
         it exits. Look for a fault of the card, or for a program that uses the card with no share.\n"
    ));
    let _ = Fd::STDERR.write(line.as_bytes());
    sys::exit(RUINED)
}

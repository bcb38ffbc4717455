//! The checkpoint functions, for a process that calls them on itself from one thread.
//!
//! The memory is freed and allocated again through `ioctl`, as the real library does it. Its contents are
//! in host memory all along. Releases before 570 do not support the calls.

use std::{
    ffi::c_int,
    process,
    sync::{Mutex, atomic::Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use super::{
    memory,
    state::{CUDA, Cuda, INVALID_VALUE, MANAGED, NOT_INITIALIZED, OPERATING_SYSTEM, OUT_OF_MEMORY},
    work,
};
use crate::{
    cards::TABLE,
    driver::{self, Holding},
    process_lock,
};

const ILLEGAL_STATE: c_int = 401;
const NOT_READY: c_int = 600;
const NOT_SUPPORTED: c_int = 801;
const CONTEXT_SHARE: u32 = 0x9067;
/// Far less than a real copy takes, but enough for a test to act in the middle of one.
const TIME_PER_GIB: Duration = Duration::from_millis(50);

enum State {
    Running,
    Locked,
    Checkpointed(Vec<Holding>),
    Failed,
}

static STATE: Mutex<State> = Mutex::new(State::Running);

fn call(pid: u32, step: impl FnOnce(&Cuda, &mut State) -> Result<(), c_int>) -> c_int {
    match CUDA.get() {
        _ if TABLE.version.as_str() < "570" => NOT_SUPPORTED,
        _ if pid != process::id() => INVALID_VALUE,
        Some(Some(cuda)) => step(cuda, &mut STATE.lock().unwrap()).err().unwrap_or(0),
        _ => NOT_INITIALIZED,
    }
}

fn copy(holding: &Holding) {
    thread::sleep(TIME_PER_GIB.mul_f64(holding.bytes as f64 / f64::from(1 << 30)));
}

/// It waits for the calls that are under way, and for queued work. A timeout of 0 is none.
#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessLock(pid: u32, timeout_ms: &u32) -> c_int {
    call(pid, |_, state| {
        let State::Running = state else {
            return Err(ILLEGAL_STATE);
        };
        let started = Instant::now();
        loop {
            if process_lock::try_hold() {
                if work::finish_what_can() {
                    *state = State::Locked;
                    return Ok(());
                }
                process_lock::release();
            }
            if *timeout_ms != 0 && started.elapsed().as_millis() >= (*timeout_ms).into() {
                return Err(NOT_READY);
            }
            thread::sleep(Duration::from_micros(200));
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessCheckpoint(pid: u32) -> c_int {
    call(pid, |cuda, state| {
        let State::Locked = state else {
            return Err(ILLEGAL_STATE);
        };
        if memory::has_managed_ranges() {
            return Err(NOT_SUPPORTED);
        }
        process_lock::IS_CHECKPOINTED.store(true, SeqCst);
        let holdings = driver::holdings_of(cuda.client.handle());
        holdings.iter().for_each(copy);
        assert!(holdings.iter().all(|held| cuda.client.free(held.handle)));
        *state = State::Checkpointed(holdings);
        Ok(())
    })
}

/// A process for which there is no room stays locked for good.
#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessRestore(pid: u32) -> c_int {
    call(pid, |cuda, state| {
        let holdings = match state {
            State::Checkpointed(holdings) => std::mem::take(holdings),
            State::Failed => return Err(OPERATING_SYSTEM),
            _ => return Err(ILLEGAL_STATE),
        };
        *state = State::Failed;
        for held in &holdings {
            if held.class == CONTEXT_SHARE {
                cuda.client.validate_range(MANAGED / 2, 2 << 20);
            }
            cuda.client.restore(held).ok_or(OUT_OF_MEMORY)?;
            copy(held);
        }
        process_lock::IS_CHECKPOINTED.store(false, SeqCst);
        *state = State::Locked;
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessUnlock(pid: u32) -> c_int {
    call(pid, |_, state| {
        let State::Locked = state else {
            return Err(ILLEGAL_STATE);
        };
        *state = State::Running;
        process_lock::release();
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCheckpointProcessGetState(pid: u32, number: &mut u32) -> c_int {
    call(pid, |_, state| {
        *number = match state {
            State::Running => 0,
            State::Locked => 1,
            State::Checkpointed(_) => 2,
            State::Failed => 3,
        };
        Ok(())
    })
}

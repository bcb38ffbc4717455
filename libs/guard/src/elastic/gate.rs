//! The gate that every CUDA call of the program passes, and that is closed while the process is parked.
//!
//! The driver's own lock is not enough. In a checkpointed process of release 580, `cuCtxSynchronize` and
//! `cuStreamQuery` crash, and `cuMemGetInfo` fails. So no call may be under way then, and none may start.
//!
//! A thread counts itself in and then looks at the gate. The guard's thread closes the gate and then looks
//! at the counts. So one of the two always sees the other.

use core::{
    arch::{asm, global_asm},
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use tranche_sys::{self as sys, FutexScope};

/// The bits of [`FLAGS`]. This one is set until the program's next work on the GPU.
const IDLE: u32 = 1;
const CLOSED: u32 = 2;
/// No work is queued, and none can be until the gate opens.
const DRAINED: u32 = 4;
/// The driver is unlocked, so that the shared allocator can copy its pages.
const COPYING: u32 = 8;

/// While it is zero, a call goes straight through.
pub static FLAGS: AtomicU32 = AtomicU32::new(0);
/// The process that closed the gate. A child that was forked meanwhile has nobody to open it.
static CLOSED_IN: AtomicU32 = AtomicU32::new(0);
/// How many of the program's threads wait at the gate, or for one of the driver's locks.
static BLOCKED: AtomicU32 = AtomicU32::new(0);

/// How many calls are under way. Threads are spread over several counts, each on its own cache line.
#[repr(C, align(64))]
pub struct Count(AtomicU32);

pub static COUNTS: [Count; 64] = [const { Count(AtomicU32::new(0)) }; 64];

// For each thread: the address of its count while it is inside the gate, or else zero.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign 8",
    ".globl tranche_gate_count",
    ".hidden tranche_gate_count",
    ".type tranche_gate_count, @tls_object",
    "tranche_gate_count: .zero 8",
    ".popsection",
);

fn own_count() -> Option<&'static AtomicU32> {
    let count: *const AtomicU32;
    // SAFETY: it reads this thread's own word, which is null or points into `COUNTS`.
    unsafe {
        asm!(
            "mov {0}, qword ptr [rip + tranche_gate_count@GOTTPOFF]",
            "mov {0}, qword ptr fs:[{0}]",
            out(reg) count,
            options(nostack, readonly, preserves_flags),
        );
        count.as_ref()
    }
}

/// Whether this thread is in a call that has passed the gate. The process cannot be parked meanwhile.
#[inline]
pub fn is_inside() -> bool {
    own_count().is_some() && FLAGS.load(SeqCst) & CLOSED == 0
}

pub fn is_closed() -> bool {
    FLAGS.load(SeqCst) & CLOSED != 0 && CLOSED_IN.load(SeqCst) == sys::process_id()
}

pub fn note_work() {
    FLAGS.fetch_and(!IDLE, SeqCst);
}

/// Whether the program has given the GPU work since this was last asked.
pub fn take_work() -> bool {
    FLAGS.fetch_or(IDLE, SeqCst) & IDLE == 0
}

/// Closes the gate, and says whether the calls under way have ended within the time.
pub fn close(timeout_ms: u64) -> bool {
    CLOSED_IN.store(sys::process_id(), SeqCst);
    FLAGS.fetch_or(CLOSED, SeqCst);
    let started = sys::monotonic_ms();
    COUNTS.iter().all(|Count(count)| {
        while count.load(SeqCst) != 0 {
            if sys::monotonic_ms().wrapping_sub(started) >= timeout_ms {
                return false;
            }
            sys::sleep_ms(1);
        }
        true
    })
}

/// Notes that the work which was queued when the gate closed is done.
pub fn note_drained() {
    FLAGS.fetch_or(DRAINED, SeqCst);
    sys::futex_wake_all(&FLAGS, FutexScope::Private);
}

pub fn note_copying(is_copying: bool) {
    if is_copying {
        FLAGS.fetch_or(COPYING, SeqCst);
    } else {
        FLAGS.fetch_and(!COPYING, SeqCst);
    }
}

#[inline]
pub fn is_copying() -> bool {
    FLAGS.load(SeqCst) & COPYING != 0 && is_closed()
}

pub fn open() {
    FLAGS.fetch_and(!(CLOSED | DRAINED | COPYING), SeqCst);
    sys::futex_wake_all(&FLAGS, FutexScope::Private);
}

/// Forgets the threads of a parent process.
pub fn reset() {
    BLOCKED.store(0, SeqCst);
    open();
}

/// Returns once one of the program's threads needs the process to wake. Only for while the gate is closed.
pub fn wait_for_a_call() {
    while BLOCKED.load(SeqCst) == 0 {
        sys::futex_wait(&BLOCKED, FutexScope::Private, 0, None);
    }
}

/// Runs `wait`, for which a parked process must wake.
#[cold]
pub fn blocked<T>(wait: impl FnOnce() -> T) -> T {
    BLOCKED.fetch_add(1, SeqCst);
    if FLAGS.load(SeqCst) & CLOSED != 0 {
        sys::futex_wake_one(&BLOCKED, FutexScope::Private);
    }
    let result = wait();
    BLOCKED.fetch_sub(1, SeqCst);
    result
}

/// Runs `step`, which calls no driver, with this thread outside the gate. If it was inside, it then passes
/// the gate again. That is so when the shared allocator makes a call within one of the program's.
pub fn outside<T>(step: impl FnOnce() -> T) -> T {
    let count = own_count();
    let result = counted_out(count, step);
    if count.is_some() {
        wait_until_open();
    }
    result
}

/// For a thread that is counted in: has a parked process woken, and returns once the gate is open.
pub fn wait_until_open() {
    while is_closed() {
        counted_out(own_count(), || blocked(|| wait_while(CLOSED, CLOSED)));
    }
}

/// The same, but it wakes nothing. It gives up, and says so, once the process has no work queued.
pub fn wait_until_open_or_drained() -> bool {
    while is_closed() {
        if FLAGS.load(SeqCst) & DRAINED != 0 {
            return true;
        }
        counted_out(own_count(), || wait_while(CLOSED | DRAINED, CLOSED));
    }
    false
}

fn counted_out<T>(count: Option<&AtomicU32>, step: impl FnOnce() -> T) -> T {
    count.inspect(|count| _ = count.fetch_sub(1, SeqCst));
    let result = step();
    count.inspect(|count| _ = count.fetch_add(1, SeqCst));
    result
}

/// Sleeps while the flags in `mask` are as in `bits`.
fn wait_while(mask: u32, bits: u32) {
    let mut flags = FLAGS.load(SeqCst);
    while flags & mask == bits {
        sys::futex_wait(&FLAGS, FutexScope::Private, flags, None);
        flags = FLAGS.load(SeqCst);
    }
}

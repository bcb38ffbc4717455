//! NVML blocks in a parked process, as CUDA does. So that a thread which polls it for metrics neither
//! hangs nor wakes the process, the usual queries repeat their last answers meanwhile.
//!
//! Any other call of NVML wakes the process, and so does a query that has had no answer yet.

use core::{
    ffi::CStr,
    ptr,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use super::gate;
use crate::interpose::{Function, HookTable};

const NVML_SUCCESS: u32 = 0;
/// The largest answer, `nvmlMemory_v2_t`, in words of 4 bytes.
const MAX_WORDS: usize = 10;
/// The index of the one query whose answer is known for a parked process: it uses none of the card.
const UTILIZATION: usize = 0;

/// The hook of a query with this index, which takes `INPUTS` arguments and then a place for `WORDS`.
const fn query<const INDEX: usize, const INPUTS: usize, const WORDS: usize>(
    name: &'static CStr,
) -> (&'static CStr, Function) {
    (name, answer::<INDEX, INPUTS, WORDS>)
}

static HOOKS: HookTable<15> = HookTable::new([
    query::<UTILIZATION, 1, 2>(c"nvmlDeviceGetUtilizationRates"),
    query::<1, 0, 1>(c"nvmlDeviceGetCount_v2"),
    query::<2, 1, 2>(c"nvmlDeviceGetHandleByIndex_v2"),
    query::<3, 1, 6>(c"nvmlDeviceGetMemoryInfo"),
    query::<4, 1, MAX_WORDS>(c"nvmlDeviceGetMemoryInfo_v2"),
    query::<5, 2, 1>(c"nvmlDeviceGetTemperature"),
    query::<6, 1, 1>(c"nvmlDeviceGetPowerUsage"),
    query::<7, 1, 1>(c"nvmlDeviceGetEnforcedPowerLimit"),
    query::<8, 1, 1>(c"nvmlDeviceGetPowerManagementLimit"),
    query::<9, 1, 2>(c"nvmlDeviceGetTotalEnergyConsumption"),
    query::<10, 2, 1>(c"nvmlDeviceGetClockInfo"),
    query::<11, 2, 1>(c"nvmlDeviceGetMaxClockInfo"),
    query::<12, 1, 1>(c"nvmlDeviceGetFanSpeed"),
    query::<13, 1, 1>(c"nvmlDeviceGetPerformanceState"),
    query::<14, 2, 1>(c"nvmlDeviceGetPcieThroughput"),
]);

/// The last answer to one question. It does not change while the process is locked.
struct Answer {
    /// Zero in a vacant one.
    question: AtomicU64,
    status: AtomicU32,
    words: [AtomicU32; MAX_WORDS],
}

static ANSWERS: [Answer; 128] = [const {
    Answer {
        question: AtomicU64::new(0),
        status: AtomicU32::new(0),
        words: [const { AtomicU32::new(0) }; MAX_WORDS],
    }
}; 128];

pub fn hook() {
    HOOKS.install();
}

unsafe extern "C" fn answer<const INDEX: usize, const INPUTS: usize, const WORDS: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
) -> u32 {
    // SAFETY: the caller's own call, of a function that the table describes.
    unsafe { ask(INDEX, INPUTS, WORDS, [a, b, c, d, e]) }
}

/// # Safety
///
/// The program must be calling hook `index`, and the argument after its inputs must be null or a place
/// for that many words.
unsafe fn ask(index: usize, inputs: usize, words: usize, arguments: [usize; 5]) -> u32 {
    // An input may have only 32 bits, and the low half of a handle is enough to tell cards apart.
    let input = |position| match arguments.get(position) {
        Some(word) if position < inputs => *word as u64 & 0xFFFF_FFFF,
        _ => 0,
    };
    let question = input(0) << 32 | (input(1) & 0xFF_FFFF) << 8 | (index as u64 + 1);
    let place = ptr::with_exposed_provenance_mut::<u32>(arguments.get(inputs).map_or(0, |at| *at));
    let holding = |question| {
        let mut answers = ANSWERS.iter();
        answers.find(|answer| answer.question.load(SeqCst) == question)
    };

    let last = holding(question).filter(|_| !place.is_null());
    if let Some(last) = last.filter(|_| gate::is_closed()) {
        let status = last.status.load(SeqCst);
        let count = if status == NVML_SUCCESS { words } else { 0 };
        for (offset, word) in last.words.iter().take(count).enumerate() {
            let word = if index == UTILIZATION {
                0
            } else {
                word.load(SeqCst)
            };
            // SAFETY: the caller's promise.
            unsafe { place.add(offset).write_unaligned(word) };
        }
        return status;
    }

    // SAFETY: the caller's promise.
    let status = unsafe { HOOKS.forward(index, arguments) };
    let claim = || {
        let is_claimed = |answer: &&Answer| {
            let vacant = answer.question.compare_exchange(0, 1 << 8, SeqCst, SeqCst);
            vacant.is_ok()
        };
        ANSWERS.iter().find(is_claimed)
    };
    if !place.is_null()
        && let Some(answer) = last.or_else(claim)
    {
        let count = if status == NVML_SUCCESS { words } else { 0 };
        for (offset, word) in answer.words.iter().take(count).enumerate() {
            // SAFETY: NVML has just written its answer there.
            word.store(unsafe { place.add(offset).read_unaligned() }, SeqCst);
        }
        answer.status.store(status, SeqCst);
        answer.question.store(question, SeqCst);
    }
    status
}

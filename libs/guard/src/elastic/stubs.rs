//! Puts the gate in front of all of CUDA's functions, whatever their arguments.
//!
//! Each function gets a stub, which names it and jumps to one routine. That counts the thread in, lets
//! [`admit`] see the call if the gate has a flag set, makes the call, and counts the thread out.

use core::{
    arch::naked_asm,
    ffi::CStr,
    ptr,
    sync::atomic::{AtomicBool, AtomicU8, AtomicUsize, Ordering::SeqCst},
};

use tranche_sys::loader;

use super::{
    calls::{ALWAYS_SEEN, admit, kind_of},
    gate::{COUNTS, FLAGS},
};
use crate::interpose::{CUDA_SUCCESS, HookTable, is_driver_library, redirect_earlier_lookups};

/// The driver exports about 700 functions.
const STUBS: usize = 2048;
const STUB_SIZE: usize = 11;

/// A hash table of the functions' addresses. A function's place in it is the number of its stub.
static TARGETS: [AtomicUsize; STUBS] = [const { AtomicUsize::new(0) }; STUBS];
static KINDS: [AtomicU8; STUBS] = [const { AtomicU8::new(0) }; STUBS];
/// Whether some function has been left without a stub.
static HAS_GAP: AtomicBool = AtomicBool::new(false);

static LOOKUPS: HookTable<2> = HookTable::new([
    (c"cuGetProcAddress", get_proc_address::<0>),
    (c"cuGetProcAddress_v2", get_proc_address::<1>),
]);

/// Puts the stubs in place, once for each time that the library is loaded.
pub fn install() {
    let mut is_new = false;
    loader::each_image(|image| {
        // No other hook is ever put on this function, so its address shows whether the stubs are in place.
        let first = || image.find_export(c"cuDeviceGetCount");
        if is_driver_library(image) && first().is_some_and(|it| image.extent().contains(&it)) {
            image.redirect_exports(add_stub);
            HAS_GAP.fetch_or(!first().is_some_and(is_stub), SeqCst);
            is_new = true;
        }
    });
    if is_new {
        let is_thorough = redirect_earlier_lookups(&TARGETS, &|_| false, &find_stub);
        HAS_GAP.fetch_or(!is_thorough, SeqCst);
        LOOKUPS.install();
    }
}

/// Whether every function is behind the gate.
pub fn is_complete() -> bool {
    !HAS_GAP.load(SeqCst) && TARGETS.iter().any(|target| target.load(SeqCst) != 0)
}

fn stub(number: usize) -> usize {
    stubs as *const () as usize + number * STUB_SIZE
}

fn is_stub(address: usize) -> bool {
    (stub(0)..stub(STUBS)).contains(&address)
}

/// The places of the table, in the order in which an address is looked for.
fn places(address: usize) -> impl Iterator<Item = (usize, &'static AtomicUsize)> {
    let first = address.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
    let numbers = (0..STUBS).map(move |step| (first + step) % STUBS);
    numbers.filter_map(|number| Some((number, TARGETS.get(number)?)))
}

fn find_stub(address: usize) -> Option<usize> {
    places(address)
        .map(|(number, target)| (number, target.load(SeqCst)))
        .take_while(|(_, target)| *target != 0)
        .find_map(|(number, target)| (target == address).then(|| stub(number)))
}

/// None for a function that is to have no stub.
fn add_stub(name: &CStr, address: usize) -> Option<usize> {
    let kind = kind_of(name, address).filter(|_| address != 0 && !is_stub(address))?;
    for (number, target) in places(address) {
        let (Ok(before) | Err(before)) = target.compare_exchange(0, address, SeqCst, SeqCst);
        if before == 0 {
            KINDS.get(number)?.store(kind, SeqCst);
        }
        if before == 0 || before == address {
            return Some(stub(number));
        }
    }
    HAS_GAP.store(true, SeqCst);
    None
}

unsafe extern "C" fn get_proc_address<const INDEX: usize>(
    name: usize,
    result: usize,
    c: usize,
    d: usize,
    e: usize,
) -> u32 {
    // SAFETY: the caller's own call. When it succeeds, the name is a C string, and a function or null has
    // been written to `result`.
    unsafe {
        let status = LOOKUPS.get_proc_address(INDEX, [name, result, c, d, e]);
        if status == CUDA_SUCCESS
            && let Some(found) = ptr::with_exposed_provenance_mut::<usize>(result).as_mut()
            && *found != 0
        {
            let name = CStr::from_ptr(ptr::with_exposed_provenance(name));
            *found = add_stub(name, *found).unwrap_or(*found);
        }
        status
    }
}

/// The stubs. Each is `mov r11d, NUMBER` and a `jmp` with 32 bits, so that all have one size.
#[unsafe(naked)]
extern "C" fn stubs() {
    naked_asm!(
        "2:",
        ".rept {count}",
        ".byte 0x41, 0xBB",
        ".long (. - 2b) / {size}",
        ".byte 0xE9",
        ".long 3f - . - 4",
        ".endr",
        "3: jmp {pass}",
        count = const STUBS,
        size = const STUB_SIZE,
        pass = sym pass_gate,
    )
}

/// Makes the call of the stub whose number is in `r11`. It changes only registers that a call may change
/// and that hold no argument. It passes on twelve words from the stack, and no function takes more.
#[unsafe(naked)]
extern "C" fn pass_gate() {
    naked_asm!(
        ".cfi_startproc",
        // A call within another is already counted.
        "mov rax, qword ptr [rip + tranche_gate_count@GOTTPOFF]",
        "cmp qword ptr fs:[rax], 0",
        "je 2f",
        "lea r10, [rip + {targets}]",
        "jmp qword ptr [r10 + 8 * r11]",
        "2:",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "push rbx",
        "push r12",
        ".cfi_offset rbx, -24",
        ".cfi_offset r12, -32",
        "sub rsp, 96",
        "mov r12d, r11d",
        // The thread's count is chosen by six bits of a hash of its id.
        "movabs rbx, 0x9E3779B97F4A7C15",
        "imul rbx, qword ptr fs:[0]",
        "shr rbx, 58",
        "shl rbx, 6",
        "lea r10, [rip + {counts}]",
        "add rbx, r10",
        "mov qword ptr fs:[rax], rbx",
        "lock inc dword ptr [rbx]",
        "lea r10, [rip + {kinds}]",
        "movzx r10d, byte ptr [r10 + r12]",
        "mov eax, r10d",
        "and eax, {always_seen}",
        "or eax, dword ptr [rip + {flags}]",
        "jz 3f",
        "mov [rsp], rdi",
        "mov [rsp + 8], rsi",
        "mov [rsp + 16], rdx",
        "mov [rsp + 24], rcx",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        "movups [rsp + 48], xmm0",
        "movups [rsp + 64], xmm1",
        "mov edx, r10d",
        "call {admit}",
        "test al, al",
        "mov eax, 0",
        "jnz 4f",
        "mov rdi, [rsp]",
        "mov rsi, [rsp + 8]",
        "mov rdx, [rsp + 16]",
        "mov rcx, [rsp + 24]",
        "mov r8, [rsp + 32]",
        "mov r9, [rsp + 40]",
        "movups xmm0, [rsp + 48]",
        "movups xmm1, [rsp + 64]",
        "3:",
        ".irp offset, 0, 8, 16, 24, 32, 40, 48, 56, 64, 72, 80, 88",
        "mov rax, [rbp + 16 + \\offset]",
        "mov [rsp + \\offset], rax",
        ".endr",
        "lea r10, [rip + {targets}]",
        "call qword ptr [r10 + 8 * r12]",
        "4:",
        "mov r10, qword ptr [rip + tranche_gate_count@GOTTPOFF]",
        "mov qword ptr fs:[r10], 0",
        "lock dec dword ptr [rbx]",
        "mov rbx, [rbp - 8]",
        "mov r12, [rbp - 16]",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
        targets = sym TARGETS,
        kinds = sym KINDS,
        counts = sym COUNTS,
        flags = sym FLAGS,
        admit = sym admit,
        always_seen = const ALWAYS_SEEN,
    )
}

#[cfg(test)]
mod tests {
    use std::{mem::transmute, sync::Barrier, thread};

    use super::*;
    use crate::elastic::gate;

    type Many = extern "C" fn(u64, u64, u64, u64, u64, u64, f32, f32, Words) -> u64;

    #[repr(C)]
    struct Words([u64; 12]);

    extern "C" fn digits(
        a: u64,
        b: u64,
        c: u64,
        d: u64,
        e: u64,
        f: u64,
        x: f32,
        y: f32,
        rest: Words,
    ) -> u64 {
        assert_eq!((x, y), (0.5, 2.5));
        let all = [a, b, c, d, e, f].into_iter().chain(rest.0);
        all.fold(0, |number, digit| 10 * number + digit)
    }

    static INSIDE: Barrier = Barrier::new(2);

    extern "C" fn slow() {
        INSIDE.wait();
        INSIDE.wait();
    }

    /// One test, because there is one gate.
    #[test]
    fn arguments_pass_unchanged_and_no_call_is_under_way_behind_a_closed_gate() {
        let many = add_stub(c"cuMany", digits as *const () as usize).unwrap();
        let slow = add_stub(c"cuSlow", slow as *const () as usize).unwrap();
        assert_eq!(find_stub(digits as *const () as usize), Some(many));
        // SAFETY: a stub has the signature of its function.
        let (many, slow) = unsafe {
            (
                transmute::<usize, Many>(many),
                transmute::<usize, extern "C" fn()>(slow),
            )
        };
        let call = move || {
            many(
                1,
                2,
                3,
                4,
                5,
                6,
                0.5,
                2.5,
                Words([7, 8, 9, 0, 1, 2, 3, 4, 5, 6, 7, 8]),
            )
        };
        const EXPECTED: u64 = 123_456_789_012_345_678;
        assert_eq!(call(), EXPECTED);
        assert!(gate::take_work() && !gate::take_work());
        assert!(call() == EXPECTED && gate::take_work());

        let under_way = thread::spawn(move || slow());
        INSIDE.wait();
        assert!(!gate::close(20));
        INSIDE.wait();
        under_way.join().unwrap();
        assert!(gate::close(1000));

        let held = thread::spawn(call);
        gate::wait_for_a_call();
        assert!(gate::close(1000) && !held.is_finished());
        gate::open();
        assert_eq!(held.join().unwrap(), EXPECTED);
    }
}

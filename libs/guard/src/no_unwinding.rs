//! What `core` needs from a library that is built without the standard library.

use tranche_sys::Fd;

/// Never linked in: a test looks for this message in the shipped file.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    let _ = Fd::STDERR.write(b"tranche: the guard panicked\n");
    // SAFETY: the instruction traps and does not return.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}

// `core` refers to this symbol. Left undefined, it stops every program from starting.
core::arch::global_asm!(
    ".globl rust_eh_personality",
    ".hidden rust_eh_personality",
    "rust_eh_personality: ud2",
);

//! A driver that names one card truthfully, and otherwise says yes or no as the fuzzer pleases.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{CARD, raw::Raw};

pub static STATUS: AtomicU32 = AtomicU32::new(0);

pub fn ioctl(number: usize, size: usize, call: Raw) -> Result<(), i32> {
    let offset = match (number, size) {
        (211, 16) => {
            return ioctl(
                call.get::<u32>(0) as usize,
                call.get::<u32>(4) as usize,
                call.follow(8),
            );
        }
        (0x27, 56) | (0x2B, 48) => 40,
        (0x29, 16) => 12,
        (0x2A | 0x2B, 32) => 28,
        (0x34, 28) => 24,
        (0x35, 24) | (0x4A, 184) => 20,
        _ => return Err(libc::EINVAL),
    };
    let has_parameters = matches!(number, 0x2A | 0x2B);
    if has_parameters && (call.follow(16).is_null() || call.get::<usize>(16) == crate::UNMAPPED) {
        return Err(libc::EFAULT);
    }
    call.set(offset, STATUS.load(Relaxed));
    match (number == 0x2A).then(|| call.get::<u32>(8)) {
        Some(0x201) => call.follow(16).set(0, 7u32),
        Some(0x275) => call.follow(16).set_text(8, &CARD.to_string()),
        // Whatever is imported is 300 MiB of video memory.
        Some(0x41_0110) => call.follow(16).follow(8).set(0, [7u32, 300 << 8, 9, 2]),
        _ => {}
    }
    Ok(())
}

//! Any series of ioctls, with any answers: the guard must not crash, let its pool pass the limit, or
//! keep a charge once every client has been freed.

#![no_main]

mod driver;
#[path = "../../../../fakes/sim/src/raw.rs"]
mod raw;
#[path = "../../../../fakes/sim/src/trap.rs"]
mod trap;

use std::{
    ffi::CString,
    fs::{self, File},
    os::{fd::AsRawFd, unix::ffi::OsStringExt},
    path::PathBuf,
    ptr,
    sync::{LazyLock, atomic::Ordering::Relaxed},
};

use tranche_ledger::{
    GUARD_FILE, LEDGER_FILE, LIMIT_FILE, layout,
    limit::{Limit, Uuid},
    reader,
};

use crate::raw::Raw;

const CARD: Uuid = Uuid(1);
const LIMIT: u64 = 1 << 30;
const UNMAPPED: usize = 1 << 16;
const CALLS: [(u32, u32); 9] = [
    (0x27, 56),
    (0x29, 16),
    (0x2A, 32),
    (0x2B, 32),
    (0x2B, 48),
    (0x34, 28),
    (0x35, 24),
    (0x4A, 184),
    (0x2B, 40),
];
/// Classes, functions and commands that the guard acts on, to help the fuzzer along.
const KINDS: [u32; 18] = [
    0x40,
    0x41,
    0x80,
    0x2080,
    0x9067,
    0x90F1,
    0xA06C,
    2,
    3,
    5,
    6,
    14,
    0x3D05,
    0x3D06,
    0x3D0B,
    0x3D0C,
    0x2080_1301,
    0x2080_1303,
];

static POOL: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::current_dir().unwrap().join("pool");
    fs::create_dir_all(&folder).unwrap();
    fs::write(
        folder.join(LIMIT_FILE),
        Limit::default().with(CARD, LIMIT).unwrap().to_string(),
    )
    .unwrap();
    fs::write(
        folder.join(LEDGER_FILE),
        [&layout::SIGNATURE[..], &vec![0; layout::SIZE]].concat(),
    )
    .unwrap();
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::set_var("LD_PRELOAD", folder.join(GUARD_FILE)) };
    trap::arm();
    folder
});

/// The call, its kind, its first words, some flags, and bytes for its argument and its parameters.
type Step<'a> = (u8, u8, [u8; 5], u8, &'a [u8], &'a [u8]);

fn ioctl<T>(control: &File, number: u32, size: u32, argument: &mut T) {
    let request = 0xC000_4600 | size << 16 | number;
    // SAFETY: the argument is at least `size` bytes, and points to live or unmapped memory.
    unsafe {
        tranche_guard::ioctl(
            control.as_raw_fd(),
            request.into(),
            ptr::from_mut(argument).cast(),
        )
    };
}

fn make(control: &File, exports: &File, (call, kind, words, flags, own, more): Step<'_>) {
    let (number, size) = CALLS[usize::from(call) % CALLS.len()];
    let kind = KINDS[usize::from(kind) % KINDS.len()];
    let mut argument = [0u8; 256];
    let mut parameters = [0u8; 4096];
    let mut list = [0u8; 4096];
    for (target, byte) in argument
        .iter_mut()
        .zip(own)
        .chain(parameters.iter_mut().zip(more))
    {
        *target = *byte;
    }
    let [at, parameters_at, list_at] = [
        argument.as_mut_ptr(),
        parameters.as_mut_ptr(),
        list.as_mut_ptr(),
    ]
    .map(<*mut u8>::expose_provenance);
    // SAFETY: both buffers are larger than any layout.
    let (call, inner) = unsafe { (Raw::new(at), Raw::new(parameters_at)) };

    for (index, word) in words.into_iter().enumerate() {
        call.set(4 * index, u32::from(word % 8));
    }
    call.set(0, u32::from(words[0] % 2 + 1));
    match number {
        0x27 | 0x2B => call.set(12, kind),
        0x2A | 0x4A => call.set(8, kind),
        _ => {}
    }
    if matches!(number, 0x2A | 0x2B) {
        call.set(
            16,
            if flags & 1 == 0 {
                parameters_at
            } else {
                UNMAPPED
            },
        );
        call.set(24, call.get::<u32>(24) % 4096);
    }
    let sizes = [(0x3D05, 24u32), (0x3D06, 20), (0x3D0B, 2128), (0x3D0C, 652)];
    if let Some((_, size)) = sizes.into_iter().find(|(command, _)| *command == kind)
        && (number, flags & 8) == (0x2A, 0)
    {
        call.set(24, size);
    }
    // The real driver refuses any other descriptor, and any list that it cannot write.
    match kind {
        0x3D05 => inner.set(16, exports.as_raw_fd()),
        0x3D06 | 0x3D0B | 0x3D0C => inner.set(0, exports.as_raw_fd()),
        0x2080_1301 => inner.set(8, list_at),
        _ => {}
    }
    driver::STATUS.store((flags & 2).into(), Relaxed);
    match flags & 4 {
        0 => ioctl(control, number, size, &mut argument),
        _ => ioctl(
            control,
            211,
            16,
            &mut [u64::from(size) << 32 | u64::from(number), at as u64],
        ),
    }
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step<'_>>| {
    let ledger = CString::new(POOL.join(LEDGER_FILE).into_os_string().into_vec()).unwrap();
    let held = || reader::read(&ledger).unwrap()[0].held;
    let open = || {
        File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(POOL.join("control"))
            .unwrap()
    };
    // There are two clients. The first has device 3.
    let device: Step<'_> = (4, 2, [0, 1, 3, 0, 0], 0, &[], &[]);
    let query: Step<'_> = (7, 9, [0, 3, 0, 0, 0], 0, &[], &[]);
    let free = [0, 1].map(|client| (1, 0, [client, 0, client + 1, 0, 0], 0, &[][..], &[][..]));

    let (control, exports) = (open(), open());
    for step in [device].into_iter().chain(steps).chain(free) {
        make(&control, &exports, step);
        assert!(held() <= LIMIT);
    }
    drop((control, exports));
    let control = open();
    [device, query, free[0]]
        .into_iter()
        .for_each(|step| make(&control, &control, step));
    assert_eq!(held(), 0);
});

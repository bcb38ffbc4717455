//! The simulated cards, and what each process holds on them.
//!
//! A text file beside the library describes them. It is named `libcudadebugger.so.1`, so that it
//! travels into containers with the driver:
//!
//! ```text
//! 580.178.04
//! GPU-00000000-0000-0000-0000-000000000010 24576 0 Simulated 24GB
//! ```
//!
//! The first line is the driver's version. Each card then has its UUID, its size and the driver's
//! reserve in MiB, and its model. Card N is visible where `/dev/nvidiaN` exists; the variable
//! `SIMULATED_GPU_DEV` names another folder than `/dev`.
//!
//! Each line of the file `faults` beside it, if there is one, is a card's number and what NVML is to say
//! of that card: `lost`, `mig`, `xid` and a number, or the action that the driver asks for: `reset`,
//! `bus-reset`, `reboot` or `drain-p2p`.
//!
//! A process holds memory by holding a read lock of that length on the file. Locks work through
//! read-only mounts, end with their process, and tell the reader whose they are.

use std::{
    env,
    ffi::{CStr, OsStr},
    fs::{self, File},
    mem,
    os::{
        fd::{AsRawFd, RawFd},
        unix::ffi::OsStrExt,
    },
    path::{Path, PathBuf},
    sync::LazyLock,
};

/// Release 999 asks for memory in a way that the guard does not know.
pub const FUTURE_MEMORY_CLASS: u32 = 0x4040;

/// Each process's lock starts at a multiple of this.
const LOCK_STRIDE: i64 = 1 << 40;
const MAX_PROCESSES: i64 = 1024;

pub struct Card {
    pub uuid: String,
    pub total: u64,
    pub reserved: u64,
    pub model: String,
}

pub struct Table {
    path: PathBuf,
    pub version: String,
    pub cards: Vec<Card>,
}

pub static TABLE: LazyLock<Table> = LazyLock::new(|| {
    let path = own_path().with_file_name("libcudadebugger.so.1");
    let text = fs::read_to_string(&path).expect("the table of simulated cards");
    let mut lines = text.lines();
    let version = lines.next().expect("a driver version").to_owned();
    let card = |line: &str| {
        let fields: Vec<_> = line.splitn(4, ' ').collect();
        let bytes = |i: usize| fields[i].parse::<u64>().expect("a size in MiB") << 20;
        Card {
            uuid: fields[0].into(),
            total: bytes(1),
            reserved: bytes(2),
            model: fields[3].into(),
        }
    };
    Table {
        path,
        version,
        cards: lines.map(card).collect(),
    }
});

fn own_path() -> PathBuf {
    // SAFETY: `dladdr` fills in the name of the library that holds this very function.
    let name = unsafe {
        let mut info = mem::zeroed();
        assert_ne!(libc::dladdr(own_path as *const _, &mut info), 0);
        CStr::from_ptr(info.dli_fname)
    };
    OsStr::from_bytes(name.to_bytes()).into()
}

/// What is wrong with a card just now.
pub fn faults(card: u32) -> Vec<String> {
    // The agent's self-test finds the driver through links.
    let table = fs::canonicalize(&TABLE.path).unwrap_or_default();
    let text = fs::read_to_string(table.with_file_name("faults")).unwrap_or_default();
    text.lines()
        .filter_map(|line| Some(line.strip_prefix(&format!("{card} "))?.into()))
        .collect()
}

/// The path of a device file.
pub fn device(name: &str) -> PathBuf {
    Path::new(&env::var_os("SIMULATED_GPU_DEV").unwrap_or("/dev".into())).join(name)
}

/// The cards that this process may open.
pub fn visible() -> Vec<u32> {
    (0..)
        .take(TABLE.cards.len())
        .filter(|card| device(&format!("nvidia{card}")).exists())
        .collect()
}

/// This process's holdings. Closing any descriptor of the file would end them, so it stays open.
pub struct Holdings {
    file: &'static File,
    /// For each card, where our lock starts and how long it is.
    own: Vec<(i64, i64)>,
}

impl Holdings {
    pub fn new() -> Self {
        let file = Box::leak(Box::new(
            File::open(&TABLE.path).expect("the table of simulated cards"),
        ));
        Self {
            file,
            own: vec![(0, 0); TABLE.cards.len()],
        }
    }

    /// The process id and bytes of everyone who holds memory on a card.
    pub fn holders(&self, card: u32) -> Vec<(i32, u64)> {
        let locks = self.locks(card, libc::F_OFD_GETLK);
        locks
            .iter()
            .map(|lock| (lock.l_pid, lock.l_len.cast_unsigned()))
            .collect()
    }

    pub fn free(&self, card: u32) -> u64 {
        let Card {
            total, reserved, ..
        } = TABLE.cards[card as usize];
        (total - reserved).saturating_sub(self.holders(card).iter().map(|holder| holder.1).sum())
    }

    /// Takes memory if the card has it.
    pub fn take(&mut self, card: u32, bytes: u64) -> bool {
        self.file.lock().expect("the table's lock");
        let fits = bytes <= self.free(card);
        if fits && bytes > 0 {
            let (mut start, length) = self.own[card as usize];
            if length == 0 {
                let taken = self.locks(card, libc::F_GETLK);
                let mut starts = (0..MAX_PROCESSES)
                    .map(|slot| (i64::from(card) * MAX_PROCESSES + slot) * LOCK_STRIDE);
                start = starts
                    .find(|start| taken.iter().all(|lock| lock.l_start != *start))
                    .expect("room for another process");
            }
            self.own[card as usize] = (start, length + bytes.cast_signed());
            fcntl(
                self.file.as_raw_fd(),
                libc::F_SETLK,
                libc::F_RDLCK,
                start,
                length + bytes.cast_signed(),
            );
        }
        self.file.unlock().expect("the table's lock");
        fits
    }

    pub fn give_back(&mut self, card: u32, bytes: u64) {
        if bytes > 0 {
            self.own[card as usize].1 -= bytes.cast_signed();
            let (start, length) = self.own[card as usize];
            fcntl(
                self.file.as_raw_fd(),
                libc::F_SETLK,
                libc::F_UNLCK,
                start + length,
                bytes.cast_signed(),
            );
        }
    }

    /// The kernel names one lock in a range at a time, so each that it finds splits the search.
    fn locks(&self, card: u32, command: i32) -> Vec<libc::flock> {
        let first = i64::from(card) * MAX_PROCESSES * LOCK_STRIDE;
        let (mut ranges, mut found) = (
            vec![(first, first + MAX_PROCESSES * LOCK_STRIDE)],
            Vec::new(),
        );
        while let Some((start, end)) = ranges.pop() {
            if start < end {
                let lock = fcntl(
                    self.file.as_raw_fd(),
                    command,
                    libc::F_WRLCK,
                    start,
                    end - start,
                );
                if i32::from(lock.l_type) != libc::F_UNLCK {
                    ranges.extend([(start, lock.l_start), (lock.l_start + LOCK_STRIDE, end)]);
                    found.push(lock);
                }
            }
        }
        found
    }
}

/// Sets or tests a lock.
pub fn fcntl(fd: RawFd, command: i32, kind: i32, l_start: i64, l_len: i64) -> libc::flock {
    let mut lock = libc::flock {
        l_type: kind.try_into().unwrap(),
        l_whence: 0,
        l_start,
        l_len,
        l_pid: 0,
    };
    // SAFETY: these commands take a `struct flock`.
    assert_eq!(unsafe { libc::fcntl(fd, command, &mut lock) }, 0);
    lock
}

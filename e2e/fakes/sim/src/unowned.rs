//! Memory that belongs to no process: shared blocks, and managed pages that are on a card.
//!
//! A block lasts as long as some descriptor of the control device has a read lock for it. Where the
//! lock starts gives the block's place in that descriptor, its card and its name, and the lock's
//! length gives its size. Size queries count these blocks, but allocations do not, which would be slow.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::MetadataExt,
    },
};

use crate::cards::{self, fcntl};

/// The guard takes no lock from here to twice this, unless a descriptor has 32,768 places.
const FIRST: i64 = 1 << 61;
const PLACE: i64 = 1 << 55;
const CARD: i64 = 1 << 51;
const NAME: i64 = 1 << 19;
const UNIT: u64 = 1 << 16;
/// The place of the blocks to which a process has handles.
const HANDLES: u16 = 63;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Block {
    offset: i64,
    pub bytes: u64,
}

fn start_of(place: u16) -> i64 {
    FIRST + i64::from(place) * PLACE
}

impl Block {
    pub fn new(card: u32, name: impl Hash, bytes: u64) -> Self {
        let mut hasher = DefaultHasher::new();
        name.hash(&mut hasher);
        let name = (hasher.finish() >> 32).cast_signed();
        Self {
            offset: i64::from(card) * CARD + name * NAME,
            bytes,
        }
    }

    /// The block of that name, if some process has a handle to it.
    pub fn find(card: u32, name: impl Hash) -> Option<Self> {
        let Self { offset, .. } = Self::new(card, name, 0);
        let lock = first_lock(&control()?, start_of(HANDLES) + offset, NAME)?;
        Some(Self {
            offset,
            bytes: lock.l_len.cast_unsigned() * UNIT,
        })
    }

    /// The block in one of a descriptor's places.
    pub fn in_place(fd: RawFd, place: u16) -> Option<Self> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
        info.lines()
            .filter_map(parse)
            .find_map(|(at, block)| (at == place).then_some(block))
    }

    pub fn put_in_place(self, fd: RawFd, place: u16) {
        fcntl(fd, libc::F_OFD_SETLK, libc::F_UNLCK, start_of(place), PLACE);
        self.lock(fd, place, libc::F_RDLCK);
    }

    fn lock(self, fd: RawFd, place: u16, kind: i32) {
        let length = (self.bytes / UNIT).cast_signed();
        fcntl(
            fd,
            libc::F_OFD_SETLK,
            kind,
            start_of(place) + self.offset,
            length,
        );
    }
}

/// This process's handles to blocks.
#[derive(Default)]
pub struct Handles {
    /// It is never closed, so that a forked child keeps the blocks too.
    file: Option<&'static File>,
    counts: BTreeMap<Block, usize>,
}

impl Handles {
    pub fn add(&mut self, block: Block) {
        *self.counts.entry(block).or_default() += 1;
        block.lock(self.fd(), HANDLES, libc::F_RDLCK);
    }

    pub fn remove(&mut self, block: Block) {
        let count = self.counts.get_mut(&block).expect("a handle to the block");
        *count -= 1;
        if *count == 0 {
            block.lock(self.fd(), HANDLES, libc::F_UNLCK);
        }
    }

    fn fd(&mut self) -> RawFd {
        let open = || &*Box::leak(Box::new(control().expect("the control device")));
        self.file.get_or_insert_with(open).as_raw_fd()
    }
}

/// How much of a card they take.
pub fn bytes_on(card: u32) -> u64 {
    let Some(file) = control().filter(|file| first_lock(file, FIRST, FIRST).is_some()) else {
        return 0;
    };
    let inode = format!(":{} ", file.metadata().unwrap().ino());
    let locks = fs::read_to_string("/proc/locks").unwrap();
    let blocks = locks
        .lines()
        .filter(|line| line.contains(&inode))
        .filter_map(parse);
    let on_card = blocks.filter(|(_, block)| block.offset / CARD == i64::from(card));
    on_card
        .map(|(_, block)| (block.offset, block.bytes))
        .collect::<HashMap<_, _>>()
        .values()
        .sum()
}

fn control() -> Option<File> {
    File::open(cards::device("nvidiactl")).ok()
}

fn first_lock(file: &File, start: i64, length: i64) -> Option<libc::flock> {
    let lock = fcntl(
        file.as_raw_fd(),
        libc::F_OFD_GETLK,
        libc::F_WRLCK,
        start,
        length,
    );
    (i32::from(lock.l_type) != libc::F_UNLCK).then_some(lock)
}

/// The kernel's line for a lock ends with its first and last bytes.
fn parse(line: &str) -> Option<(u16, Block)> {
    let mut numbers = line.rsplit(' ').map(|word| word.parse::<i64>().ok());
    let (last, first) = (numbers.next()??, numbers.next()??);
    let block = Block {
        offset: first % PLACE,
        bytes: (last + 1 - first).cast_unsigned() * UNIT,
    };
    (FIRST..2 * FIRST)
        .contains(&first)
        .then(|| (((first - FIRST) / PLACE).try_into().unwrap(), block))
}

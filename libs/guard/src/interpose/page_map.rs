//! Which pages this process has written to. NVIDIA's libraries have hundreds of MiB of variables
//! that are never touched, and reading those would take longer than making a context.

use core::cell::Cell;

use tranche_sys::{Access, Fd};

/// How many pages are asked about at once.
const BATCH: usize = 128;
// The bits of an entry, from the kernel's `admin-guide/mm/pagemap.rst`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

pub struct PageMap {
    fd: Fd,
    /// The last batch's number, and a bit for each of its pages.
    last: Cell<Option<(usize, u128)>>,
}

impl PageMap {
    pub fn open() -> Option<Self> {
        Some(Self {
            fd: Fd::open(c"/proc/self/pagemap", Access::ReadOnly).ok()?,
            last: Cell::new(None),
        })
    }

    pub fn may_be_written(&self, page: usize) -> bool {
        let batch = page / BATCH;
        let bits = match self.last.get() {
            Some((last, bits)) if last == batch => bits,
            _ => self.read(batch),
        };
        self.last.set(Some((batch, bits)));
        bits >> (page % BATCH) & 1 != 0
    }

    fn read(&self, batch: usize) -> u128 {
        let mut buffer = [0; BATCH * 8];
        let Ok(entries) = self.fd.read_at(batch * BATCH * 8, &mut buffer) else {
            return u128::MAX;
        };
        let entries = entries
            .as_chunks()
            .0
            .iter()
            .map(|entry| u64::from_le_bytes(*entry));
        let is_written = |entry| entry & (PRESENT | SWAPPED) != 0 && entry & FILE_BACKED == 0;
        entries
            .rev()
            .fold(0, |bits, entry| bits << 1 | u128::from(is_written(entry)))
    }
}

impl Drop for PageMap {
    fn drop(&mut self) {
        self.fd.close();
    }
}

#[cfg(test)]
mod tests {
    use tranche_sys::{self as sys, PAGE};

    use super::*;

    #[test]
    fn only_written_pages_are_named() {
        const MADV_NOHUGEPAGE: usize = 15;
        let start = sys::map_anonymous(300 * PAGE).unwrap();
        // SAFETY: the test owns the pages.
        unsafe {
            let advice = [start.addr().get(), 300 * PAGE, MADV_NOHUGEPAGE];
            let _ = sys::syscall(sys::Syscall::Madvise, advice);
            for page in [3, 150, 299] {
                start.add(page * PAGE).write(1);
            }
        }
        let map = PageMap::open().unwrap();
        let first = start.addr().get() / PAGE;
        let written = (0..300).filter(|page| map.may_be_written(first + page));
        assert_eq!(written.collect::<Vec<_>>(), [3, 150, 299]);
    }
}

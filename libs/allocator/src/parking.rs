//! Moving the heaps' pages to host memory as the process is parked, and back as it wakes.
//!
//! The driver would move them with the rest of the process, but several times as slowly. It still moves
//! any page that this fails to.
//!
//! The guard's thread makes these calls. From [`copy_out`] until the end of [`copy_in`], each of the
//! program's threads stops at its next CUDA call, with whatever locks it holds. So those two take no lock
//! that the program could hold during a call: not a backend's, and not the loader's.

use std::{
    mem,
    num::NonZero,
    sync::{Mutex, MutexGuard, OnceLock, PoisonError},
    thread,
    time::{Duration, Instant},
};

use memmap2::{Advice, MmapMut};

use crate::{
    cuda::{
        sys, to_usize,
        vmm::{Page, PageProperties, Reservation},
    },
    device::{self, Device},
    error::{Error, Result},
    panic_boundary::catch_ffi,
    staging::Staging,
    streams, threads,
};

/// This many fill the bus.
const MAX_THREADS: usize = 8;
/// A thread takes at most this many bytes at a time, so that some copy while others map or unmap.
const BATCH_SIZE: u64 = 64 << 20;
/// Enough for the fences of idle streams to pass.
const TRIM_TIME: Duration = Duration::from_millis(10);

static COPIES: Mutex<Vec<HostCopy>> = Mutex::new(Vec::new());

/// What has been taken from one device.
struct HostCopy {
    device: &'static Device,
    reservation: &'static Reservation,
    /// In order of address.
    pages: Vec<Page>,
    /// The pages' contents, in the same order.
    memory: MmapMut,
    batches: Vec<Batch>,
}

/// Pages of one size that lie side by side.
struct Batch {
    count: usize,
    /// How many of them, from the first, have left the card.
    moved: usize,
}

/// Gives back the pages that are free, and says whether any are left to copy.
pub fn prepare() -> bool {
    if !device::any_started() {
        return false;
    }
    device::trim_backends_until(Instant::now() + TRIM_TIME);
    Staging::look_up_functions();
    // SAFETY: the driver refuses these, once cudarc has looked them up too.
    let _ = unsafe { (sys::cuMemUnmap(0, 0), sys::cuMemRelease(0)) };
    heaps().next().is_some()
}

pub fn copy_out() {
    if streams::is_any_capturing() {
        return;
    }
    for (device, reservation) in heaps() {
        if let Ok(mut copy) = HostCopy::take(device, reservation) {
            let _ = copy.each_batch(move_out);
            let mut pages = copy.pages.as_slice();
            for batch in &copy.batches {
                let (own, rest) = pages.split_at(batch.count);
                reservation.put(&own[batch.moved..]);
                pages = rest;
            }
            lock(&COPIES).push(copy);
        }
    }
}

/// After a failure, the process has lost its memory.
pub fn copy_in() -> Result<()> {
    for copy in lock(&COPIES).iter_mut() {
        let (properties, reservation) = (
            PageProperties::for_device(copy.device.ordinal)?,
            copy.reservation,
        );
        copy.each_batch(|staging, pages, moved, memory| {
            let Page { address, size, .. } = pages[0];
            let bytes = size * mem::take(moved) as u64;
            if bytes > 0 {
                reservation.map(address, bytes, size, || properties.create_page(size))?;
            }
            staging.write(address, &memory[..to_usize(bytes)])
        })?;
    }
    Ok(())
}

/// Frees the host memory, which takes long enough that the program should not wait for it.
pub fn finish() {
    lock(&COPIES).clear();
}

/// The devices that have pages.
fn heaps() -> impl Iterator<Item = (&'static Device, &'static Reservation)> {
    let with_heap = |device: &'static Device| Some((device, device.reservation.as_deref()?));
    let heaps = device::started().filter_map(with_heap);
    heaps.filter(|(_, reservation)| !reservation.is_empty())
}

fn move_out(
    staging: &mut Staging,
    pages: &[Page],
    moved: &mut usize,
    memory: &mut [u8],
) -> Result<()> {
    staging.read(pages[0].address, memory)?;
    pages
        .iter()
        .try_for_each(|page| page.unmap().map(|()| *moved += 1))
}

impl HostCopy {
    fn take(device: &'static Device, reservation: &'static Reservation) -> Result<Self> {
        let mut pages = reservation.take_all()?;
        pages.sort_unstable_by_key(|page| page.address);
        let size = pages.iter().map(|page| to_usize(page.size)).sum();
        let Ok(memory) = MmapMut::map_anon(size) else {
            reservation.put(&pages);
            return Err(Error::OutOfHostMemory);
        };
        // Small pages take longer to fault in than to fill. A forked child would keep the copy alive.
        let _ = (
            memory.advise(Advice::HugePage),
            memory.advise(Advice::DontFork),
        );
        let is_followed_by = |page: &Page, next: &Page| {
            next.address == page.address + page.size
                && next.size == page.size
                && !next.address.is_multiple_of(BATCH_SIZE)
        };
        let batches = pages.chunk_by(is_followed_by).map(|pages| Batch {
            count: pages.len(),
            moved: 0,
        });
        Ok(Self {
            device,
            reservation,
            batches: batches.collect(),
            pages,
            memory,
        })
    }

    /// Shows `step` each batch's pages, how many of them have moved, and their part of the host memory.
    /// It does that on several threads, and each stops at its first error.
    fn each_batch(
        &mut self,
        step: impl Fn(&mut Staging, &[Page], &mut usize, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<()> {
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = cores.min(MAX_THREADS).min(self.batches.len());
        let (mut pages, mut memory) = (self.pages.as_slice(), &mut self.memory[..]);
        let jobs = Mutex::new(self.batches.iter_mut().map_while(move |batch| {
            let pages = pages.split_off(..batch.count)?;
            let memory = memory.split_off_mut(..batch.count * to_usize(pages[0].size))?;
            Some((pages, &mut batch.moved, memory))
        }));
        let next_job = || lock(&jobs).next();
        let (context, first_error) = (self.device.context, OnceLock::new());
        let work = || {
            let _entered = context.enter()?;
            let mut staging = Staging::new()?;
            while let Some((pages, moved, memory)) = next_job() {
                step(&mut staging, pages, moved, memory)?;
            }
            Ok(())
        };
        threads::run_on_several(threads, &|| {
            let _ = catch_ffi(work).map_err(|error| first_error.set(error));
        });
        first_error.into_inner().map_or(Ok(()), Err)
    }
}

/// parking_lot's would take the loader's lock when a thread first waits.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

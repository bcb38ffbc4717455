//! The pools that this process is in. A charge must fit every one of them.
//!
//! A pod's pool is at a fixed path, so nothing in the environment can take a process out of it.
//! `tranche run` adds a pool by putting a guard from that pool's folder in `LD_PRELOAD`.

mod pool;

use core::sync::atomic::Ordering::Relaxed;

use tranche_ledger::{
    Import, MAX_POOLS, POD_POOL, POD_ROOT, Request,
    limit::Uuid,
    reference_lock::{Probe, ReferenceLocks},
    sys::{self, Fd, FileId},
};

use self::pool::Pool;
use crate::{
    driver::CONTROL_FD,
    environment,
    report::{Refusal, Refused},
    text::Text,
};

/// A card's size as this process is to see it.
#[derive(Clone, Copy)]
pub struct View {
    pub total: u64,
    pub free: u64,
}

impl View {
    pub const NOTHING: Self = Self { total: 0, free: 0 };
}

pub struct Pools {
    list: [Option<Pool>; MAX_POOLS],
    control_device: Option<FileId>,
    /// The last two descriptors of the driver's to which every account was tethered.
    tethered: [Option<Fd>; 2],
}

impl Pools {
    pub const fn new() -> Self {
        Self {
            list: [const { None }; MAX_POOLS],
            control_device: None,
            tethered: [None; 2],
        }
    }

    /// Leaves the accounts to the parent process.
    pub fn start_in_child(&mut self) {
        self.list
            .iter_mut()
            .map(Option::take)
            .for_each(core::mem::forget);
        self.expect_new_descriptor();
    }

    /// Call this when the driver has just answered on its control device.
    pub fn note_control_device(&mut self) {
        self.control_device = Probe::through(self.probe().fd).device;
        self.expect_new_descriptor();
    }

    /// Call this when a number may have passed to another of the driver's descriptors.
    pub fn expect_new_descriptor(&mut self) {
        self.tethered = [None; 2];
    }

    /// Call this before memory is taken through a descriptor of the driver's.
    pub fn track_driver_fd(&mut self, driver: Fd) {
        if !self.tethered.contains(&Some(driver))
            && self.discover().is_ok()
            && self.all().all(|pool| pool.track_driver_fd(driver).is_ok())
        {
            self.tethered = [Some(driver), self.tethered[0]];
        }
    }

    pub fn charge(&mut self, card: Uuid, bytes: u64) -> Result<(), Refusal> {
        self.discover()?;
        let (probe, mut charged) = (self.probe(), 0);
        let result = self
            .all()
            .try_for_each(|pool| pool.charge(card, bytes, probe).map(|()| charged += 1));
        if result.is_err() {
            self.all()
                .take(charged)
                .for_each(|pool| pool.release(card, bytes));
        }
        result
    }

    pub fn release(&mut self, card: Uuid, bytes: u64) {
        self.all().for_each(|pool| pool.release(card, bytes));
    }

    /// Counts a refusal in the ledger of the pool whose limit was in the way.
    pub fn count_refusal(&mut self, Refused { bytes, why }: Refused) {
        let counted = match why {
            Refusal::OverLimit {
                folder,
                column,
                used,
                ..
            } => Some((folder, column, used)),
            Refusal::PastFirstTotal { card, .. } => {
                let probe = self.probe();
                self.all().next().and_then(|pool| {
                    let View { total, free } = pool.view(card, probe)?;
                    Some((pool.folder, pool.column(card)?, total - free))
                })
            }
            _ => None,
        };
        if let Some((folder, column, used)) = counted
            && let Some(Pool {
                account: Some(account),
                ..
            }) = self.all().find(|it| it.folder == folder)
        {
            account.note_refusal(column, bytes, used);
        }
    }

    /// Makes a charge one that can outlive this process.
    pub fn share(
        &mut self,
        card: Uuid,
        bytes: u64,
        beacons: ReferenceLocks,
    ) -> Result<(), Refusal> {
        let (probe, mut shared) = (self.probe(), 0);
        let result = self.all().try_for_each(|pool| {
            pool.share(card, bytes, beacons, probe)
                .map(|()| shared += 1)
        });
        if result.is_err() {
            self.all()
                .take(shared)
                .for_each(|pool| pool.take_back(card, bytes, beacons, probe));
        }
        result
    }

    pub fn add_beacon(&mut self, before: ReferenceLocks, after: ReferenceLocks) {
        self.all().for_each(|pool| pool.add_beacon(before, after));
    }

    /// Ends this process's hold on a shared charge.
    pub fn release_shared(&mut self, beacons: ReferenceLocks) {
        let probe = self.probe();
        self.all()
            .for_each(|pool| pool.release_shared(beacons, probe));
    }

    /// Charges for a block in each pool that does not count it yet. Whatever the result,
    /// [`Self::end_import`] must follow.
    pub fn import(&mut self, card: Uuid, import: Import) -> Result<(), Refusal> {
        self.discover()?;
        self.track_driver_fd(import.holder);
        let probe = self.probe();
        self.all()
            .try_for_each(|pool| pool.import(card, import, probe))
    }

    pub fn end_import(&mut self, import: Import) {
        let probe = self.probe();
        self.all().for_each(|pool| pool.end_import(import, probe));
    }

    pub fn view(&mut self, card: Uuid) -> View {
        let _ = self.discover();
        let probe = self.probe();
        let views = self
            .all()
            .map(|pool| pool.view(card, probe).unwrap_or(View::NOTHING));
        let lower = |a: View, b: View| View {
            total: a.total.min(b.total),
            free: a.free.min(b.free),
        };
        views.reduce(lower).unwrap_or(View::NOTHING)
    }

    /// Asks the lenders of each pool for their idle memory.
    pub fn request_shrink(&self) -> [Option<Request>; MAX_POOLS] {
        self.list
            .each_ref()
            .map(|pool| Some(pool.as_ref()?.account.as_ref()?.request_shrink()))
    }

    /// Whether some lender has yet to answer.
    pub fn is_shrink_pending(&self, requests: &[Option<Request>; MAX_POOLS]) -> bool {
        self.list
            .iter()
            .flatten()
            .zip(requests)
            .any(|(pool, request)| {
                pool.account
                    .as_ref()
                    .zip(*request)
                    .is_some_and(|(it, asked)| it.is_shrink_pending(asked))
            })
    }

    pub fn exempt_managed_memory(&mut self) -> bool {
        self.discover().is_ok() && self.all().all(Pool::exempts_managed_memory)
    }

    fn all(&mut self) -> impl Iterator<Item = &mut Pool> {
        self.list.iter_mut().flatten()
    }

    fn probe(&self) -> Probe {
        Probe {
            fd: Fd(CONTROL_FD.load(Relaxed)),
            device: self.control_device,
        }
    }

    fn discover(&mut self) -> Result<(), Refusal> {
        if self.all().next().is_some() {
            return Ok(());
        }
        let root = Text::<16>::of(format_args!("{POD_ROOT}"));
        let in_pod = root.as_c_str().is_none_or(|root| !sys::is_absent(root));
        for folder in in_pod
            .then_some(POD_POOL.as_bytes())
            .into_iter()
            .chain(environment::pool_folders())
        {
            // A pool that is named twice is charged once.
            let mut places = self.list.iter_mut();
            let Some(place) =
                places.find(|place| place.as_ref().is_none_or(|pool| pool.folder == folder))
            else {
                *self = Self::new();
                return Err(Refusal::NestedTooDeep);
            };
            *place = Some(Pool::new(folder));
        }
        self.all().next().map(drop).ok_or(Refusal::NoPool)
    }
}

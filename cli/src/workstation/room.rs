//! How much of a card is taken, and by whom.

use tranche_core::Bytes;

use super::files::Job;

/// The driver takes some memory that no ledger shows, on an idle card and for each CUDA context. Up to
/// this much for the card, and as much for each job that uses it, is ignored, as in the audit.
/// Otherwise four shares of 25% would never fit.
const TOLERANCE: Bytes = Bytes::mib(64);

/// A card, with the driver's figures.
#[derive(Clone, Debug)]
pub struct CardUse {
    /// As `nvidia-smi` counts.
    pub index: u32,
    pub uuid: String,
    pub capacity: Bytes,
    pub used: Bytes,
}

#[derive(Clone, Debug)]
pub struct Room {
    pub card: CardUse,
    /// By jobs. One that holds more than its share, as after it has shrunk, books what it holds.
    pub booked: Bytes,
    /// What is in use, and is in no job's ledger.
    pub outside: Bytes,
    /// The users who have booked some of it.
    pub users: Vec<u32>,
}

impl Room {
    pub fn new(card: &CardUse, jobs: &[Job]) -> Self {
        let (mut booked, mut outside, mut tolerance) = (Bytes::ZERO, card.used, TOLERANCE);
        let mut users = Vec::new();
        for job in jobs.iter().filter(|job| !job.is_waiting()) {
            let Some(figures) = job.record.card(&card.uuid) else {
                continue;
            };
            let size = size_on(&card.uuid, job, jobs);
            if size > Bytes::ZERO {
                booked += size;
                users.push(job.uid);
            }
            if figures.held > 0 {
                outside -= Bytes(figures.held);
                tolerance += TOLERANCE;
            }
        }
        users.sort_unstable();
        users.dedup();
        Self {
            card: card.clone(),
            booked,
            outside: if outside > tolerance {
                outside
            } else {
                Bytes::ZERO
            },
            users,
        }
    }

    /// It can be more than the capacity, since only `--wait` and `--gpu auto` stay within that.
    pub fn taken(&self) -> Bytes {
        self.booked + self.outside
    }

    pub fn left(&self) -> Bytes {
        self.card.capacity - self.taken()
    }
}

/// What a job takes of a card, or will take. A resize takes only what its job does not have yet.
pub fn size_on(uuid: &str, job: &Job, jobs: &[Job]) -> Bytes {
    let whole_size = |job: &Job| {
        let figures = job.record.card(uuid);
        Bytes(figures.map_or(0, |card| card.booked.max(card.held)))
    };
    whole_size(job) - resized_by(job, jobs).map_or(Bytes::ZERO, whole_size)
}

/// The job that a `tranche resize` is for.
pub fn resized_by<'a>(resize: &Job, jobs: &'a [Job]) -> Option<&'a Job> {
    let id = resize.record.resizes?;
    jobs.iter()
        .find(|job| job.record.id == id && job.uid == resize.uid)
}

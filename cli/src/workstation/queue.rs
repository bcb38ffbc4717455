//! Whose turn it is. Every process works this out for itself, from the same records.
//!
//! Jobs are tried in the order of the queue, and each that fits starts. When a job starts, those that
//! its user queued after it go to the back, so users take turns. Cards are chosen by the operator's
//! [`fit`], and room is reserved for a large job by the operator's rule for [`starvation`].

use std::collections::{BTreeMap, VecDeque};

use tranche_core::{
    Bytes, Policy, Share,
    fit::{self, PoolRequest},
    starvation,
};

use super::{
    files::Job,
    record::Time,
    room::{Room, size_on},
};

/// Jobs on one card take turns at its compute, so a second card is not left idle.
const POLICY: Policy = Policy::Spread;

/// A waiting job, and what is to become of it.
pub struct Turn<'a> {
    pub job: &'a Job,
    /// When it last went to the back of the queue.
    pub since: Time,
    pub decision: Decision,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// On the cards with these UUIDs.
    Start(Vec<String>),
    /// For each room, what is reserved there for the jobs ahead.
    Wait { reserved: Vec<Bytes> },
    /// It has been stopped, as by Ctrl-Z. It keeps its place, but holds up nobody.
    Skip,
}

/// The waiting jobs, in the order in which they are tried.
pub fn turns<'a>(rooms: &[Room], jobs: &'a [Job], now: Time) -> Vec<Turn<'a>> {
    let mut queue = in_order(jobs);
    let mut reserved = vec![Bytes::ZERO; rooms.len()];
    let start_and_sizes = |job: &Job| {
        let sizes = rooms.iter().map(|room| size_on(&room.card.uuid, job, jobs));
        (job.record.since, Vec::from_iter(sizes))
    };
    let started: Vec<_> = jobs
        .iter()
        .filter(|job| !job.is_waiting())
        .map(start_and_sizes)
        .collect();
    let mut turns = Vec::new();
    while let Some((job, since)) = queue.pop_front() {
        let taken = |room: usize| rooms[room].taken() + reserved[room];
        let (chosen, decision) = if job.is_stale {
            (None, Decision::Skip)
        } else if let Some(chosen) = choose_cards(job, jobs, rooms, taken) {
            let is_sent_back = |other: &Job| other.uid == job.uid && arrival(other) > arrival(job);
            queue
                .make_contiguous()
                .sort_by_key(|(other, _)| is_sent_back(other));
            let uuids = chosen
                .iter()
                .map(|(room, _)| rooms[*room].card.uuid.clone());
            let decision = Decision::Start(uuids.collect());
            (Some(chosen), decision)
        } else {
            let starved = starvation::overtaken_after(now.since(since)).and_then(|after| {
                choose_cards(job, jobs, rooms, |room| {
                    let overtakers = started
                        .iter()
                        .filter(|(start, _)| start.since(since) > after);
                    taken(room) - overtakers.map(|(_, sizes)| sizes[room]).sum()
                })
            });
            let reserved = reserved.clone();
            (starved, Decision::Wait { reserved })
        };
        for (room, size) in chosen.unwrap_or_default() {
            reserved[room] += size;
        }
        turns.push(Turn {
            job,
            since,
            decision,
        });
    }
    turns
}

/// The rooms that a job would get if `taken` of each were taken, and its size in each. Cards that
/// this process cannot see are left out.
pub fn choose_cards(
    job: &Job,
    jobs: &[Job],
    rooms: &[Room],
    taken: impl Fn(usize) -> Bytes,
) -> Option<Vec<(usize, Bytes)>> {
    let options: Vec<(usize, Bytes)> = rooms
        .iter()
        .enumerate()
        .filter(|(_, room)| job.record.card(&room.card.uuid).is_some())
        .map(|(index, room)| (index, size_on(&room.card.uuid, job, jobs)))
        .collect();
    // A request has one amount, but a job's size can differ from card to card. So the largest is asked
    // for, and a card on which the job needs less counts as having that much more free.
    let largest = options.iter().map(|(_, size)| *size).max()?;
    let card = |(room, size): &(usize, Bytes)| {
        let capacity = rooms[*room].card.capacity;
        let free = (capacity - taken(*room)) + (largest - *size);
        fit::Card::new(capacity, free)
    };
    let cards: Vec<_> = options.iter().map(card).collect();
    let request = PoolRequest {
        share: Share::Amount(largest),
        elastic: None,
        cards: if job.record.needs_one_card {
            1
        } else {
            cards.len()
        },
        // So that no size is too small: a resize may need little or nothing more.
        containers: 0,
        stages: 0..=0,
    };
    let fit = fit::best(&cards, &[request], &[], POLICY)?;
    Some(
        fit.pools
            .concat()
            .iter()
            .map(|(card, _)| options[*card])
            .collect(),
    )
}

/// Orders jobs by when they joined the queue.
pub fn arrival(job: &Job) -> (Time, u64) {
    (job.record.queued_at, job.record.id)
}

/// The waiting jobs, each with when it last went to the back. That is the latest `since` of it and of
/// its user's earlier jobs. A waiting job records the result, so it outlasts the job that started.
fn in_order(jobs: &[Job]) -> VecDeque<(&Job, Time)> {
    let mut jobs: Vec<_> = jobs.iter().collect();
    jobs.sort_by_key(|job| arrival(job));
    let mut latest_of_user = BTreeMap::<u32, Time>::new();
    let mut queue = Vec::new();
    for job in jobs {
        let latest = latest_of_user.entry(job.uid).or_default();
        *latest = job.record.since.max(*latest);
        if job.is_waiting() {
            queue.push((job, *latest));
        }
    }
    queue.sort_by_key(|(_, since)| *since);
    queue.into()
}

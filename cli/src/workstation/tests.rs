//! The record's format, and the queue's decisions.

use std::collections::BTreeMap;

use tranche_core::Bytes;

use super::{
    explain::why_waiting,
    files::Job,
    queue::{Decision, turns},
    record::{BadRecord, COPY_SIZE, CardRecord, Record, State, Time},
    room::{CardUse, Room},
};

const VERSION_1: &str = concat!(
    r#"tranche-job 1 7077b55d844a864b {"id":7,"name":"notebook","state":"running","#,
    r#""process":{"pid":41,"startTime":900,"namespace":4026531836},"firstPid":40,"within":null,"#,
    r#""folder":"/tmp/tranche-run-a","resizes":null,"needsOneCard":true,"cards":[{"uuid":"GPU-0","#,
    r#""booked":4096,"limit":4096,"held":1024,"peak":2048,"refusals":1}],"queuedAt":5,"since":6,"#,
    r#""writtenAt":8}"#,
    "\n"
);

// No machine has users with these numbers, so they are shown as numbers.
const ALICE: u32 = 4_000_001;
const BOB: u32 = 4_000_002;
const CAROL: u32 = 4_000_003;

fn at(seconds: u64) -> Time {
    Time(seconds * 1_000_000)
}

/// A job that was queued at the second `id`, for any one of some cards.
fn waiting(id: u64, uid: u32, gib: u64, cards: &[u32]) -> Job {
    let card = |index| CardRecord::booking(format!("GPU-{index}"), Bytes::gib(gib));
    let record = Record {
        id,
        needs_one_card: true,
        cards: cards.iter().map(card).collect(),
        queued_at: at(id),
        since: at(id),
        ..Record::default()
    };
    Job {
        uid,
        record,
        ..Job::default()
    }
}

fn started(mut job: Job, second: u64) -> Job {
    (job.record.state, job.record.since) = (State::Running, at(second));
    job
}

fn holding(mut job: Job, size: Bytes) -> Job {
    job.record.cards[0].held = size.0;
    job
}

/// Cards of 24Gi, with so much in use.
fn rooms(used: &[Bytes], jobs: &[Job]) -> Vec<Room> {
    let room = |(index, used): (u32, &Bytes)| {
        let (uuid, capacity) = (format!("GPU-{index}"), Bytes::gib(24));
        Room::new(
            &CardUse {
                index,
                uuid,
                capacity,
                used: *used,
            },
            jobs,
        )
    };
    (0..).zip(used).map(room).collect()
}

/// The jobs that start on two cards at some second, in order, each as `ID on CARDS`.
fn starts(jobs: &[Job], second: u64) -> Vec<String> {
    let turns = turns(&rooms(&[Bytes::ZERO; 2], jobs), jobs, at(second));
    let describe = turns.iter().filter_map(|turn| match &turn.decision {
        Decision::Start(uuids) => Some(format!("{} on {}", turn.job.record.id, uuids.join(" "))),
        _ => None,
    });
    describe.collect()
}

#[test]
fn version_1_reads_and_writes_unchanged() {
    let record = Record::decode(VERSION_1.as_bytes()).unwrap();
    assert_eq!((record.process.pid, record.cards[0].held), (41, 1024));
    assert_eq!(record.encode().unwrap(), VERSION_1);
}

#[test]
fn a_record_that_is_cut_or_changed_is_not_read_but_its_second_copy_is() {
    let whole = Record::decode(VERSION_1.as_bytes());
    for position in 0..VERSION_1.len() {
        let mut file = VERSION_1.as_bytes().to_vec();
        assert!(Record::decode(&file[..position]).is_err());
        file[position] ^= 1;
        assert!(Record::decode(&file).is_err(), "{position}");
        file.resize(COPY_SIZE, 0xff);
        file.extend(VERSION_1.bytes());
        assert_eq!(Record::decode(&file), whole);
    }
    let later = VERSION_1.replace("job 1", "job 2");
    assert_eq!(
        Record::decode(later.as_bytes()),
        Err(BadRecord::LaterVersion)
    );
}

#[test]
fn a_card_is_taken_by_bookings_by_what_exceeds_them_and_by_outside_use() {
    let job = |booked, held| {
        holding(
            started(waiting(1, ALICE, booked, &[0]), 1),
            Bytes::gib(held),
        )
    };
    let left = |used_mib, jobs: &[Job]| rooms(&[Bytes::mib(used_mib)], jobs)[0].left().whole_mib();
    assert_eq!(left(0, &[job(8, 0), waiting(2, BOB, 8, &[0])]), 16 << 10);
    assert_eq!(left(5 << 10, &[job(8, 2)]), 13 << 10);
    assert_eq!(left(6 << 10, &[job(2, 6)]), 18 << 10);
    // The driver's own overhead is ignored.
    assert_eq!(left(4, &[]), 24 << 10);
    assert_eq!(left(2048 + 100, &[job(8, 2)]), 16 << 10);
    assert_eq!(left(100, &[]), (24 << 10) - 100);
}

#[test]
fn the_emptiest_card_is_chosen_and_a_list_needs_all_of_its_cards() {
    let mut both = waiting(4, ALICE, 15, &[0, 1]);
    both.record.needs_one_card = false;
    let auto = |id, gib| waiting(id, ALICE, gib, &[0, 1]);
    let jobs = [auto(1, 10), auto(2, 4), auto(3, 4), both.clone()];
    assert_eq!(starts(&jobs, 5), ["1 on GPU-0", "2 on GPU-1", "3 on GPU-1"]);
    assert_eq!(starts(&[both], 5), ["4 on GPU-0 GPU-1"]);
}

#[test]
fn users_take_turns() {
    let users = [ALICE, ALICE, ALICE, ALICE, BOB, BOB, CAROL];
    let mut jobs: Vec<_> = (1..)
        .zip(users)
        .map(|(id, uid)| waiting(id, uid, 4, &[0]))
        .collect();
    let ids =
        |jobs: &[Job]| -> String { starts(jobs, 9).iter().map(|start| &start[..1]).collect() };
    assert_eq!(ids(&jobs), "157263");
    jobs[0] = started(jobs[0].clone(), 8);
    assert_eq!(ids(&jobs), "57263");
}

#[test]
fn room_is_reserved_for_a_job_that_was_overtaken_but_not_behind_a_long_running_one() {
    let jobs = |other_started| {
        let other = started(waiting(0, CAROL, 8, &[0]), other_started);
        [
            other,
            waiting(100, ALICE, 20, &[0]),
            waiting(105, BOB, 8, &[0]),
            waiting(106, BOB, 8, &[1]),
        ]
    };
    assert_eq!(starts(&jobs(104), 109), ["105 on GPU-0", "106 on GPU-1"]);
    assert_eq!(starts(&jobs(104), 110), ["106 on GPU-1"]);
    assert_eq!(starts(&jobs(104), 117), ["105 on GPU-0", "106 on GPU-1"]);
    assert_eq!(starts(&jobs(50), 110), ["105 on GPU-0", "106 on GPU-1"]);
}

#[test]
fn a_stopped_job_holds_up_nobody() {
    let stopped = Job {
        is_stale: true,
        ..waiting(1, ALICE, 24, &[0])
    };
    assert_eq!(
        starts(&[stopped, waiting(2, BOB, 24, &[0])], 99),
        ["2 on GPU-0"]
    );
}

#[test]
fn a_resize_needs_only_what_its_own_users_job_lacks() {
    let jobs = |uid, gib| {
        let mut resize = waiting(3, uid, gib, &[0]);
        resize.record.resizes = Some(1);
        [
            started(waiting(1, ALICE, 8, &[0]), 1),
            started(waiting(2, BOB, 8, &[0]), 2),
            resize,
        ]
    };
    assert_eq!(starts(&jobs(ALICE, 16), 4), ["3 on GPU-0"]);
    assert!(starts(&jobs(ALICE, 17), 4).is_empty() && starts(&jobs(BOB, 16), 4).is_empty());
}

#[test]
fn a_waiting_job_is_told_what_is_in_its_way() {
    let jobs = [
        started(waiting(1, ALICE, 12, &[0]), 1),
        waiting(2, BOB, 6, &[0]),
        waiting(3, CAROL, 8, &[0, 1]),
    ];
    let rooms = rooms(&[Bytes::gib(1), Bytes::gib(20)], &jobs);
    let turns = turns(&rooms, &jobs, at(4));
    assert_eq!(
        why_waiting(turns[1].job, &turns[1].decision, &rooms, &jobs),
        "it needs 8Gi on GPU 0, which has 5Gi left (12Gi booked by 4000001; 1Gi held outside Tranche; \
         6Gi reserved for jobs ahead in the queue), or 8Gi on GPU 1, which has 4Gi left (20Gi held \
         outside Tranche)"
    );
}

#[test]
fn extreme_figures_in_a_record_cause_no_panic() {
    let mut random = fastrand::Rng::with_seed(21);
    let mut extreme = || {
        *random
            .choice(&[0, 1, 1 << 33, u64::MAX - 1, u64::MAX])
            .unwrap()
    };
    for _ in 0..300 {
        let mut job = || {
            let mut job = waiting(0, ALICE, 0, &[0, 1, 1, 9]);
            let record = &mut job.record;
            (record.id, record.resizes) = (extreme(), Some(extreme()));
            (record.queued_at, record.since) = (Time(extreme()), Time(extreme()));
            record.state = if extreme() > 1 {
                State::Waiting
            } else {
                State::Running
            };
            for card in &mut record.cards {
                (card.booked, card.held) = (extreme(), extreme());
            }
            job
        };
        let jobs = [job(), job(), job(), job()];
        let rooms = rooms(&[Bytes::gib(1); 2], &jobs);
        let turns = turns(&rooms, &jobs, at(1 << 20));
        assert_eq!(
            turns.len(),
            jobs.iter().filter(|job| job.is_waiting()).count()
        );
        for turn in turns {
            assert!(why_waiting(turn.job, &turn.decision, &rooms, &jobs).starts_with("it"));
        }
    }
}

/// Two users keep the queue full of small jobs for ever, and a third waits for most of a card.
#[test]
fn a_large_job_starts_within_a_few_lengths_of_the_jobs_that_keep_coming() {
    const LARGE: u64 = 200;
    const LONGEST: u64 = 60;
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut jobs, mut ends) = (Vec::<Job>::new(), BTreeMap::new());
        let large_starts = (1..=LARGE + 4 * LONGEST).any(|second| {
            jobs.retain(|job| ends.get(&job.record.id).is_none_or(|end| *end > second));
            if second == LARGE {
                jobs.push(waiting(second, CAROL, 22, &[0, 1]));
            } else if jobs.iter().filter(|job| job.is_waiting()).count() < 8 {
                let uid = *random.choice(&[ALICE, BOB]).unwrap();
                jobs.push(waiting(second, uid, random.u64(3..=6), &[0, 1]));
            }
            let before = jobs.clone();
            for turn in turns(&rooms(&[Bytes::ZERO; 2], &before), &before, at(second)) {
                let id = turn.job.record.id;
                let job = jobs.iter_mut().find(|job| job.record.id == id).unwrap();
                job.record.since = turn.since;
                if let Decision::Start(uuids) = turn.decision {
                    job.record.cards.retain(|card| uuids.contains(&card.uuid));
                    *job = started(job.clone(), second);
                    ends.insert(id, second + random.u64(LONGEST / 2..=LONGEST));
                }
            }
            for room in rooms(&[Bytes::ZERO; 2], &jobs) {
                assert!(room.booked <= room.card.capacity, "seed {seed}");
            }
            ends.contains_key(&LARGE)
        });
        assert!(large_starts, "seed {seed}");
    }
}

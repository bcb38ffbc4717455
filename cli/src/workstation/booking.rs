//! Making a booking: at once, or when the job's turn comes.
//!
//! Two jobs can decide at the same moment that the same memory is theirs. So a job first writes its
//! claim, and then reads the others' records again. Of any two, at least one sees the other's claim,
//! and goes back to waiting if they do not both fit.

use std::{
    collections::BTreeSet,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tranche_core::Bytes;
use tranche_node_agent::host::driver::Driver;

use super::{
    explain,
    files::{Job, MAX_FILES_PER_USER, OwnFile, WRITE_INTERVAL},
    queue::{self, Decision, Turn, arrival},
    record::{Record, State, Time},
    room::{Room, resized_by},
    survey::Survey,
    wakeup::Wakeups,
};
use crate::terminal::say;

/// A running job's record follows its ledger within this time.
pub const FIGURES_INTERVAL: Duration = Duration::from_millis(100);
/// A job is refused only after this long, since the booking of one that has just ended takes a moment
/// to return.
const MIN_PATIENCE: Duration = Duration::from_secs(1);
/// A job sleeps for a random time, of up to this much for each job in the queue. So the queue is read
/// about ten times a second however long it is. Whoever reads it wakes the jobs whose turn has come.
const SLEEP_PER_JOB: Duration = Duration::from_millis(200);
/// Well below the number of files that are read, so that no booking goes unseen.
const MAX_JOBS_PER_USER: usize = MAX_FILES_PER_USER / 2;

/// How long a job waits for room.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Patience {
    None,
    For(Duration),
    Endless,
}

impl Patience {
    /// From the flag `--wait[=TIME]`.
    pub fn from_flag(wait: Option<Option<Duration>>) -> Self {
        wait.map_or(Self::None, |time| time.map_or(Self::Endless, Self::For))
    }

    fn limit(self) -> Duration {
        match self {
            Self::None => MIN_PATIENCE,
            Self::For(time) => time.max(MIN_PATIENCE),
            Self::Endless => Duration::MAX,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum NoRoom {
    #[error("there is no room for the job: {0}. Add --wait to wait for room")]
    Now(String),
    #[error("there was no room for the job within {}: {}", humantime::format_duration(*.0), .1)]
    Within(Duration, String),
}

/// Books whether or not there is room, and warns if there is not.
pub fn book_now(driver: &Driver, record: Record) -> Result<OwnFile> {
    let own = OwnFile::create(Record {
        state: State::Running,
        ..record
    })?;
    let look = || -> Result<_> {
        let mut survey = Survey::take(driver)?.without_ended();
        survey.remove(own.record.id);
        let warning = |room: &Room| {
            let size = Bytes(own.record.card(&room.card.uuid)?.booked);
            let warning = explain::overbooking(size, room).filter(|_| !room.users.is_empty())?;
            Some((warning, room.booked + size > room.card.capacity))
        };
        let warnings: Vec<_> = survey.rooms().iter().filter_map(warning).collect();
        Ok((warnings, survey.skipped))
    };
    let (mut warnings, skipped) = look()?;
    if warnings.iter().any(|(_, is_certain)| !is_certain) {
        wait_for_figures();
        (warnings, _) = look()?;
    }
    for warning in skipped.iter().chain(warnings.iter().map(|(text, _)| text)) {
        say(&format!("warning: {warning}"));
    }
    Ok(own)
}

/// Joins the queue, and returns once the job is booked. Its record then lists only the cards that it
/// was given. If the process is killed meanwhile, it leaves the queue with its lock.
pub fn book_in_turn(driver: &Driver, record: Record, patience: Patience) -> Result<OwnFile> {
    let wakeups = Wakeups::listen(record.id).context("cannot open a socket to wait on")?;
    let mut waiter = Waiter {
        driver,
        own: OwnFile::create(record)?,
        wakeups,
        began: Instant::now(),
        patience,
        named_files: BTreeSet::new(),
        has_said_why: false,
    };
    waiter.wait()?;
    Ok(waiter.own)
}

/// What a job has just allocated or freed looks like a change outside Tranche until its record follows.
fn wait_for_figures() {
    sleep(FIGURES_INTERVAL * 3 / 2);
}

struct Waiter<'a> {
    driver: &'a Driver,
    own: OwnFile,
    wakeups: Wakeups,
    began: Instant,
    patience: Patience,
    /// The sentences about skipped files that have been printed.
    named_files: BTreeSet<String>,
    has_said_why: bool,
}

/// What came of reading the queue.
enum Outcome {
    Booked,
    /// Another process changed something at the same moment.
    TryAgain,
    Wait {
        why: String,
        queue_length: usize,
        /// The waiting job that joined the queue just before this one.
        previous: Option<Box<Job>>,
    },
}

impl Waiter<'_> {
    fn wait(&mut self) -> Result<()> {
        let mut is_first_look = true;
        loop {
            self.own.write()?;
            let mut survey = Survey::take(self.driver)?;
            // However long the reading took, this process is not stopped.
            let own = survey.remove(self.own.record.id);
            survey.jobs.extend(own.map(|job| Job {
                is_stale: false,
                ..job
            }));
            self.check(&survey, is_first_look)?;
            is_first_look = false;
            match self.take_turn(&survey)? {
                Outcome::Booked => break,
                Outcome::TryAgain => {
                    self.give_up_after(MIN_PATIENCE, "other jobs kept taking it first")?;
                    sleep(SLEEP_PER_JOB.mul_f64(fastrand::f64()));
                }
                Outcome::Wait {
                    why,
                    queue_length,
                    previous,
                } => {
                    self.give_up_after(Duration::ZERO, &why)?;
                    if self.patience != Patience::None && !self.has_said_why {
                        say(&format!("the job is waiting: {why}"));
                        self.has_said_why = true;
                    }
                    drop(survey);
                    self.sleep(queue_length, previous.as_deref())?;
                }
            }
        }
        if self.has_said_why {
            let waited = Duration::from_secs(self.began.elapsed().as_secs());
            say(&format!(
                "there is room, after {}",
                humantime::format_duration(waited)
            ));
        }
        Ok(())
    }

    /// Names the files that were skipped, and fails if waiting cannot help.
    fn check(&mut self, survey: &Survey, is_first_look: bool) -> Result<()> {
        for sentence in &survey.skipped {
            if self.named_files.len() < 100 && self.named_files.insert(sentence.clone()) {
                say(&format!("warning: {sentence}"));
            }
        }
        let record = &self.own.record;
        let is_earlier = |job: &&Job| job.is_ours() && job.record.queued_at < record.queued_at;
        ensure!(
            !is_first_look || survey.jobs.iter().filter(is_earlier).count() < MAX_JOBS_PER_USER,
            "you already have {MAX_JOBS_PER_USER} jobs, which is the most that one user can queue; \
             start them a few at a time, as with xargs -P"
        );
        let answering = survey
            .cards
            .iter()
            .filter(|card| record.card(&card.uuid).is_some());
        ensure!(
            answering.count()
                >= if record.needs_one_card {
                    1
                } else {
                    record.cards.len()
                },
            "a card that the job needs no longer answers; check that nvidia-smi works"
        );
        Ok(())
    }

    fn take_turn(&mut self, survey: &Survey) -> Result<Outcome> {
        let rooms = survey.rooms();
        let turns = queue::turns(&rooms, &survey.jobs, Time::now());
        let is_own = |turn: &&Turn| turn.job.record.id == self.own.record.id && turn.job.is_ours();
        for turn in turns.iter().filter(|turn| !is_own(turn)) {
            if matches!(turn.decision, Decision::Start(_)) {
                self.wakeups.wake(turn.job.record.id);
            }
        }
        let Some(Turn {
            job,
            since,
            decision,
        }) = turns.iter().find(is_own)
        else {
            return Ok(Outcome::TryAgain);
        };
        ensure!(
            job.record.resizes.is_none() || resized_by(job, &survey.jobs).is_some(),
            "the job has ended"
        );
        if self.own.record.since != *since {
            self.own.record.since = *since;
            self.own.write()?;
        }
        let waiting = turns.iter().map(|turn| turn.job);
        let (earlier, later): (Vec<_>, Vec<_>) = waiting
            .filter(|other| arrival(other) != arrival(job))
            .partition(|other| arrival(other) < arrival(job));
        Ok(match decision {
            Decision::Start(uuids) if self.claim(uuids)? => {
                // This user's next job is to record that it has gone to the back.
                let ours = later
                    .into_iter()
                    .filter(|other| other.is_ours() && !other.is_stale);
                if let Some(next) = ours.min_by_key(|other| arrival(other)) {
                    self.wakeups.wake(next.record.id);
                }
                Outcome::Booked
            }
            Decision::Start(_) | Decision::Skip => Outcome::TryAgain,
            Decision::Wait { .. } => Outcome::Wait {
                why: explain::why_waiting(job, decision, &rooms, &survey.jobs),
                queue_length: turns.len(),
                previous: earlier
                    .into_iter()
                    .max_by_key(|other| arrival(other))
                    .cloned()
                    .map(Box::new),
            },
        })
    }

    /// Books these cards, unless another job has just taken the room.
    fn claim(&mut self, uuids: &[String]) -> Result<bool> {
        let waiting = self.own.record.clone();
        let record = &mut self.own.record;
        record.cards.retain(|card| uuids.contains(&card.uuid));
        (record.state, record.since) = (State::Claiming, Time::now());
        self.own.write()?;

        // The records are not read at one instant, so one reading could miss memory that is passing
        // from a resize to its job. It could also take memory outside Tranche for a job's, if that job
        // has just freed as much.
        let first = Survey::take(self.driver)?;
        let mut figures = first.jobs.iter().flat_map(|job| &job.record.cards);
        let is_in_use = figures.any(|card| card.held > 0 && uuids.contains(&card.uuid));
        let fits = self.still_fits(first) && {
            if is_in_use {
                wait_for_figures();
            }
            self.still_fits(Survey::take(self.driver)?)
        };
        if fits {
            self.own.record.state = State::Running;
        } else {
            self.own.record = waiting;
        }
        self.own.write()?;
        Ok(fits)
    }

    fn still_fits(&self, mut survey: Survey) -> bool {
        survey.remove(self.own.record.id).is_some_and(|job| {
            let rooms = survey.rooms();
            queue::choose_cards(&job, &survey.jobs, &rooms, |room| rooms[room].taken()).is_some()
        })
    }

    fn give_up_after(&self, extra_time: Duration, why: &str) -> Result<(), NoRoom> {
        match self.patience {
            _ if self.began.elapsed().saturating_sub(extra_time) < self.patience.limit() => Ok(()),
            Patience::For(time) => Err(NoRoom::Within(time, why.into())),
            Patience::None | Patience::Endless => Err(NoRoom::Now(why.into())),
        }
    }

    /// It ends early if the `previous` job leaves, since most of a long queue may have gone with it.
    fn sleep(&mut self, queue_length: usize, previous: Option<&Job>) -> Result<()> {
        let time = SLEEP_PER_JOB.mul_f64(queue_length as f64 * fastrand::f64());
        let end = (self.began.elapsed() + time).min(self.patience.limit());
        while let Some(left) = end.checked_sub(self.began.elapsed()) {
            let is_woken = self.wakeups.sleep(left.min(WRITE_INTERVAL))?;
            if is_woken || previous.is_some_and(|job| !job.is_still_waiting()) {
                break;
            }
            self.own.write()?;
        }
        Ok(())
    }
}

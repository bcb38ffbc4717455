//! The view of this machine's cards, jobs and queue. Processes are grouped by the pool that they are in.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use tranche_api::PoolUse;
use tranche_core::Bytes;
use tranche_ledger::{LEDGER_FILE, POD_POOL};
use tranche_node_agent::host::{
    driver::{Card, Driver},
    pool_files,
};

use super::view::{CardRow, Figures, JobDetails, PendingRow, PoolRow, View};
use crate::{
    cluster::connection::{LocalMode, NO_CLUSTER},
    workstation::{
        enclosing, explain,
        files::Job,
        process::{self, Liveness, Process},
        queue,
        record::{State, Time},
        room::size_on,
        survey::Survey,
        users::user_name,
    },
};

const MAX_COMMAND_CHARS: usize = 32;

/// What the processes of one row have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum GroupKey {
    /// A job, by its index among those on the card.
    Job(usize),
    /// A pool with no record: a pod's, or that of an earlier release's `tranche run`. Every pod sees
    /// its pool at the same path, so the folder's inode tells them apart.
    Pool { inode: u64, folder: PathBuf },
    /// A process that has no limit, or that this user may not inspect.
    Process(u32),
}

struct Group {
    lowest_pid: u32,
    used: Bytes,
}

pub fn local_view(mode: LocalMode) -> Result<View> {
    enclosing::leave_run_limits()?;
    let driver = Driver::probe(None).map_err(|error| match mode {
        LocalMode::Requested => anyhow!("{error}"),
        LocalMode::Fallback => {
            anyhow!("{NO_CLUSTER}. This machine's cards cannot be shown either: {error}")
        }
    })?;
    let mut view = View::default();
    if !driver.skipped.is_empty() {
        view.notes.push(driver.describe_skipped());
    }
    let survey = Survey::take(&driver)
        .map(Survey::without_ended)
        .unwrap_or_else(|error| {
            view.notes
                .push(format!("Bookings are not shown: {error:#}"));
            Survey::default()
        });
    view.notes.extend(
        survey
            .skipped
            .iter()
            .map(|sentence| format!("Tranche {sentence}")),
    );
    for card in &driver.cards {
        add_card(&mut view, &driver, card, &survey);
    }
    add_queue(&mut view, &survey);
    Ok(view)
}

fn add_card(view: &mut View, driver: &Driver, card: &Card, survey: &Survey) {
    let uuid = card.uuid.to_string();
    let is_on_card = |job: &&Job| {
        let record = &job.record;
        record.state == State::Running && record.resizes.is_none() && record.card(&uuid).is_some()
    };
    let mut jobs: Vec<_> = survey
        .jobs
        .iter()
        .chain(&survey.other_jobs)
        .filter(is_on_card)
        .collect();
    jobs.sort_by_key(|job| job.record.since);
    let mut groups = group_processes(driver, card, &jobs);

    let mut pools = Vec::new();
    let mut booked = Bytes::ZERO;
    for (index, job) in jobs.iter().enumerate() {
        let pool = job_pool(job, groups.remove(&GroupKey::Job(index)), card);
        let mut details = job_details(job);
        // A job under another limit books a part of that, and the outer job's figures include its own.
        let is_outermost = survey.jobs.iter().any(|other| other.path == job.path);
        if is_outermost {
            let size = size_on(&uuid, job, &survey.jobs);
            details.booked_bytes = Some(size.0);
            booked += size;
        }
        let figures = Figures::with_totals(Some(pool.limit_bytes), Some(pool.used_bytes), [&pool]);
        view.pools.push(pool_row(card, figures, details));
        pools.extend(is_outermost.then_some(pool));
    }
    for (key, group) in groups {
        let used_bytes = Some(group.used.0);
        let pool = match key {
            GroupKey::Pool { folder, .. } => read_pool(&group, &folder, card),
            GroupKey::Job(_) | GroupKey::Process(_) => None,
        };
        let figures = match &pool {
            Some(pool) => Figures::with_totals(Some(pool.limit_bytes), used_bytes, [pool]),
            None => Figures {
                used_bytes,
                ..Figures::default()
            },
        };
        view.pools
            .push(pool_row(card, figures, process_details(group.lowest_pid)));
        booked += Bytes(pool.as_ref().map_or(0, |pool| pool.limit_bytes));
        pools.extend(pool);
    }
    let used_bytes = driver.used(card).ok().map(|used| used.0);
    view.cards.push(CardRow {
        utilization_percent: None,
        node: None,
        uuid,
        model: card.model.clone(),
        booked_bytes: booked.0,
        figures: Figures::with_totals(Some(card.usable.0), used_bytes, &pools),
        problem: (booked > card.usable).then(|| "overbooked".into()),
    });
}

fn add_queue(view: &mut View, survey: &Survey) {
    let mut add = |job, why| {
        let details = job_details(job);
        view.pending.push(PendingRow {
            namespace: String::new(),
            name: short_name(&details),
            why,
            job: Some(details),
        });
    };
    for job in survey
        .jobs
        .iter()
        .filter(|job| job.record.state == State::Claiming)
    {
        add(job, "it is booking its share".into());
    }
    let rooms = survey.rooms();
    for turn in queue::turns(&rooms, &survey.jobs, Time::now()) {
        add(
            turn.job,
            explain::why_waiting(turn.job, &turn.decision, &rooms, &survey.jobs),
        );
    }
    for job in survey.other_jobs.iter().filter(|job| job.is_waiting()) {
        add(
            job,
            "it needs room within the limit that it was started under".into(),
        );
    }
}

fn group_processes(driver: &Driver, card: &Card, jobs: &[&Job]) -> BTreeMap<GroupKey, Group> {
    let mut groups = BTreeMap::new();
    for (pid, used) in driver.processes(card).unwrap_or_default() {
        let key = pool_of(pid, jobs).unwrap_or(GroupKey::Process(pid));
        let group = groups.entry(key).or_insert(Group {
            lowest_pid: pid,
            used: Bytes::ZERO,
        });
        group.lowest_pid = group.lowest_pid.min(pid);
        group.used += used;
    }
    groups
}

/// A process's innermost pool: that of the last `tranche run` in its `LD_PRELOAD`, or else its pod's.
/// Another user's environment cannot be read, so such a process goes with the job that it descends from.
fn pool_of(pid: u32, jobs: &[&Job]) -> Option<GroupKey> {
    let Some(mut folders) = enclosing::run_folders_of(pid) else {
        let job_of = |pid| {
            let process = Process::with_pid(pid);
            jobs.iter()
                .rposition(|job| job.record.process == process && is_its_own_process(job))
        };
        return process::with_ancestors(pid)
            .find_map(job_of)
            .map(GroupKey::Job);
    };
    let folder = folders.pop().unwrap_or(POD_POOL.into());
    let metadata = fs::metadata(in_root_of(pid, &folder)).ok()?;
    let has_folder =
        |job: &&Job| job.uid == metadata.uid() && job.record.folder.as_deref() == folder.to_str();
    Some(match jobs.iter().position(has_folder) {
        Some(index) => GroupKey::Job(index),
        None => GroupKey::Pool {
            inode: metadata.ino(),
            folder,
        },
    })
}

fn is_its_own_process(job: &Job) -> bool {
    job.record.process.liveness() == Liveness::Alive { uid: job.uid }
}

/// A job's figures, from its own files if it is this user's, and otherwise from its record.
fn job_pool(job: &Job, group: Option<Group>, card: &Card) -> PoolUse {
    let recorded = job
        .record
        .card(&card.uuid.to_string())
        .cloned()
        .unwrap_or_default();
    let used_bytes = group.as_ref().map_or(recorded.held, |group| group.used.0);
    let read_own = || {
        read_pool(
            group.as_ref()?,
            Path::new(job.record.folder.as_ref()?),
            card,
        )
    };
    let pool = job.is_ours().then(read_own).flatten().unwrap_or(PoolUse {
        limit_bytes: recorded.limit,
        peak_bytes: recorded.peak.max(used_bytes),
        refusals: recorded.refusals,
        ..PoolUse::default()
    });
    PoolUse { used_bytes, ..pool }
}

fn pool_row(card: &Card, figures: Figures, details: JobDetails) -> PoolRow {
    PoolRow {
        name: short_name(&details),
        card: card.uuid.to_string(),
        figures,
        job: Some(details),
        ..PoolRow::default()
    }
}

fn job_details(job: &Job) -> JobDetails {
    let process = job.record.process;
    let is_shown = matches!(process.liveness(), Liveness::Alive { .. });
    JobDetails {
        user: Some(user_name(job.uid)),
        uid: Some(job.uid),
        pid: process.pid,
        job_name: job.record.name.clone(),
        command: is_shown
            .then(|| process::command_line(process.pid))
            .flatten(),
        booked_bytes: None,
    }
}

fn process_details(pid: u32) -> JobDetails {
    let uid = fs::metadata(format!("/proc/{pid}"))
        .ok()
        .map(|folder| folder.uid());
    JobDetails {
        user: uid.map(user_name),
        uid,
        pid,
        command: process::command_line(pid),
        ..JobDetails::default()
    }
}

/// A path as another process sees it, which may be in a container.
fn in_root_of(pid: u32, path: &Path) -> PathBuf {
    Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").unwrap_or(path))
}

fn read_pool(group: &Group, folder: &Path, card: &Card) -> Option<PoolUse> {
    let folder = in_root_of(group.lowest_pid, folder);
    let (index, limit_bytes) = pool_files::read_limit(&folder)?.find(card.uuid)?;
    let usage = *pool_files::read_ledger(&folder.join(LEDGER_FILE))?.get(index)?;
    Some(PoolUse {
        limit_bytes,
        peak_bytes: usage.peak.max(group.used.0),
        refusals: usage.refusals,
        ..PoolUse::default()
    })
}

/// The PID and the start of the command line, without the folders of its paths.
fn short_name(details: &JobDetails) -> String {
    let words = details.command.iter().flatten();
    let words: Vec<_> = words
        .map(|word| word.rsplit('/').next().unwrap_or(word))
        .collect();
    let command: String = words.join(" ").chars().take(MAX_COMMAND_CHARS).collect();
    format!("{} {command}", details.pid).trim_end().into()
}

//! `tranche resize`: changing the share of a running command.
//!
//! Growth goes through the queue, with a record of its own. Once that is booked, this rewrites the
//! command's limit file, and keeps the booking until the command's watcher has taken it over.

use std::{
    fs::File,
    os::unix::{fs::OpenOptionsExt, process::parent_id},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use tranche_core::{Bytes, Share, excerpt};
use tranche_ledger::{LIMIT_FILE, limit::Limit};
use tranche_node_agent::host::{
    driver::{Card, Driver},
    pool_files,
};

use super::{folder::is_our_folder, plan};
use crate::{
    cluster::connection::parse_duration,
    terminal::{format_bytes, format_names, print, say},
    workstation::{
        booking::{self, FIGURES_INTERVAL, Patience},
        enclosing,
        files::Job,
        record::{CardRecord, Record},
        survey::Survey,
        users::user_name,
    },
};

/// In the job's folder. It is locked during a resize.
const LOCK_FILE: &str = "resize.lock";
const WATCHER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
#[command(after_help = "To resize a pod, change its annotation tranche.dev/gpu-memory.")]
pub struct Options {
    /// The job's name, or the ID of any of its processes [default: the job that this command is in]
    #[arg(value_name = "NAME|PID")]
    job: Option<String>,
    /// The name that was given to `tranche run --name`
    #[arg(long, conflicts_with = "job")]
    name: Option<String>,
    /// The new limit on each card: an amount such as 4Gi, or a fraction of the card such as 30%
    #[arg(long, short, value_name = "SHARE", allow_hyphen_values = true)]
    memory: Share,
    /// Wait in the machine's queue until the larger share fits; with a time such as 30m, for at most
    /// that long
    #[arg(long, value_name = "TIME", require_equals = true, value_parser = parse_duration)]
    wait: Option<Option<Duration>>,
}

pub fn resize(options: &Options) -> Result<()> {
    enclosing::leave_run_limits()?;
    let driver = Driver::probe(None)?;
    let survey = Survey::take(&driver)?.without_ended();
    let job = find_job(&survey, options).inspect_err(|_| {
        for sentence in &survey.skipped {
            say(&format!("warning: {sentence}"));
        }
    })?;
    let folder = resizable_folder(job)?;
    let _lock = lock_for_resize(folder)?;
    let before =
        pool_files::read_limit(folder).context("the job's limit file is missing or damaged")?;

    let is_booked = |card: &&Card| job.record.card(&card.uuid.to_string()).is_some();
    let cards: Vec<_> = driver.cards.iter().filter(is_booked).cloned().collect();
    ensure!(
        !cards.is_empty(),
        "the job has no card that nvidia-smi shows"
    );
    let size = plan::check_share(options.memory, &cards)?;
    let limit = resized(&before, &driver.cards, options.memory);

    let growth: Vec<_> = cards
        .iter()
        .filter(|card| limit.find(card.uuid) > before.find(card.uuid))
        .map(|card| CardRecord::booking(card.uuid.to_string(), plan::size_on(card, options.memory)))
        .collect();
    let grows = !growth.is_empty();
    let record = Record {
        name: job.record.name.clone(),
        resizes: Some(job.record.id),
        ..Record::new(growth)
    };
    let patience = Patience::from_flag(options.wait);
    let _booking = grows
        .then(|| booking::book_in_turn(&driver, record, patience))
        .transpose()?;

    ensure!(is_our_folder(folder), "the job has ended");
    pool_files::replace(
        &folder.join(LIMIT_FILE),
        limit.to_string().as_bytes(),
        0o444,
    )
    .context("cannot write the job's limit file")?;
    let job = wait_for_watcher(&driver, job, &limit)?;
    Ok(print(&describe_result(&job, size, grows))?)
}

fn find_job<'a>(survey: &'a Survey, options: &Options) -> Result<&'a Job> {
    let wanted = options
        .job
        .as_ref()
        .or(options.name.as_ref())
        .map(|text| text.trim());
    let pid = wanted.map_or(Some(parent_id()), |text| text.parse().ok());
    let folders = pid.and_then(enclosing::run_folders_of).unwrap_or_default();
    let is_wanted = |job: &&Job| {
        let Record {
            process,
            first_pid,
            folder,
            name,
            resizes,
            ..
        } = &job.record;
        let has_pid =
            |pid| process.is_in_own_namespace() && [process.pid, *first_pid].contains(&pid);
        let has_folder = |folder: &String| folders.iter().any(|other| other == Path::new(folder));
        resizes.is_none()
            && match pid {
                Some(pid) => has_pid(pid) || folder.as_ref().is_some_and(has_folder),
                None => name.as_deref() == wanted,
            }
    };
    let (ours, others): (Vec<_>, Vec<_>) = survey
        .jobs
        .iter()
        .filter(is_wanted)
        .partition(|job| job.is_ours());
    let subject = match (wanted, pid) {
        (Some(name), None) => format!("is named {:?}", excerpt(name)),
        (_, pid) => format!("has process {}", pid.unwrap_or_default()),
    };
    match (&ours[..], &others[..]) {
        ([job], _) => Ok(job),
        ([_, ..], _) => {
            let pids: Vec<_> = ours
                .iter()
                .map(|job| job.record.process.pid.to_string())
                .collect();
            bail!(
                "more than one of your jobs {subject}; write the process ID of one: {}",
                format_names(&pids)
            )
        }
        ([], [job, ..]) => bail!(
            "the job that {subject} belongs to user {}, and only that user can resize it",
            user_name(job.uid)
        ),
        ([], []) if survey.other_jobs.iter().any(|job| is_wanted(&job)) => bail!(
            "the job that {subject} was started under another limit; only the outermost can be resized"
        ),
        ([], []) if wanted.is_none() => {
            bail!(
                "name the job to resize, by its --name or process ID; `tranche top --local` lists them"
            )
        }
        ([], []) => bail!(
            "no job {subject}; `tranche top --local` lists the jobs. To resize a pod, change its \
             annotation tranche.dev/gpu-memory"
        ),
    }
}

fn resizable_folder(job: &Job) -> Result<&Path> {
    let folder = job.record.folder.as_deref().map(Path::new);
    let folder =
        folder.context("the job has not started yet; to change its size, start it again")?;
    ensure!(
        job.record.cards.iter().all(|card| card.booked > 0),
        "the job was started without --memory, so it has no share to change"
    );
    ensure!(
        !job.is_stale,
        "the job's background `tranche` process has been stopped or killed, so its booking cannot \
         be changed"
    );
    ensure!(
        is_our_folder(folder),
        "the job's folder {folder:?} is not there; run this where the job runs"
    );
    Ok(folder)
}

fn lock_for_resize(folder: &Path) -> Result<File> {
    let file = File::options()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(folder.join(LOCK_FILE))?;
    ensure!(
        file.try_lock().is_ok(),
        "another `tranche resize` of this job has not finished; end that one first"
    );
    Ok(file)
}

/// The cards keep their order, which is that of the ledger.
fn resized(before: &Limit, cards: &[Card], share: Share) -> Limit {
    let mut limit = Limit::default();
    limit.managed_exempt = before.managed_exempt;
    for (uuid, bytes) in before.cards() {
        let card = cards.iter().find(|card| card.uuid == *uuid);
        let bytes = card.map_or(*bytes, |card| plan::size_on(card, share).0);
        limit = limit.with(*uuid, bytes).unwrap_or(limit);
    }
    limit
}

/// Returns the job once its record has the new limit.
fn wait_for_watcher(driver: &Driver, job: &Job, limit: &Limit) -> Result<Job> {
    let began = Instant::now();
    while began.elapsed() < WATCHER_TIMEOUT {
        sleep(FIGURES_INTERVAL);
        let job = Survey::take(driver)?
            .remove(job.record.id)
            .context("the job has ended")?;
        let is_booked = |(uuid, bytes): &(_, u64)| {
            job.record
                .card(&format!("{uuid}"))
                .is_none_or(|card| card.booked == *bytes)
        };
        if limit.cards().iter().all(is_booked) {
            // By then, every guard has read the limit again.
            sleep(FIGURES_INTERVAL);
            return Ok(job);
        }
    }
    bail!(
        "the job has its new limit, but its booking is unchanged, because its background `tranche` \
         process does not answer"
    )
}

fn describe_result(job: &Job, size: Bytes, has_grown: bool) -> String {
    let pid = job.record.process.pid;
    let mut text = format!(
        "The job of process {pid} now has a limit of {}.\n",
        format_bytes(size.0)
    );
    let over_limit = job
        .record
        .cards
        .iter()
        .filter(|card| card.held > card.limit);
    if let Some(held) = over_limit.map(|card| card.held).max() {
        text += &format!(
            "It still holds {}, which stays booked until it is freed. Until then it can allocate no \
             more.\n",
            format_bytes(held)
        );
    } else if has_grown {
        text += "JAX, TensorFlow and vLLM keep the size that they chose at start-up.\n";
    }
    text
}

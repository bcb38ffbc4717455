//! The jobs' files in the shared folder: keeping one's own, and reading everyone's.
//!
//! The files are directly in `/dev/shm`, where only a file's owner can remove it. A folder of
//! Tranche's own would belong to whichever user made it. Anyone can put anything there, so a reader
//! follows no link, waits for nothing, and reads a bounded amount.

use std::{
    collections::BTreeMap,
    env,
    fs::{self, File, Permissions},
    io,
    os::{
        fd::{AsRawFd, RawFd},
        unix::fs::{FileExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    },
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::process::geteuid;
use tranche_sys::{ByteRange, Fd, LockOwner, LockType};

use super::{
    process::Liveness,
    record::{COPY_SIZE, Record, State, Time},
    users::user_name,
};

/// A job writes its record at least this often.
pub const WRITE_INTERVAL: Duration = Duration::from_millis(500);
/// The writer of an older record counts as stopped.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// The most files of one user that are read.
pub const MAX_FILES_PER_USER: usize = 2000;

const FOLDER_VARIABLE: &str = "TRANCHE_BOOKINGS_DIR";
const DEFAULT_FOLDER: &str = "/dev/shm";
const NAME_PREFIX: &str = "tranche-job-";
const READABLE_MODE: u32 = 0o644;
/// The writer holds a write lock on this byte. Only a user who can write the file can take one.
const LOCKED_BYTE: ByteRange = ByteRange::byte(0);

/// A job that has not been cleaned up after, as another process sees it.
#[derive(Clone, Debug, Default)]
pub struct Job {
    /// The owner of its file.
    pub uid: u32,
    pub path: PathBuf,
    pub record: Record,
    /// Whether the process that writes its record has been stopped or killed.
    pub is_stale: bool,
    /// Whether its command has just ended. It stays booked for a moment, while its watcher looks for
    /// processes that the command has left running.
    pub has_ended: bool,
}

impl Job {
    pub fn is_waiting(&self) -> bool {
        self.record.state == State::Waiting
    }

    /// Whether it is this user's.
    pub fn is_ours(&self) -> bool {
        self.uid == geteuid().as_raw()
    }

    /// Reads its file again.
    pub fn is_still_waiting(&self) -> bool {
        matches!(read_job(&self.path), Ok(Some(job)) if job.is_waiting())
    }
}

/// Every job, and a sentence about each file that was skipped.
pub fn read_all() -> Result<(Vec<Job>, Vec<String>)> {
    let folder = shared_folder()?;
    let (mut jobs, mut skipped) = (Vec::new(), Vec::new());
    let mut counts = BTreeMap::<u32, usize>::new();
    for entry in fs::read_dir(&folder).with_context(|| cannot_use(&folder))? {
        let entry = entry.with_context(|| cannot_use(&folder))?;
        if !entry
            .file_name()
            .as_encoded_bytes()
            .starts_with(NAME_PREFIX.as_bytes())
        {
            continue;
        }
        let Ok(metadata) = entry.metadata() else {
            continue;
        };
        let count = counts.entry(metadata.uid()).or_default();
        *count += 1;
        let path = entry.path();
        let job = match metadata.is_file() {
            _ if *count > MAX_FILES_PER_USER => continue,
            true => read_job(&path),
            false => Err(anyhow!("it is not a regular file")),
        };
        match job {
            Ok(job) => jobs.extend(job),
            Err(why) => skipped.push((metadata.uid(), format!("{path:?}"), why.to_string())),
        }
    }
    skipped.sort();
    for (uid, count) in counts {
        if count > MAX_FILES_PER_USER {
            let files = format!("{} files in {folder:?}", count - MAX_FILES_PER_USER);
            let why = format!("at most {MAX_FILES_PER_USER} of one user's are read");
            skipped.insert(0, (uid, files, why));
        }
    }
    Ok((jobs, describe_skipped(&skipped)))
}

fn describe_skipped(skipped: &[(u32, String, String)]) -> Vec<String> {
    const MAX_NAMED: usize = 10;
    let describe = |(uid, file, why): &(u32, String, String)| {
        format!("skipped {file} of user {}: {why}", user_name(*uid))
    };
    let mut sentences: Vec<_> = skipped.iter().take(MAX_NAMED).map(describe).collect();
    if skipped.len() > MAX_NAMED {
        sentences.push(format!("skipped {} more files", skipped.len() - MAX_NAMED));
    }
    sentences
}

/// None if the job has gone. The file that such a job has left is removed, if this user may do that.
fn read_job(path: &Path) -> Result<Option<Job>> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = match File::options().read(true).custom_flags(flags).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let metadata = file.metadata()?;
    ensure!(metadata.is_file(), "it is not a regular file");
    let is_locked =
        descriptor(&file).lock_conflicts(LockOwner::Description, LockType::Read, LOCKED_BYTE)
            == Ok(true);
    let read = || -> Result<Record> {
        let mut start = [0; 2 * COPY_SIZE];
        let length = file.read_at(&mut start, 0)?;
        Ok(Record::decode(&start[..length])?)
    };
    // A slow read can overlap the writing of both copies.
    let mut record = read().or_else(|_| read())?;

    let is_stale = !is_locked || Time::now().since(record.written_at) > STALE_AFTER;
    let liveness = match record.state {
        State::Waiting | State::Claiming => Liveness::Unknown,
        State::Running => record.process.liveness(),
    };
    let is_there = match liveness {
        Liveness::Alive { uid } => is_locked || uid == metadata.uid(),
        Liveness::Ended => !is_stale,
        Liveness::Unknown => is_locked,
    };
    if !is_there {
        if !is_locked && metadata.uid() == geteuid().as_raw() {
            let _ = fs::remove_file(path);
        }
        return Ok(None);
    }
    if is_stale {
        // What it holds now is not known, and so counts as held outside Tranche.
        record.cards.iter_mut().for_each(|card| card.held = 0);
    }
    Ok(Some(Job {
        uid: metadata.uid(),
        path: path.into(),
        record,
        is_stale,
        has_ended: liveness == Liveness::Ended,
    }))
}

/// This job's file, which is removed when this is dropped.
pub struct OwnFile {
    pub record: Record,
    folder: PathBuf,
    path: PathBuf,
    /// A forked child shares its lock.
    file: File,
}

impl OwnFile {
    pub fn create(mut record: Record) -> Result<Self> {
        let folder = shared_folder()?;
        record.written_at = Time::now();
        let (file, path) = create_file(&folder, &record.encode()?)?;
        Ok(Self {
            record,
            folder,
            path,
            file,
        })
    }

    /// Shows the others the record as it is now. A file that has been damaged is repaired, and one
    /// that has been deleted, as systemd does when its user logs out, is made again.
    pub fn write(&mut self) -> Result<()> {
        self.record.written_at = Time::now();
        let line = self.record.encode()?;
        if !self.is_in_place() {
            (self.file, self.path) = create_file(&self.folder, &line)?;
        }
        write_copies(&self.file, &line).with_context(|| cannot_use(&self.folder))
    }

    /// It must stay open for as long as the job lasts.
    pub fn descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    fn is_in_place(&self) -> bool {
        let both = fs::symlink_metadata(&self.path)
            .ok()
            .zip(self.file.metadata().ok());
        both.is_some_and(|(named, open)| named.ino() == open.ino())
    }
}

impl Drop for OwnFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The file is private, and has another name, until it is locked and whole.
fn create_file(folder: &Path, line: &str) -> Result<(File, PathBuf)> {
    let create = || -> Result<_> {
        let new = tempfile::Builder::new()
            .prefix(".tranche-new-")
            .tempfile_in(folder)?;
        descriptor(new.as_file())
            .try_lock(LockOwner::Description, LockType::Write, LOCKED_BYTE)
            .map_err(|_| anyhow!("its files cannot be locked"))?;
        write_copies(new.as_file(), line)?;
        new.as_file()
            .set_permissions(Permissions::from_mode(READABLE_MODE))?;
        let path = folder.join(format!("{NAME_PREFIX}{:016x}", fastrand::u64(..)));
        Ok((new.persist_noclobber(&path)?, path))
    };
    create().with_context(|| cannot_use(folder))
}

fn write_copies(file: &File, line: &str) -> io::Result<()> {
    file.write_all_at(line.as_bytes(), 0)?;
    file.write_all_at(line.as_bytes(), COPY_SIZE as u64)
}

fn descriptor(file: &File) -> Fd {
    Fd(file.as_raw_fd().unsigned_abs() as usize)
}

fn shared_folder() -> io::Result<PathBuf> {
    let chosen = env::var_os(FOLDER_VARIABLE).filter(|folder| !folder.is_empty());
    path::absolute(chosen.unwrap_or(DEFAULT_FOLDER.into()))
}

fn cannot_use(folder: &Path) -> String {
    format!("cannot keep bookings in {folder:?} ({FOLDER_VARIABLE} chooses the folder)")
}

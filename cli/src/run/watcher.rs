//! The detached process that looks after a command's folder and booking. It puts back what a cleaner
//! of `/tmp` deletes, keeps the job's record up to date, and removes both once the command and all of
//! its descendants have ended.

use std::{
    env, io,
    os::{fd::AsRawFd, unix::net::UnixDatagram},
    path::Path,
    process, ptr,
    thread::sleep,
};

use rustix::process::{WaitOptions, setsid, waitpid};
use tranche_ledger::limit::Limit;

use super::{
    folder::{PoolFolder, find_process_using},
    fork::{Fork, close_descriptors_except, fork},
};
use crate::workstation::{
    booking::FIGURES_INTERVAL,
    files::{OwnFile, WRITE_INTERVAL},
    process::{Liveness, Process},
    record::Time,
};

/// What a command has. Dropping it gives all of that up, the booking first.
pub struct Holdings {
    pub booking: Option<OwnFile>,
    pub folder: PoolFolder,
    /// They keep other commands' [compute limits](super::compute) away from this one's part of the time.
    pub sockets: Vec<UnixDatagram>,
}

/// Starts the watcher for the command that this process is about to become.
///
/// This is the usual double fork. The watcher has a session of its own and is not the command's
/// child, so neither the command's `wait` nor its terminal's signals reach it.
pub fn start(holdings: &mut Holdings) -> io::Result<()> {
    let command = Process::with_pid(process::id());
    if let Some(booking) = &mut holdings.booking {
        booking.record.process = command;
        booking.record.folder = Some(holdings.folder.path().to_string_lossy().into());
        // The watcher tries again.
        let _ = booking.write();
    }
    let Fork::Parent { child } = fork()? else {
        let _ = setsid();
        let errno = match fork() {
            Ok(Fork::Child) => {
                // SAFETY: this process never returns to the owner, so its copy is dropped only once.
                watch(unsafe { ptr::read(holdings) }, command);
                0
            }
            Ok(Fork::Parent { .. }) => 0,
            Err(error) => error.raw_os_error().unwrap_or(0),
        };
        // SAFETY: this ends the process without running exit handlers, which are the parent's.
        unsafe { libc::_exit(errno) }
    };
    // If SIGCHLD was inherited as ignored, the wait ends without a status.
    let status = waitpid(Some(child), WaitOptions::empty()).ok().flatten();
    match status.and_then(|(_, status)| status.exit_status()) {
        None | Some(0) => Ok(()),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Returns once no process uses the folder, and so removes it.
fn watch(mut holdings: Holdings, command: Process) {
    let Holdings {
        booking,
        folder,
        sockets,
    } = &mut holdings;
    let mut kept = folder.descriptors().to_vec();
    kept.extend(booking.as_ref().map(OwnFile::descriptor));
    kept.extend(sockets.iter().map(AsRawFd::as_raw_fd));
    // SAFETY: this process never returns to the code that owns any of the others.
    unsafe { close_descriptors_except(&kept) };
    let _ = env::set_current_dir("/");
    let mut watched = command;
    let mut missing_before = 0;
    loop {
        sleep(FIGURES_INTERVAL);
        if watched.liveness() == Liveness::Ended {
            match find_survivor(folder.path()) {
                Some(survivor) => watched = survivor,
                None => return,
            }
        }
        let limit_before = *folder.limit();
        folder.follow_resize();
        if let Some(booking) = booking {
            update_record(booking, watched, folder, &limit_before);
        }
        // The cleaner must finish first, or it would fail on a folder that fills as it is emptied.
        let missing = folder.count_missing_files();
        if missing > 0 && missing == missing_before {
            let _ = folder.restore();
            missing_before = 0;
        } else {
            missing_before = missing;
        }
    }
}

fn update_record(booking: &mut OwnFile, process: Process, folder: &PoolFolder, before: &Limit) {
    let written = booking.record.clone();
    booking.record.process = process;
    let usage = folder.ledger().read().unwrap_or_default();
    let cards = folder.limit().cards().iter().zip(before.cards()).zip(usage);
    for (((uuid, limit), (_, limit_before)), usage) in cards {
        let uuid = uuid.to_string();
        if let Some(card) = booking
            .record
            .cards
            .iter_mut()
            .find(|card| card.uuid == uuid)
        {
            if card.booked > 0 {
                // A guard goes by the old limit until it next reads the file.
                card.booked = *limit.max(limit_before);
            }
            (card.limit, card.held) = (*limit, usage.held);
            (card.peak, card.refusals) = (usage.peak, usage.refusals);
        }
    }
    if booking.record != written || Time::now().since(written.written_at) >= WRITE_INTERVAL {
        let _ = booking.write();
    }
}

/// Searches twice, since one search could miss a process that is in `exec` or has just forked and
/// exited.
fn find_survivor(folder: &Path) -> Option<Process> {
    let pid = find_process_using(folder).or_else(|| {
        sleep(FIGURES_INTERVAL);
        find_process_using(folder)
    });
    pid.map(Process::with_pid)
}

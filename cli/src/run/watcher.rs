//! The detached process that watches a command's folder. It puts back what a cleaner of `/tmp`
//! deletes, and removes the folder once the command and all of its descendants have ended.

use std::{
    env,
    fs::{self, File},
    io,
    os::fd::RawFd,
    path::Path,
    ptr,
    thread::sleep,
    time::Duration,
};

use rustix::{
    io::Errno,
    process::{Pid, WaitOptions, getpid, setsid, test_kill_process, waitpid},
    stdio,
};

use super::folder::{PoolFolder, find_process_using};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

enum Fork {
    Parent { child: Pid },
    Child,
}

/// Starts the watcher for the command that this process is about to become.
///
/// This is the usual double fork. The watcher has a session of its own and is not the command's
/// child, so neither the command's `wait` nor its terminal's signals reach it.
pub fn start(folder: &PoolFolder) -> io::Result<()> {
    let command = getpid();
    let Fork::Parent { child } = fork()? else {
        let _ = setsid();
        let errno = match fork() {
            Ok(Fork::Child) => {
                // SAFETY: this process never returns to the owner, so its copy is dropped only once.
                watch(unsafe { ptr::read(folder) }, command);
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

fn fork() -> io::Result<Fork> {
    // SAFETY: any other thread is NVML's, which the child never calls. glibc keeps `malloc` usable.
    let result = unsafe { libc::fork() };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(match Pid::from_raw(result) {
        Some(child) => Fork::Parent { child },
        None => Fork::Child,
    })
}

/// Returns once no process uses the folder, and so removes it.
fn watch(mut folder: PoolFolder, command: Pid) {
    close_descriptors_except(&folder.descriptors());
    let _ = env::set_current_dir("/");
    let mut watched = command;
    let mut missing_before = 0;
    loop {
        sleep(POLL_INTERVAL);
        if test_kill_process(watched) == Err(Errno::SRCH) {
            match find_survivor(folder.path()) {
                Some(survivor) => watched = survivor,
                None => return,
            }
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

/// Searches twice, since one search could miss a process that is in `exec` or has just forked and
/// exited.
fn find_survivor(folder: &Path) -> Option<Pid> {
    find_process_using(folder).or_else(|| {
        sleep(POLL_INTERVAL);
        find_process_using(folder)
    })
}

/// Whoever reads the command's output, or waits for a lock that it inherited, must not have to wait
/// for the watcher too.
fn close_descriptors_except(kept: &[RawFd]) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        let _ = stdio::dup2_stdin(&null);
        let _ = stdio::dup2_stdout(&null);
        let _ = stdio::dup2_stderr(&null);
    }
    let Ok(entries) = fs::read_dir("/proc/self/fd") else {
        return;
    };
    // The listing has a descriptor of its own, so it is finished before any is closed.
    let open: Vec<RawFd> = entries
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open {
        if descriptor > libc::STDERR_FILENO && !kept.contains(&descriptor) {
            // SAFETY: this process never returns to the code that owns any of these.
            unsafe { libc::close(descriptor) };
        }
    }
}

//! The detached process that looks after a command's folder. It puts back what a cleaner of `/tmp`
//! deletes, and removes the folder once the command and all that it started have ended.

use std::{
    env,
    fs::{self, File},
    io,
    os::fd::RawFd,
    ptr,
    thread::sleep,
    time::Duration,
};

use rustix::{
    io::Errno,
    process::{Pid, WaitOptions, getpid, setsid, test_kill_process, waitpid},
    stdio,
};

use super::folder::{PoolFolder, process_in};

/// How often it looks at the folder, and at the process that it waits for.
const PERIOD: Duration = Duration::from_millis(100);

/// Starts it for the command that this process is about to become. It is in a session of its own,
/// and is nobody's child, so the command and its terminal never meet it.
pub fn start(folder: &PoolFolder) -> io::Result<()> {
    let command = getpid();
    let Some(child) = fork()? else {
        let _ = setsid();
        let keeper = fork();
        if let Ok(None) = keeper {
            // SAFETY: this process never returns to the owner, so its copy is dropped only once.
            keep(unsafe { ptr::read(folder) }, command);
        }
        // SAFETY: it ends the process, with none of the exit handlers that are the parent's.
        unsafe {
            libc::_exit(
                keeper
                    .err()
                    .and_then(|error| error.raw_os_error())
                    .unwrap_or(0),
            )
        }
    };
    // Where SIGCHLD is inherited as ignored, the wait ends with no status.
    let status = waitpid(Some(child), WaitOptions::empty()).ok().flatten();
    match status.and_then(|(_, status)| status.exit_status()) {
        None | Some(0) => Ok(()),
        Some(error) => Err(io::Error::from_raw_os_error(error)),
    }
}

/// Gives the child's id, in the parent.
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: any other thread is NVML's, which the child never calls. glibc keeps `malloc` usable.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        child => Ok(Pid::from_raw(child)),
    }
}

fn keep(mut folder: PoolFolder, command: Pid) {
    close_all_but(&folder.descriptors());
    let _ = env::set_current_dir("/");
    let mut user = command;
    let mut missing_before = 0;
    loop {
        sleep(PERIOD);
        if test_kill_process(user) == Err(Errno::SRCH) {
            // One look could miss a process that is in `exec`, or has just handed over to a child.
            let look_again = || {
                sleep(PERIOD);
                process_in(folder.path())
            };
            match process_in(folder.path()).or_else(look_again) {
                Some(next) => user = next,
                None => return,
            }
        }
        // Only once the cleaner has finished, or it would fail on a folder that fills as it is emptied.
        let missing = folder.missing_files();
        if missing > 0 && missing == missing_before {
            let _ = folder.restore();
            missing_before = 0;
        } else {
            missing_before = missing;
        }
    }
}

/// Whoever reads from the command, or waits for a lock that it was handed, must not wait for us.
fn close_all_but(kept: &[RawFd]) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        let _ = (
            stdio::dup2_stdin(&null),
            stdio::dup2_stdout(&null),
            stdio::dup2_stderr(&null),
        );
    }
    let entries = fs::read_dir("/proc/self/fd")
        .into_iter()
        .flatten()
        .flatten();
    let open: Vec<RawFd> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    for descriptor in open
        .into_iter()
        .filter(|number| *number > 2 && !kept.contains(number))
    {
        // SAFETY: this process never returns to the code that owns any of these.
        unsafe { libc::close(descriptor) };
    }
}

//! Runs a command so that it seems to be this process, and cleans up after its last descendant.
//!
//! There are three processes. The *front* is the one that was started: it passes signals on, and
//! ends as the command ended. Its child, the *keeper*, owns the pool and adopts the command's
//! orphans, so that the pool lasts exactly as long as something can use it.

use std::{
    fs::File,
    io,
    os::unix::process::ExitStatusExt,
    process::{Child, Command, ExitCode, ExitStatus},
};

use rustix::{
    process::{
        Pid, Signal, WaitOptions, getpid, getppid, set_child_subreaper,
        set_parent_process_death_signal, wait, waitpid,
    },
    stdio,
};

use super::{
    OUR_FAILURE,
    signals::{self, Event, Signals},
};

/// Starts a command with the signal mask that this process was given.
pub type Spawn<'a> = &'a dyn Fn(&mut Command) -> io::Result<Child>;

/// `start` runs in the keeper. It gives the command and something to drop after its last
/// descendant, or else an exit status. Call this before any thread is started.
pub fn supervise<T>(start: impl FnOnce(Spawn<'_>) -> Result<(Child, T), u8>) -> ExitCode {
    let (signals, front) = (Signals::block(), getpid());
    // SAFETY: the process has one thread, so the child may go on as it would have.
    let child = unsafe { libc::fork() };
    if child < 0 {
        eprintln!("tranche: cannot start: {}", io::Error::last_os_error());
        return OUR_FAILURE.into();
    }
    if let Some(keeper) = Pid::from_raw(child) {
        return end_as(stand_in(keeper, &signals));
    }
    let _ = set_child_subreaper(Some(getpid()));
    let _ = set_parent_process_death_signal(Some(Signal::CHILD));
    match start(&|command| signals.spawn(command)) {
        Ok((child, pool)) => {
            let status = keep(front, Pid::from_child(&child), &signals);
            drop(pool);
            end_as(status)
        }
        Err(status) => status.into(),
    }
}

/// The front's part. Gives the command's status.
fn stand_in(keeper: Pid, signals: &Signals) -> ExitStatus {
    loop {
        match signals.next() {
            Event::Signal(signal) => signals::tell(keeper, signal),
            Event::Message { from, value } if from == Some(keeper) => {
                return ExitStatus::from_raw(value);
            }
            Event::Child => {
                if let Ok(Some((_, status))) = waitpid(Some(keeper), WaitOptions::NOHANG) {
                    return ExitStatus::from_raw(status.as_raw());
                }
            }
            Event::Message { .. } | Event::Nothing => {}
        }
    }
}

/// The keeper's part. Gives the command's status once nothing is left of it.
fn keep(front: Pid, command: Pid, signals: &Signals) -> ExitStatus {
    // A Ctrl-C while the pool was being made has reached nobody else.
    signals.pending().for_each(|signal| signals::send(command, signal));
    let status = loop {
        if getppid() != Some(front) {
            signals::send(command, libc::SIGKILL);
        }
        match wait(WaitOptions::NOHANG) {
            Ok(Some((pid, status))) if pid == command => break status.as_raw(),
            Ok(Some(_)) => {}
            _ => match signals.next() {
                Event::Message { from, value } if from == Some(front) => {
                    signals::send(command, value)
                }
                _ => {}
            },
        }
    };
    let has_orphans = loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            other => break other.is_ok(),
        }
    };
    if has_orphans {
        // Whoever reads the command's output must not wait for us.
        if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
            let _ =
                (stdio::dup2_stdin(&null), stdio::dup2_stdout(&null), stdio::dup2_stderr(&null));
        }
        if getppid() == Some(front) {
            signals::tell(front, status);
        }
        while matches!(wait(WaitOptions::empty()), Ok(_) | Err(rustix::io::Errno::INTR)) {}
    }
    ExitStatus::from_raw(status)
}

fn end_as(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        signals::die_of(signal);
    }
    // The first process of a container cannot signal itself to death.
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).unwrap_or(OUR_FAILURE).into()
}

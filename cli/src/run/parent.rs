//! Staying as the command's parent, for `--summary`, while each signal still reaches the command once.
//!
//! The parent and the command are in one process group, so a signal to the group, such as Ctrl-C,
//! reaches the command by itself. One that is sent to the parent alone must be passed on. Nothing in a
//! signal says which kind it is. So a third process of the group, the *witness*, blocks every signal,
//! and the parent asks whether it has been sent this one too.

use std::{
    io::{self, Read, Write},
    mem,
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixStream,
    },
    ptr,
    thread::sleep,
    time::Duration,
};

use libc::{SIGCHLD, SIGCONT, SIGTSTP, SIGTTIN, SIGTTOU, c_int, sigset_t};
use rustix::process::{
    DumpableBehavior, Pid, Signal, WaitOptions, WaitStatus, getpgid, getpgrp, getpid, getppid,
    set_dumpable_behavior, set_parent_process_death_signal, waitpid,
};

use super::fork::{Fork, close_descriptors_except, fork};
use crate::workstation::process::is_stopped;

/// Time for a sender that signals processes one by one, as systemd does, to reach the witness.
const SENDER_DELAY: Duration = Duration::from_millis(20);
const STOP_SIGNALS: [c_int; 3] = [SIGTSTP, SIGTTIN, SIGTTOU];

pub struct Parent {
    command: Pid,
    witness: Witness,
}

impl Parent {
    /// Returns None in the child, which is to become the command.
    pub fn fork() -> io::Result<Option<Self>> {
        let mask = set_mask(libc::SIG_SETMASK, &every_signal());
        // If SIGCHLD stayed ignored, the command's exit status would be lost.
        let on_child = set_action(SIGCHLD, libc::SIG_DFL);
        let parent = getpid();
        let witness = Witness::start()?;
        if let Fork::Parent { child } = fork()? {
            return Ok(Some(Self {
                command: child,
                witness,
            }));
        }
        // SIGKILL cannot be passed on in any other way.
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() != Some(parent) {
            send(getpid(), libc::SIGKILL);
        }
        set_action(SIGCHLD, on_child);
        set_mask(libc::SIG_SETMASK, &mask);
        Ok(None)
    }

    /// It must stay open until the command has ended.
    pub fn descriptor(&self) -> RawFd {
        self.witness.socket.as_raw_fd()
    }

    /// Passes signals on until the command ends.
    pub fn wait(mut self) -> io::Result<WaitStatus> {
        loop {
            if let Some((_, status)) = waitpid(Some(self.command), WaitOptions::NOHANG)? {
                drop(self.witness.socket);
                send(self.witness.pid, libc::SIGKILL);
                let _ = waitpid(Some(self.witness.pid), WaitOptions::empty());
                return Ok(status);
            }
            // SAFETY: the set is initialised, and no details are asked for.
            match unsafe { libc::sigwaitinfo(&every_signal(), ptr::null_mut()) } {
                ..=0 | SIGCHLD => {}
                signal => self.pass_on(signal),
            }
        }
    }

    fn pass_on(&mut self, signal: c_int) {
        sleep(SENDER_DELAY);
        let was_sent_to_group = self.witness.take(signal);
        // The witness keeps several of one signal as one, so the parent must do the same.
        while was_sent_to_group && take_pending(signal) {
            self.witness.take(signal);
        }
        // A signal to stop and one to continue cancel each other, in the witness too.
        let is_stop = STOP_SIGNALS.contains(&signal);
        if (is_stop && is_pending(SIGCONT))
            || (signal == SIGCONT && STOP_SIGNALS.into_iter().any(is_pending))
        {
            return;
        }
        if !was_sent_to_group || getpgid(Some(self.command)) != Ok(getpgrp()) {
            send(self.command, signal);
        }
        // The shell must see its own child stop.
        if is_stop {
            raise_unblocked(signal);
        }
    }
}

/// Ends this process in the way that the command ended.
pub fn end_like(status: WaitStatus) -> ! {
    if let Some(signal) = status.terminating_signal() {
        // A core dump of this process would replace the command's.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        set_action(signal, libc::SIG_DFL);
        raise_unblocked(signal);
    }
    // The first process of a container cannot be killed by its own signal.
    let as_shells_say = status.terminating_signal().map(|signal| 128 + signal);
    std::process::exit(status.exit_status().or(as_shells_say).unwrap_or(1))
}

struct Witness {
    pid: Pid,
    socket: UnixStream,
}

impl Witness {
    fn start() -> io::Result<Self> {
        let (socket, mut own_end) = UnixStream::pair()?;
        if let Fork::Parent { child } = fork()? {
            return Ok(Self { pid: child, socket });
        }
        // SAFETY: this process never returns to the code that owns any of the others. The name ends
        // in NUL, and is one that `pkill tranche` does not take for the parent's.
        unsafe {
            close_descriptors_except(&[own_end.as_raw_fd()]);
            libc::prctl(libc::PR_SET_NAME, c"signal-witness".as_ptr());
        }
        let mut asked = [0; size_of::<c_int>()];
        while own_end.read_exact(&mut asked).is_ok() {
            let _ = own_end.write_all(&[take_pending(c_int::from_ne_bytes(asked)).into()]);
        }
        // SAFETY: this ends the process without running exit handlers, which are the parent's.
        unsafe { libc::_exit(0) }
    }

    /// Whether it has been sent a signal since it was last asked about that one.
    fn take(&mut self, signal: c_int) -> bool {
        // The group was sent SIGSTOP, and only the parent has been continued.
        if is_stopped(self.pid.as_raw_pid().unsigned_abs()) {
            send(self.pid, SIGCONT);
            self.ask(SIGCONT);
        }
        self.ask(signal)
    }

    fn ask(&mut self, signal: c_int) -> bool {
        let mut answer = [0];
        let asked = self.socket.write_all(&signal.to_ne_bytes());
        asked
            .and_then(|()| self.socket.read_exact(&mut answer))
            .is_ok()
            && answer == [1]
    }
}

fn every_signal() -> sigset_t {
    // SAFETY: zeroes are a valid set, which the call fills.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigfillset(&mut set);
        set
    }
}

fn only(signal: c_int) -> sigset_t {
    // SAFETY: zeroes are an empty set. The call refuses a number that is no signal.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigaddset(&mut set, signal);
        set
    }
}

/// Returns the mask as it was.
fn set_mask(how: c_int, set: &sigset_t) -> sigset_t {
    let mut before = *set;
    // SAFETY: both sets are initialised.
    unsafe { libc::pthread_sigmask(how, set, &mut before) };
    before
}

/// Returns the action as it was.
fn set_action(signal: c_int, action: libc::sighandler_t) -> libc::sighandler_t {
    // SAFETY: callers pass the default action, or one that this function has returned.
    unsafe { libc::signal(signal, action) }
}

fn is_pending(signal: c_int) -> bool {
    let mut pending = only(signal);
    // SAFETY: the set is initialised.
    unsafe { libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, signal) == 1 }
}

fn take_pending(signal: c_int) -> bool {
    let no_wait = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the set and the time are initialised, and no details are asked for.
    unsafe { libc::sigtimedwait(&only(signal), ptr::null_mut(), &no_wait) == signal }
}

fn raise_unblocked(signal: c_int) {
    send(getpid(), signal);
    set_mask(libc::SIG_UNBLOCK, &only(signal));
    set_mask(libc::SIG_BLOCK, &only(signal));
}

fn send(pid: Pid, signal: c_int) {
    // SAFETY: the call involves no memory. rustix has no safe form of it for real-time signals.
    unsafe { libc::kill(pid.as_raw_pid(), signal) };
}

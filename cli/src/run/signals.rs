//! Taking signals one at a time, with no handlers.

use std::{
    io, mem,
    os::unix::process::CommandExt,
    process::{Child, Command},
    ptr,
};

use libc::{SIGCHLD, SIGINT, SIGQUIT, SIGWINCH, c_int, sigset_t};
use rustix::process::{DumpableBehavior, Pid, set_dumpable_behavior};

/// These are left to act on this process: faults of its own, and job control, which stops the whole
/// group.
const NOT_OURS: [c_int; 10] = [
    libc::SIGBUS,
    libc::SIGFPE,
    libc::SIGILL,
    libc::SIGSEGV,
    libc::SIGSYS,
    libc::SIGTRAP,
    libc::SIGCONT,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

pub enum Event {
    /// A signal that is meant for the command.
    Signal(c_int),
    /// A child has changed, or the parent has died.
    Child,
    /// What another process has sent with [`tell`].
    Message {
        from: Option<Pid>,
        value: c_int,
    },
    Nothing,
}

pub struct Signals {
    blocked: sigset_t,
    original: sigset_t,
}

impl Signals {
    pub fn block() -> Self {
        // SAFETY: zeroes are a valid set, and each call gets sets that are live.
        unsafe {
            let (mut blocked, mut original) = mem::zeroed();
            libc::sigfillset(&mut blocked);
            NOT_OURS.into_iter().for_each(|signal| _ = libc::sigdelset(&mut blocked, signal));
            libc::sigprocmask(libc::SIG_BLOCK, &blocked, &mut original);
            // If this were inherited as ignored, children would leave no status.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            Self { blocked, original }
        }
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<Child> {
        let original = self.original;
        // SAFETY: `sigprocmask` may be called between `fork` and `exec`, and the set is live.
        unsafe {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &original, ptr::null_mut());
                Ok(())
            })
        }
        .spawn()
    }

    pub fn next(&self) -> Event {
        // SAFETY: zeroes are a valid `siginfo_t`, and the fields that are read are plain numbers.
        let (signal, code, from, value) = unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&self.blocked, &mut info);
            (signal, info.si_code, info.si_pid(), info.si_value().sival_ptr.addr())
        };
        match signal {
            -1 => Event::Nothing,
            SIGCHLD => Event::Child,
            // The terminal sends these to the command too.
            SIGINT | SIGQUIT | SIGWINCH if code == libc::SI_KERNEL => Event::Nothing,
            _ if signal == libc::SIGRTMAX() && code == libc::SI_QUEUE => {
                Event::Message { from: Pid::from_raw(from), value: value.try_into().unwrap_or(0) }
            }
            _ => Event::Signal(signal),
        }
    }

    /// Which of the terminal's signals are waiting.
    pub fn pending(&self) -> impl Iterator<Item = c_int> {
        [SIGINT, SIGQUIT].into_iter().filter(|signal| {
            // SAFETY: zeroes are a valid set.
            unsafe {
                let mut pending = mem::zeroed();
                libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, *signal) == 1
            }
        })
    }
}

pub fn send(to: Pid, signal: c_int) {
    // SAFETY: no memory is involved.
    unsafe { libc::kill(to.as_raw_pid(), signal) };
}

/// Sends a number. Unlike plain signals, these are queued and never merged.
pub fn tell(to: Pid, value: c_int) {
    let value =
        libc::sigval { sival_ptr: ptr::without_provenance_mut(value.unsigned_abs() as usize) };
    // SAFETY: the value is only ever read as a number.
    unsafe { libc::sigqueue(to.as_raw_pid(), libc::SIGRTMAX(), value) };
}

/// Ends this process by a signal, without a core dump of its own.
pub fn die_of(signal: c_int) {
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    // SAFETY: zeroes are a valid set, and no handler is installed.
    unsafe {
        let mut only = mem::zeroed();
        libc::sigaddset(&mut only, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
        libc::raise(signal);
    }
}

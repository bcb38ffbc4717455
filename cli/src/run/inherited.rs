//! Passes on the state that this process inherited. Rust changes that state before `main`: it ignores
//! SIGPIPE, and opens `/dev/null` in place of a standard stream that is closed.

use std::{
    mem,
    os::unix::process::CommandExt,
    process::Command,
    ptr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

static IGNORED_SIGPIPE: AtomicBool = AtomicBool::new(false);
static CLOSED_STREAMS: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = record;

extern "C" fn record() {
    // SAFETY: zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    let action = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGPIPE, ptr::null(), &mut action);
        action
    };
    IGNORED_SIGPIPE.store(action.sa_sigaction == libc::SIG_IGN, Relaxed);
    for (stream, closed) in (0..).zip(&CLOSED_STREAMS) {
        // SAFETY: the call only asks, and involves no memory.
        closed.store(unsafe { libc::fcntl(stream, libc::F_GETFD) } < 0, Relaxed);
    }
}

/// Makes a command start with the same SIGPIPE action and closed streams as this process did.
pub fn restore_for(command: &mut Command) -> &mut Command {
    let restore = || {
        if IGNORED_SIGPIPE.load(Relaxed) {
            // SAFETY: no handler is installed.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
        }
        for (stream, closed) in (0..).zip(&CLOSED_STREAMS) {
            if closed.load(Relaxed) {
                // SAFETY: the stream stays open unless `exec` succeeds.
                unsafe { libc::fcntl(stream, libc::F_SETFD, libc::FD_CLOEXEC) };
            }
        }
        Ok(())
    };
    // SAFETY: the closure makes only calls that are safe in a signal handler.
    unsafe { command.pre_exec(restore) }
}

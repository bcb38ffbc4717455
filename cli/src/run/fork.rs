//! Forking a process that runs this program's own code, and does not call `exec`.

use std::{
    fs::{self, File},
    io,
    os::fd::RawFd,
};

use rustix::{process::Pid, stdio};

pub enum Fork {
    Parent { child: Pid },
    Child,
}

pub fn fork() -> io::Result<Fork> {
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

/// Whoever reads the command's output, or waits for a lock that it inherited, must not have to wait
/// for another process too. The standard streams become `/dev/null`, unless standard error is kept.
///
/// # Safety
///
/// Whatever owns one of the other descriptors must not be used or dropped afterwards.
pub unsafe fn close_descriptors_except(kept: &[RawFd]) {
    if let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        let _ = stdio::dup2_stdin(&null);
        let _ = stdio::dup2_stdout(&null);
        if !kept.contains(&libc::STDERR_FILENO) {
            let _ = stdio::dup2_stderr(&null);
        }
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
            // SAFETY: the caller never uses its owner again.
            unsafe { libc::close(descriptor) };
        }
    }
}

//! Re-executing the agent. Nothing less releases the driver for certain: NVML leaves threads and
//! libraries behind, and sees new cards only as it starts.

#![expect(
    unsafe_code,
    reason = "descriptors that libraries have opened are known only by number"
)]

use std::{
    convert::Infallible,
    env, fs,
    os::{fd::BorrowedFd, unix::process::CommandExt},
    process::Command,
};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};

/// Runs this program again in this process, which the kubelet does not take for a crash.
pub fn reexec() -> Result<Infallible> {
    let names = fs::read_dir("/proc/self/fd")?
        .flatten()
        .map(|entry| entry.file_name());
    for number in names
        .filter_map(|name| name.to_str()?.parse().ok())
        .filter(|fd| *fd > 2)
    {
        // SAFETY: the descriptor is not used but to set this flag, which is wanted whatever it is.
        let _ = fcntl_setfd(unsafe { BorrowedFd::borrow_raw(number) }, FdFlags::CLOEXEC);
    }
    let error = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("cannot restart the agent in its own process")
}

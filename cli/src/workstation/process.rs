//! Processes, as far as `/proc` shows them to this user.

use std::{fs, iter, os::unix::fs::MetadataExt, sync::LazyLock};

use rustix::{
    io::Errno,
    process::{Pid, test_kill_process},
};
use serde::{Deserialize, Serialize};

/// Process ids can be reused while a chain of parents is read, so the chain could be endless.
const MAX_ANCESTORS: usize = 256;

static OWN_NAMESPACE: LazyLock<u64> =
    LazyLock::new(|| fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino()));

/// One process, told apart from later ones with the same id and from those of other containers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    pub pid: u32,
    /// In clock ticks since the machine started.
    start_time: u64,
    /// The inode of its PID namespace.
    namespace: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Liveness {
    /// With the user that `/proc` gives as its owner.
    Alive { uid: u32 },
    /// A zombie has ended too, although its parent has yet to wait for it.
    Ended,
    /// It is in another container, or `/proc` hides other users' processes.
    Unknown,
}

impl Process {
    pub fn with_pid(pid: u32) -> Self {
        Self {
            pid,
            start_time: Stat::of(pid).map_or(0, |stat| stat.start_time),
            namespace: *OWN_NAMESPACE,
        }
    }

    /// Whether its id means the same to this process.
    pub fn is_in_own_namespace(self) -> bool {
        self.namespace == *OWN_NAMESPACE
    }

    pub fn liveness(self) -> Liveness {
        let pid = i32::try_from(self.pid).ok().and_then(Pid::from_raw);
        let Some(pid) = pid.filter(|_| self.is_in_own_namespace()) else {
            return Liveness::Unknown;
        };
        if test_kill_process(pid) == Err(Errno::SRCH) {
            return Liveness::Ended;
        }
        let folder = fs::metadata(format!("/proc/{}", self.pid));
        match (Stat::of(self.pid), folder) {
            (Some(stat), _) if stat.has_ended || stat.start_time != self.start_time => {
                Liveness::Ended
            }
            (Some(_), Ok(folder)) => Liveness::Alive { uid: folder.uid() },
            _ => Liveness::Unknown,
        }
    }
}

/// A process, its parent, and so on.
pub fn with_ancestors(pid: u32) -> impl Iterator<Item = u32> {
    iter::successors(Some(pid), |pid| Some(Stat::of(*pid)?.parent)).take(MAX_ANCESTORS)
}

pub fn is_stopped(pid: u32) -> bool {
    Stat::of(pid).is_some_and(|stat| stat.is_stopped)
}

/// A process's program and arguments, unless they are hidden from this user.
pub fn command_line(pid: u32) -> Option<Vec<String>> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let words = text.split_terminator('\0').map(String::from);
    (!text.is_empty()).then(|| words.collect())
}

/// Some fields of `/proc/PID/stat`. See `proc_pid_stat(5)`.
struct Stat {
    has_ended: bool,
    is_stopped: bool,
    parent: u32,
    start_time: u64,
}

impl Stat {
    fn of(pid: u32) -> Option<Self> {
        let bytes = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        // The second field is the program's name, which can hold anything.
        let fields: Vec<_> = text.rsplit_once(") ")?.1.split(' ').take(20).collect();
        let field = |number: usize| fields.get(number - 3).copied();
        let (state, threads) = (field(3)?, field(20)?);
        Some(Self {
            // A process whose first thread has exited is shown as a zombie while the others run.
            has_ended: matches!(state, "Z" | "X") && matches!(threads, "0" | "1"),
            is_stopped: state == "T",
            parent: field(4)?.parse().ok()?,
            start_time: field(22)?.parse().ok()?,
        })
    }
}

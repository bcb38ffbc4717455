//! Looking for cards that have come, or come back. NVML sees those only as it starts, so a process
//! of its own does the looking.

use std::{
    env, io,
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

/// The subcommand of this binary that prints the UUID of each card that the given NVML can share.
pub const SUBCOMMAND: &str = "list-cards";
const INITIAL_BACKOFF: Duration = Duration::from_secs(2);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Rescanner {
    child: Option<Child>,
    /// When the last scan began, and the pause after it.
    last: Option<(Instant, Duration)>,
}

impl Rescanner {
    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    /// The UUIDs that the running scan has found, once it has finished. It never waits.
    pub fn take_result(&mut self) -> Option<Vec<String>> {
        self.child.as_mut()?.try_wait().ok()??;
        let output = self.child.take()?.wait_with_output().ok()?;
        let text = String::from_utf8(output.stdout).ok()?;
        Some(text.lines().map(String::from).collect())
    }

    /// Starts a scan, ever less often until [`Self::reset_backoff`].
    pub fn start_if_due(&mut self, nvml: &Path) {
        let backoff = match self.last {
            Some((began, backoff)) if began.elapsed() < backoff => return,
            Some((_, backoff)) => MAX_BACKOFF.min(2 * backoff),
            None => INITIAL_BACKOFF,
        };
        self.last = Some((Instant::now(), backoff));
        self.child = spawn(nvml).ok();
    }

    pub fn reset_backoff(&mut self) {
        self.last = None;
    }
}

fn spawn(nvml: &Path) -> io::Result<Child> {
    Command::new(env::current_exe()?)
        .arg(SUBCOMMAND)
        .arg(nvml)
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
}

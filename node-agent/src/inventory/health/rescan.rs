//! Looking for cards that have come, or come back. NVML sees those only as it starts, so a process of
//! its own does the looking.

use std::{
    env,
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

/// The subcommand of this binary that prints the UUID of each card that the given NVML can share.
pub const SUBCOMMAND: &str = "list-cards";
const FIRST_PAUSE: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Newcomers {
    looking: Option<Child>,
    /// When the last look began, and the pause after it.
    last: Option<(Instant, Duration)>,
}

impl Newcomers {
    /// Looks ever less often while a card `is_awaited`, and never waits. Gives what a look found.
    pub fn poll(&mut self, nvml: &Path, is_awaited: bool) -> Option<String> {
        if let Some(child) = &mut self.looking {
            child.try_wait().ok()??;
            return String::from_utf8(self.looking.take()?.wait_with_output().ok()?.stdout).ok();
        }
        self.last = self.last.filter(|_| is_awaited);
        if is_awaited
            && self
                .last
                .is_none_or(|(then, pause)| then.elapsed() >= pause)
        {
            let pause = self
                .last
                .map_or(FIRST_PAUSE, |(_, pause)| LONGEST_PAUSE.min(2 * pause));
            self.last = Some((Instant::now(), pause));
            let mut command = Command::new(env::current_exe().ok()?);
            command
                .arg(SUBCOMMAND)
                .arg(nvml)
                .stdout(Stdio::piped())
                .stderr(Stdio::null());
            self.looking = command.spawn().ok();
        }
        None
    }
}

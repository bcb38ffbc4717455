//! The result of one check, and how it is printed.

use std::{fmt, process::ExitCode};

use console::style;

use crate::terminal::{print, sanitize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Ok,
    /// Worth knowing, but it stops no pod.
    Note,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Check {
    pub level: Level,
    /// The part of the installation that was checked.
    pub part: &'static str,
    pub message: String,
    /// None if there is nothing to do, or if the message already says what.
    pub fix: Option<String>,
}

impl Check {
    pub fn new(level: Level, part: &'static str, message: impl Into<String>) -> Self {
        Self {
            level,
            part,
            message: message.into(),
            fix: None,
        }
    }

    pub fn ok(part: &'static str, message: impl Into<String>) -> Self {
        Self::new(Level::Ok, part, message)
    }

    pub fn note(part: &'static str, message: impl Into<String>) -> Self {
        Self::new(Level::Note, part, message)
    }

    pub fn fail(part: &'static str, message: impl Into<String>) -> Self {
        Self::new(Level::Fail, part, message)
    }

    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let level = match self.level {
            Level::Ok => style("ok  ").green(),
            Level::Note => style("note").yellow(),
            Level::Fail => style("FAIL").red().bold(),
        };
        writeln!(f, "{level}  {:<9}  {}", self.part, sanitize(&self.message))?;
        if let Some(fix) = &self.fix {
            // The fix lines up under the message.
            writeln!(f, "{:17}{}", "", sanitize(fix))?;
        }
        Ok(())
    }
}

/// Prints each result as it comes.
#[derive(Default)]
pub struct Report {
    has_failed: bool,
}

impl Report {
    pub fn add(&mut self, check: Check) {
        self.has_failed |= check.level == Level::Fail;
        // Even if nobody reads the output, the checks go on for the sake of the exit status.
        let _ = print(&check.to_string());
    }

    pub fn add_all(&mut self, checks: impl IntoIterator<Item = Check>) {
        for check in checks {
            self.add(check);
        }
    }

    pub fn exit_status(&self) -> ExitCode {
        if self.has_failed {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        }
    }
}

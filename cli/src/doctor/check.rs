//! The result of one check, and how it is printed.

use console::style;

use crate::terminal::{plain, show};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Ok,
    /// Worth knowing, but no pod is stopped by it.
    Note,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Check {
    pub level: Level,
    pub part: &'static str,
    pub found: String,
    /// Empty if what was found says it.
    pub fix: String,
}

impl Check {
    pub fn new(
        level: Level,
        part: &'static str,
        found: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self {
            level,
            part,
            found: found.into(),
            fix: fix.into(),
        }
    }

    pub fn ok(part: &'static str, found: impl Into<String>) -> Self {
        Self::new(Level::Ok, part, found, "")
    }

    pub fn note(part: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Level::Note, part, found, fix)
    }

    pub fn fail(part: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::new(Level::Fail, part, found, fix)
    }
}

/// Prints each result as it comes.
#[derive(Default)]
pub struct Report {
    pub has_failed: bool,
}

impl Report {
    pub fn add(
        &mut self,
        Check {
            level,
            part,
            found,
            fix,
        }: Check,
    ) {
        self.has_failed |= level == Level::Fail;
        let mark = match level {
            Level::Ok => style("ok  ").green(),
            Level::Note => style("note").yellow(),
            Level::Fail => style("FAIL").red().bold(),
        };
        let fix = if fix.is_empty() {
            fix
        } else {
            format!("{:17}{}\n", "", plain(&fix))
        };
        // The checks go on for the exit status, whoever reads them.
        let _ = show(&format!("{mark}  {part:<9}  {}\n{fix}", plain(&found)));
    }

    pub fn add_all(&mut self, checks: impl IntoIterator<Item = Check>) {
        for check in checks {
            self.add(check);
        }
    }
}

//! One thing that `why` has to say, and how it is printed.

use std::fmt;

use crate::terminal::sanitize;

pub const RUN_DOCTOR: &str = "If this does not clear up, run `tranche doctor`.";

/// For a pod whose use is not held by the guard.
pub const LOAD_THE_GUARD: &str = "Its program does not go through the guard that enforces the limit, \
    as happens on musl (Alpine). Set LD_PRELOAD=/.tranche/lib/libtranche_guard.so in the container, \
    or use a glibc image.";

/// What a finding is about. A workload's pods count as alike if their findings have the same topics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topic {
    ContainerExited,
    ContainerNotStarted,
    Evicted,
    Failed,
    FailedCard,
    Healthy,
    LimitHit,
    LimitNotEnforced,
    NodeProblem,
    NoShare,
    /// It is about a workload, or about a pod that no longer exists.
    Other,
    Parking,
    Pending,
    Resizing,
    Shortfall,
    Shrinking,
    UnusedShare,
}

/// It is printed as a paragraph:
///
/// ```text
/// The summary.
///   A detail.
///   - A fix.
/// ```
pub struct Finding {
    pub topic: Topic,
    /// A whole sentence, which names the pod or the workload.
    summary: String,
    details: Vec<String>,
    /// Smaller sizes for one pod. They are printed as its first fixes.
    suggested_sizes: Vec<String>,
    fixes: Vec<String>,
}

impl Finding {
    pub fn new(topic: Topic, summary: impl Into<String>) -> Self {
        Self {
            topic,
            summary: summary.into(),
            details: Vec::new(),
            suggested_sizes: Vec::new(),
            fixes: Vec::new(),
        }
    }

    pub fn detail(mut self, detail: impl Into<String>) -> Self {
        self.details.push(detail.into());
        self
    }

    /// Adds another program's message after a label, unchanged. An empty one is left out.
    pub fn quote(self, label: &str, message: &str) -> Self {
        match message.trim() {
            "" => self,
            message => self.detail(format!("{label}: {message}")),
        }
    }

    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fixes.push(fix.into());
        self
    }

    pub fn suggest_size(mut self, suggestion: String) -> Self {
        self.suggested_sizes.push(suggestion);
        self
    }

    /// For one of a workload's pods, whose size depends on the others too.
    pub fn without_suggested_sizes(mut self) -> Self {
        self.suggested_sizes.clear();
        self
    }

    pub fn fixes(mut self, fixes: impl IntoIterator<Item = String>) -> Self {
        self.fixes.extend(fixes);
        self
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", sanitize(&self.summary))?;
        for detail in &self.details {
            writeln!(f, "  {}", sanitize(detail))?;
        }
        for fix in self.suggested_sizes.iter().chain(&self.fixes) {
            writeln!(f, "  - {}", sanitize(fix))?;
        }
        Ok(())
    }
}

/// The findings, with an empty line between each two.
pub fn render(findings: &[Finding]) -> String {
    let paragraphs: Vec<_> = findings.iter().map(Finding::to_string).collect();
    paragraphs.join("\n")
}

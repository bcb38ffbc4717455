//! One pod or template while it is being translated.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tranche_api::request::Problems;
use tranche_core::Share;

pub struct Translation<'a> {
    pub pod: &'a mut Value,
    /// The pod's annotations as they were before the translation began.
    pub original_annotations: BTreeMap<String, String>,
    warnings: Vec<String>,
    problems: Vec<String>,
}

impl<'a> Translation<'a> {
    pub fn new(pod: &'a mut Value) -> Self {
        let annotations = BTreeMap::deserialize(&pod["metadata"]["annotations"]);
        Self {
            pod,
            original_annotations: annotations.unwrap_or_default(),
            warnings: Vec::new(),
            problems: Vec::new(),
        }
    }

    /// Sets one of Tranche's annotations to what the other project's key `source` says. A value
    /// that the pod already has is kept.
    pub fn annotate(&mut self, key: &str, value: &str, source: &str) {
        let annotation = &mut self.pod["metadata"]["annotations"][key];
        let Some(existing) = annotation.as_str() else {
            *annotation = value.into();
            return;
        };
        let is_same_size = existing
            .parse::<Share>()
            .is_ok_and(|size| value.parse() == Ok(size));
        if existing != value && !is_same_size {
            self.ignore(source, &format!("{key} is also set, and takes precedence"));
        }
    }

    /// Warns that something in the manifest has no effect.
    pub fn ignore(&mut self, what: &str, reason: &str) {
        self.warnings.push(format!("{what} is ignored: {reason}"));
    }

    /// Notes a problem for which the pod will be refused.
    pub fn refuse(&mut self, problem: impl Into<String>) {
        self.problems.push(problem.into());
    }

    /// The warnings, or the problems if there are any.
    pub fn finish(self) -> Result<Vec<String>, Problems> {
        if self.problems.is_empty() {
            Ok(self.warnings)
        } else {
            Err(Problems(self.problems))
        }
    }
}

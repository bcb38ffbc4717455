//! The error for an object that a user has written wrongly.

/// Everything that is wrong with a pod or a quota. Each message says what to write instead.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Problems(pub Vec<String>);

impl Problems {
    /// A single problem.
    pub fn one(problem: impl ToString) -> Self {
        Self(vec![problem.to_string()])
    }
}

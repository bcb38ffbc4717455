//! Why the node is not ready, as its `GpuNode` says it.

use tranche_api::reasons::ReadyReason;

/// Why no pod can be placed here.
#[derive(Clone, Debug, PartialEq)]
pub struct NotReady {
    pub reason: ReadyReason,
    pub message: String,
}

impl NotReady {
    pub fn new(reason: ReadyReason, message: impl Into<String>) -> Self {
        Self {
            reason,
            message: message.into(),
        }
    }

    /// For `map_err`. The message is the error and its causes.
    pub fn because<E: Into<anyhow::Error>>(reason: ReadyReason) -> impl FnOnce(E) -> Self {
        move |error| Self::new(reason, format!("{:#}", error.into()))
    }
}

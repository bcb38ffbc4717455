//! What a handler is given besides the object, and what it gives back.

use std::sync::Arc;

use tranche_api::{Rules, request::Problems};
use tranche_core::Bytes;

use super::{cards::CardSummary, settings::Settings};

/// The warnings with which an object is admitted, or the problems for which it is refused.
pub type Outcome = Result<Vec<String>, Problems>;

/// The state of the cluster, as one request sees it.
pub struct Context {
    /// `None` while the cluster has no shared cards.
    pub cards: Option<Arc<CardSummary>>,
    /// The valid quotas of the object's namespace.
    pub quotas: Vec<Quota>,
    pub settings: Arc<Settings>,
}

/// A parsed `GpuMemoryQuota`.
pub struct Quota {
    pub name: String,
    pub rules: Rules,
}

impl Context {
    /// The capacity of the smallest card, or zero if there are none. A pod has no card yet when it
    /// is admitted, so a share such as `25%` is converted to slices as a fraction of this.
    pub fn smallest_card(&self) -> Bytes {
        self.cards
            .as_ref()
            .map_or(Bytes::ZERO, |cards| cards.smallest)
    }
}

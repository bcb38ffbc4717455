//! What a handler is given besides the object, and what it gives back.

use std::sync::Arc;

use tranche_api::request::Problems;
use tranche_core::Bytes;

use super::{
    cards::CardSummary,
    directory::{Directory, Quota},
    settings::Settings,
};

/// The warnings with which an object is admitted, or the problems for which it is refused.
pub type Outcome = Result<Vec<String>, Problems>;

/// The state of the cluster, as one request sees it.
pub struct Context {
    /// `None` while the cluster has no shared cards.
    pub cards: Option<Arc<CardSummary>>,
    /// The valid quotas that cover the object's namespace.
    pub quotas: Vec<Quota>,
    /// All namespaces and quotas, if the object is a quota. Otherwise it is empty.
    pub directory: Directory,
    pub settings: Arc<Settings>,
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

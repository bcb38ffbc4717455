//! One namespace: its labels, its quotas, and what its pods have booked.

use tranche_core::Bytes;

use super::quota::Quota;
use crate::types::{labels::Labels, object::ObjectKey};

#[derive(Default)]
pub struct NamespaceInfo {
    /// The UID and the labels of the `Namespace`, once the watch has shown it.
    pub object: Option<(String, Labels)>,
    /// In order of name.
    pub own_quotas: Vec<Quota>,
    pub default_quota: Option<Quota>,
    /// The cluster quotas that select it, in order of name.
    pub cluster_quotas: Vec<ObjectKey>,
    /// How many of its pods have a booking or a nomination.
    pub bookings: usize,
    /// What is booked by its pods that stay.
    pub staying: Bytes,
}

impl NamespaceInfo {
    pub fn labels(&self) -> Option<&Labels> {
        self.object.as_ref().map(|(_, labels)| labels)
    }

    /// The quotas that count no other namespace.
    pub fn local_quotas(&self) -> impl Iterator<Item = &Quota> {
        self.own_quotas.iter().chain(&self.default_quota)
    }

    /// Whether nothing is left of it.
    pub(super) fn is_vacant(&self) -> bool {
        self.object.is_none() && self.own_quotas.is_empty() && self.bookings == 0
    }
}

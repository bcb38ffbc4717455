//! A `GpuMemoryQuota`, with its spec and status parsed.

use kube::ResourceExt;
use tranche_api::{GpuMemoryQuota, Rules};
use tranche_core::{Bytes, Share};

/// An amount is None where the quota's status does not have it.
pub struct QuotaInfo<'a> {
    pub quota: &'a GpuMemoryQuota,
    pub rules: Rules,
    pub limit: Option<Bytes>,
    pub guaranteed: Option<Bytes>,
    pub booked: Option<Bytes>,
    pub used: Option<Bytes>,
}

impl<'a> QuotaInfo<'a> {
    pub fn of(quota: &'a GpuMemoryQuota) -> Self {
        let status = quota.status.clone().unwrap_or_default();
        Self {
            quota,
            rules: Rules::read(&quota.spec).unwrap_or_else(|_| Rules::closed()),
            limit: status.limit.as_deref().and_then(parse_amount),
            guaranteed: parse_amount(&status.guaranteed),
            booked: parse_amount(&status.booked),
            used: parse_amount(&status.used),
        }
    }

    pub fn name(&self) -> String {
        self.quota.name_any()
    }

    /// What can still be booked, if the quota has a limit.
    pub fn headroom(&self) -> Option<Bytes> {
        Some(self.limit? - self.booked?)
    }

    /// Whether the quota applies on every card, and not only on those of some nodes or models.
    pub fn covers_all_cards(&self) -> bool {
        self.rules.gpus.selects_all()
    }

    /// Why the cards cannot provide the quota's guarantee, if they cannot.
    pub fn guarantee_problem(&self) -> Option<&'a str> {
        let conditions = &self.quota.status.as_ref()?.conditions;
        let backed = conditions
            .iter()
            .find(|condition| condition.type_ == GpuMemoryQuota::GUARANTEE_BACKED)?;
        (backed.status == "False").then_some(&*backed.message)
    }
}

/// Parses an amount that Tranche wrote. A bare number is bytes here, and not a fraction.
pub fn parse_amount(text: &str) -> Option<Bytes> {
    if let Ok(bytes) = text.parse() {
        return Some(Bytes(bytes));
    }
    match Share::parse_bound(text).ok()? {
        Share::Amount(bytes) => Some(bytes),
        Share::Fraction(_) => None,
    }
}

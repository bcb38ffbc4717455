//! The metrics that depend on which replica leads.

use prometheus_client::metrics::gauge::ConstGauge;
use tranche_runtime::metrics::Page;

use super::context::{CurrentLeader, now};

/// Only the leader reports on bookings, waiting pods and quotas.
pub fn register_metrics(leader: &CurrentLeader, page: &mut Page) {
    let session = leader.borrow().clone();
    page.registry().register(
        "leader",
        "Whether this replica places pods",
        ConstGauge::new(i64::from(session.is_some())),
    );
    if let Some(ctx) = session {
        ctx.scheduler.lock().figures(page, now());
    }
}

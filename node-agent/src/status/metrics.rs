//! The agent's metrics. Each series has the label `node`.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use tranche_api::{GpuNodeStatus, PodUse};
use tranche_runtime::metrics::{Counts, Page};

use crate::audit::{Sample, Verdict};

/// What the audit last found.
pub struct Audited {
    pub at: Instant,
    pub sample: Sample,
    pub pods: Vec<PodUse>,
    pub verdicts: Vec<Verdict>,
}

#[derive(Clone, Default)]
pub struct Metrics {
    pub audited: Arc<Mutex<Option<Audited>>>,
    pub xids: Counts,
    pub evictions: Counts,
}

impl Metrics {
    pub fn fill(&self, page: &mut Page, node: &str, status: &GpuNodeStatus) {
        page.counts("card_xid_errors", "XID errors, fatal or not", &self.xids);
        page.counts(
            "audit_evictions",
            "Pods that were deleted for staying over their booking, or on booked memory with no share",
            &self.evictions,
        );
        let (node, audited) = (("node", node), self.audited.lock());
        if let Some(ready) = status.conditions.first() {
            page.gauge(
                "node_ready",
                "Whether pods can be placed on the node",
                &[node, ("reason", &ready.reason)],
                ready.status == "True",
            );
        }
        for card in &status.withheld {
            page.gauge(
                "card_withheld",
                "A card on which no pod is placed",
                &[node, ("card", &card.uuid), ("reason", &card.reason)],
                1,
            );
        }
        for card in &status.cards {
            let labels = [node, ("card", &card.uuid), ("model", &card.model)];
            let mut gauge = |name, help, value: u64| page.gauge(name, help, &labels, value);
            gauge(
                "card_capacity_bytes",
                "What pods can book of a card",
                card.capacity_bytes,
            );
            gauge(
                "card_unbooked_use_bytes",
                "What is in use outside any booking",
                card.unbooked_use_bytes,
            );
            if let Some(Audited { sample, .. }) = &*audited
                && let Some(used) = sample.used.get(&card.uuid)
            {
                gauge(
                    "card_booked_bytes",
                    "What the pods that have started have booked",
                    sample.booked(&card.uuid).0,
                );
                gauge("card_used_bytes", "What is in use in all", used.0);
            }
        }
        audited.iter().for_each(|audited| audited.fill(page, node));
    }
}

impl Audited {
    fn fill(&self, page: &mut Page, node: (&'static str, &str)) {
        page.gauge(
            "audit_age_seconds",
            "The time since the audit last looked",
            &[node],
            self.at.elapsed().as_secs(),
        );
        for pod in &self.pods {
            for grant in &pod.grants {
                let pool = grant.pool.to_string();
                let labels = [
                    node,
                    ("namespace", &pod.namespace),
                    ("pod", &pod.name),
                    ("pool", &pool),
                    ("card", &grant.uuid),
                ];
                page.gauge(
                    "pool_limit_bytes",
                    "A pool's limit on a card",
                    &labels,
                    grant.limit_bytes,
                );
                page.gauge(
                    "pool_used_bytes",
                    "What it holds",
                    &labels,
                    grant.used_bytes,
                );
                page.gauge(
                    "pool_peak_bytes",
                    "The most that it has held",
                    &labels,
                    grant.peak_bytes,
                );
                page.counter(
                    "pool_refusals",
                    "Requests that were refused for its limit",
                    &labels,
                    grant.refusals,
                );
            }
        }
        for pod in self.sample.pods.values().filter(|pod| pod.is_live) {
            for (card, figures) in &pod.cards {
                let labels = [
                    node,
                    ("namespace", &pod.namespace),
                    ("pod", &pod.name),
                    ("card", card),
                ];
                let help =
                    "What a pod holds by the driver's word beyond what its guard has counted";
                page.gauge(
                    "audit_drift_bytes",
                    help,
                    &labels,
                    (figures.held - figures.counted).0,
                );
            }
        }
        for Verdict { pod, finding, .. } in &self.verdicts {
            let labels = [
                node,
                ("namespace", &pod.namespace),
                ("pod", &pod.name),
                ("reason", finding.reason()),
            ];
            page.gauge(
                "pod_limit_in_force",
                "Whether a pod's limit is in force",
                &labels,
                finding.is_in_force(),
            );
        }
    }
}

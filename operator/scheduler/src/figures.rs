//! The books as metrics.

use tranche_runtime::metrics::Page;

use super::{Books, Time};

impl Books {
    /// Puts the quotas and the queue on a page of metrics.
    pub fn figures(&self, page: &mut Page, now: Time) {
        page.gauge(
            "bookings",
            "Pods for which GPU memory is booked or held",
            &[],
            self.slots.len(),
        );
        let refused = self.waiting.refused();
        page.gauge(
            "waiting_pods",
            "Pods with a share that wait to be placed",
            &[],
            refused.count(),
        );
        let longest = self.waiting.earliest().map_or(0, |since| now - since);
        page.gauge(
            "longest_wait_seconds",
            "The longest that one of them has waited for GPU memory",
            &[],
            longest,
        );

        let waiting = self.waiting_by_quota();
        for quota in self.quotas.all() {
            let labels = [
                ("namespace", &*quota.id.namespace),
                ("quota", &*quota.id.name),
            ];
            let mut gauge = |name, help, value: u64| page.gauge(name, help, &labels, value);
            if quota.rules.limit.is_some() {
                gauge(
                    "quota_limit_bytes",
                    "The quota's limit",
                    quota.limit(&self.fleet).0,
                );
            }
            gauge(
                "quota_guaranteed_bytes",
                "Its guarantee",
                quota.guarantee(&self.fleet).0,
            );
            gauge(
                "quota_booked_bytes",
                "The sum of its pods' shares",
                quota.tally.booked.0,
            );
            gauge("quota_used_bytes", "What its pods hold", quota.tally.used.0);
            let waiting = waiting.get(&quota.id).copied().unwrap_or(0);
            page.gauge(
                "quota_waiting_pods",
                "Its pods that wait to be placed",
                &labels,
                waiting,
            );
        }
    }
}

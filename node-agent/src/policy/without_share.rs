//! Pods that use a shared card with no share. Where NVIDIA's runtime is the default, any CUDA image
//! gets every card.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use tranche_api::{PodWithoutShare, names::GPU_MEMORY};
use tranche_core::Bytes;

use super::limit_status::{EVICT_AFTER, Finding, LimitStatus};
use crate::monitor::{GRANULARITY, PodInfo, Sample, SharedCard};

/// A program that only looks at a card is gone by then.
const REPORT_AFTER: Duration = Duration::from_secs(3);

/// Since when a pod has held some of a card in every sample.
#[derive(Clone, Copy)]
struct Since {
    holding: Instant,
    on_booked_memory: Option<Instant>,
}

/// What one pod holds of one card.
struct Holding<'a> {
    uid: &'a str,
    info: &'a PodInfo,
    card: &'a str,
    bytes: Bytes,
    on_booked_memory: bool,
}

#[derive(Default)]
pub struct WithoutShare {
    /// By the pod's UID and the card's.
    since: HashMap<(String, String), Since>,
}

impl WithoutShare {
    /// Returns the `GpuNode`'s entry for each pod and card, and the worst status of each pod.
    pub fn evaluate(
        &mut self,
        sample: &Sample,
        now: Instant,
    ) -> (Vec<PodWithoutShare>, Vec<LimitStatus>) {
        let previous = std::mem::take(&mut self.since);
        let mut entries = Vec::new();
        let mut statuses = BTreeMap::<&str, LimitStatus>::new();
        for (uuid, card) in &sample.shared {
            for holding in holdings(uuid, card, sample.booked(uuid)) {
                let key = (holding.uid.to_owned(), uuid.clone());
                let since = Since::after(previous.get(&key), &holding, now);
                self.since.insert(key, since);
                if now - since.holding < REPORT_AFTER {
                    continue;
                }
                entries.push(holding.entry());
                let status = holding.status(since, now);
                let worst = statuses.get(holding.uid);
                if worst.is_none_or(|worst| severity(worst) < severity(&status)) {
                    statuses.insert(holding.uid, status);
                }
            }
        }
        entries.sort_by(|a, b| (&a.uid, &a.uuid).cmp(&(&b.uid, &b.uuid)));
        (entries, statuses.into_values().collect())
    }
}

impl Since {
    fn after(previous: Option<&Self>, holding: &Holding, now: Instant) -> Self {
        let on_booked_memory = previous.and_then(|since| since.on_booked_memory);
        Self {
            holding: previous.map_or(now, |since| since.holding),
            on_booked_memory: holding
                .on_booked_memory
                .then(|| on_booked_memory.unwrap_or(now)),
        }
    }
}

fn severity(status: &LimitStatus) -> (bool, bool) {
    (
        status.is_eviction_due,
        status.finding == Finding::OnBookedMemory,
    )
}

/// Unbooked memory goes first to what cannot be evicted and then to the smallest pods, so that the
/// fewest have to go. A pod that is over its own booking is judged for that, and takes none here.
fn holdings<'a>(uuid: &'a str, card: &'a SharedCard, booked: Bytes) -> Vec<Holding<'a>> {
    let mut pods: Vec<_> = card
        .without_share
        .iter()
        .filter(|(_, pod)| pod.held >= GRANULARITY)
        .collect();
    pods.sort_by_key(|(_, pod)| (pod.info.exemption.is_none(), pod.held));
    let mut unbooked = card.usable - booked - card.outside;
    let mut holdings = Vec::new();
    for (uid, pod) in pods {
        holdings.push(Holding {
            uid,
            info: &pod.info,
            card: uuid,
            bytes: pod.held,
            on_booked_memory: booked > Bytes::ZERO && pod.held > unbooked + GRANULARITY,
        });
        unbooked -= pod.held;
    }
    holdings
}

impl Holding<'_> {
    fn entry(&self) -> PodWithoutShare {
        let id = self.info.id.clone();
        PodWithoutShare {
            namespace: id.namespace,
            name: id.name,
            uid: id.uid,
            uuid: self.card.into(),
            used_bytes: self.bytes.0.next_multiple_of(GRANULARITY.0),
            on_booked_memory: self.on_booked_memory,
            exemption: self.info.exemption.map(Into::into),
        }
    }

    fn status(&self, since: Since, now: Instant) -> LimitStatus {
        let mut message = format!(
            "the pod has no share, and holds {} MiB of {}",
            self.bytes.whole_mib(),
            self.card
        );
        let mut finding = Finding::WithoutShare;
        if self.on_booked_memory {
            finding = Finding::OnBookedMemory;
            message += ", some of which other pods have booked";
            if let Some(why) = self.info.exemption {
                message += &format!("; it is not evicted, because {why}");
            }
        }
        message += &format!(". Give it a share with the annotation {GPU_MEMORY}");
        let has_stayed = since
            .on_booked_memory
            .is_some_and(|since| now - since >= EVICT_AFTER);
        LimitStatus {
            pod: self.info.id.clone(),
            finding,
            message,
            is_eviction_due: has_stayed && self.info.exemption.is_none(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::monitor::{PodMemory, PodSample, UnbookedPod, describe};

    /// A card of 80 GiB. Sizes are in GiB, and a pod called `daemon` is exempt.
    fn sample(booked: u64, outside: u64, pods: &[(&str, u64)]) -> Sample {
        let memory = PodMemory {
            booked: Bytes::gib(booked),
            ..PodMemory::default()
        };
        let cards = [("card".into(), memory)].into();
        let sharer = PodSample {
            is_live: true,
            cards,
            ..PodSample::default()
        };
        let pods = pods.iter().map(|(name, gib)| {
            let plain = describe(json!({"name": name, "uid": name}), json!({}), &[]);
            let exemption = (*name == "daemon").then_some("it is exempt");
            let pod = UnbookedPod {
                info: PodInfo { exemption, ..plain },
                held: Bytes::gib(*gib),
            };
            ((*name).into(), pod)
        });
        let card = SharedCard {
            usable: Bytes::gib(80),
            outside: Bytes::gib(outside),
            without_share: pods.collect(),
        };
        Sample {
            pods: [("sharer".into(), sharer)].into(),
            shared: [("card".into(), card)].into(),
            ..Sample::default()
        }
    }

    /// The pods that are named, and those to evict, after samples that are a second apart.
    fn after<'a>(samples: impl IntoIterator<Item = &'a Sample>) -> (String, String) {
        let mut evaluator = WithoutShare::default();
        let start = Instant::now();
        let mut last = Default::default();
        for (sample, second) in samples.into_iter().zip(0..) {
            last = evaluator.evaluate(sample, start + Duration::from_secs(second));
        }
        let (listed, statuses) = last;
        let named: Vec<_> = listed.into_iter().map(|pod| pod.name).collect();
        let evicted = statuses.into_iter().filter(|status| status.is_eviction_due);
        (
            named.join(" "),
            evicted
                .map(|status| status.pod.name)
                .collect::<Vec<_>>()
                .join(" "),
        )
    }

    #[test]
    fn a_pod_is_named_and_then_evicted_after_ten_seconds_on_booked_memory() {
        let beside = sample(40, 0, &[("a", 40)]);
        let on = sample(41, 0, &[("a", 40)]);
        assert_eq!(after([&on; 3]), (String::new(), String::new()));
        assert_eq!(after([&on; 10]), ("a".into(), String::new()));
        assert_eq!(after([&on; 11]), ("a".into(), "a".into()));
        assert_eq!(after([&beside; 99]), ("a".into(), String::new()));
        assert_eq!(
            after([[&on; 9].as_slice(), &[&beside], &[&on; 9]].concat()).1,
            ""
        );
    }

    #[test]
    fn the_fewest_pods_are_evicted_and_never_an_exempt_one() {
        for (sample, expected) in [
            (sample(0, 20, &[("a", 70)]), ""),
            (sample(40, 0, &[("a", 30), ("b", 5), ("c", 20)]), "a"),
            (sample(40, 0, &[("daemon", 60)]), ""),
            (sample(40, 0, &[("a", 10), ("daemon", 35)]), "a"),
            (sample(40, 35, &[("a", 10)]), "a"),
        ] {
            assert_eq!(after([&sample; 11]).1, expected, "{sample:?}");
        }
    }
}

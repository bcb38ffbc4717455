//! Pods that use a shared card with no share. Where NVIDIA's runtime is the default, any CUDA image
//! gets every card.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use tranche_api::{PodWithoutShare, names::GPU_MEMORY};
use tranche_core::Bytes;

use super::{
    judge::{EVICT_AFTER, GRAIN, is_recent},
    pace::Doubt,
    profiles::Profile,
    sample::{Sample, SharedCard},
    verdict::{Finding, Verdict},
};

/// A program that only looks at a card is gone by then.
const NAME_AFTER: Duration = Duration::from_secs(3);

struct Since {
    holding: Instant,
    on_booked_memory: Option<Instant>,
}

/// What one pod holds of one card.
struct Holding<'a> {
    uid: &'a str,
    profile: &'a Profile,
    bytes: Bytes,
    on_booked_memory: bool,
}

#[derive(Default)]
pub struct WithoutShare {
    /// By the pod's UID and the card.
    since: HashMap<(String, String), Since>,
}

impl WithoutShare {
    /// Gives an entry for each pod and card, and a verdict for each pod.
    pub fn judge(&mut self, sample: &Sample, now: Instant) -> (Vec<PodWithoutShare>, Vec<Verdict>) {
        let before = std::mem::take(&mut self.since);
        let (mut listed, mut verdicts) = (Vec::new(), BTreeMap::<&str, Verdict>::new());
        for (uuid, card) in &sample.shared {
            for holding in holdings(card, sample.booked(uuid)) {
                let key = (holding.uid.to_owned(), uuid.clone());
                let earlier = before.get(&key);
                let since = Since {
                    holding: earlier.map_or(now, |since| since.holding),
                    on_booked_memory: holding.on_booked_memory.then(|| {
                        earlier
                            .and_then(|since| since.on_booked_memory)
                            .unwrap_or(now)
                    }),
                };
                if now - since.holding >= NAME_AFTER {
                    listed.push(holding.entry(uuid));
                    let is_due = since
                        .on_booked_memory
                        .is_some_and(|then| now - then >= EVICT_AFTER);
                    let new = holding.verdict(uuid, is_due);
                    let gravity = |verdict: &Verdict| {
                        (verdict.evict, verdict.finding == Finding::OnBookedMemory)
                    };
                    if verdicts
                        .get(holding.uid)
                        .is_none_or(|old| gravity(old) < gravity(&new))
                    {
                        verdicts.insert(holding.uid, new);
                    }
                }
                self.since.insert(key, since);
            }
        }
        listed.sort_by(|a, b| (&a.uid, &a.uuid).cmp(&(&b.uid, &b.uuid)));
        (listed, verdicts.into_values().collect())
    }

    /// What the samples so far leave open.
    pub fn doubt(&self) -> Doubt {
        let doubt = |since: &Since| {
            if is_recent(since.on_booked_memory, EVICT_AFTER) {
                Doubt::Grave
            } else if is_recent(Some(since.holding), NAME_AFTER) {
                Doubt::Some
            } else {
                Doubt::None
            }
        };
        self.since.values().map(doubt).max().unwrap_or(Doubt::None)
    }
}

/// Unbooked memory goes first to what cannot be evicted and then to the smallest pods, so that the
/// fewest have to go. A pod that is over its own booking is judged for that, and takes none here.
fn holdings(card: &SharedCard, booked: Bytes) -> Vec<Holding<'_>> {
    let mut pods: Vec<_> = card
        .without_share
        .iter()
        .filter(|(_, (_, held))| *held >= GRAIN)
        .collect();
    pods.sort_by_key(|(_, (profile, held))| (profile.exemption.is_none(), *held));
    let mut unbooked = card.usable - booked - card.outside;
    let mut holdings = Vec::new();
    for (uid, (profile, bytes)) in pods {
        let on_booked_memory = booked > Bytes::ZERO && *bytes > unbooked + GRAIN;
        unbooked -= *bytes;
        holdings.push(Holding {
            uid,
            profile,
            bytes: *bytes,
            on_booked_memory,
        });
    }
    holdings
}

impl Holding<'_> {
    fn entry(&self, card: &str) -> PodWithoutShare {
        let id = self.profile.id.clone();
        PodWithoutShare {
            namespace: id.namespace,
            name: id.name,
            uid: id.uid,
            uuid: card.into(),
            used_bytes: self.bytes.0.next_multiple_of(GRAIN.0),
            on_booked_memory: self.on_booked_memory,
            exemption: self.profile.exemption.map(Into::into),
        }
    }

    fn verdict(&self, card: &str, is_due: bool) -> Verdict {
        let (finding, harm) = match (self.on_booked_memory, self.profile.exemption) {
            (false, _) => (Finding::WithoutShare, String::new()),
            (true, None) => (
                Finding::OnBookedMemory,
                ", some of which others have booked".into(),
            ),
            (true, Some(why)) => (
                Finding::OnBookedMemory,
                format!(", some of which others have booked; it is not evicted, as {why}"),
            ),
        };
        let message = format!(
            "it has no share, and holds {} MiB of {card}{harm}. Give it a share with the annotation \
             {GPU_MEMORY}",
            self.bytes.whole_mib()
        );
        let evict = is_due && self.profile.exemption.is_none();
        Verdict {
            pod: self.profile.id.clone(),
            finding,
            message,
            evict,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{
        super::{
            pod_sample::{Figures, PodSample},
            profiles::tests::profile,
        },
        *,
    };

    /// A card of 80 GiB. Sizes are in GiB, and a pod called `daemon` is exempt.
    fn sample(booked: u64, outside: u64, pods: &[(&str, u64)]) -> Sample {
        let figures = Figures {
            booked: Bytes::gib(booked),
            ..Figures::default()
        };
        let cards = [("card".into(), figures)].into();
        let sharer = PodSample {
            is_live: true,
            cards,
            ..PodSample::default()
        };
        let pods = pods.iter().map(|(name, gib)| {
            let plain = profile(json!({"name": name, "uid": name}), json!({}), &[]);
            let exemption = (*name == "daemon").then_some("it is exempt");
            (
                (*name).into(),
                (Profile { exemption, ..plain }, Bytes::gib(*gib)),
            )
        });
        let (usable, outside) = (Bytes::gib(80), Bytes::gib(outside));
        let card = SharedCard {
            usable,
            outside,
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
        let (mut judge, start) = (WithoutShare::default(), Instant::now());
        let mut last = Default::default();
        for (sample, second) in samples.into_iter().zip(0..) {
            last = judge.judge(sample, start + Duration::from_secs(second));
        }
        let (listed, verdicts) = last;
        let named: Vec<_> = listed.into_iter().map(|pod| pod.name).collect();
        let evicted = verdicts.into_iter().filter(|verdict| verdict.evict);
        (
            named.join(" "),
            evicted
                .map(|verdict| verdict.pod.name)
                .collect::<Vec<_>>()
                .join(" "),
        )
    }

    #[test]
    fn a_pod_is_named_and_then_evicted_after_ten_seconds_on_booked_memory() {
        let (beside, on) = (sample(40, 0, &[("a", 40)]), sample(41, 0, &[("a", 40)]));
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

//! Why a pod cannot be placed.
//!
//! The operator writes the reason, kube-scheduler copies it into the pod's `PodScheduled` condition,
//! and `tranche why` reads it back. The text is a token followed by a sentence, such as
//! `QuotaExceeded: the pod needs ...`. Only this file knows the wording.
//!
//! kube-scheduler joins the reasons of all nodes into one message:
//!
//! ```text
//! 0/3 nodes are available: 1 Insufficient cpu, 2 node(s) refused: REASON. preemption: ...
//! ```
//!
//! So no sentence here may contain a full stop and a space, or a comma and a space before a digit.

use std::fmt;

use crate::{
    bytes::Bytes,
    compute::{Compute, ComputeAllowance},
    elastic::Oversubscription,
    fit::{self, PoolRequest},
    quota_name::QuotaName,
    share::Share,
};

/// What the extender puts before a reason. kube-scheduler puts the number of nodes before that.
pub const NODES_REFUSED: &str = "node(s) refused: ";

const SELECTOR_NOTE: &str = "; only cards that match its gpu-model and gpu-uuids annotations count";
const LIMIT_NOTE: &str = " for its limit";
const NOMINATION_NOTE: &str = "; memory is being reserved for it as other pods finish";

/// Why a pod must wait, and whether anything is being done about it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Diagnosis {
    /// What stands in its way.
    pub reason: Unschedulable,
    /// Whether later pods must leave room for it, because they have kept it waiting.
    pub is_nominated: bool,
}

/// What stands in a pod's way. A variant's name is its token.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each variant describes its fields")]
pub enum Unschedulable {
    /// A quota has less left than the pod would book over all of its cards.
    QuotaExceeded { needed: Bytes, quota: QuotaBalance },
    /// The pod would book more than a quota's `perPod.max`.
    PodMaximumExceeded {
        needed: Bytes,
        quota: QuotaName,
        max: Share,
    },
    /// An elastic pod's limit is above the `max` that a quota's `limit` or `perPod.max` comes to.
    LimitAboveQuota {
        needed: Bytes,
        quota: QuotaName,
        max: Share,
    },
    /// An elastic pod's limit is more than is `left` of a quota's `elasticLimit`, which is `total`.
    ElasticQuotaExceeded {
        needed: Bytes,
        quota: QuotaName,
        left: Bytes,
        total: Bytes,
    },
    /// The pod is elastic, and no node with room for it has an agent that serves such pods.
    NoElasticNode { demand: Demand },
    /// On each card with room, the limits would add up to more than the administrator allows.
    CardsOversubscribed {
        demand: Demand,
        most: Oversubscription,
    },
    /// A card of `node` has room, but the node has too little host memory left for the pod's copy.
    InsufficientHostMemory {
        needed: Bytes,
        free: Bytes,
        node: String,
    },
    /// The pod's compute weight is above a quota's `compute.maxWeight`.
    ComputeWeightExceeded {
        weight: u8,
        quota: QuotaName,
        max: u8,
    },
    /// The pod is in the latency class, which a quota does not allow.
    LatencyNotAllowed { quota: QuotaName },
    /// The pod has a compute annotation, and no node with room for it can divide its cards' time.
    NoComputeNode { demand: Demand },
    /// No card has enough free. The one that comes closest is on `node`, and has this `capacity`.
    InsufficientGpuMemory {
        demand: Demand,
        most_free: Bytes,
        capacity: Bytes,
        node: String,
    },
    /// A node's cards have room, but the kubelet counts too few free slices there.
    InsufficientSlices {
        needed: u64,
        free: u64,
        node: String,
    },
    /// One of the pod's pools is larger than the `largest` card that it accepts.
    CardsTooSmall { demand: Demand, largest: Bytes },
    /// No node that the pod can run on has a card in service.
    NoCardsAvailable { demand: Demand },
    /// There are cards, but none has a model or UUID that the pod accepts.
    NoMatchingCards { demand: Demand },
    /// The pod asks for more cards than the `most` that one node has.
    TooFewCards { demand: Demand, most: usize },
    /// Each card with room has a pod that this one must be apart from.
    AntiAffinity { demand: Demand },
    /// Room is reserved on `node`, and the pods that have it now have yet to leave.
    WaitingForEvictions { demand: Demand, node: String },
    /// There is room, but it goes first to the waiting pods of other teams.
    WaitingForOtherTeams { demand: Demand },
    /// The pod's annotations take so many bytes that its placement cannot be added to them.
    AnnotationsTooLarge { taken: usize, most: usize },
    /// An earlier attempt to bind the pod has not ended.
    AlreadyBinding,
}

/// What a pod asks for, as a message repeats it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Demand {
    /// What each pool needs to be free: its share, or if the pod is elastic, its limit.
    pub sizes: Vec<Share>,
    /// Whether the pod is elastic.
    pub is_elastic: bool,
    /// How many cards each pool is on.
    pub cards: usize,
    /// Whether the pod accepts only some models or UUIDs.
    pub has_selector: bool,
}

/// How much of a quota's limit is taken.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuotaBalance {
    /// The quota's name.
    pub name: QuotaName,
    /// Its limit.
    pub limit: Bytes,
    /// What its placed pods have booked.
    pub booked: Bytes,
    /// What is reserved for its waiting pods.
    pub reserved: Bytes,
}

impl Diagnosis {
    /// The text without its token, for use within another sentence.
    pub fn sentence(&self) -> String {
        let note = if self.is_nominated {
            NOMINATION_NOTE
        } else {
            ""
        };
        format!("{}{note}", self.reason.sentence())
    }

    /// Our reason within the message of a pod's `PodScheduled` condition, without kube-scheduler's
    /// text around it. There is none if kube-scheduler's own filters left no node.
    pub fn text_in(message: &str) -> Option<&str> {
        let (_, rest) = message.split_once(NODES_REFUSED)?;
        let sentence = rest.split_once(". ").map_or(rest, |(first, _)| first);
        let sentence = sentence.trim_end_matches('.');
        // Each of kube-scheduler's other reasons starts with its count of nodes.
        let next_reason = sentence
            .match_indices(", ")
            .map(|(at, _)| at)
            .find(|at| sentence[at + 2..].starts_with(|next: char| next.is_ascii_digit()));
        Some(&sentence[..next_reason.unwrap_or(sentence.len())])
    }

    /// Reads what `Display` wrote, alone or within kube-scheduler's message.
    pub fn parse(message: &str) -> Option<Self> {
        let text = Self::text_in(message).unwrap_or(message);
        let without_note = text.strip_suffix(NOMINATION_NOTE);
        Some(Self {
            reason: Unschedulable::parse(without_note.unwrap_or(text))?,
            is_nominated: without_note.is_some(),
        })
    }
}

impl From<Unschedulable> for Diagnosis {
    fn from(reason: Unschedulable) -> Self {
        Self {
            reason,
            is_nominated: false,
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason.token(), self.sentence())
    }
}

impl fmt::Display for Unschedulable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.token(), self.sentence())
    }
}

impl std::error::Error for Unschedulable {}

impl Unschedulable {
    /// Why a quota with this allowance refuses what a pod asks of its cards' time, if it does.
    pub fn for_compute(
        compute: Compute,
        allowance: ComputeAllowance,
        quota: impl FnOnce() -> QuotaName,
    ) -> Option<Self> {
        if compute.is_latency && !allowance.allows_latency {
            return Some(Self::LatencyNotAllowed { quota: quota() });
        }
        let (weight, max) = (compute.weight?, allowance.max_weight?);
        (weight > max).then(|| Self::ComputeWeightExceeded {
            weight,
            quota: quota(),
            max,
        })
    }

    /// The word with which the text starts.
    pub fn token(&self) -> &'static str {
        match self {
            Self::QuotaExceeded { .. } => "QuotaExceeded",
            Self::PodMaximumExceeded { .. } => "PodMaximumExceeded",
            Self::LimitAboveQuota { .. } => "LimitAboveQuota",
            Self::ElasticQuotaExceeded { .. } => "ElasticQuotaExceeded",
            Self::NoElasticNode { .. } => "NoElasticNode",
            Self::CardsOversubscribed { .. } => "CardsOversubscribed",
            Self::InsufficientHostMemory { .. } => "InsufficientHostMemory",
            Self::ComputeWeightExceeded { .. } => "ComputeWeightExceeded",
            Self::LatencyNotAllowed { .. } => "LatencyNotAllowed",
            Self::NoComputeNode { .. } => "NoComputeNode",
            Self::InsufficientGpuMemory { .. } => "InsufficientGpuMemory",
            Self::InsufficientSlices { .. } => "InsufficientSlices",
            Self::CardsTooSmall { .. } => "CardsTooSmall",
            Self::NoCardsAvailable { .. } => "NoCardsAvailable",
            Self::NoMatchingCards { .. } => "NoMatchingCards",
            Self::TooFewCards { .. } => "TooFewCards",
            Self::AntiAffinity { .. } => "AntiAffinity",
            Self::WaitingForEvictions { .. } => "WaitingForEvictions",
            Self::WaitingForOtherTeams { .. } => "WaitingForOtherTeams",
            Self::AnnotationsTooLarge { .. } => "AnnotationsTooLarge",
            Self::AlreadyBinding => "AlreadyBinding",
        }
    }

    /// The text without its token, for use within another sentence.
    pub fn sentence(&self) -> String {
        let needs = |demand: &Demand, rest: &str| {
            let note = if demand.has_selector {
                SELECTOR_NOTE
            } else {
                ""
            };
            format!("the pod needs {demand}, {rest}{note}")
        };
        match self {
            Self::QuotaExceeded { needed, quota } => {
                format!("the pod needs {needed} of GPU memory, but {quota}")
            }
            Self::PodMaximumExceeded { needed, quota, max } => format!(
                "the pod needs {needed} of GPU memory, but {quota} allows a pod at most {max}"
            ),
            Self::LimitAboveQuota { needed, quota, max } => format!(
                "the pod needs {needed} of GPU memory{LIMIT_NOTE}, but {quota} allows a pod at most {max}"
            ),
            Self::ElasticQuotaExceeded {
                needed,
                quota,
                left,
                total,
            } => format!(
                "the pod needs {needed} of GPU memory{LIMIT_NOTE}, but {quota} has too little of its elasticLimit left ({left} of {total})"
            ),
            Self::NoElasticNode { demand } => needs(
                demand,
                "but no node with room supports elastic memory (see kubectl get gpunodes -o yaml)",
            ),
            Self::CardsOversubscribed { demand, most } => needs(
                demand,
                &format!(
                    "but the limits on each card with room would add up to over {most} times its capacity"
                ),
            ),
            Self::InsufficientHostMemory { needed, free, node } => format!(
                "the pod needs {needed} of host memory in case it is parked, but node {node} has {free} left"
            ),
            Self::ComputeWeightExceeded { weight, quota, max } => {
                format!(
                    "the pod has a compute weight of {weight}, but {quota} allows at most {max}"
                )
            }
            Self::LatencyNotAllowed { quota } => {
                format!("the pod is in the latency class, but {quota} does not allow that")
            }
            Self::NoComputeNode { demand } => needs(
                demand,
                "but no node with room can apply its compute annotations (see kubectl get gpunodes -o yaml)",
            ),
            Self::InsufficientGpuMemory {
                demand,
                most_free,
                capacity,
                node,
            } => {
                let cards = match demand.cards {
                    1 => "one card".into(),
                    count => format!("each of {count} cards"),
                };
                let rest = format!(
                    "but the most free on {cards} is {most_free} (of {capacity}, on node {node})"
                );
                needs(demand, &rest)
            }
            Self::InsufficientSlices { needed, free, node } => format!(
                "the pod needs {needed} of the resource tranche.dev/slices, but node {node} has {free} free"
            ),
            Self::CardsTooSmall { demand, largest } => needs(
                demand,
                &format!("but no card is that large (the largest has {largest})"),
            ),
            Self::NoCardsAvailable { demand } => needs(
                demand,
                "but no card is available (see kubectl get gpunodes)",
            ),
            Self::NoMatchingCards { demand } => needs(
                demand,
                "but no available card matches (see kubectl get gpunodes -o yaml)",
            ),
            Self::TooFewCards { demand, most } => {
                needs(demand, &format!("but no node has more than {most}"))
            }
            Self::AntiAffinity { demand } => needs(
                demand,
                "but each card with room has a pod that it must be apart from",
            ),
            Self::WaitingForEvictions { demand, node } => needs(
                demand,
                &format!("which is reserved for it on node {node} while other pods leave"),
            ),
            Self::WaitingForOtherTeams { demand } => needs(
                demand,
                "but free memory goes first to teams that have borrowed less for their weight",
            ),
            Self::AnnotationsTooLarge { taken, most } => format!(
                "the pod's annotations take {taken} bytes, which leaves Tranche no room to add its own; shorten them to {most} bytes"
            ),
            Self::AlreadyBinding => "the pod is already being bound to a node".into(),
        }
    }

    /// Reads what `Display` wrote.
    pub fn parse(text: &str) -> Option<Self> {
        let (token, sentence) = text.split_once(": ")?;
        let demand = || Demand::parse(sentence);
        let amount = |before, after| Bytes::parse(between(sentence, before, after)?);
        let word = |before, after| between(sentence, before, after).map(String::from);
        Some(match token {
            "QuotaExceeded" => Self::QuotaExceeded {
                needed: amount(" needs ", ' ')?,
                quota: QuotaBalance::parse(sentence)?,
            },
            "PodMaximumExceeded" => Self::PodMaximumExceeded {
                needed: amount(" needs ", ' ')?,
                quota: QuotaName::find_in(sentence)?,
                max: parse_share(between(sentence, " at most ", ';')?)?,
            },
            "LimitAboveQuota" => Self::LimitAboveQuota {
                needed: amount(" needs ", ' ')?,
                quota: QuotaName::find_in(sentence)?,
                max: parse_share(between(sentence, " at most ", ';')?)?,
            },
            "ElasticQuotaExceeded" => {
                let (left, total) = between(sentence, " left (", ')')?.split_once(" of ")?;
                Self::ElasticQuotaExceeded {
                    needed: amount(" needs ", ' ')?,
                    quota: QuotaName::find_in(sentence)?,
                    left: Bytes::parse(left)?,
                    total: Bytes::parse(total)?,
                }
            }
            "NoElasticNode" => Self::NoElasticNode { demand: demand()? },
            "CardsOversubscribed" => Self::CardsOversubscribed {
                demand: demand()?,
                most: word(" to over ", ' ')?.parse().ok()?,
            },
            "InsufficientHostMemory" => Self::InsufficientHostMemory {
                needed: amount(" needs ", ' ')?,
                free: amount(" has ", ' ')?,
                node: word(" node ", ' ')?,
            },
            "ComputeWeightExceeded" => Self::ComputeWeightExceeded {
                weight: word(" weight of ", ',')?.parse().ok()?,
                quota: QuotaName::find_in(sentence)?,
                max: word(" at most ", ';')?.parse().ok()?,
            },
            "LatencyNotAllowed" => Self::LatencyNotAllowed {
                quota: QuotaName::find_in(sentence)?,
            },
            "NoComputeNode" => Self::NoComputeNode { demand: demand()? },
            "InsufficientGpuMemory" => Self::InsufficientGpuMemory {
                demand: demand()?,
                most_free: amount(" is ", ' ')?,
                capacity: amount("(of ", ',')?,
                node: word(" on node ", ')')?,
            },
            "InsufficientSlices" => Self::InsufficientSlices {
                needed: word(" needs ", ' ')?.parse().ok()?,
                free: word(" has ", ' ')?.parse().ok()?,
                node: word(" node ", ' ')?,
            },
            "CardsTooSmall" => Self::CardsTooSmall {
                demand: demand()?,
                largest: amount(" has ", ')')?,
            },
            "NoCardsAvailable" => Self::NoCardsAvailable { demand: demand()? },
            "NoMatchingCards" => Self::NoMatchingCards { demand: demand()? },
            "TooFewCards" => Self::TooFewCards {
                demand: demand()?,
                most: word(" more than ", ';')?.parse().ok()?,
            },
            "AntiAffinity" => Self::AntiAffinity { demand: demand()? },
            "WaitingForEvictions" => Self::WaitingForEvictions {
                demand: demand()?,
                node: word(" on node ", ' ')?,
            },
            "WaitingForOtherTeams" => Self::WaitingForOtherTeams { demand: demand()? },
            "AnnotationsTooLarge" => Self::AnnotationsTooLarge {
                taken: word(" take ", ' ')?.parse().ok()?,
                most: word(" them to ", ' ')?.parse().ok()?,
            },
            "AlreadyBinding" => Self::AlreadyBinding,
            _ => return None,
        })
    }
}

impl fmt::Display for Demand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.sizes.iter().map(Share::to_string).collect();
        write!(f, "{} of GPU memory", sizes.join(" + "))?;
        if self.is_elastic {
            f.write_str(LIMIT_NOTE)?;
        }
        if self.cards != 1 {
            write!(f, " on each of {} cards", self.cards)?;
        }
        Ok(())
    }
}

impl Demand {
    /// That of a pod with these pools.
    pub fn new(requests: &[PoolRequest], has_selector: bool) -> Self {
        Self {
            sizes: requests.iter().map(PoolRequest::limit).collect(),
            is_elastic: fit::is_elastic(requests),
            cards: requests.first().map_or(1, |request| request.cards),
            has_selector,
        }
    }

    fn parse(sentence: &str) -> Option<Self> {
        let (shares, rest) = between(sentence, " needs ", ',')?.split_once(" of GPU memory")?;
        let cards = match between(rest, " on each of ", ' ') {
            Some(count) => count.parse().ok()?,
            None => 1,
        };
        let shares = shares.split(" + ").filter(|share| !share.is_empty());
        Some(Self {
            sizes: shares.map(parse_share).collect::<Option<_>>()?,
            is_elastic: rest.starts_with(LIMIT_NOTE),
            cards,
            has_selector: sentence.ends_with(SELECTOR_NOTE),
        })
    }
}

impl fmt::Display for QuotaBalance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ", self.name)?;
        match self.left() {
            Bytes::ZERO => write!(f, "has none left")?,
            left => write!(f, "has only {left} left")?,
        }
        write!(f, " (limit: {}, booked: {}", self.limit, self.booked)?;
        if self.reserved > Bytes::ZERO {
            write!(f, ", reserved for waiting pods: {}", self.reserved)?;
        }
        write!(f, ")")
    }
}

impl QuotaBalance {
    /// What can still be booked.
    pub fn left(&self) -> Bytes {
        self.limit - (self.booked + self.reserved)
    }

    fn parse(sentence: &str) -> Option<Self> {
        let figures = between(sentence, "(", ')')?;
        let amount = |label| Bytes::parse(between(figures, label, ',')?);
        Some(Self {
            name: QuotaName::find_in(sentence)?,
            limit: amount("limit: ")?,
            booked: amount("booked: ")?,
            reserved: amount("waiting pods: ").unwrap_or_default(),
        })
    }
}

/// What follows the first `before`, up to `after` or the end.
fn between<'a>(text: &'a str, before: &str, after: char) -> Option<&'a str> {
    text.split_once(before)?.1.split(after).next()
}

fn parse_share(text: &str) -> Option<Share> {
    match Bytes::parse(text) {
        Some(amount) => Some(Share::Amount(amount)),
        None => Share::parse_bound(text).ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demand(shares: &[&str], cards: usize) -> Demand {
        Demand {
            sizes: shares.iter().map(|share| share.parse().unwrap()).collect(),
            is_elastic: cards > 2,
            cards,
            has_selector: cards > 1,
        }
    }

    fn quota_exceeded(booked: Bytes, reserved: Bytes) -> Unschedulable {
        Unschedulable::QuotaExceeded {
            needed: Bytes::gib(8),
            quota: QuotaBalance {
                name: QuotaName::Namespaced("team.a".into()),
                limit: Bytes::gib(8),
                booked,
                reserved,
            },
        }
    }

    fn every_reason(demand: &Demand) -> Vec<Unschedulable> {
        let demand = || demand.clone();
        let node = || "10-0-0-1.internal".to_string();
        let over_maximum = |quota| Unschedulable::PodMaximumExceeded {
            needed: Bytes::gib(21),
            quota,
            max: demand().sizes[0],
        };
        vec![
            quota_exceeded(Bytes(1_000_001), Bytes::ZERO),
            quota_exceeded(Bytes::gib(4), Bytes::gib(4)),
            over_maximum(QuotaName::Namespaced("is".into())),
            over_maximum(QuotaName::Cluster("is".into())),
            over_maximum(QuotaName::Default),
            Unschedulable::LimitAboveQuota {
                needed: Bytes::gib(21),
                quota: QuotaName::Default,
                max: demand().sizes[0],
            },
            Unschedulable::ElasticQuotaExceeded {
                needed: Bytes::gib(21),
                quota: QuotaName::Cluster("of".into()),
                left: Bytes::ZERO,
                total: Bytes::gib(30),
            },
            Unschedulable::NoElasticNode { demand: demand() },
            Unschedulable::NoComputeNode { demand: demand() },
            Unschedulable::LatencyNotAllowed {
                quota: QuotaName::Default,
            },
            Unschedulable::ComputeWeightExceeded {
                weight: 50,
                quota: QuotaName::Namespaced("q".into()),
                max: 20,
            },
            Unschedulable::CardsOversubscribed {
                demand: demand(),
                most: "1.5".parse().unwrap(),
            },
            Unschedulable::InsufficientHostMemory {
                needed: Bytes::gib(21),
                free: Bytes::mib(3),
                node: node(),
            },
            Unschedulable::WaitingForOtherTeams { demand: demand() },
            Unschedulable::InsufficientGpuMemory {
                demand: demand(),
                most_free: Bytes::ZERO,
                capacity: Bytes::mib(81_079),
                node: node(),
            },
            Unschedulable::InsufficientSlices {
                needed: 16,
                free: 3,
                node: node(),
            },
            Unschedulable::CardsTooSmall {
                demand: demand(),
                largest: Bytes::gib(24),
            },
            Unschedulable::NoCardsAvailable { demand: demand() },
            Unschedulable::NoMatchingCards { demand: demand() },
            Unschedulable::TooFewCards {
                demand: demand(),
                most: 1,
            },
            Unschedulable::AntiAffinity { demand: demand() },
            Unschedulable::WaitingForEvictions {
                demand: demand(),
                node: node(),
            },
            Unschedulable::AnnotationsTooLarge {
                taken: 262_031,
                most: 261_000,
            },
            Unschedulable::AlreadyBinding,
        ]
    }

    #[test]
    fn every_reason_reads_back_alone_and_out_of_kube_schedulers_message() {
        let demands = [
            demand(&["16Gi"], 1),
            demand(&["12.5%", "4G"], 2),
            demand(&["8Gi"], 3),
        ];
        for reason in demands.iter().flat_map(every_reason) {
            for is_nominated in [false, true] {
                let diagnosis = Diagnosis {
                    reason: reason.clone(),
                    is_nominated,
                };
                let ours = format!("{NODES_REFUSED}{diagnosis}");
                for message in [
                    diagnosis.to_string(),
                    format!("0/1 nodes are available: 1 {ours}."),
                    format!("0/3 nodes are available: 1 {ours}, 2 node(s) were unschedulable."),
                    format!(
                        "0/3 nodes are available: 1 Insufficient cpu, 2 {ours}. preemption: 0/3 nodes are available."
                    ),
                ] {
                    let read = Diagnosis::parse(&message);
                    assert_eq!(read.as_ref(), Some(&diagnosis), "{message}");
                }
            }
        }
    }

    #[test]
    fn a_full_quota_is_described_in_words() {
        assert_eq!(
            quota_exceeded(Bytes::gib(8), Bytes::ZERO).to_string(),
            "QuotaExceeded: the pod needs 8Gi of GPU memory, but quota \"team.a\" has none left \
             (limit: 8Gi, booked: 8Gi)"
        );
    }

    #[test]
    fn a_reason_of_another_release_is_quoted_but_not_interpreted() {
        let message = "0/1 nodes are available: 1 node(s) refused: NewReason: it must wait.";
        assert_eq!(Diagnosis::text_in(message), Some("NewReason: it must wait"));
        assert_eq!(Diagnosis::parse(message), None);
        assert_eq!(Diagnosis::text_in("1 Insufficient cpu."), None);
    }
}

//! The agent's messages that `tranche why` and `tranche doctor` read back. Each is written and
//! parsed here, so that the two cannot drift apart.

use std::fmt;

use tranche_api::{
    RefusedRequest,
    names::{GPU_MEMORY, GPU_MEMORY_LIMIT},
};
use tranche_core::{Bytes, Share};

/// Why the agent holds back a container for a reason that passes by itself. It reaches the pod
/// only inside the kubelet's own message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StartDelay {
    /// A deleted pod still runs on the memory that this one has booked.
    MemoryStillHeld,
    /// The agent does not have the driver, as during maintenance.
    NodeNotOffering,
}

impl StartDelay {
    /// The token with which the agent's message starts.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::MemoryStillHeld => "MemoryStillHeld",
            Self::NodeNotOffering => "NodeNotOffering",
        }
    }

    /// The agent's message: the token, and then an explanation for people.
    pub fn message(self, explanation: &str) -> String {
        format!("{}: {explanation}", self.as_str())
    }

    /// Looks for such a message inside one of the kubelet's.
    pub fn find(kubelet_message: &str) -> Option<Self> {
        [Self::MemoryStillHeld, Self::NodeNotOffering]
            .into_iter()
            .find(|delay| kubelet_message.contains(&delay.message("")))
    }
}

/// The note of the event that a pod gets when it hits its limit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RefusalEvent {
    /// The pool's limit when the event was written.
    pub limit: Bytes,
    /// The last request that was refused. The note rounds its sizes up to whole MiB.
    pub request: RefusedRequest,
    /// How many of the pod's requests had been refused by then.
    pub count: u64,
}

impl fmt::Display for RefusalEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let round_up = |bytes: u64| Bytes::mib(bytes.div_ceil(Bytes::mib(1).0));
        write!(
            f,
            "the pod has hit its GPU memory limit, now {limit}: a request for {asked} more was \
             refused while the pod held {held}. That request needs a share of at least {needed} \
             (refusals so far: {count}). This is harmless if the program freed cached memory and \
             carried on. If it ran out of memory, raise the pod's {GPU_MEMORY}",
            limit = self.limit,
            asked = round_up(self.request.asked_bytes),
            held = round_up(self.request.held_bytes),
            needed = self.request.needed(),
            count = self.count,
        )
    }
}

impl RefusalEvent {
    /// The note for an elastic pool, which is also refused when no room can be made on its card.
    pub fn for_elastic_pool(&self) -> String {
        let round_up = |bytes: u64| Bytes::mib(bytes.div_ceil(Bytes::mib(1).0));
        let fix = if self.request.needed() > self.limit {
            format!("raise the pod's {GPU_MEMORY_LIMIT}")
        } else {
            format!("the card had no room for its burst, so raise its {GPU_MEMORY}")
        };
        format!(
            "the pod, whose GPU memory limit is {limit}, was refused {asked} more while it held \
             {held}. That request needs {needed} in all (refusals so far: {count}). This is harmless \
             if the program freed cached memory and carried on. If it ran out of memory, {fix}",
            limit = self.limit,
            asked = round_up(self.request.asked_bytes),
            held = round_up(self.request.held_bytes),
            needed = self.request.needed(),
            count = self.count,
        )
    }

    /// Reads a note by the order of its five figures, which is the same in every release.
    pub fn parse(note: &str) -> Option<Self> {
        let figures: Vec<u64> = note
            .split(|character: char| !character.is_ascii_alphanumeric())
            .filter(|word| word.starts_with(|first: char| first.is_ascii_digit()))
            .map(parse_figure)
            .collect::<Option<_>>()?;
        let [limit, asked_bytes, held_bytes, _needed, count] = figures.try_into().ok()?;
        Some(Self {
            limit: Bytes(limit),
            request: RefusedRequest {
                asked_bytes,
                held_bytes,
            },
            count,
        })
    }
}

/// Reads a plain number, or a size with its unit.
fn parse_figure(word: &str) -> Option<u64> {
    if let Ok(number) = word.parse() {
        return Some(number);
    }
    match Share::parse_bound(word) {
        Ok(Share::Amount(bytes)) => Some(bytes.0),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(limit: Bytes, asked_mib: u64, held_mib: u64) -> RefusalEvent {
        RefusalEvent {
            limit,
            request: RefusedRequest {
                asked_bytes: Bytes::mib(asked_mib).0,
                held_bytes: Bytes::mib(held_mib).0,
            },
            count: 3,
        }
    }

    #[test]
    fn a_refusal_is_read_as_it_was_written() {
        for event in [
            refusal(Bytes::gib(4), 6144, 530),
            refusal(Bytes(4_000_000_000), 1, 0),
            refusal(Bytes(1_234_567_891), 1 << 20, 1000),
        ] {
            assert_eq!(RefusalEvent::parse(&event.to_string()), Some(event));
            assert_eq!(RefusalEvent::parse(&event.for_elastic_pool()), Some(event));
        }
        assert_eq!(RefusalEvent::parse("it was refused 4Gi"), None);
    }

    #[test]
    fn a_refusal_in_the_words_of_the_first_release_is_read() {
        let note = "the pod has hit its GPU memory limit, now 256Mi: it was refused 400Mi more \
                    while it held 0, which takes a share of at least 512Mi (refusals so far: 3)";
        let expected = refusal(Bytes::mib(256), 400, 0);
        assert_eq!(RefusalEvent::parse(note), Some(expected));
    }

    #[test]
    fn a_delay_is_found_inside_the_kubelets_message() {
        for delay in [StartDelay::MemoryStillHeld, StartDelay::NodeNotOffering] {
            let message = format!("rpc error: desc = {}", delay.message("wait"));
            assert_eq!(StartDelay::find(&message), Some(delay));
        }
        assert_eq!(StartDelay::find("rpc error: desc = the disk is full"), None);
    }
}

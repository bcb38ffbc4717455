//! An elastic pod that waits for memory on its card, or cannot be moved off it.

use tranche_api::{
    RefusedRequest, names::PARKED, placement::PlacedPool, pod_condition, reasons::ParkedReason,
};
use tranche_core::Bytes;

use super::{
    finding::{Finding, RUN_DOCTOR, Topic},
    placed::PlacedPod,
};
use crate::model::{advice, objects::namespace_of};

const ANOTHER_CARD: &str =
    "Or create the pod again, and it will get a card with room for its limit.";

/// What the pod's condition says is wrong. Being parked is not.
pub fn problem(placed: &PlacedPod) -> Option<Finding> {
    let condition = pod_condition(placed.pod, PARKED)?;
    let finding = |what: &str| {
        Finding::new(Topic::Parking, format!("Pod {} {what}.", placed.name))
            .quote("Reason", condition.message.as_deref().unwrap_or_default())
    };
    let is_agent_away = placed.node.is_some_and(|node| !node.is_current());
    Some(match ParkedReason::parse(condition.reason.as_deref()?)? {
        reason if reason.is_parked() && is_agent_away => {
            finding("is parked, and cannot wake until its node's agent is back").fix(RUN_DOCTOR)
        }
        ParkedReason::Awake | ParkedReason::Parked => return None,
        ParkedReason::Waking => finding("is parked, and waits for its turn on its card")
            .fix("It wakes when other pods have been parked. `tranche top -A` shows them.")
            .fix("If it waits too often, raise its share to what it uses. It then never has to wait."),
        ParkedReason::NoRoom => finding("is parked, and its card has no room to wake it")
            .detail("Its program waits in a CUDA call, and has lost nothing.")
            .fix("It wakes when other pods on its card end or shrink. `tranche top -A` shows them.")
            .fix(ANOTHER_CARD),
        ParkedReason::CannotPark => finding("cannot be parked")
            .detail("If a new pod books the memory that it holds beyond its share, it is evicted.")
            .fix("Remove the cause, or raise its share to what it uses."),
    })
}

/// Adds to a finding about a request that was refused, though it fits within an elastic pool's limit.
pub fn explain_refusal(
    finding: Finding,
    placed: &PlacedPod,
    pool: &PlacedPool,
    request: RefusedRequest,
) -> Finding {
    let size = advice::round_up(request.needed());
    let size = pool
        .cards
        .iter()
        .fold(size, |size, part| size.min(Bytes(part.limit)));
    let raise = advice::pool_keys(placed.pod, pool).map(|keys| {
        format!(
            "To be sure of that memory, raise the share: kubectl annotate --overwrite -n {} pod {} {}={size}",
            namespace_of(placed.pod),
            placed.name,
            keys.share
        )
    });
    finding
        .detail("That fits within the limit. Unless the limit has been raised since, no room could be made on the card in time.")
        .fixes(raise)
        .fix(ANOTHER_CARD)
}

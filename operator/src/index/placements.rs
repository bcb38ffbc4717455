//! The placement annotation is the stored form of the scheduler's assignment.

use tranche_api::placement::{PlacedCard, PlacedPool, Placement};
use tranche_core::{Bytes, Resources};
use tranche_scheduler::{AssignedCard, AssignedPool, Assignment};

pub fn assignment(placement: &Placement) -> Assignment {
    let card = |part: &PlacedCard| AssignedCard {
        uuid: part.uuid.clone(),
        resources: Resources {
            request: Bytes(part.share()),
            limit: Bytes(part.limit),
            booked: Bytes(part.booked),
        },
    };
    let pool = |pool: &PlacedPool| AssignedPool {
        containers: pool.containers.clone(),
        share: pool.share.clone(),
        limit: pool.limit.clone(),
        park_after: pool.park_after(),
        cards: pool.cards.iter().map(card).collect(),
    };
    Assignment {
        revision: placement.revision,
        pools: placement.pools.iter().map(pool).collect(),
        compute: placement.compute,
    }
}

pub fn placement(assignment: &Assignment) -> Placement {
    let part = |pool: &AssignedPool, card: &AssignedCard| PlacedCard {
        uuid: card.uuid.clone(),
        limit: card.resources.limit.0,
        booked: card.resources.booked.0,
        share: pool.limit.as_ref().map(|_| card.resources.request.0),
    };
    let pool = |pool: &AssignedPool| PlacedPool {
        containers: pool.containers.clone(),
        share: pool.share.clone(),
        limit: pool.limit.clone(),
        park_after_seconds: pool.park_after.map(|time| time.as_secs()),
        cards: pool.cards.iter().map(|card| part(pool, card)).collect(),
    };
    let mut placement = Placement::new(assignment.pools.iter().map(pool).collect());
    placement.revision = assignment.revision;
    placement.compute = assignment.compute;
    placement
}

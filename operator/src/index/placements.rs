//! The placement annotation is the stored form of the scheduler's assignment.
//!
//! It has one size for both the request and the limit.

use tranche_api::placement::{Grant, PlacedPool, Placement};
use tranche_core::{Bytes, Resources};
use tranche_scheduler::{AssignedCard, AssignedPool, Assignment};

pub fn assignment(placement: &Placement) -> Assignment {
    let card = |grant: &Grant| AssignedCard {
        uuid: grant.uuid.clone(),
        resources: Resources {
            request: Bytes(grant.limit),
            limit: Bytes(grant.limit),
            booked: Bytes(grant.booked),
        },
    };
    let pool = |pool: &PlacedPool| AssignedPool {
        containers: pool.containers.clone(),
        share: pool.share.clone(),
        cards: pool.cards.iter().map(card).collect(),
    };
    Assignment {
        revision: placement.revision,
        pools: placement.pools.iter().map(pool).collect(),
    }
}

pub fn placement(assignment: &Assignment) -> Placement {
    let grant = |card: &AssignedCard| Grant {
        uuid: card.uuid.clone(),
        limit: card.resources.limit.0,
        booked: card.resources.booked.0,
    };
    let pool = |pool: &AssignedPool| PlacedPool {
        containers: pool.containers.clone(),
        share: pool.share.clone(),
        cards: pool.cards.iter().map(grant).collect(),
    };
    let mut placement = Placement::new(assignment.pools.iter().map(pool).collect());
    placement.revision = assignment.revision;
    placement
}

//! One reading of the shared folder and of the cards.

use anyhow::Result;
use tranche_node_agent::host::driver::{Card, Driver};

use super::{
    enclosing,
    files::{self, Job},
    room::{CardUse, Room},
};

#[derive(Default)]
pub struct Survey {
    /// The cards that answer.
    pub cards: Vec<CardUse>,
    /// The jobs that book parts of the same cards, or of the same pool, as this process would.
    pub jobs: Vec<Job>,
    /// The rest, which were started under another limit than this process was.
    pub other_jobs: Vec<Job>,
    /// Sentences about the files that were skipped.
    pub skipped: Vec<String>,
}

impl Survey {
    pub fn take(driver: &Driver) -> Result<Self> {
        let (jobs, skipped) = files::read_all()?;
        let pool = enclosing::own_pool();
        let (jobs, other_jobs) = jobs.into_iter().partition(|job| job.record.within == pool);
        let card_use = |card: &Card| {
            Some(CardUse {
                index: card.index,
                uuid: card.uuid.to_string(),
                capacity: card.usable,
                used: driver.used(card).ok()?,
            })
        };
        Ok(Self {
            cards: driver.cards.iter().filter_map(card_use).collect(),
            jobs,
            other_jobs,
            skipped,
        })
    }

    /// Leaves out the jobs whose commands have just ended. That is right for what is shown to people,
    /// but not for a new booking, since such a command may have left processes running.
    pub fn without_ended(mut self) -> Self {
        self.jobs.retain(|job| !job.has_ended);
        self.other_jobs.retain(|job| !job.has_ended);
        self
    }

    /// Takes one of this user's jobs out.
    pub fn remove(&mut self, id: u64) -> Option<Job> {
        let is_it = |job: &Job| job.record.id == id && job.is_ours();
        Some(self.jobs.remove(self.jobs.iter().position(is_it)?))
    }

    pub fn rooms(&self) -> Vec<Room> {
        self.cards
            .iter()
            .map(|card| Room::new(card, &self.jobs))
            .collect()
    }
}

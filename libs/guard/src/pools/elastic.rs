//! An elastic pool, which must keep within its grant as well as its limit.
//!
//! The agent lowers a grant and then reads the ledger. A process charges and then reads the grant
//! again. So one of the two always sees the other, and neither waits.

use core::ffi::CStr;

use tranche_ledger::{
    Account, Error, MAX_CARDS, Member,
    grant::{self, Grant},
    reference_lock::Probe,
};
use tranche_sys::{Access, Fd};

use crate::refusal::{Reason, Shortage};

/// Bytes on each of a pool's cards, by the card's index.
pub type CardBytes = [u64; MAX_CARDS];

/// Whether a process that waits for a larger grant will get it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Prospect {
    Granted,
    Pending,
    /// Parking other pools would not make room, or the wait has been too long.
    None,
}

/// What a process keeps of an elastic pool.
pub struct Membership {
    pub member: Member,
    /// The last grant that could be read. A pool keeps what it has if the file is lost.
    grant: Grant,
    /// What has been charged ahead of a restore, and the driver has yet to ask for.
    prepaid: CardBytes,
}

impl Membership {
    pub fn new(member: Member) -> Self {
        Self {
            member,
            grant: Grant::default(),
            prepaid: [0; MAX_CARDS],
        }
    }
}

/// The parts of a pool that its grant concerns.
pub struct ElasticPool<'a> {
    pub(super) folder: &'static [u8],
    pub(super) membership: &'a mut Membership,
    pub(super) account: &'a mut Account,
    pub(super) ledger_path: &'a CStr,
    pub(super) grant_path: &'a CStr,
    pub(super) probe: Probe,
}

impl ElasticPool<'_> {
    pub fn member(&self) -> Member {
        self.membership.member
    }

    /// The grant as it is now.
    pub fn grant(&mut self) -> &Grant {
        if let Ok(fd) = Fd::open(self.grant_path, Access::ReadOnly) {
            if let Ok(Some(grant)) = fd.read_at(0, &mut [0; grant::MAX_SIZE]).map(Grant::parse) {
                self.membership.grant = grant;
            }
            fd.close();
        }
        &self.membership.grant
    }

    /// What the pool's processes have moved from a card to host memory.
    pub fn parked(&self, card_index: usize) -> u64 {
        self.account.parked(self.member(), card_index)
    }

    pub fn has_shared_blocks(&mut self) -> bool {
        self.account.has_shared_blocks(self.ledger_path, self.probe)
    }

    /// Gives `charge` the lower of the grant and what parked memory leaves of the limit. `undo`
    /// takes the charge back if the grant was lowered meanwhile.
    pub(super) fn charge(
        &mut self,
        (card_index, limit): (usize, u64),
        bytes: u64,
        charge: impl FnOnce(&mut Account, &CStr, usize, u64) -> Result<(), Error>,
        undo: impl FnOnce(&Account, usize),
    ) -> Result<(), Reason> {
        let granted = self.grant().card(card_index).granted;
        let parked = self.parked(card_index);
        let room = limit.saturating_sub(parked);
        let shortage = Reason::OverGrant(Shortage {
            card_index,
            needs: self.account.own_charge(card_index).saturating_add(bytes),
        });
        let folder = self.folder;
        match charge(
            self.account,
            self.ledger_path,
            card_index,
            room.min(granted),
        ) {
            Ok(()) if self.is_past_lowered_grant(card_index, granted) => {
                undo(self.account, card_index);
                Err(shortage)
            }
            Ok(()) => Ok(()),
            Err(Error::OverLimit { used }) if used.saturating_add(bytes) <= room => Err(shortage),
            Err(Error::OverLimit { used }) => Err(Reason::OverLimit {
                folder,
                card_index,
                used: used.saturating_add(parked),
                limit,
                is_elastic: true,
            }),
            Err(error) => Err(Reason::BadLedger { folder, error }),
        }
    }

    /// Asks the agent for what is lacking, and says what has come of that after `waited_ms`.
    pub fn ask(&mut self, shortage: Shortage, waited_ms: u64) -> Prospect {
        let Shortage { card_index, needs } = shortage;
        let of_others = self
            .used(card_index)
            .saturating_sub(self.account.own_charge(card_index));
        let total = of_others.saturating_add(needs);
        let grant = self.grant();
        let card = grant.card(card_index);
        if total > card.reachable.max(card.granted) || waited_ms > grant.wait_ms {
            return Prospect::None;
        }
        self.member().need(card_index, needs);
        if total <= card.granted {
            Prospect::Granted
        } else {
            Prospect::Pending
        }
    }

    pub(super) fn record_refusal(&mut self, card_index: usize, bytes: u64) {
        let used = self.used(card_index);
        self.account.record_refusal(card_index, bytes, used);
    }

    /// Records what this process holds, as it is about to leave its cards.
    pub fn record_parked(&self) -> CardBytes {
        core::array::from_fn(|card_index| {
            let bytes = self.account.own_charge(card_index);
            self.member().set_parked(card_index, bytes);
            bytes
        })
    }

    /// Charges ahead for all that a restore will bring back, unless the grant has no room for it.
    /// A lowered limit is no obstacle: it takes no memory from an awake process either.
    pub fn prepay(&mut self, parked: &CardBytes) -> bool {
        let fits = parked.iter().enumerate().all(|(card_index, parked)| {
            let bytes = parked.saturating_sub(self.account.own_charge(card_index));
            bytes == 0 || self.prepay_on(card_index, bytes)
        });
        if !fits {
            self.refund();
        }
        fits
    }

    /// Notes that the driver has asked for some of that. Gives how many of the bytes are charged already.
    pub(super) fn draw_on_prepaid(&mut self, card_index: usize, bytes: u64) -> u64 {
        let Some(prepaid) = self.membership.prepaid.get_mut(card_index) else {
            return 0;
        };
        let drawn = bytes.min(*prepaid);
        *prepaid -= drawn;
        drawn
    }

    /// Notes that this process's memory is on its cards.
    pub fn end_parked(&mut self) {
        for card_index in 0..MAX_CARDS {
            self.member().set_parked(card_index, 0);
        }
        self.refund();
    }

    fn prepay_on(&mut self, card_index: usize, bytes: u64) -> bool {
        let granted = self.grant().card(card_index).granted;
        let (path, probe) = (self.ledger_path, self.probe);
        let charged = self.account.charge(path, card_index, bytes, granted, probe);
        if let Some(prepaid) = self.membership.prepaid.get_mut(card_index)
            && charged.is_ok()
        {
            *prepaid = bytes;
        }
        charged.is_ok() && !self.is_past_lowered_grant(card_index, granted)
    }

    fn refund(&mut self) {
        for card_index in 0..MAX_CARDS {
            let left = self.draw_on_prepaid(card_index, u64::MAX);
            self.account.release(card_index, left);
        }
    }

    fn is_past_lowered_grant(&mut self, card_index: usize, before: u64) -> bool {
        let granted = self.grant().card(card_index).granted;
        granted < before && self.used(card_index) > granted
    }

    fn used(&mut self, card_index: usize) -> u64 {
        let used = self.account.used(self.ledger_path, card_index, self.probe);
        used.unwrap_or(u64::MAX)
    }
}

//! Why a ledger did not do what was asked.

use tranche_sys::Errno;

/// Why a ledger did not do what was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Error {
    /// The charge does not fit beside what the pool holds.
    OverLimit {
        /// What the pool holds on that card.
        used: u64,
    },
    /// The file is not a ledger of this version, or is no longer the one that was opened.
    Damaged,
    /// Every slot is taken, or every record of a shared block.
    Full,
    /// A system call failed.
    System(Errno),
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::System(errno)
    }
}

//! What the scans of slots and of shared blocks have in common. A scan adds up what is held on a
//! card, and clears away what dead processes have left.

use core::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// How many locks a scan may test. A test takes longer the more locks the file has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scan {
    /// It stops testing after a fixed number, which keeps its cost linear, and counts the rest as
    /// held. The next scan carries on from there.
    Bounded,
    /// It tests everything, as it must before a refusal.
    Full,
}

/// What a scan has found.
#[derive(Default)]
pub struct Usage {
    pub bytes: u64,
    /// How many holders it has tested or counted.
    pub holders: usize,
}

/// Every entry with its index, starting at `cursor` and wrapping around.
pub fn starting_at<'a, T>(
    entries: &'a [T],
    cursor: &AtomicU64,
) -> impl Iterator<Item = (usize, &'a T)> + use<'a, T> {
    let first = usize::try_from(cursor.load(SeqCst)).unwrap_or(0);
    let entries = entries.iter().enumerate();
    entries.clone().skip(first).chain(entries.take(first))
}

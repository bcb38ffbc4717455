//! Slices: the interchangeable units in which the kubelet counts a node's GPU memory.
//!
//! Everything here rounds down, so that slices are never a tighter bound than bytes.

use crate::bytes::Bytes;

/// The size of a slice. One for each container is also the smallest pool.
pub const SLICE: Bytes = Bytes::mib(256);

/// The whole slices in `amount`.
pub fn count(amount: Bytes) -> u64 {
    amount.0 / SLICE.0
}

/// The size of `slices` slices.
pub fn size(slices: u64) -> Bytes {
    Bytes(SLICE.0.saturating_mul(slices))
}

/// The slices that each of a pool's containers holds: an even split, and at least one.
pub fn split(pool: Bytes, containers: u64) -> impl Iterator<Item = u64> {
    let total = count(pool).max(containers);
    (0..containers).map(move |index| {
        let even = total / containers;
        if index < total % containers {
            even + 1
        } else {
            even
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_rounds_down_and_leaves_nobody_out() {
        let parts = |pool, containers| split(pool, containers).collect::<Vec<_>>();
        assert_eq!(parts(Bytes::mib(4095), 1), [15]);
        assert_eq!(parts(Bytes::gib(2), 3), [3, 3, 2]);
        assert_eq!(parts(Bytes::ZERO, 2), [1, 1]);
    }
}

//! The sizes of the blocks that streams' caches keep.

use crate::{bins::size_class, sizes::ALIGNMENT};

const MAX_CACHED_SIZE: u64 = 1 << 20;
/// Each doubling of size has 8 classes, so each is at most an eighth larger than the last.
const CLASS_BITS: u32 = 3;
pub const CLASS_COUNT: usize = size_class::<CLASS_BITS>(MAX_CACHED_SIZE) + 1;

/// The class that serves each size, by the size in units of [`ALIGNMENT`]. Looking it up is faster
/// than working it out.
#[expect(clippy::cast_possible_truncation, reason = "there are few classes")]
static BY_UNITS: [u8; (MAX_CACHED_SIZE / ALIGNMENT) as usize + 1] = {
    let mut classes = [0; _];
    let mut units = 1;
    while units < classes.len() {
        // One more than the class of the size just below, whose blocks may be too small.
        classes[units] = size_class::<CLASS_BITS>((units as u64 - 1) * ALIGNMENT) as u8 + 1;
        units += 1;
    }
    classes
};

/// One of the sizes that are cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeClass(pub(crate) u8);

impl SizeClass {
    /// The smallest class that can serve a request, unless that is too large to be cached.
    #[inline]
    pub fn of(size: u64) -> Option<Self> {
        let units = usize::try_from(size.div_ceil(ALIGNMENT)).ok()?;
        BY_UNITS.get(units).copied().map(Self)
    }

    /// The size of its blocks.
    pub fn size(self) -> u64 {
        let shift = (self.0 >> CLASS_BITS).saturating_sub(1);
        (u64::from(self.0 - (shift << CLASS_BITS)) * ALIGNMENT) << shift
    }
}

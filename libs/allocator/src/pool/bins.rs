//! Size classes, and which of them have a span: a two-level segregated fit (Masmano and others, 2004).

use super::{ALIGNMENT, heap::Id};

const WORDS: usize = 32;
const CLASSES: usize = WORDS * 64;

/// The class of a size, where each doubling has 2 to the power of `STEPS`. Classes rise with size.
#[inline]
pub const fn class_among<const STEPS: u32>(size: u64) -> usize {
    let units = size / ALIGNMENT;
    let shift = (units | 1 << STEPS).ilog2() - STEPS;
    #[expect(
        clippy::cast_possible_truncation,
        reason = "the shift leaves a few bits"
    )]
    let top = (units >> shift) as u32;
    ((shift << STEPS) + top) as usize
}

#[inline]
pub fn class_of(size: u64) -> usize {
    class_among::<5>(size)
}

/// The first span of each class.
pub struct Bins {
    /// A bit for each word of `filled` that is not zero.
    words: u64,
    filled: [u64; WORDS],
    heads: [Id; CLASSES],
}

impl Bins {
    pub const EMPTY: Self = Self {
        words: 0,
        filled: [0; WORDS],
        heads: [Id::NONE; CLASSES],
    };

    pub fn is_empty(&self) -> bool {
        self.words == 0
    }

    #[inline]
    pub fn head(&self, class: usize) -> Id {
        self.heads[class % CLASSES]
    }

    /// Whether a class is emptied cannot be predicted, so this does not branch.
    #[inline]
    pub fn set_head(&mut self, class: usize, span: Id) {
        let (word, bit) = (class / 64 % WORDS, class % 64);
        self.heads[class % CLASSES] = span;
        self.filled[word] = self.filled[word] & !(1 << bit) | u64::from(span != Id::NONE) << bit;
        self.words = self.words & !(1 << word) | u64::from(self.filled[word] != 0) << word;
    }

    /// The lowest class, from this one up, that has a span.
    #[inline]
    pub fn first_from(&self, class: usize) -> Option<usize> {
        let word = class / 64;
        let here = self.filled.get(word)? & u64::MAX << (class % 64);
        if here != 0 {
            return Some(word * 64 + here.trailing_zeros() as usize);
        }
        let word = (self.words & u64::MAX << word << 1).trailing_zeros() as usize;
        Some(word * 64 + self.filled.get(word)?.trailing_zeros() as usize)
    }
}

//! Size classes, and which of them have a span.
//!
//! This is TLSF, the two-level segregated fit of Masmano and others (2004).

use crate::{sizes::ALIGNMENT, span::SpanId};

const BITMAP_WORDS: usize = 32;

/// The class of a size, where each doubling of size has `2.pow(BITS)` classes. Classes rise with size.
#[inline]
pub const fn size_class<const BITS: u32>(size: u64) -> usize {
    let units = size / ALIGNMENT;
    let shift = (units | 1 << BITS).ilog2() - BITS;
    #[expect(
        clippy::cast_possible_truncation,
        reason = "the shift leaves a few bits"
    )]
    let top = (units >> shift) as u32;
    ((shift << BITS) + top) as usize
}

/// The size class of a span in its bins.
#[inline]
pub fn bin_of(size: u64) -> usize {
    size_class::<5>(size)
}

/// The first span of each size class.
pub struct Bins {
    /// A bit for each word of `class_bits` that is not zero.
    word_bits: u64,
    /// A bit for each class that has a span.
    class_bits: [u64; BITMAP_WORDS],
    /// It ends at the highest class that has had a span, so that unused bins take little memory.
    heads: Vec<SpanId>,
}

impl Bins {
    pub const EMPTY: Self = Self {
        word_bits: 0,
        class_bits: [0; BITMAP_WORDS],
        heads: Vec::new(),
    };

    pub fn is_empty(&self) -> bool {
        self.word_bits == 0
    }

    #[inline]
    pub fn head(&self, class: usize) -> SpanId {
        self.heads.get(class).copied().unwrap_or(SpanId::NONE)
    }

    /// The processor cannot predict whether a class is emptied, so this does not branch on that.
    #[inline]
    pub fn set_head(&mut self, class: usize, span: SpanId) {
        let word = class / 64 % BITMAP_WORDS;
        let bit = class % 64;
        match self.heads.get_mut(class) {
            Some(head) => *head = span,
            None => self.add_head(class, span),
        }
        let class_has_span = u64::from(span != SpanId::NONE);
        self.class_bits[word] = self.class_bits[word] & !(1 << bit) | class_has_span << bit;
        let word_has_span = u64::from(self.class_bits[word] != 0);
        self.word_bits = self.word_bits & !(1 << word) | word_has_span << word;
    }

    #[cold]
    fn add_head(&mut self, class: usize, span: SpanId) {
        self.heads.resize(class, SpanId::NONE);
        self.heads.push(span);
    }

    /// The lowest class, from this one up, that has a span.
    #[inline]
    pub fn first_from(&self, class: usize) -> Option<usize> {
        let word = class / 64;
        let in_same_word = self.class_bits.get(word)? & u64::MAX << (class % 64);
        if in_same_word != 0 {
            return Some(word * 64 + in_same_word.trailing_zeros() as usize);
        }
        let later_words = self.word_bits & u64::MAX << word << 1;
        let word = later_words.trailing_zeros() as usize;
        Some(word * 64 + self.class_bits.get(word)?.trailing_zeros() as usize)
    }
}

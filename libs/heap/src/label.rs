//! What the heap remembers about a block for its caller.

/// How many holders the heap can tell apart.
pub const MAX_HOLDERS: usize = 16;

/// Who has a block, and how much of it was only added by rounding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    /// A number below [`MAX_HOLDERS`], whose meaning is the caller's.
    pub holder: u8,
    /// The bytes beyond those that were asked for.
    pub padding: u16,
}

impl Label {
    #[inline]
    pub(crate) fn index(self) -> usize {
        usize::from(self.holder) % MAX_HOLDERS
    }
}

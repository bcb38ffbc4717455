//! A span is a range of addresses with one owner.

use crate::sizes::{COARSE_PAGE, FINE_PAGE};

/// A span's index in its table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SpanId(pub u32);

impl SpanId {
    /// The sentinel: a span that is always taken, and stands at both ends of every list.
    pub const NONE: Self = Self(0);
}

/// Who may use a span next. Free lists have the numbers from [`Owner::FIRST_FREE_LIST`] up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner(pub u32);

impl Owner {
    /// Nobody, because it is in use.
    pub const TAKEN: Self = Self(u32::MAX);
    /// Nobody, because no page is mapped there. Such a span is called a hole.
    pub const UNMAPPED: Self = Self(0);
    /// Every stream.
    pub const REUSABLE: Self = Self(1);
    pub const FIRST_FREE_LIST: u32 = 2;
}

/// The halves of the address range, which differ in the size of their pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Region {
    Fine,
    Coarse,
}

impl Region {
    pub const BOTH: [Self; 2] = [Self::Fine, Self::Coarse];

    pub fn page_size(self) -> u64 {
        match self {
            Self::Fine => FINE_PAGE,
            Self::Coarse => COARSE_PAGE,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub start: u64,
    pub size: u64,
    /// Its neighbours by address.
    pub before: SpanId,
    pub after: SpanId,
    /// Its neighbours in its bin.
    pub previous: SpanId,
    pub next: SpanId,
    pub owner: Owner,
    pub region: Region,
    /// The size class of its bin, while it is in one.
    pub class: u16,
}

impl Span {
    pub fn end(&self) -> u64 {
        self.start + self.size
    }

    /// The start and the total size of the pages that lie wholly within it.
    pub fn whole_pages(&self) -> (u64, u64) {
        let page = self.region.page_size();
        let start = self.start.next_multiple_of(page);
        let end = self.end() / page * page;
        (start, end.saturating_sub(start))
    }
}

//! The one line that the guard writes when it refuses memory.

use core::fmt;

use tranche_ledger::{
    Error, LEDGER_FILE, LIMIT_FILE, MAX_POOLS,
    layout::{SHARED_BLOCKS, SLOTS},
    limit::Uuid,
    sys::{self, Fd},
};

use crate::{MIB, text::Text};

/// The least time between two lines of one process, in milliseconds. Frameworks probe for memory.
const QUIET: u64 = 10_000;

#[derive(Clone, Copy)]
pub struct Refused {
    pub bytes: u64,
    pub why: Refusal,
}

/// Why memory was refused.
#[derive(Clone, Copy)]
pub enum Refusal {
    OverLimit {
        folder: &'static [u8],
        column: usize,
        used: u64,
        limit: u64,
    },
    ForeignCard {
        card: Uuid,
    },
    UnknownCard,
    UnknownCall {
        number: u32,
    },
    PastFirstTotal {
        card: Uuid,
        first_total: u64,
    },
    BadLimit {
        folder: &'static [u8],
    },
    BadLedger {
        folder: &'static [u8],
        error: Error,
    },
    NoPool,
    NoHostMemory,
    NestedTooDeep,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |folder| str::from_utf8(folder).unwrap_or("…");
        match *self {
            Self::OverLimit { used, limit, .. } => {
                write!(
                    f,
                    "{} MiB of the {} MiB limit are in use",
                    used.div_ceil(MIB),
                    limit / MIB
                )
            }
            Self::ForeignCard { card } => write!(f, "this process has no share of {card}"),
            Self::UnknownCard => f.write_str("the driver did not say which card it is for"),
            Self::UnknownCall { number } => write!(
                f,
                "the driver's call {number:#x} has a size that this release of Tranche does not know"
            ),
            Self::PastFirstTotal { first_total, .. } => write!(
                f,
                "PyTorch's expandable segments hold no tensor over the {} MiB that the process started with; restart it to use the new limit",
                first_total / MIB
            ),
            Self::BadLimit { folder } => {
                write!(f, "{}/{LIMIT_FILE} is missing or damaged", name(folder))
            }
            Self::BadLedger {
                error: Error::Full, ..
            } => {
                write!(
                    f,
                    "a share can have at most {SLOTS} processes on the GPU and {SHARED_BLOCKS} blocks shared among them"
                )
            }
            Self::BadLedger {
                folder,
                error: Error::System(errno),
            } => {
                write!(
                    f,
                    "{}/{LEDGER_FILE} cannot be used (errno {})",
                    name(folder),
                    errno.0
                )
            }
            Self::BadLedger { folder, .. } => {
                write!(f, "{}/{LEDGER_FILE} is damaged", name(folder))
            }
            Self::NoPool => {
                f.write_str("the guard is loaded without a limit; start with `tranche run`")
            }
            Self::NoHostMemory => f.write_str("there is no host memory in which to count it"),
            Self::NestedTooDeep => write!(f, "shares are nested more than {MAX_POOLS} deep"),
        }
    }
}

pub struct Reporter {
    last_line: Option<u64>,
}

impl Reporter {
    pub const fn new() -> Self {
        Self { last_line: None }
    }

    pub fn refused(&mut self, Refused { bytes, why }: Refused) {
        let now = sys::milliseconds();
        if self
            .last_line
            .is_none_or(|then| now.wrapping_sub(then) >= QUIET)
        {
            self.last_line = Some(now);
            let line = match bytes.div_ceil(MIB) {
                0 => Text::<512>::of(format_args!("tranche: refused GPU memory: {why}\n")),
                mib => Text::of(format_args!(
                    "tranche: refused {mib} MiB of GPU memory: {why}\n"
                )),
            };
            let _ = Fd(2).write(line.as_bytes());
        }
    }
}

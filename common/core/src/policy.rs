//! Packing pods together, or spreading them.

use std::{fmt, str::FromStr};

use crate::{bytes::Bytes, text::excerpt};

/// Which card a pod gets, of those that have room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// The fullest, which keeps whole cards free.
    #[default]
    Pack,
    /// The emptiest, which has the fewest neighbours to take turns with.
    Spread,
}

impl Policy {
    /// Orders choices by the room that they leave. The lowest is the best.
    pub fn rank(self, left: Bytes) -> u64 {
        match self {
            Self::Pack => left.0,
            Self::Spread => !left.0,
        }
    }
}

impl FromStr for Policy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "pack" | "binpack" => Ok(Self::Pack),
            "spread" => Ok(Self::Spread),
            _ => Err(format!(
                "{:?} is not a policy; write pack or spread",
                excerpt(text)
            )),
        }
    }
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pack => "pack",
            Self::Spread => "spread",
        })
    }
}

//! A pod's part of its cards' time, and how people write it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::text::excerpt;

/// The weight of a pod that names none.
pub const DEFAULT_WEIGHT: u8 = 10;
/// The highest weight.
pub const MAX_WEIGHT: u8 = 100;

/// What a pod asks of its cards' time, for all of its processes together. Placements store it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Compute {
    /// Its part of a busy card's time, against the weights of the others, from 1 to 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u8>,
    /// The most of a card's time that it gets, even on an idle card, from 1 to 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit_percent: Option<u8>,
    /// Whether its work should wait as little as possible for that of other pods.
    #[serde(rename = "latency", skip_serializing_if = "std::ops::Not::not")]
    pub is_latency: bool,
}

impl Compute {
    /// Its weight, or the default.
    pub fn weight(self) -> u8 {
        self.weight.unwrap_or(DEFAULT_WEIGHT)
    }

    /// None if it asks for nothing.
    pub fn if_set(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }
}

/// What a quota lets a pod ask for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ComputeAllowance {
    /// The highest weight, if there is one.
    pub max_weight: Option<u8>,
    /// Whether the pod may be in the latency class.
    pub allows_latency: bool,
}

/// Completes a sentence such as "the pod has".
impl fmt::Display for Compute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a compute weight of {}", self.weight())?;
        if let Some(percent) = self.limit_percent {
            write!(f, " and a compute limit of {percent}%")?;
        }
        if self.is_latency {
            write!(f, " in the latency class")?;
        }
        Ok(())
    }
}

/// Reads a weight.
pub fn parse_weight(text: &str) -> Result<u8, String> {
    let advice = format!(
        "write a whole number from 1 to {MAX_WEIGHT}, where {DEFAULT_WEIGHT} is the default"
    );
    let cause = match hundredths(text).and_then(whole) {
        Some(weight) => return Ok(weight),
        None if text.trim_end().ends_with('%') => {
            "is a percentage, but a weight is relative to those of the others"
        }
        None => "is not a weight",
    };
    Err(format!("{:?} {cause}; {advice}", excerpt(text)))
}

/// Reads a limit as a percentage: `30%`, `30` or `0.3`.
pub fn parse_limit(text: &str) -> Result<u8, String> {
    let text = text.trim();
    if text == "1" {
        return Err("\"1\" could mean all or a hundredth; write 100% or 1%".into());
    }
    let percent = match text.strip_suffix('%') {
        Some(number) => hundredths(number),
        None => hundredths(text).map(|number| if number <= 100 { number * 100 } else { number }),
    };
    percent.and_then(whole).ok_or_else(|| {
        format!(
            "{:?} is not a compute limit; write a whole percentage from 1% to 100%",
            excerpt(text)
        )
    })
}

/// Reads a class, and says whether it is `latency`.
pub fn parse_class(text: &str) -> Result<bool, String> {
    match text.trim().to_lowercase().as_str() {
        "latency" => Ok(true),
        "default" => Ok(false),
        _ => Err(format!(
            "{:?} is not a compute class; write latency or default",
            excerpt(text)
        )),
    }
}

/// A decimal number times 100, if that is whole.
fn hundredths(text: &str) -> Option<u32> {
    let text = text.trim().trim_start_matches('+');
    let (units, decimals) = text.split_once('.').unwrap_or((text, ""));
    let decimals = decimals.trim_end_matches('0');
    (decimals.len() <= 2).then(|| format!("0{units}{decimals:0<2}").parse().ok())?
}

/// A whole number from 1 to 100, from its hundredths.
fn whole(hundredths: u32) -> Option<u8> {
    let number = u8::try_from(hundredths / 100).ok()?;
    (hundredths.is_multiple_of(100) && (1..=100).contains(&number)).then_some(number)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_value_agree() {
        for text in ["30", " 30\n", "+30", "30.0", "030"] {
            assert_eq!(parse_weight(text), Ok(30), "{text:?}");
        }
        for text in ["30%", "30 %", "30", "0.3", ".30", "30.0%"] {
            assert_eq!(parse_limit(text), Ok(30), "{text:?}");
        }
        assert_eq!(
            ["1.0", "100", "1%", "0.01"].map(parse_limit),
            [100, 100, 1, 1].map(Ok)
        );
        assert_eq!(
            [" Latency", "default"].map(parse_class),
            [Ok(true), Ok(false)]
        );
    }

    #[test]
    fn refusals_name_the_fix() {
        for text in ["", "0", "101", "-5", "0.5", "30%", "high", "99999999999"] {
            assert!(
                parse_weight(text).unwrap_err().contains("from 1 to 100"),
                "{text:?}"
            );
        }
        for text in [
            "", "0", "0%", "1", "101%", "12.5%", "1.5", "0,3", "300m", "-30%",
        ] {
            assert!(parse_limit(text).unwrap_err().contains("100%"), "{text:?}");
        }
    }
}

//! The price of a GiB-hour, which may depend on the card's model.

use std::str::FromStr;

use anyhow::{Result, bail};
use tranche_core::model;

/// One `--price`.
#[derive(Clone, Debug, PartialEq)]
pub struct Price {
    /// None for every model that has no price of its own.
    model: Option<String>,
    per_gib_hour: f64,
}

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (model, amount) = match text.rsplit_once('=') {
            Some((model, amount)) => (Some(model.trim().to_owned()), amount),
            None => (None, text),
        };
        if amount.contains(',') {
            return Err("a comma could mean decimals or thousands; write 0.05 or 1500, and repeat --price for each model".into());
        }
        let number =
            amount.trim_matches(|sign: char| sign.is_whitespace() || "$€£¥".contains(sign));
        match number.parse::<f64>() {
            Ok(per_gib_hour) if per_gib_hour.is_finite() && per_gib_hour >= 0.0 => Ok(Self {
                model,
                per_gib_hour,
            }),
            _ => Err("write the price of one GiB for one hour, such as 0.05 or H100=0.08".into()),
        }
    }
}

/// The price of a GiB-hour on a card of this model.
pub fn price_of(prices: &[Price], card: &str) -> Result<f64> {
    let names_it = |price: &&Price| {
        price
            .model
            .as_ref()
            .is_some_and(|name| model::matches(name, card))
    };
    let mut matching: Vec<_> = prices.iter().filter(names_it).collect();
    if matching.is_empty() {
        matching.extend(prices.iter().filter(|price| price.model.is_none()));
    }
    match matching[..] {
        [] => bail!("no --price is for the model {card:?}; add one for it, or one with no model"),
        [first, ..]
            if matching
                .iter()
                .all(|price| price.per_gib_hour == first.per_gib_hour) =>
        {
            Ok(first.per_gib_hour)
        }
        _ => bail!(
            "several different prices are for the model {card:?}; name each model more exactly"
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn price(flags: &[&str], card: &str) -> Option<f64> {
        let prices: Vec<_> = flags.iter().map(|flag| flag.parse().unwrap()).collect();
        price_of(&prices, card).ok()
    }

    #[test]
    fn a_models_own_price_comes_first_and_no_card_is_free_by_accident() {
        let flags = ["$.05", "h100 = 0.08 €"];
        assert_eq!(price(&flags, "NVIDIA H100 80GB"), Some(0.08));
        assert_eq!(price(&flags, "NVIDIA L4"), Some(0.05));
        assert_eq!(price(&["A10=1"], "NVIDIA A100"), None);
        assert_eq!(price(&["A100=1", "80GB=2"], "NVIDIA A100 80GB"), None);
    }

    #[test]
    fn what_is_not_a_price_is_refused() {
        for text in ["", "0,05", "-1", "NaN", "inf", "H100", "5%"] {
            assert!(text.parse::<Price>().is_err(), "{text}");
        }
    }
}

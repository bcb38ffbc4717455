//! A size in a quota's spec, and the CEL rules that validate it.
//!
//! The webhook explains exactly what is wrong with a size. The rules here are the fallback that the
//! API server applies while the webhook is unavailable.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The spellings that [`tranche_core::Share::parse_bound`] accepts, in RE2's syntax.
const SPELLINGS: &str = concat!(
    r"^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+",
    r"|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%",
    r"|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$",
);

/// An amount or a fraction, kept as the user wrote it: a string or a number.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Bound(pub Value);

impl Bound {
    /// The value as text.
    pub fn text(&self) -> String {
        match &self.0 {
            Value::String(text) => text.clone(),
            other => other.to_string(),
        }
    }
}

impl JsonSchema for Bound {
    fn schema_name() -> Cow<'static, str> {
        "Bound".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "maxLength": 64,
            "x-kubernetes-validations": [{
                "rule": format!("type(self) == int ? self == 0 : self.matches(r'{SPELLINGS}')"),
                "message": "write an amount such as 120Gi, or a fraction such as 50%",
            }],
        })
    }
}

/// A CEL map from each unit of a size to its factor.
fn unit_factors() -> String {
    let prefixes = ["k", "m", "g", "t", "p", "e"].into_iter().zip(1..);
    let entries: Vec<_> = prefixes
        .map(|(prefix, power)| {
            let decimal_exponent = 3 * power;
            let binary_factor = 1u64 << (10 * power);
            format!("'{prefix}': 1e{decimal_exponent}, '{prefix}i': {binary_factor}.0")
        })
        .collect();
    format!("{{'': 1.0, '%': 1.0, {}}}", entries.join(", "))
}

/// The rule that the field `lower` is at most the field `upper`. It applies only where both are
/// amounts or both are fractions.
pub fn at_most_rule(lower: &str, upper: &str) -> Value {
    let units = unit_factors();
    // An amount becomes bytes, and a fraction becomes a percentage.
    let value = |field: &str| {
        format!(
            "double('0' + self.{field}.find('[0-9]*[.]?[0-9]+')) * (self.{field}.matches('[%a-zA-Z]') \
             ? {units}[self.{field}.lowerAscii().find('[kmgtpe]i?|%')] : 100.0)"
        )
    };
    let is_amount = |field: &str| format!("self.{field}.matches('[a-zA-Z]')");
    // The factor just above 1 allows for rounding in floating point.
    let rule = format!(
        "!has(self.{lower}) || !has(self.{upper}) || type(self.{lower}) == int || type(self.{upper}) == int \
         || {} != {} || {} <= 1.000000001 * {}",
        is_amount(lower),
        is_amount(upper),
        value(lower),
        value(upper),
    );
    json!({"rule": rule, "message": format!("{lower} is more than {upper}; lower the first or raise the second")})
}

/// The rule that a field is not zero.
pub fn not_zero_rule(field: &str) -> Value {
    json!({
        "rule": format!("!has(self.{field}) || (type(self.{field}) == string && self.{field}.matches('[1-9]'))"),
        "message": format!("{field} must be more than zero; write a size such as 4Gi"),
    })
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use tranche_core::Share;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), cases: 5000, ..ProptestConfig::default() })]

        #[test]
        fn the_schema_and_the_parser_agree(text in " ?[-+]?[0159.]{0,4}[ \u{a0}]?(%|[kKmMgGx]?[iI]?[bB]?) ?") {
            thread_local!(static PATTERN: regex::Regex = regex::Regex::new(super::SPELLINGS).unwrap());
            let is_accepted = PATTERN.with(|pattern| pattern.is_match(&text));
            prop_assert_eq!(is_accepted, Share::parse_bound(&text).is_ok());
        }
    }
}

//! A share in a quota. The webhook gives the precise reason for a bad one, and the schema's rules
//! here stand in while it is away.

use std::borrow::Cow;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The spellings that [`tranche_core::Share::parse_bound`] takes, in RE2's syntax.
const SPELLINGS: &str = concat!(
    r"^[\s\pZ]*[+]?(0+[.]?|0*[.][0-9]+|0*1[.]0+",
    r"|0*([0-9]{1,2}([.][0-9]*)?|[.][0-9]+|100([.]0*)?)[\s\pZ]*%",
    r"|([0-9]+[.]?[0-9]*|[.][0-9]+)[\s\pZ]*([kKMgGtTpPeE]|(?i:[kmgtpe](ib?|b)|b)))[\s\pZ]*$",
);

/// An amount or a fraction, kept as it was written.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Bound(pub Value);

impl Bound {
    /// What was written.
    pub fn text(&self) -> String {
        self.0
            .as_str()
            .map_or_else(|| self.0.to_string(), String::from)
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

/// The rule that one field is no more than another, where both are amounts or both fractions.
pub fn rule_of_order(lower: &str, upper: &str) -> Value {
    let powers = ["k", "m", "g", "t", "p", "e"].into_iter().zip(1..);
    let units = powers.map(|(unit, power)| {
        format!(
            "'{unit}': 1e{}, '{unit}i': {}.0",
            3 * power,
            1u64 << (10 * power)
        )
    });
    let units = format!(
        "{{'': 1.0, '%': 1.0, {}}}",
        units.collect::<Vec<_>>().join(", ")
    );
    let value = |field: &str| {
        format!(
            "double('0' + self.{field}.find('[0-9]*[.]?[0-9]+')) * (self.{field}.matches('[%a-zA-Z]') \
             ? {units}[self.{field}.lowerAscii().find('[kmgtpe]i?|%')] : 100.0)"
        )
    };
    let is_amount = |field: &str| format!("self.{field}.matches('[a-zA-Z]')");
    let rule = format!(
        "!has(self.{lower}) || !has(self.{upper}) || type(self.{lower}) == int || type(self.{upper}) == int \
         || {} != {} || {} <= 1.000000001 * {}",
        is_amount(lower),
        is_amount(upper),
        value(lower),
        value(upper),
    );
    json!({"rule": rule, "message": format!("{lower} is more than {upper}")})
}

/// The rule that a field is not zero.
pub fn rule_of_something(field: &str) -> Value {
    json!({
        "rule": format!("!has(self.{field}) || (type(self.{field}) == string && self.{field}.matches('[1-9]'))"),
        "message": format!("{field} is no memory at all"),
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
            let taken = PATTERN.with(|pattern| pattern.is_match(&text));
            prop_assert_eq!(taken, Share::parse_bound(&text).is_ok());
        }
    }
}

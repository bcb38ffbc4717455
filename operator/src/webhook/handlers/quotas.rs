//! Checks a `GpuMemoryQuota`, with better messages than its schema can give.

use serde::Deserialize;
use serde_json::Value;
use tranche_api::{GpuMemoryQuotaSpec, Rules};
use tranche_core::{Bytes, Share};

use crate::webhook::{
    cards::CardSummary,
    context::{Context, Outcome},
};

/// The fields of the spec that hold a size, as JSON pointers.
const SIZE_FIELDS: [&str; 4] = ["/limit", "/guaranteed", "/perPod/default", "/perPod/max"];
/// The fields of the spec that hold a list or a map of strings.
const STRING_COLLECTIONS: [&str; 3] = [
    "/gpuSelector/nodeLabels",
    "/gpuSelector/models",
    "/podSelector/matchLabels",
];
const MAX_MODEL_WARNINGS: usize = 8;

pub fn admit(context: &Context, quota: &mut Value, old: Option<&Value>) -> Outcome {
    let Some(spec) = quota.get_mut("spec") else {
        return Ok(Vec::new());
    };
    if old.is_some_and(|old| old["spec"] == *spec) {
        return Ok(Vec::new());
    }
    quote_scalars(spec);
    // The schema refuses a spec of the wrong shape, and says which field is wrong.
    let Ok(parsed) = GpuMemoryQuotaSpec::deserialize(&*spec) else {
        return Ok(Vec::new());
    };
    let rules = Rules::read(&parsed)?;

    let mut warnings = Vec::new();
    let mut capacities = Vec::new();
    if let Some(cards) = &context.cards {
        warnings.extend(model_warnings(&rules, cards));
        capacities = cards.capacities_under(&rules);
    }
    warnings.extend(size_warnings(&rules, &capacities));
    // A Helm template leaves a null where a value is missing.
    for field in SIZE_FIELDS {
        if spec.pointer(field).is_some_and(Value::is_null) {
            warnings.push(format!(
                "spec{} is empty, so it has no effect; write a size, or remove the field",
                field.replace('/', ".")
            ));
        }
    }
    Ok(warnings)
}

/// YAML reads an unquoted `0.25`, `4090` or `true` as a type that the schema has no way to allow.
/// This turns such values into the strings that were meant.
fn quote_scalars(spec: &mut Value) {
    fn quote(value: &mut Value) {
        if value.is_number() || value.is_boolean() {
            *value = value.to_string().into();
        }
    }
    for field in SIZE_FIELDS {
        if let Some(size) = spec.pointer_mut(field)
            && size.is_f64()
        {
            quote(size);
        }
    }
    for field in STRING_COLLECTIONS {
        match spec.pointer_mut(field) {
            Some(Value::Object(map)) => map.values_mut().for_each(quote),
            Some(Value::Array(list)) => list.iter_mut().for_each(quote),
            _ => {}
        }
    }
}

fn model_warnings(rules: &Rules, cards: &CardSummary) -> Vec<String> {
    let known = cards.models_to_list();
    let unknown = rules
        .gpus
        .models
        .iter()
        .filter(|model| !cards.has_model(model));
    unknown
        .take(MAX_MODEL_WARNINGS)
        .map(|model| {
            format!("spec.gpuSelector.models: no card matches {model:?}; the cluster has {known:?}")
        })
        .collect()
}

/// Warns of sizes that contradict each other, given the capacities of the quota's present cards.
fn size_warnings(rules: &Rules, capacities: &[Bytes]) -> Vec<String> {
    let mut warnings = Vec::new();
    let limit = match rules.limit {
        Some(fraction @ Share::Fraction(_)) if !capacities.is_empty() => {
            Some(Share::Amount(fraction.of(capacities.iter().copied().sum())))
        }
        other => other,
    };
    if let Some(guaranteed @ Share::Amount(_)) = rules.guaranteed
        && let Some(limit) = limit
        && guaranteed.surely_exceeds(limit)
    {
        warnings.push(format!(
            "spec.guaranteed: {guaranteed} is more than the limit ({limit}), so not all of it can be used"
        ));
    }

    let Some(default) = rules.default else {
        return warnings;
    };
    let exceeds_on_every_card = |bound: Share| {
        if capacities.is_empty() {
            return default.surely_exceeds(bound);
        }
        capacities
            .iter()
            .all(|&card| default.of(card) > bound.of(card))
    };
    let bounds = [
        // A limit that is still a fraction is of all cards together, so it cannot be compared.
        (
            "the limit",
            limit.filter(|limit| matches!(limit, Share::Amount(_))),
        ),
        ("perPod.max", rules.max),
        (
            "the largest card",
            capacities.iter().max().copied().map(Share::Amount),
        ),
    ];
    for (name, bound) in bounds {
        if let Some(bound) = bound
            && exceeds_on_every_card(bound)
        {
            warnings.push(format!(
                "spec.perPod.default: {default} is more than {name} ({bound}), so no pod of that size can run"
            ));
            break;
        }
    }
    warnings
}

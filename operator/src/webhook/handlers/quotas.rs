//! Checks a quota of either kind, with better messages than its schema can give.

use serde::Deserialize;
use serde_json::Value;
use tranche_api::{ClusterGpuMemoryQuotaSpec, GpuMemoryQuotaSpec, Rules};
use tranche_core::{Bytes, Share, slices::SLICE};

use super::quota_teams;
use crate::webhook::{
    cards::CardSummary,
    context::{Context, Outcome},
};

/// The fields of the spec that hold a size, as JSON pointers.
const SIZE_FIELDS: [&str; 5] = [
    "/limit",
    "/guaranteed",
    "/elasticLimit",
    "/perPod/default",
    "/perPod/max",
];
/// The fields of the spec that hold a list or a map of strings.
const STRING_COLLECTIONS: [&str; 4] = [
    "/namespaceSelector/matchLabels",
    "/gpuSelector/nodeLabels",
    "/gpuSelector/models",
    "/podSelector/matchLabels",
];
const MAX_MODEL_WARNINGS: usize = 8;

pub fn admit(context: &Context, quota: &mut Value, old: Option<&Value>) -> Outcome {
    let text_at = |pointer| {
        quota
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned()
    };
    let (namespace, name) = (text_at("/metadata/namespace"), text_at("/metadata/name"));
    let Some(spec) = quota.get_mut("spec") else {
        return Ok(Vec::new());
    };
    if old.is_some_and(|old| old["spec"] == *spec) {
        return Ok(Vec::new());
    }
    quote_scalars(spec);
    // The schema refuses a spec of the wrong shape, and says which field is wrong.
    let read = if namespace.is_empty() {
        ClusterGpuMemoryQuotaSpec::deserialize(&*spec).map(|spec| Rules::read_cluster(&spec))
    } else {
        GpuMemoryQuotaSpec::deserialize(&*spec).map(|spec| Rules::read(&spec))
    };
    let Ok(rules) = read else {
        return Ok(Vec::new());
    };
    let rules = rules?;

    let mut warnings = Vec::new();
    let mut capacities = Vec::new();
    if let Some(cards) = &context.cards {
        warnings.extend(model_warnings(&rules, cards));
        capacities = cards.capacities_under(&rules);
    }
    warnings.extend(size_warnings(&rules, &capacities));
    warnings.extend(quota_teams::warnings(context, &namespace, &name, &rules));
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
/// This turns such values into the strings that were meant, and a quoted weight into a number.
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
    // So that the message says what is missing from `600`.
    if let Some(wait) = spec.get_mut("overrideDisruptionBudgetsAfter") {
        quote(wait);
    }
    for field in ["/weight", "/compute/maxWeight"] {
        if let Some(weight) = spec.pointer_mut(field)
            && let Some(Ok(number)) = weight.as_str().map(|text| text.trim().parse::<i32>())
        {
            *weight = number.into();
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
    let total: Bytes = capacities.iter().copied().sum();
    if let Some(Share::Amount(guaranteed)) = rules.guaranteed
        && !capacities.is_empty()
        && guaranteed > total
    {
        warnings.push(format!(
            "spec.guaranteed: {guaranteed} is more than the quota's cards have ({total}), so it cannot be kept"
        ));
    }
    for (field, size) in [
        ("limit", rules.limit),
        ("guaranteed", rules.guaranteed),
        ("elasticLimit", rules.elastic_limit),
        ("perPod.max", rules.max),
    ] {
        if let Some(Share::Amount(size)) = size
            && (Bytes(1)..SLICE).contains(&size)
        {
            warnings.push(format!(
                "spec.{field}: {size} is less than the smallest share ({SLICE}), so no pod fits in it"
            ));
        }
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

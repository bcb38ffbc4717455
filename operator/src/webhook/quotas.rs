//! Quotas at admission: checking one, and holding pods to its `perPod`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tranche_api::{
    GpuMemoryQuotaSpec, Rules,
    names::{self, DEFAULT_SIZE},
    request::{Problems, Request},
};
use tranche_core::{Bytes, Share, fit};

use super::{Cluster, cards::Cards};

const BOUNDS: [&str; 4] = ["/limit", "/guaranteed", "/perPod/default", "/perPod/max"];

pub fn admit(
    cluster: &Cluster,
    quota: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let Some(spec) = quota
        .get_mut("spec")
        .filter(|spec| old.map(|old| &old["spec"]) != Some(spec))
    else {
        return Ok(Vec::new());
    };
    // YAML reads an unquoted 0.25, 4090 or true as something that the schema has no way to allow.
    for bound in BOUNDS {
        spec.pointer_mut(bound)
            .filter(|value| value.is_f64())
            .into_iter()
            .for_each(quote);
    }
    for texts in [
        "/gpuSelector/nodeLabels",
        "/gpuSelector/models",
        "/podSelector/matchLabels",
    ] {
        match spec.pointer_mut(texts) {
            Some(Value::Object(map)) => map.values_mut().for_each(quote),
            Some(Value::Array(list)) => list.iter_mut().for_each(quote),
            _ => {}
        }
    }
    // The schema refuses a spec of the wrong shape, and says which field it is.
    let Ok(read) = GpuMemoryQuotaSpec::deserialize(&*spec) else {
        return Ok(Vec::new());
    };
    let mut warnings = warnings(&Rules::read(&read)?, cluster.cards.as_deref());
    // As a chart leaves one whose value is missing.
    for bound in BOUNDS
        .iter()
        .filter(|bound| spec.pointer(bound).is_some_and(Value::is_null))
    {
        let field = bound.replace('/', ".");
        warnings.push(format!(
            "spec{field} is empty, and has no effect; write a size or remove it"
        ));
    }
    Ok(warnings)
}

/// What keeps a quota from doing as its writer meant, with today's cards.
fn warnings(rules: &Rules, cards: Option<&Cards>) -> Vec<String> {
    let mut warnings = Vec::new();
    if let Some(cards) = cards {
        for model in rules
            .gpus
            .models
            .iter()
            .filter(|model| !cards.has_model(model))
            .take(8)
        {
            let known = cards.some_models();
            warnings.push(format!(
                "spec.gpuSelector.models: no card matches {model:?}; there are {known:?}"
            ));
        }
    }
    let selected = cards
        .map(|cards| cards.selected_by(&rules.gpus))
        .unwrap_or_default();
    let all: Bytes = selected.iter().copied().sum();
    let limit = rules.limit.map(|limit| match limit {
        Share::Fraction(_) if !selected.is_empty() => Share::Amount(limit.of(all)),
        _ => limit,
    });
    if let (Some(guaranteed @ Share::Amount(_)), Some(limit)) = (rules.guaranteed, limit)
        && guaranteed.surely_exceeds(limit)
    {
        warnings.push(format!(
            "spec.guaranteed: {guaranteed} is more than the limit ({limit})"
        ));
    }
    let Some(default) = rules.default else {
        return warnings;
    };
    // What holds of each card that a pod could land on.
    let exceeds = |bound: Share| {
        let on_card = |card: &Bytes| default.of(*card) > bound.of(*card);
        if selected.is_empty() {
            default.surely_exceeds(bound)
        } else {
            selected.iter().all(on_card)
        }
    };
    let largest = selected.iter().max().copied().map(Share::Amount);
    let limit = limit.filter(|limit| matches!(limit, Share::Amount(_)));
    let bounds = [
        ("the limit", limit),
        ("perPod.max", rules.max),
        ("the largest card", largest),
    ];
    for (name, bound) in bounds {
        if let Some(bound) = bound.filter(|bound| exceeds(*bound)) {
            warnings.push(format!(
                "spec.perPod.default: {default} is more than {name} ({bound}), so no pod of that size can run"
            ));
            break;
        }
    }
    warnings
}

fn quote(value: &mut Value) {
    if value.is_number() || value.is_boolean() {
        *value = value.to_string().into();
    }
}

impl Cluster {
    /// The quotas that cover a pod or a template, each with its name.
    fn covering(&self, pod: &Value) -> impl Iterator<Item = &(String, Rules)> {
        let labels = BTreeMap::deserialize(&pod["metadata"]["labels"]).unwrap_or_default();
        self.quotas
            .iter()
            .filter(move |(_, rules)| rules.covers(&labels))
    }

    pub fn has_limit(&self, pod: &Value) -> bool {
        self.covering(pod).any(|(_, rules)| rules.limit.is_some())
    }

    /// The share for which `default` stands. A quota for some pods wins over one for all, and one for
    /// all cards over one for some.
    pub fn default_share(&self, pod: &Value) -> Result<Share, String> {
        let rank = |rules: &Rules| (rules.pods.selects_all(), !rules.gpus.selects_all());
        let offers = self
            .covering(pod)
            .filter_map(|(name, rules)| Some((rank(rules), name, rules.default?)));
        let mut offers: Vec<_> = offers.collect();
        offers.sort_by_key(|(rank, name, _)| (*rank, *name));
        let Some((rank, name, share)) = offers.first() else {
            return Err("no GpuMemoryQuota that covers this pod has a perPod.default; write a size such as 4Gi".into());
        };
        match offers
            .iter()
            .find(|other| other.0 == *rank && other.2 != *share)
        {
            Some((_, rival, theirs)) => Err(format!(
                "the default is {share} by quota {name} and {theirs} by quota {rival}; write a size"
            )),
            None => Ok(*share),
        }
    }

    /// Says so if a `perPod.max` rules the request out on every card.
    pub fn over_maximum(&self, pod: &Value, request: &Request) -> Option<String> {
        let smallest = self.smallest_card();
        let each = request.pools.iter().map(|pool| &pool.need);
        let least = fit::peak(
            each.clone()
                .map(|it| (&it.stages, it.share.of(smallest).times(it.cards))),
        );
        self.covering(pod).filter(|(_, rules)| rules.gpus.selects_all()).find_map(|(name, rules)| {
            let most = rules.max?;
            let asked = each.clone().map(|need| need.share).chain([Share::Amount(least)]).find(|it| it.surely_exceeds(most))?;
            Some(format!("the pod asks for {asked} of GPU memory, and quota {name} allows a pod at most {most}"))
        })
    }
}

/// The annotations of a pod or a template that leave a size to the quota.
pub fn defaulted(pod: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    let annotations = pod
        .pointer_mut("/metadata/annotations")
        .and_then(Value::as_object_mut);
    let is_default = |text: &str| text.trim().eq_ignore_ascii_case(DEFAULT_SIZE);
    let all = annotations.into_iter().flatten();
    all.filter(move |(key, value)| names::is_size(key) && value.as_str().is_some_and(is_default))
}

/// Whether a pod, or a Job's template, has any of those.
pub fn takes_default(object: &Value) -> bool {
    let metadata = object
        .pointer("/spec/template/metadata")
        .unwrap_or(&object["metadata"]);
    defaulted(&mut serde_json::json!({"metadata": metadata}))
        .next()
        .is_some()
}

/// Writes the quota's default out, so that the pod keeps its size when the quota changes.
pub fn fill_defaults(cluster: &Cluster, pod: &mut Value) -> Result<(), Problems> {
    let share = cluster.default_share(pod);
    defaulted(pod).try_for_each(|(key, value)| {
        *value = share
            .as_ref()
            .map_err(|why| Problems(vec![format!("{key}: {why}")]))?
            .to_string()
            .into();
        Ok(())
    })
}

//! HAMi, Volcano and Aliyun, whose pods ask for GPU memory in a container's resources.
//!
//! Each `translate_*` function returns whether the pod was written for that project.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::Value;
use tranche_api::{
    containers::whole_number,
    names::{self, CONTAINER_GPU_MEMORY, GPUS, WHOLE_CARDS},
};
use tranche_core::Bytes;

use super::{
    compute,
    settings::{CompatSettings, Peer},
    translation::Translation,
    variables,
};
use crate::webhook::json::{CONTAINER_LISTS, RESOURCE_LISTS, container_mut, items};

/// The environment variables with which a container loosens its limits under those projects.
const OVERRIDING_VARIABLES: [&str; 3] = [
    "CUDA_DISABLE_CONTROL",
    "CUDA_OVERSUBSCRIBE",
    compute::POLICY_VARIABLE,
];

const HAMI_CORES: &str = "nvidia.com/gpucores";
const VOLCANO_CORES: &str = "volcano.sh/vgpu-cores";

/// The names of one project's resources.
struct ResourceNames {
    /// The number of cards.
    count: Option<&'static str>,
    /// The memory on each card, in units of `unit_mib`.
    amount: &'static str,
    /// The memory on each card, as a percentage.
    percent: Option<&'static str>,
    /// Which of those two counts if a container has both.
    precedence: Precedence,
    /// The resources that are not about memory.
    compute: &'static [&'static str],
    /// The first of those, if it is a percentage of cores and they are to take effect.
    cores: Option<&'static str>,
    unit_mib: u32,
}

#[derive(Clone, Copy)]
enum Precedence {
    Amount,
    Percent,
}

impl ResourceNames {
    fn all(&self) -> impl Iterator<Item = &'static str> {
        let translated = [self.count, Some(self.amount), self.percent];
        translated
            .into_iter()
            .flatten()
            .chain(self.compute.iter().copied())
    }
}

pub fn translate_hami(translation: &mut Translation, settings: &CompatSettings) -> bool {
    let resources = ResourceNames {
        count: Some(WHOLE_CARDS),
        amount: "nvidia.com/gpumem",
        percent: Some("nvidia.com/gpumem-percentage"),
        precedence: Precedence::Amount,
        compute: &[HAMI_CORES, compute::PRIORITY],
        cores: settings.peer_compute.then_some(HAMI_CORES),
        unit_mib: settings.hami_memory_factor,
    };
    // `nvidia.com/gpu` alone is also how a pod asks NVIDIA's device plugin for whole cards.
    let has_hami_resource = resources
        .all()
        .any(|name| name != WHOLE_CARDS && pod_asks_for(translation.pod, name));
    let has_hami_annotation = translation
        .original_annotations
        .keys()
        .any(|key| Peer::Hami.owns_key(key));
    let is_for_hami = has_hami_resource || has_hami_annotation || settings.hami_bare_gpus;
    let has_opted_out = translation.pod["metadata"]["labels"]["hami.io/webhook"] == "ignore";
    is_for_hami && !has_opted_out && translate(translation, &resources)
}

pub fn translate_volcano(translation: &mut Translation, settings: &CompatSettings) -> bool {
    let resources = ResourceNames {
        count: Some("volcano.sh/vgpu-number"),
        amount: "volcano.sh/vgpu-memory",
        percent: Some("volcano.sh/vgpu-memory-percentage"),
        precedence: Precedence::Percent,
        compute: &[VOLCANO_CORES],
        cores: settings.peer_compute.then_some(VOLCANO_CORES),
        unit_mib: settings.volcano_memory_factor,
    };
    translate(translation, &resources)
}

pub fn translate_aliyun(translation: &mut Translation, settings: &CompatSettings) -> bool {
    let resources = ResourceNames {
        count: None,
        amount: "aliyun.com/gpu-mem",
        percent: None,
        precedence: Precedence::Amount,
        compute: &["aliyun.com/gpu-core.percentage", "aliyun.com/gpu-count"],
        cores: None,
        unit_mib: settings.aliyun_memory_factor,
    };
    for index in 0..containers(translation.pod).count() {
        let container = container_mut(translation.pod, index);
        if let Some(units) = quantity(container, resources.amount).map(String::from) {
            variables::set_for_aliyun(container, &units);
        }
    }
    translate(translation, &resources)
}

fn translate(translation: &mut Translation, resources: &ResourceNames) -> bool {
    let Some(theirs) = resources
        .all()
        .find(|name| pod_asks_for(translation.pod, name))
    else {
        return false;
    };
    if let Some(ours) = translation
        .original_annotations
        .keys()
        .find(|key| names::is_size(key))
    {
        translation.refuse(format!(
            "the pod has both {ours} and {theirs}; remove one of the two"
        ));
        return false;
    }
    let asks_for_count = resources
        .count
        .is_some_and(|name| pod_asks_for(translation.pod, name));

    if let Some(cores) = resources.cores {
        compute::translate(translation, cores);
    }
    let mut card_counts = Vec::new();
    for index in 0..containers(translation.pod).count() {
        let container = container_mut(translation.pod, index);
        let original = container.clone();
        remove_resources(container, resources);
        if let Some(count) = translate_container(translation, resources, &original) {
            card_counts.push(count);
        }
    }
    card_counts.dedup();

    // A project with no resource for the number of cards always gives one card.
    let Some(count_resource) = resources.count else {
        return true;
    };
    // One card needs no annotation, but an annotation that is already there may disagree.
    let may_disagree = asks_for_count && translation.original_annotations.contains_key(GPUS);
    match card_counts[..] {
        [] => {}
        [1] if !may_disagree => {}
        [count] => translation.annotate(GPUS, &count.to_string(), count_resource),
        _ => translation.refuse(format!(
            "{count_resource}: each container must ask for the same number of cards"
        )),
    }
    true
}

/// Gives a container a pool in place of the project's resources. Returns the pool's number of
/// cards, or `None` if the container asks for none of those resources.
fn translate_container(
    translation: &mut Translation,
    resources: &ResourceNames,
    container: &Value,
) -> Option<u64> {
    let asks_for = |name: &str| quantity(container, name).is_some();
    if !resources.all().any(asks_for) {
        return None;
    }
    let takes_effect = resources.cores.is_some();
    for name in resources
        .compute
        .iter()
        .filter(|name| !takes_effect && asks_for(name))
    {
        let reason = if name.starts_with("aliyun") {
            "Tranche has no equivalent"
        } else {
            "the chart value peers.compute is off"
        };
        translation.ignore(name, reason);
    }
    for variable in items(&container["env"]) {
        if let Some(name) = variable["name"].as_str()
            && OVERRIDING_VARIABLES.contains(&name)
            && !(takes_effect && name == compute::POLICY_VARIABLE)
        {
            translation.ignore(name, "no environment variable can change a pod's limit");
        }
    }

    let count = resources
        .count
        .and_then(|name| plain_number(translation, container, name));
    let size = translate_size(translation, resources, container);
    let key = format!("{CONTAINER_GPU_MEMORY}{}", container["name"].as_str()?);
    translation.annotate(&key, &size, resources.amount);
    Some(count.unwrap_or(1))
}

/// A container's size as an annotation gives it. With no size, it has the whole card.
fn translate_size(
    translation: &mut Translation,
    resources: &ResourceNames,
    container: &Value,
) -> String {
    let unit = Bytes::mib(resources.unit_mib.into());
    let amount = plain_number(translation, container, resources.amount).map(|units| {
        let size = Bytes(unit.0.saturating_mul(units));
        (resources.amount, size.to_string())
    });
    let percent = resources.percent.and_then(|resource| {
        let percent = plain_number(translation, container, resource)?;
        Some((resource, format!("{}%", percent.min(100))))
    });
    let sizes = match resources.precedence {
        Precedence::Amount => [amount, percent],
        Precedence::Percent => [percent, amount],
    };
    let mut sizes = sizes.into_iter().flatten();
    let Some((used, size)) = sizes.next() else {
        return "100%".into();
    };
    if let Some((ignored, _)) = sizes.next() {
        translation.ignore(
            ignored,
            &format!("{used} is also set, and takes precedence"),
        );
    }
    size
}

/// How many units of a resource a container asks for. A quantity with a unit is refused.
fn plain_number(translation: &mut Translation, container: &Value, resource: &str) -> Option<u64> {
    let text = quantity(container, resource)?;
    // The API server writes 3000 as 3k. Any other suffix was meant as a unit.
    let digits = text.trim_end_matches('k');
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        translation.refuse(format!(
            "{resource}: {text} is not a plain number; this resource has a fixed unit, so write the number without one"
        ));
    }
    Some(whole_number(&Quantity(text.into())))
}

fn remove_resources(container: &mut Value, resources: &ResourceNames) {
    for list in RESOURCE_LISTS {
        if let Some(Value::Object(amounts)) = container.pointer_mut(&format!("/resources/{list}")) {
            amounts.retain(|name, _| resources.all().all(|theirs| theirs != name));
        }
    }
}

/// A container's limit of a resource, or else its request. Zero is the same as none.
fn quantity<'a>(container: &'a Value, resource: &str) -> Option<&'a str> {
    let found = RESOURCE_LISTS
        .iter()
        .find_map(|list| container["resources"][list][resource].as_str());
    found.filter(|text| *text != "0")
}

fn pod_asks_for(pod: &Value, resource: &str) -> bool {
    containers(pod).any(|container| quantity(container, resource).is_some())
}

fn containers(pod: &Value) -> impl Iterator<Item = &Value> {
    CONTAINER_LISTS
        .into_iter()
        .flat_map(|list| items(&pod["spec"][list]))
}

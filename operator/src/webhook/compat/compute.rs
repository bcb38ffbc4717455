//! HAMi's and Volcano's resources for compute. Both projects hand them to the same library, HAMi-core.
//!
//! It holds a container to its percentage of cores only while others use the card, which is what a
//! weight does. With `GPU_CORE_UTILIZATION_POLICY=force` it always does, and with `disable` never.

use serde_json::Value;
use tranche_api::names::{COMPUTE_CLASS, COMPUTE_LIMIT, COMPUTE_WEIGHT};

use super::translation::Translation;
use crate::webhook::json::{RESOURCE_LISTS, items};

pub const POLICY_VARIABLE: &str = "GPU_CORE_UTILIZATION_POLICY";
/// With 0, pods of the default priority are held back while this one works.
pub const PRIORITY: &str = "nvidia.com/priority";

/// `cores` is the name of the project's resource. A pod has one weight, so its containers' are added.
pub fn translate(translation: &mut Translation, cores: &str) {
    let spec = translation.pod["spec"].clone();
    let (init, regular) = (items(&spec["initContainers"]), items(&spec["containers"]));
    let all = || init.iter().chain(regular);
    let percent = |container: &Value| {
        let count = amount(container, cores)
            .map(|text| text.parse::<u32>().map_or(100, |count| count.min(100)));
        count
            .filter(|_| !has_policy(container, "disable"))
            .unwrap_or(0)
    };
    let together: u32 = regular.iter().map(percent).sum();
    let total = init.iter().map(percent).fold(together, u32::max).min(100);
    if total > 0 {
        translation.annotate(COMPUTE_WEIGHT, &total.to_string(), cores);
        let mut holders = all().filter(|container| percent(container) > 0);
        if total < 100 && holders.all(|container| has_policy(container, "force")) {
            translation.annotate(COMPUTE_LIMIT, &format!("{total}%"), cores);
        }
    }
    if all().any(|container| amount(container, PRIORITY) == Some("0")) {
        translation.annotate(COMPUTE_CLASS, "latency", PRIORITY);
    }
}

fn amount<'a>(container: &'a Value, resource: &str) -> Option<&'a str> {
    let mut lists = RESOURCE_LISTS.iter();
    lists.find_map(|list| container["resources"][list][resource].as_str())
}

fn has_policy(container: &Value, policy: &str) -> bool {
    let mut variables = items(&container["env"]).iter();
    let value = variables
        .rfind(|variable| variable["name"] == POLICY_VARIABLE)
        .and_then(|variable| variable["value"].as_str());
    value.is_some_and(|value| value.eq_ignore_ascii_case(policy))
}

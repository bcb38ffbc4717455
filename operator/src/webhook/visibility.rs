//! Keeps `NVIDIA_VISIBLE_DEVICES` from giving a container cards that are not its own.
//!
//! CUDA images set it to `all`. The value from a device plugin wins over the image's, the pod's
//! `envFrom` wins over that, and its `env` over everything.

use k8s_openapi::api::core::v1::{Container, EnvVar};
use serde_json::{Value, json};
use tranche_api::{
    containers,
    names::{CONTAINERS, GPU_UUIDS, NO_DEVICES, VISIBLE_DEVICES, WHOLE_CARDS},
    request::{Problems, Request},
};

use super::{Cluster, json::list};

/// What a container of a pod with a share is to have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Share,
    /// From NVIDIA's device plugin.
    WholeCards,
    Nothing,
}

impl Access {
    pub fn of(container: &Container, request: &Request) -> Self {
        if request.includes(&container.name) {
            Self::Share
        } else if containers::count(container, WHOLE_CARDS) > 0 {
            Self::WholeCards
        } else {
            Self::Nothing
        }
    }
}

/// Edits `container`, of which `read` is the typed form.
pub fn confine(container: &mut Value, read: &Container, access: Access) {
    let picks = settings(read).any(picks_cards);
    match access {
        // The node sees this, and gives such a container its card without the toolkit.
        Access::Share if may_import_setting(read) => set_no_devices(container),
        Access::Share => remove_setting(container),
        Access::WholeCards if picks => remove_setting(container),
        Access::Nothing if picks || settings(read).next().is_none() => set_no_devices(container),
        Access::WholeCards | Access::Nothing => {}
    }
}

/// Says so if the container will not get the cards that its own value asks for.
pub fn warning(container: &Container, access: Access) -> Option<String> {
    let setting = settings(container).find(|setting| picks_cards(setting))?;
    let why = match access {
        Access::Nothing => format!("it has no share, and so no card; name it in {CONTAINERS}"),
        _ if setting.value.as_deref() == Some("all") => return None,
        Access::Share => format!("it gets the card of its share, which {GPU_UUIDS} can choose"),
        Access::WholeCards => format!("it gets the cards that {WHOLE_CARDS} gives it"),
    };
    Some(format!(
        "{VISIBLE_DEVICES} is ignored in container {:?}: {why}",
        container.name
    ))
}

/// Gives no card to the containers that `kubectl debug` adds. Those that exist cannot be changed.
pub fn admit_ephemeral(
    _: &Cluster,
    pod: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    let existing = old.and_then(|old| old["spec"]["ephemeralContainers"].as_array());
    let is_new = |container: &&mut Value| {
        !existing
            .into_iter()
            .flatten()
            .any(|old| old["name"] == container["name"])
    };
    let all = pod
        .pointer_mut("/spec/ephemeralContainers")
        .and_then(Value::as_array_mut);
    let mut warnings = Vec::new();
    for container in all.into_iter().flatten().filter(is_new) {
        let read: Container = serde_json::from_value(container.clone())
            .map_err(|error| Problems(vec![error.to_string()]))?;
        if settings(&read).any(picks_cards) {
            warnings.push(format!(
                "{VISIBLE_DEVICES} is ignored: an ephemeral container gets no card; use kubectl exec"
            ));
        }
        confine(container, &read, Access::Nothing);
    }
    Ok(warnings)
}

pub fn is_setting(variable: &Value) -> bool {
    variable["name"] == VISIBLE_DEVICES
}

fn settings(container: &Container) -> impl Iterator<Item = &EnvVar> {
    container
        .env
        .iter()
        .flatten()
        .filter(|variable| variable.name == VISIBLE_DEVICES)
}

fn picks_cards(setting: &EnvVar) -> bool {
    let value = setting.value.as_deref().unwrap_or_default();
    setting.value_from.is_some() || !["", "none", NO_DEVICES].contains(&value)
}

/// Whether a ConfigMap or a Secret could set the variable, now or when the container restarts.
fn may_import_setting(container: &Container) -> bool {
    let mut sources = container.env_from.iter().flatten();
    sources.any(|source| VISIBLE_DEVICES.starts_with(source.prefix.as_deref().unwrap_or_default()))
}

fn remove_setting(container: &mut Value) {
    if let Some(Value::Array(variables)) = container.get_mut("env") {
        variables.retain(|variable| !is_setting(variable));
    }
}

fn set_no_devices(container: &mut Value) {
    let variables = list(&mut container["env"]);
    let place = variables.iter().position(is_setting);
    variables.retain(|variable| !is_setting(variable));
    let setting = json!({"name": VISIBLE_DEVICES, "value": NO_DEVICES});
    variables.insert(place.unwrap_or(variables.len()), setting);
}

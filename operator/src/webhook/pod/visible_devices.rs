//! Keeps `NVIDIA_VISIBLE_DEVICES` from giving a container cards that are not its own.
//!
//! CUDA images set the variable to `all`. A device plugin's value overrides the image's, the pod's
//! `envFrom` overrides that, and its `env` overrides everything.

use k8s_openapi::api::core::v1::{Container, EnvVar};
use serde_json::{Value, json};
use tranche_api::{
    containers,
    names::{CONTAINERS, GPU_UUIDS, NO_DEVICES, VISIBLE_DEVICES, WHOLE_CARDS},
    request::Request,
};

use crate::webhook::json::ensure_list;

/// What GPU access a container of a pod with a share is meant to have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Share,
    /// Whole cards, from NVIDIA's device plugin.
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

/// Sets or removes the variable in `container`, of which `parsed` is the typed form.
pub fn confine(container: &mut Value, parsed: &Container, access: Access) {
    let is_unset = definitions(parsed).next().is_none();
    match access {
        // The agent sees this value, and gives such a container its card without the toolkit.
        Access::Share if may_import_variable(parsed) => set_no_devices(container),
        Access::Share => remove_variable(container),
        Access::WholeCards if asks_for_cards(parsed) => remove_variable(container),
        Access::Nothing if asks_for_cards(parsed) || is_unset => set_no_devices(container),
        Access::WholeCards | Access::Nothing => {}
    }
}

/// Warns if a container will not get the cards that its own value of the variable asks for.
pub fn warning(container: &Container, access: Access) -> Option<String> {
    let variable = definitions(container).find(|variable| selects_cards(variable))?;
    let reason = match access {
        Access::Nothing => {
            format!("it has no share, so it gets no card; to give it one, list it in {CONTAINERS}")
        }
        _ if variable.value.as_deref() == Some("all") => return None,
        Access::Share => {
            format!("it gets the card of its share; to choose that card, set {GPU_UUIDS}")
        }
        Access::WholeCards => format!("it gets the cards that {WHOLE_CARDS} gives it"),
    };
    Some(format!(
        "{VISIBLE_DEVICES} is ignored in container {:?}: {reason}",
        container.name
    ))
}

/// Whether a container's `env` sets the variable to a value that could select cards.
pub fn asks_for_cards(container: &Container) -> bool {
    definitions(container).any(selects_cards)
}

/// Whether an entry of `env` defines the variable.
pub fn is_definition(entry: &Value) -> bool {
    entry["name"] == VISIBLE_DEVICES
}

fn definitions(container: &Container) -> impl Iterator<Item = &EnvVar> {
    let variables = container.env.iter().flatten();
    variables.filter(|variable| variable.name == VISIBLE_DEVICES)
}

fn selects_cards(variable: &EnvVar) -> bool {
    let value = variable.value.as_deref().unwrap_or_default();
    variable.value_from.is_some() || !["", "none", NO_DEVICES].contains(&value)
}

/// Whether a ConfigMap or a Secret could set the variable, now or when the container restarts.
fn may_import_variable(container: &Container) -> bool {
    let mut sources = container.env_from.iter().flatten();
    sources.any(|source| VISIBLE_DEVICES.starts_with(source.prefix.as_deref().unwrap_or_default()))
}

fn remove_variable(container: &mut Value) {
    if let Some(Value::Array(env)) = container.get_mut("env") {
        env.retain(|entry| !is_definition(entry));
    }
}

/// The variable keeps its position, because later variables may refer to it.
pub fn set_no_devices(container: &mut Value) {
    let env = ensure_list(&mut container["env"]);
    let position = env.iter().position(is_definition);
    env.retain(|entry| !is_definition(entry));
    let no_devices = json!({"name": VISIBLE_DEVICES, "value": NO_DEVICES});
    env.insert(position.unwrap_or(env.len()), no_devices);
}

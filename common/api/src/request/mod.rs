//! Reading what a pod, or a pod template, asks for.

mod keys;
mod selector;

use std::{collections::BTreeMap, fmt, str::FromStr};

use k8s_openapi::{
    api::core::v1::{Container, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use tranche_core::{Share, excerpt, fit::DeviceRequest, slices};

pub use self::{
    keys::near_misses,
    selector::{Choice, DeviceSelector, MAX_GPUS},
};
use crate::{
    containers,
    names::{self, ALLOCATOR, CONTAINER_GPU_MEMORY, CONTAINERS, GPU_MEMORY, GPUS, SLICES},
};

/// The most containers of one pod that can hold a share.
pub const MAX_HOLDERS: usize = 32;

const DEFAULT_CONTAINER: &str = "kubectl.kubernetes.io/default-container";
/// Containers that common injectors put before the application.
const SIDECARS: [&str; 15] = [
    "azwi-proxy",
    "cloud-sql-proxy",
    "consul-dataplane",
    "daprd",
    "envoy",
    "gke-gcsfuse-sidecar",
    "istio-proxy",
    "kuma-sidecar",
    "linkerd-proxy",
    "oauth-proxy",
    "otc-container",
    "queue-proxy",
    "traffic-agent",
    "vault-agent",
    "wait",
];

/// The pools that a pod asks for. None, if it has nothing to do with Tranche.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// Each container is in at most one.
    pub pools: Vec<Pool>,
    /// None leaves it to the cluster's default.
    pub allocator: Option<Allocator>,
    /// Which cards it would have.
    pub selector: DeviceSelector,
}

/// Where a program's frameworks get their memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allocator {
    /// Each from its own allocator, unless the program installs Tranche's.
    #[default]
    Native,
    /// All from Tranche's pool.
    Shared,
}

impl FromStr for Allocator {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named = |choice: &Self| choice.to_string().eq_ignore_ascii_case(text.trim());
        [Self::Native, Self::Shared]
            .into_iter()
            .find(named)
            .ok_or_else(|| {
                format!(
                    "{:?} is not an allocator; write shared or native",
                    excerpt(text)
                )
            })
    }
}

impl fmt::Display for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Shared {
            "shared"
        } else {
            "native"
        })
    }
}

/// One budget, and the containers that are to draw on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    /// The annotation or resource that asks for it.
    pub source: String,
    /// The containers' names.
    pub containers: Vec<String>,
    /// Its size and lifetime.
    pub need: DeviceRequest,
}

/// Everything that is wrong with a request, each with what to write instead.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct Problems(pub Vec<String>);

impl Request {
    /// Reads the annotations and resources of a pod or a template.
    pub fn read(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Self, Problems> {
        let none = BTreeMap::new();
        let annotations = metadata.annotations.as_ref().unwrap_or(&none);
        let ours = annotations.keys().filter(|key| names::is_ours(key));
        if ours.count() > MAX_HOLDERS + 16 {
            return Err(too_many());
        }
        let problems = keys::check(metadata, spec);
        let mut reader = Reader {
            annotations,
            spec,
            gpus: 1,
            request: Self::default(),
            problems,
        };
        reader.gpus = reader.setting(GPUS, selector::parse_gpus).unwrap_or(1);
        reader.read_container_pools();
        reader.read_pod_pool();
        reader.read_slices();
        reader.request.allocator = reader.setting(ALLOCATOR, str::parse);
        reader.request.selector = reader.read_wishes();
        if reader.request.pools.is_empty() && reader.problems.is_empty() {
            let idle = keys::SETTINGS
                .iter()
                .filter(|key| annotations.contains_key(**key));
            let advice = |key| format!("{key} needs a share of a GPU; add {GPU_MEMORY}");
            reader.problems.extend(idle.map(advice));
        }
        if reader.request.holders().count() > MAX_HOLDERS {
            return Err(too_many());
        }
        if reader.problems.is_empty() {
            Ok(reader.request)
        } else {
            Err(Problems(reader.problems))
        }
    }

    /// What each pool needs.
    pub fn needs(&self) -> Vec<DeviceRequest> {
        self.pools.iter().map(|pool| pool.need.clone()).collect()
    }

    /// Whether a container is in one of the pools.
    pub fn includes(&self, container: &str) -> bool {
        self.holders().any(|name| name == container)
    }

    fn holders(&self) -> impl Iterator<Item = &String> {
        self.pools.iter().flat_map(|pool| &pool.containers)
    }
}

fn too_many() -> Problems {
    Problems(vec![format!(
        "at most {MAX_HOLDERS} containers of a pod can hold a share of GPU memory"
    )])
}

struct Reader<'a> {
    annotations: &'a BTreeMap<String, String>,
    spec: &'a PodSpec,
    gpus: usize,
    request: Request,
    problems: Vec<String>,
}

impl Reader<'_> {
    /// An annotation's value, if it is there and can be read.
    fn setting<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let parsed = parse(self.annotations.get(key)?);
        parsed
            .map_err(|error| self.problems.push(format!("{key}: {error}")))
            .ok()
    }

    fn read_container_pools(&mut self) {
        for (key, value) in self.annotations {
            if let Some(name) = key.strip_prefix(CONTAINER_GPU_MEMORY)
                && self.exists(key, name)
            {
                self.add_written(key, value, vec![name.into()]);
            }
        }
    }

    fn read_pod_pool(&mut self) {
        let list = self.annotations.get(CONTAINERS);
        let Some(value) = self.annotations.get(GPU_MEMORY) else {
            if list.is_some() {
                self.problems.push(format!(
                    "{CONTAINERS} has no pool to share; add {GPU_MEMORY}"
                ));
            }
            return;
        };
        let names = match list {
            Some(list) => self.listed_containers(list),
            None => self.default_container().into_iter().collect(),
        };
        self.add_written(GPU_MEMORY, value, names);
    }

    fn listed_containers(&mut self, list: &str) -> Vec<String> {
        let separates = |c: char| c == ',' || c == ';' || c.is_whitespace();
        let mut listed: Vec<_> = list
            .split(separates)
            .filter(|name| !name.is_empty())
            .collect();
        listed.sort_unstable();
        listed.dedup();
        if listed.is_empty() {
            self.problems.push(format!(
                "{CONTAINERS} is empty; name a container, or leave it out"
            ));
        }
        listed.truncate(MAX_HOLDERS + 1);
        listed.retain(|name| self.exists(CONTAINERS, name));
        for name in listed.iter().filter(|name| self.request.includes(name)) {
            self.problems.push(format!(
                "container {name:?} is in {CONTAINERS} and has a pool of its own; remove one of the two"
            ));
        }
        listed.into_iter().map(String::from).collect()
    }

    fn default_container(&mut self) -> Option<String> {
        let preferred = self.annotations.get(DEFAULT_CONTAINER);
        let rank = |c: &&Container| {
            (
                Some(&c.name) != preferred,
                SIDECARS.contains(&c.name.as_str()),
            )
        };
        let unserved = self
            .spec
            .containers
            .iter()
            .filter(|c| !self.request.includes(&c.name));
        let chosen = unserved
            .min_by_key(rank)
            .map(|container| container.name.clone());
        if chosen.is_none() {
            self.problems.push(format!(
                "no container is left for {GPU_MEMORY}; remove it, or name its containers in {CONTAINERS}"
            ));
        }
        chosen
    }

    /// A container that no annotation covers gets a pool of the slices that it asks for. They are
    /// divided among its cards, so that whatever counts slices counts all that it books.
    fn read_slices(&mut self) {
        for container in containers::all(self.spec) {
            let (name, count) = (&container.name, containers::count(container, SLICES));
            if count == 0 || self.request.includes(name) || self.request.pools.len() > MAX_HOLDERS {
                continue;
            }
            let gpus = self.gpus as u64;
            if !count.is_multiple_of(gpus) {
                self.problems.push(format!(
                    "container {name:?}: {count} slices cannot be divided among {gpus} cards; write {}",
                    count.next_multiple_of(gpus)
                ));
            }
            self.add(
                SLICES,
                Share::Amount(slices::size(count / gpus)),
                vec![name.clone()],
            );
        }
    }

    fn exists(&mut self, key: &str, name: &str) -> bool {
        let names = || containers::all(self.spec).map(|container| container.name.as_str());
        let exists = names().any(|known| known == name);
        if !exists {
            let known = names().take(MAX_HOLDERS).collect::<Vec<_>>().join(", ");
            self.problems.push(format!(
                "{key}: the pod has no container {name:?}; write one of: {known}"
            ));
        }
        exists
    }

    fn add_written(&mut self, key: &str, value: &str, containers: Vec<String>) {
        let least = slices::size(containers.len() as u64);
        match value.parse() {
            Ok(Share::Amount(bytes)) if bytes < least => self.problems.push(format!(
                "{key}: {bytes} is too little for {} containers; write {least} or more",
                containers.len()
            )),
            Ok(share) => self.add(key, share, containers),
            Err(error) => self.problems.push(format!("{key}: {error}")),
        }
    }

    fn add(&mut self, source: &str, share: Share, containers: Vec<String>) {
        let stages = containers::stages_of(self.spec, &containers);
        let need = DeviceRequest {
            share,
            cards: self.gpus,
            containers: containers.len() as u64,
            stages,
        };
        self.request.pools.push(Pool {
            source: source.into(),
            containers,
            need,
        });
    }
}

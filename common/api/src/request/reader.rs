//! Turns a pod's annotations and resources into a [`Request`].

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Container, PodSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use tranche_core::{
    Share,
    compute::{self, Compute},
    elastic::{self, Elastic},
    excerpt,
    fit::PoolRequest,
    selector::DeviceSelector,
    share::BadShare,
    slices,
};

use super::{
    keys, selector,
    types::{MAX_GPUS, MAX_HOLDERS, Pool, Request},
};
use crate::{
    containers,
    names::{
        self, ALLOCATOR, APART, COMPUTE_CLASS, COMPUTE_LIMIT, COMPUTE_WEIGHT, CONTAINER_GPU_MEMORY,
        CONTAINERS, GPU_MEMORY, GPU_MODEL, GPU_UUIDS, GPUS, POLICY, PoolKeys, SETTINGS, SLICES,
    },
    problems::Problems,
};

/// A valid pod has at most three keys for each holder and a few other keys. Refusing more at once
/// bounds the work that one pod can cause.
const MAX_KEYS: usize = 3 * MAX_HOLDERS + 16;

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

impl Request {
    /// Reads the annotations and resources of a pod or a template, or reports all of its mistakes.
    pub fn read(metadata: &ObjectMeta, spec: &PodSpec) -> Result<Self, Problems> {
        let no_annotations = BTreeMap::new();
        let annotations = metadata.annotations.as_ref().unwrap_or(&no_annotations);
        if annotations.keys().filter(|key| names::is_ours(key)).count() > MAX_KEYS {
            return Err(too_many_holders());
        }
        let mut reader = Reader {
            annotations,
            spec,
            gpus: 1,
            request: Self::default(),
            problems: keys::check(metadata, spec),
        };
        reader.read_pools();
        reader.read_settings();
        reader.finish()
    }
}

fn too_many_holders() -> Problems {
    Problems::one(format!(
        "at most {MAX_HOLDERS} containers of a pod can hold a share of GPU memory"
    ))
}

fn parse_gpus(text: &str) -> Result<usize, String> {
    match text.trim().parse() {
        Ok(count @ 1..=MAX_GPUS) => Ok(count),
        _ => Err(format!(
            "{:?} is not a valid number of cards; write a whole number from 1 to {MAX_GPUS}",
            excerpt(text)
        )),
    }
}

/// A share or a limit, unless it is too small for so many containers.
fn pool_size(parsed: Result<Share, BadShare>, containers: usize) -> Result<Share, String> {
    // Each container needs a slice, or the kubelet would not call the device plugin for it.
    let minimum = slices::size(containers as u64);
    match parsed.map_err(|error| error.to_string())? {
        Share::Amount(bytes) if bytes.0 > 0 && bytes < minimum => Err(format!(
            "{bytes} is too little for {containers} containers; write {minimum} or more"
        )),
        size => Ok(size),
    }
}

/// Builds a request. It carries on after a mistake, so that the user hears of all of them at once.
struct Reader<'a> {
    annotations: &'a BTreeMap<String, String>,
    spec: &'a PodSpec,
    /// How many cards each pool is on.
    gpus: usize,
    request: Request,
    problems: Vec<String>,
}

impl Reader<'_> {
    /// The order matters: a container belongs to the first pool that covers it.
    fn read_pools(&mut self) {
        self.gpus = self.setting(GPUS, parse_gpus).unwrap_or(1);
        self.read_container_pools();
        self.read_pod_pool();
        self.read_slices();
        self.check_elastic_keys();
    }

    /// Reads the optional annotations. A new one gets a line here.
    fn read_settings(&mut self) {
        self.request.allocator = self.setting(ALLOCATOR, str::parse);
        self.request.selector = DeviceSelector {
            models: self
                .setting(GPU_MODEL, selector::parse_models)
                .unwrap_or_default(),
            uuids: self
                .setting(GPU_UUIDS, selector::parse_uuids)
                .unwrap_or_default(),
            policy: self.setting(POLICY, str::parse),
            apart: self.setting(APART, selector::parse_label_key),
        };
        let compute = Compute {
            weight: self.setting(COMPUTE_WEIGHT, compute::parse_weight),
            limit_percent: self.setting(COMPUTE_LIMIT, compute::parse_limit),
            is_latency: self.setting(COMPUTE_CLASS, compute::parse_class) == Some(true),
        };
        self.request.compute = compute.if_set();
    }

    fn finish(mut self) -> Result<Request, Problems> {
        if self.request.holders().count() > MAX_HOLDERS {
            return Err(too_many_holders());
        }
        if self.request.pools.is_empty() && self.problems.is_empty() {
            for key in SETTINGS {
                if self.annotations.contains_key(*key) {
                    let problem = format!("{key} needs a share of a GPU; add {GPU_MEMORY}");
                    self.problems.push(problem);
                }
            }
        }
        if self.problems.is_empty() {
            Ok(self.request)
        } else {
            Err(Problems(self.problems))
        }
    }

    /// Parses an annotation if the pod has it. A value that cannot be parsed becomes a problem.
    fn setting<T>(&mut self, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        parse(self.annotations.get(key)?)
            .inspect_err(|error| self.problems.push(format!("{key}: {error}")))
            .ok()
    }

    fn read_container_pools(&mut self) {
        for (key, size) in self.annotations {
            if let Some(name) = key.strip_prefix(CONTAINER_GPU_MEMORY)
                && self.check_container_exists(key, name)
            {
                self.add_annotated_pool(&PoolKeys::new(Some(name)), size, vec![name.into()]);
            }
        }
    }

    fn read_pod_pool(&mut self) {
        let list = self.annotations.get(CONTAINERS);
        let Some(size) = self.annotations.get(GPU_MEMORY) else {
            if list.is_some() {
                self.problems.push(format!(
                    "{CONTAINERS} lists containers, but gives them no size to share; add {GPU_MEMORY}"
                ));
            }
            return;
        };
        let members = match list {
            Some(list) => self.listed_containers(list),
            None => Vec::from_iter(self.default_container()),
        };
        self.add_annotated_pool(&PoolKeys::new(None), size, members);
    }

    fn listed_containers(&mut self, list: &str) -> Vec<String> {
        let is_separator = |c: char| c == ',' || c == ';' || c.is_whitespace();
        let mut listed: Vec<_> = list
            .split(is_separator)
            .filter(|name| !name.is_empty())
            .collect();
        listed.sort_unstable();
        listed.dedup();
        if listed.is_empty() {
            self.problems.push(format!(
                "{CONTAINERS} is empty; name a container, or remove the annotation"
            ));
        }
        // One too many is enough for the pod to be refused.
        listed.truncate(MAX_HOLDERS + 1);
        listed.retain(|name| self.check_container_exists(CONTAINERS, name));
        for name in listed.iter().filter(|name| self.request.includes(name)) {
            self.problems.push(format!(
                "container {name:?} is listed in {CONTAINERS} and also has its own size in \
                 {CONTAINER_GPU_MEMORY}{name}; remove one of the two"
            ));
        }
        listed.into_iter().map(String::from).collect()
    }

    /// The container that gets the pod's pool when none is listed: kubectl's default container, or
    /// else the first. Known sidecars come last, because Istio makes whichever is first the default.
    fn default_container(&mut self) -> Option<String> {
        let preferred = self.annotations.get(DEFAULT_CONTAINER);
        let rank = |container: &&Container| {
            let is_preferred = Some(&container.name) == preferred;
            let is_sidecar = SIDECARS.contains(&container.name.as_str());
            (is_sidecar, !is_preferred)
        };
        let containers = self.spec.containers.iter();
        let without_pool = containers.filter(|container| !self.request.includes(&container.name));
        let Some(chosen) = without_pool.min_by_key(rank) else {
            self.problems.push(format!(
                "{GPU_MEMORY} applies to no container, because each has its own size; remove it, or \
                 list its containers in {CONTAINERS}"
            ));
            return None;
        };
        Some(chosen.name.clone())
    }

    /// Gives a container that no annotation covers a pool of the slices that it asks for. They are
    /// divided among its cards, so that whatever counts slices counts all that it books.
    fn read_slices(&mut self) {
        for container in containers::all(self.spec) {
            let name = &container.name;
            let count = containers::slices(container);
            if count == 0 || self.request.includes(name) || self.request.pools.len() > MAX_HOLDERS {
                continue;
            }
            let gpus = self.gpus as u64;
            if !count.is_multiple_of(gpus) {
                self.problems.push(format!(
                    "container {name:?}: {count} slices cannot be divided evenly among {gpus} cards; write {}",
                    count.next_multiple_of(gpus)
                ));
            }
            let share = Share::Amount(slices::size(count / gpus));
            self.add_pool(SLICES, share, None, vec![name.clone()]);
        }
    }

    /// Whether the pod has the container that the annotation `key` names. If not, that is a problem.
    fn check_container_exists(&mut self, key: &str, name: &str) -> bool {
        let names = || containers::all(self.spec).map(|container| container.name.as_str());
        if names().any(|known| known == name) {
            return true;
        }
        let known = names().take(MAX_HOLDERS).collect::<Vec<_>>().join(", ");
        self.problems.push(format!(
            "{key}: the pod has no container {name:?}; write one of: {known}"
        ));
        false
    }

    /// A limit needs its pool's share, and a time to park after needs its pool's limit.
    fn check_elastic_keys(&mut self) {
        for key in self.annotations.keys().filter(|key| !names::is_size(key)) {
            let Some(PoolKeys { share, limit, .. }) = PoolKeys::of(key) else {
                continue;
            };
            if names::container_in(key).is_some_and(|name| !self.check_container_exists(key, name))
            {
                continue;
            }
            if *key != limit && !self.annotations.contains_key(&limit) {
                self.problems.push(format!(
                    "{key} needs a limit; add {limit}, which may equal the share"
                ));
            } else if *key == limit && !self.annotations.contains_key(&share) {
                self.problems.push(format!(
                    "{key} needs a share; add {share} with the memory to guarantee, which may be \"0\""
                ));
            }
        }
    }

    fn add_annotated_pool(&mut self, keys: &PoolKeys, size: &str, containers: Vec<String>) {
        let count = containers.len();
        let share = if self.annotations.contains_key(&keys.limit) {
            pool_size(Share::parse_elastic(size), count)
        } else if Share::parse_elastic(size) == Ok(Share::NONE) {
            let too_little = pool_size(size.parse(), count);
            too_little.map_err(|error| format!("{error}, or add {}", keys.limit))
        } else {
            pool_size(size.parse(), count)
        };
        let limit = self.setting(&keys.limit, |limit| pool_size(limit.parse(), count));
        let park_after = self.setting(&keys.park_after, elastic::parse_park_after);
        let share = match share {
            Ok(share) => share,
            Err(error) => return self.problems.push(format!("{}: {error}", keys.share)),
        };
        if let Some(limit) = limit.filter(|limit| share.surely_exceeds(*limit)) {
            self.problems.push(format!(
                "{}: {limit} is less than the share of {share}; write {share} or more, or lower {}",
                keys.limit, keys.share
            ));
        }
        let elastic = limit.map(|limit| Elastic { limit, park_after });
        self.add_pool(&keys.share, share, elastic, containers);
    }

    fn add_pool(
        &mut self,
        source: &str,
        share: Share,
        elastic: Option<Elastic>,
        containers: Vec<String>,
    ) {
        let need = PoolRequest {
            share,
            elastic,
            cards: self.gpus,
            containers: containers.len() as u64,
            stages: containers::stages_of(self.spec, &containers),
        };
        self.request.pools.push(Pool {
            source: source.into(),
            containers,
            need,
        });
    }
}

//! The peers that ask through a container's resources.

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde_json::Value;
use tranche_api::{
    containers::whole_number,
    names::{self, CONTAINER_GPU_MEMORY, GPUS, WHOLE_CARDS},
};
use tranche_core::Bytes;

use super::{Peer, Peers, Translation, annotations::is_setting_of};

/// One peer's resources. An empty name is one that it does not have.
struct Dialect {
    count: &'static str,
    amount: &'static str,
    percent: &'static str,
    compute: &'static [&'static str],
    unit_mib: u32,
}

impl Dialect {
    fn of(peer: Peer, peers: &Peers) -> Self {
        match peer {
            Peer::Hami => Self {
                count: WHOLE_CARDS,
                amount: "nvidia.com/gpumem",
                percent: "nvidia.com/gpumem-percentage",
                compute: &["nvidia.com/gpucores", "nvidia.com/priority"],
                unit_mib: peers.hami_memory_factor,
            },
            Peer::Volcano => Self {
                count: "volcano.sh/vgpu-number",
                amount: "volcano.sh/vgpu-memory",
                percent: "volcano.sh/vgpu-memory-percentage",
                compute: &["volcano.sh/vgpu-cores"],
                unit_mib: peers.volcano_memory_factor,
            },
            _ => Self {
                count: "",
                amount: "aliyun.com/gpu-mem",
                percent: "",
                compute: &["aliyun.com/gpu-core.percentage", "aliyun.com/gpu-count"],
                unit_mib: peers.aliyun_memory_factor,
            },
        }
    }

    fn names(&self) -> impl Iterator<Item = &'static str> {
        [self.count, self.amount, self.percent]
            .into_iter()
            .chain(self.compute.iter().copied())
    }
}

/// A container's limit of a resource, or else its request. Zero is the same as none.
fn asked<'a>(container: &'a Value, resource: &str) -> Option<&'a str> {
    let quantity = ["limits", "requests"]
        .iter()
        .find_map(|kind| container["resources"][kind][resource].as_str());
    quantity.filter(|text| *text != "0")
}

impl Translation<'_> {
    /// Says whether the pod is one of this peer's.
    pub(super) fn read_resources(&mut self, peer: Peer, peers: &Peers) -> bool {
        let dialect = Dialect::of(peer, peers);
        let lists = ["initContainers", "containers"]
            .map(|list| (list, self.pod["spec"][list].as_array().map_or(0, Vec::len)));
        let places = lists
            .into_iter()
            .flat_map(|(list, length)| (0..length).map(move |at| (list, at)));
        let asks = |name: &str| {
            places
                .clone()
                .any(|(list, at)| asked(&self.pod["spec"][list][at], name).is_some())
        };
        // The count alone is also how whole cards are asked of NVIDIA's plugin.
        let is_bare = !dialect.names().skip(1).any(asks)
            && !self.annotations.keys().any(|key| is_setting_of(peer, key));
        let is_exempt = self.pod["metadata"]["labels"]["hami.io/webhook"] == "ignore"
            || (is_bare && !peers.hami_bare_gpus);
        if !dialect.names().any(asks) || (peer == Peer::Hami && is_exempt) {
            return false;
        }
        if let Some(own) = self.annotations.keys().find(|key| names::is_size(key)) {
            let theirs = dialect.names().find(|name| asks(name)).unwrap_or_default();
            self.problems.push(format!(
                "the pod has both {own} and {theirs}; remove one of the two"
            ));
            return false;
        }
        // One card needs no annotation, but one that is there may disagree.
        let may_disagree = asks(dialect.count) && self.annotations.contains_key(GPUS);
        let mut counts: Vec<_> = places
            .filter_map(|(list, at)| self.read_container(&dialect, list, at))
            .collect();
        counts.dedup();
        match counts[..] {
            [] => {}
            [1] if !may_disagree => {}
            [count] => self.set(GPUS, &count.to_string(), dialect.count),
            _ => self.problems.push(format!(
                "{}: each container must ask for the same number of cards",
                dialect.count
            )),
        }
        true
    }

    /// Gives a container a pool in place of the peer's resources, and says on how many cards.
    fn read_container(&mut self, dialect: &Dialect, list: &str, at: usize) -> Option<u64> {
        let container = self.pod["spec"][list][at].clone();
        for kind in ["limits", "requests"] {
            let amounts = self
                .pod
                .pointer_mut(&format!("/spec/{list}/{at}/resources/{kind}"));
            let amounts = amounts.and_then(Value::as_object_mut);
            amounts
                .into_iter()
                .for_each(|it| it.retain(|name, _| dialect.names().all(|theirs| theirs != name)));
        }
        dialect
            .names()
            .find(|name| asked(&container, name).is_some())?;
        for name in dialect
            .compute
            .iter()
            .filter(|name| asked(&container, name).is_some())
        {
            self.ignore(name, "Tranche shares out memory alone");
        }
        for variable in container["env"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it["name"].as_str())
        {
            if [
                "CUDA_DISABLE_CONTROL",
                "CUDA_OVERSUBSCRIBE",
                "GPU_CORE_UTILIZATION_POLICY",
            ]
            .contains(&variable)
            {
                self.ignore(variable, "no variable changes a pod's limit");
            }
        }
        let mut number = |name: &str| {
            let text = asked(&container, name)?;
            // The API server writes 3000 as 3k. Any other suffix was meant as a unit.
            if !text
                .trim_end_matches('k')
                .bytes()
                .all(|byte| byte.is_ascii_digit())
            {
                self.problems.push(format!(
                    "{name}: {text} is not a plain number; it counts in units of its own"
                ));
            }
            Some(whole_number(&Quantity(text.into())))
        };
        let (count, amount, percent) = (
            number(dialect.count),
            number(dialect.amount),
            number(dialect.percent),
        );
        let size = match amount {
            Some(units) => {
                Bytes(Bytes::mib(dialect.unit_mib.into()).0.saturating_mul(units)).to_string()
            }
            None => format!("{}%", percent.unwrap_or(100).min(100)),
        };
        if amount.and(percent).is_some() {
            self.ignore(dialect.percent, &format!("{} wins over it", dialect.amount));
        }
        self.set(
            &format!("{CONTAINER_GPU_MEMORY}{}", container["name"].as_str()?),
            &size,
            dialect.amount,
        );
        Some(count.unwrap_or(1))
    }
}

//! What `top` shows. This is also its JSON, so fields may be added but never changed.

use serde::Serialize;
use tranche_api::PoolUse;
use tranche_core::compute::Compute;

#[derive(Default, Serialize)]
pub struct View {
    pub cards: Vec<CardRow>,
    pub pools: Vec<PoolRow>,
    #[serde(rename = "waiting")]
    pub pending: Vec<PendingRow>,
    pub quotas: Vec<QuotaRow>,
    /// The pools of pods that have ended, the newest first.
    pub finished: Vec<PoolRow>,
    /// The largest change first.
    pub advice: Vec<AdviceRow>,
    /// The most that a new pod could book of one card now. It is null but for one namespace.
    #[serde(rename = "largestShareBytes")]
    pub largest_share_bytes: Option<u64>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub extent: Extent,
}

/// What a view covers, which decides the tables' first columns.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Extent {
    #[default]
    Machine,
    OneNamespace,
    AllNamespaces,
}

/// Each figure is null where it is not known.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    pub limit_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    /// For a card or a quota, the sum of its pools' peaks.
    pub peak_bytes: Option<u64>,
    pub refusals: Option<u64>,
    /// Absent unless an elastic pool is counted.
    #[serde(flatten)]
    pub elastic: Option<ElasticFigures>,
}

#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ElasticFigures {
    /// The part of the use that is beyond the shares.
    pub burst_bytes: u64,
    /// What has been moved to host memory. It is not part of the use.
    pub parked_bytes: u64,
}

impl Figures {
    /// Adds up all but the limit and the use of some pools.
    pub fn with_totals<'a>(
        limit_bytes: Option<u64>,
        used_bytes: Option<u64>,
        pools: impl IntoIterator<Item = &'a PoolUse>,
    ) -> Self {
        let mut peak_bytes: u64 = 0;
        let mut refusals: u64 = 0;
        let mut elastic = None::<ElasticFigures>;
        for pool in pools {
            if pool.elastic.is_some() {
                let total = elastic.get_or_insert_default();
                total.burst_bytes = total.burst_bytes.saturating_add(pool.burst().0);
                total.parked_bytes = total.parked_bytes.saturating_add(pool.parked().0);
            }
            peak_bytes = peak_bytes.saturating_add(pool.peak_bytes);
            refusals = refusals.saturating_add(pool.refusals);
        }
        Self {
            limit_bytes,
            used_bytes,
            peak_bytes: Some(peak_bytes),
            refusals: Some(refusals),
            elastic,
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CardRow {
    pub node: Option<String>,
    pub uuid: String,
    pub model: String,
    pub booked_bytes: u64,
    #[serde(flatten)]
    pub figures: Figures,
    /// Absent if it is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub utilization_percent: Option<u8>,
    /// Why no pod is placed on the card, or why those on it can run out of memory.
    pub problem: Option<String>,
}

/// One pool on one card. Without a cluster it is a `tranche run`, or a process with no limit.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolRow {
    pub namespace: Option<String>,
    pub name: String,
    pub containers: Vec<String>,
    #[serde(skip)]
    pub pod_has_other_pools: bool,
    pub node: Option<String>,
    pub card: String,
    #[serde(flatten)]
    pub figures: Figures,
    /// Absent unless the pool is elastic.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share_bytes: Option<u64>,
    /// The reason of an elastic pool's parking condition, such as `Awake` or `Parked`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// Absent unless the pod has a compute annotation.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compute: Option<Compute>,
    /// An estimate. Absent if it is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu_time_percent: Option<u8>,
    pub suggested_bytes: Option<u64>,
    /// What is wrong with the pool's limit, card or node.
    pub problem: Option<String>,
    #[serde(flatten)]
    pub job: Option<JobDetails>,
}

#[derive(Serialize)]
pub struct PendingRow {
    pub namespace: String,
    pub name: String,
    pub why: String,
    #[serde(flatten)]
    pub job: Option<JobDetails>,
}

/// What a row has only without a cluster. A field is null where `/proc` hides it from this user.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct JobDetails {
    pub user: Option<String>,
    pub uid: Option<u32>,
    pub pid: u32,
    /// From `tranche run --name`.
    pub job_name: Option<String>,
    /// The program and its arguments.
    pub command: Option<Vec<String>>,
    /// What the job has booked of the card. Null in the queue, and for what is not a job.
    pub booked_bytes: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct QuotaRow {
    /// Empty for a cluster quota.
    pub namespace: String,
    pub name: String,
    pub kind: QuotaKind,
    pub booked_bytes: Option<u64>,
    pub guaranteed_bytes: Option<u64>,
    pub waiting_pods: i32,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Copy, Serialize)]
pub enum QuotaKind {
    #[serde(rename = "GpuMemoryQuota")]
    Namespaced,
    #[serde(rename = "ClusterGpuMemoryQuota")]
    Cluster,
    Default,
}

/// Another size for one pool of a workload's pods.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AdviceRow {
    pub namespace: String,
    pub workload: String,
    pub containers: Vec<String>,
    pub peak_bytes: u64,
    pub limit_bytes: u64,
    pub suggested_bytes: u64,
    /// A kubectl command, or else an instruction.
    pub how: String,
}

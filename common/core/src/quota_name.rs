//! How a quota is named in messages.

use std::fmt;

const CLUSTER_PREFIX: &str = "cluster quota \"";
const NAMESPACED_PREFIX: &str = "quota \"";
const DEFAULT: &str = "the default quota";

/// One of the quotas that cover a namespace. Quotas of different kinds can have the same name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum QuotaName {
    /// A `GpuMemoryQuota` of the namespace.
    Namespaced(String),
    /// The quota that the chart gives to a namespace that has none.
    Default,
    /// A `ClusterGpuMemoryQuota`.
    Cluster(String),
}

impl QuotaName {
    /// The name of its object. The default quota is shown as an object of this name.
    pub fn as_str(&self) -> &str {
        match self {
            Self::Namespaced(name) | Self::Cluster(name) => name,
            Self::Default => "tranche-default",
        }
    }

    /// Finds what `Display` wrote in a sentence that names one quota.
    pub fn find_in(sentence: &str) -> Option<Self> {
        let quoted_after = |prefix| {
            let (_, rest) = sentence.split_once(prefix)?;
            Some(rest.split_once('"')?.0.to_owned())
        };
        quoted_after(CLUSTER_PREFIX)
            .map(Self::Cluster)
            .or_else(|| quoted_after(NAMESPACED_PREFIX).map(Self::Namespaced))
            .or_else(|| sentence.contains(DEFAULT).then_some(Self::Default))
    }
}

impl fmt::Display for QuotaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Namespaced(name) => write!(f, "{NAMESPACED_PREFIX}{name}\""),
            Self::Default => f.write_str(DEFAULT),
            Self::Cluster(name) => write!(f, "{CLUSTER_PREFIX}{name}\""),
        }
    }
}

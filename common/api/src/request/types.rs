//! A pod's request in parsed form.

use std::{fmt, str::FromStr};

use tranche_core::{compute::Compute, excerpt, fit::PoolRequest, selector::DeviceSelector};

use crate::names::PoolKeys;

/// The most containers of one pod that can hold a share.
pub const MAX_HOLDERS: usize = 32;
/// The most cards that one pool can be on.
pub const MAX_GPUS: usize = 16;

/// What a pod asks of Tranche.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Request {
    /// The pod's pools, or none if it has no share. Each container is in at most one.
    pub pools: Vec<Pool>,
    /// The allocator that the pod has chosen. `None` leaves it to the cluster's default.
    pub allocator: Option<Allocator>,
    /// Which cards the pod accepts.
    pub selector: DeviceSelector,
    /// What it asks of its cards' time, if anything.
    pub compute: Option<Compute>,
}

impl Request {
    /// What each pool needs.
    pub fn needs(&self) -> Vec<PoolRequest> {
        self.pools.iter().map(|pool| pool.need.clone()).collect()
    }

    /// Whether one of the pools is elastic.
    pub fn is_elastic(&self) -> bool {
        self.pools.iter().any(|pool| pool.need.elastic.is_some())
    }

    /// Whether a container is in one of the pools.
    pub fn includes(&self, container: &str) -> bool {
        self.holders().any(|name| name == container)
    }

    /// The names of the containers that hold a share.
    pub(super) fn holders(&self) -> impl Iterator<Item = &String> {
        self.pools.iter().flat_map(|pool| &pool.containers)
    }
}

/// One memory budget, and the containers that are to share it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    /// The name of the annotation or resource that asks for the pool.
    pub source: String,
    /// The containers' names.
    pub containers: Vec<String>,
    /// The pool's size and lifetime.
    pub need: PoolRequest,
}

impl Pool {
    /// The name of the annotation or resource that gives the most that the pool may hold.
    pub fn limit_source(&self) -> String {
        let keys = PoolKeys::of(&self.source).filter(|_| self.need.elastic.is_some());
        keys.map_or_else(|| self.source.clone(), |keys| keys.limit)
    }
}

/// Where a program's frameworks get their GPU memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Allocator {
    /// Each framework uses its own allocator, unless the program installs Tranche's.
    #[default]
    Native,
    /// All frameworks use Tranche's allocator.
    Shared,
}

impl FromStr for Allocator {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "native" => Ok(Self::Native),
            "shared" => Ok(Self::Shared),
            _ => Err(format!(
                "{:?} is not an allocator; write shared or native",
                excerpt(text)
            )),
        }
    }
}

impl fmt::Display for Allocator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Native => "native",
            Self::Shared => "shared",
        })
    }
}

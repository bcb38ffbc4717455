//! Finds the processes of a pool that is about to be parked, and has the host's memory checked for them.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use tranche_core::Bytes;

use super::{host_memory, planner::Pool, source::Source};
use crate::host::{cgroup, installation::Installation};

/// It lasts for one round.
pub struct HostCheck<'a> {
    installation: &'a Installation,
    sources: &'a [Source],
    /// What each pool holds on all of its cards.
    sizes: Vec<Bytes>,
    /// The places of the pools whose copies are under way.
    ordered: BTreeSet<usize>,
}

impl<'a> HostCheck<'a> {
    pub fn new(installation: &'a Installation, pools: &[Pool], sources: &'a [Source]) -> Self {
        let size = |pool: &Pool| (0..pool.parts.len()).map(|it| Bytes(pool.held(it))).sum();
        Self {
            installation,
            sources,
            sizes: pools.iter().map(size).collect(),
            ordered: (0..pools.len())
                .filter(|it| pools[*it].is_under_order())
                .collect(),
        }
    }

    /// The driver does not say which pool a process is in, so all of the pod's must have room.
    pub fn check(&mut self, place: usize) -> Result<(), String> {
        let under_way: Bytes = self.ordered.iter().map(|it| self.sizes[*it]).sum();
        let meminfo = fs::read_to_string("/proc/meminfo").unwrap_or_default();
        host_memory::check_node(&meminfo, under_way + self.sizes[place])?;
        let source = &self.sources[place];
        let pod_folder = cgroup::find_pod_folder(&source.uid)
            .ok_or("the agent cannot find its cgroup, to check its memory limit")?;
        host_memory::check_cgroups(&pod_folder, &self.copies(source, &pod_folder)?)?;
        self.ordered.insert(place);
        Ok(())
    }

    /// What each of the pod's processes holds on the node's cards, with the folder of its cgroup.
    fn copies(&self, source: &Source, pod_folder: &Path) -> Result<Vec<(PathBuf, Bytes)>, String> {
        let driver = &self.installation.driver;
        let mut copies = Vec::new();
        for card in &driver.cards {
            if source.uuids.contains(&card.uuid.to_string()) {
                let processes = driver.processes(card).or(Err("its card does not answer"))?;
                copies.extend(processes.into_iter().filter_map(|(pid, bytes)| {
                    Some((
                        pod_folder.join(cgroup::path_within_pod(pid, &source.uid)?),
                        bytes,
                    ))
                }));
            }
        }
        Ok(copies)
    }
}

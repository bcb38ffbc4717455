//! Accepts manifests that were written for other GPU-sharing projects, by translating them into
//! Tranche's annotations. The chart and the flags call those projects *peers*.

// Each group imports only from the groups above it.
mod settings;
mod translation;
mod variables;

mod compute;
mod kai;

mod annotations;
mod resources;

#[cfg(test)]
mod tests;

use serde_json::Value;
use tranche_api::request::Problems;

pub use self::{settings::CompatSettings, variables::is_size_variable};
use self::{settings::Peer, translation::Translation};

/// Translates a pod or a template in place, and warns of each key that has no effect. A second pass
/// changes nothing more.
pub fn translate(settings: &CompatSettings, pod: &mut Value) -> Result<Vec<String>, Problems> {
    let mut translation = Translation::new(pod);
    for &peer in &settings.peers {
        let is_for_peer = match peer {
            Peer::Hami => resources::translate_hami(&mut translation, settings),
            Peer::Kai => kai::translate(&mut translation),
            Peer::Volcano => resources::translate_volcano(&mut translation, settings),
            Peer::Aliyun => resources::translate_aliyun(&mut translation, settings),
        };
        if is_for_peer {
            annotations::translate(&mut translation, peer, settings);
        }
    }
    translation.finish()
}

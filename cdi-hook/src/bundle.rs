//! What the runtime says of the container, in the formats of the OCI runtime specification.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::Value;

pub struct Bundle {
    folder: PathBuf,
    config: Value,
}

impl Bundle {
    /// `state` is what the runtime writes to a hook's standard input.
    pub fn read(state: impl Read) -> Result<Self> {
        let state: Value = serde_json::from_reader(state).context("cannot read the state")?;
        let folder = Path::new(
            state["bundle"]
                .as_str()
                .context("the state has no bundle")?,
        );
        let config = fs::read(folder.join("config.json")).context("cannot read config.json")?;
        Ok(Self {
            folder: folder.into(),
            config: serde_json::from_slice(&config)?,
        })
    }

    /// Where the node has the container's copy of its image.
    pub fn root(&self) -> Result<PathBuf> {
        let path = self.config["root"]["path"].as_str();
        Ok(self.folder.join(path.context("config.json has no root")?))
    }

    /// The node's file that the container will see at this path.
    pub fn source_of(&self, destination: &str) -> Option<&Path> {
        let mounts = self.config["mounts"].as_array()?;
        let mount = mounts
            .iter()
            .rfind(|mount| mount["destination"] == destination)?;
        mount["source"].as_str().map(Path::new)
    }

    /// The N of each `/dev/nvidiaN` that the container gets.
    pub fn card_minors(&self) -> Vec<u32> {
        let devices = self.config["linux"]["devices"].as_array();
        let minor_of = |device: &Value| {
            let (_, minor) = device["path"].as_str()?.rsplit_once("/dev/nvidia")?;
            minor.parse().ok()
        };
        devices.into_iter().flatten().filter_map(minor_of).collect()
    }
}

//! What the agent tells the hook, through the CDI specification.

use std::path::PathBuf;

use anyhow::{Result, bail};

/// The hook's command line, which is the same for every container of a node.
#[derive(Debug, PartialEq)]
pub struct Arguments {
    /// The agent's folder of pods. The hook writes nothing else outside the image.
    pub pods_folder: PathBuf,
    /// The node's driver, such as `580.178.04`.
    pub driver_version: String,
    /// The paths of that driver's libraries in the container.
    pub libraries: Vec<String>,
}

impl Arguments {
    /// Reads what [`Self::to_words`] wrote.
    pub fn parse(mut words: impl Iterator<Item = String>) -> Result<Self> {
        let (Some(pods_folder), Some(driver_version)) = (words.next(), words.next()) else {
            bail!(
                "only a container runtime runs this, with: PODS_FOLDER DRIVER_VERSION LIBRARY..."
            );
        };
        Ok(Self {
            pods_folder: pods_folder.into(),
            driver_version,
            libraries: words.collect(),
        })
    }

    /// The words that follow the program's name.
    pub fn to_words(&self) -> Vec<String> {
        let pods_folder = self.pods_folder.display().to_string();
        let mut words = vec![pods_folder, self.driver_version.clone()];
        words.extend_from_slice(&self.libraries);
        words
    }
}

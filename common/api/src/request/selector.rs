//! Which cards a pod would have.

use tranche_core::{Policy, excerpt, model};

use super::Reader;
use crate::names::{APART, GPU_MODEL, GPU_UUIDS, POLICY};

/// The most cards of one pool.
pub const MAX_GPUS: usize = 16;
const MAX_ENTRIES: usize = 64;

/// A pod's say in where it goes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceSelector {
    /// By the product's name.
    pub models: Choice,
    /// In the form that the driver gives.
    pub uuids: Choice,
    /// None leaves it to the cluster's default.
    pub policy: Option<Policy>,
    /// A label key.
    pub apart: Option<String>,
}

/// A list in which `!` marks what is to be avoided. An empty one accepts anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    /// One of these, if there are any.
    pub wanted: Vec<String>,
    /// None of these.
    pub avoided: Vec<String>,
}

impl DeviceSelector {
    /// Whether cards of this model will do.
    pub fn accepts_model(&self, name: &str) -> bool {
        self.models.accepts(|entry| model::matches(entry, name))
    }

    /// Whether this very card will do, whatever its model.
    pub fn accepts_uuid(&self, uuid: &str) -> bool {
        self.uuids.accepts(|entry| entry == uuid)
    }

    /// Whether some cards may not do.
    pub fn is_choosy(&self) -> bool {
        !(self.models.is_empty() && self.uuids.is_empty())
    }
}

impl Choice {
    /// Whether it accepts anything.
    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty() && self.avoided.is_empty()
    }

    fn accepts(&self, matches: impl Fn(&String) -> bool) -> bool {
        (self.wanted.is_empty() || self.wanted.iter().any(&matches))
            && !self.avoided.iter().any(matches)
    }

    fn parse<'a>(
        entries: impl Iterator<Item = &'a str>,
        read: impl Fn(&str) -> Result<String, String>,
    ) -> Result<Self, String> {
        let mut choice = Self::default();
        let bare =
            |entry: &'a str| entry.trim_matches(|c: char| c.is_whitespace() || "[]\"'".contains(c));
        for (count, entry) in entries
            .map(bare)
            .filter(|entry| !entry.is_empty())
            .enumerate()
        {
            if count == MAX_ENTRIES {
                return Err(format!(
                    "has more than {MAX_ENTRIES} entries; select nodes by label instead"
                ));
            }
            match entry.strip_prefix('!') {
                Some(entry) => choice.avoided.push(read(entry.trim_start())?),
                None => choice.wanted.push(read(entry)?),
            }
        }
        if choice.is_empty() {
            return Err("is empty; leave it out, or quote a value that starts with !".into());
        }
        Ok(choice)
    }
}

impl Reader<'_> {
    pub(super) fn read_wishes(&mut self) -> DeviceSelector {
        let models = |text: &str| Choice::parse(text.split([',', ';', '|', '\n']), parse_model);
        let uuids = |text: &str| Choice::parse(text.split([',', ';', ' ', '\t', '\n']), parse_uuid);
        DeviceSelector {
            models: self.setting(GPU_MODEL, models).unwrap_or_default(),
            uuids: self.setting(GPU_UUIDS, uuids).unwrap_or_default(),
            policy: self.setting(POLICY, str::parse),
            apart: self.setting(APART, parse_label_key),
        }
    }
}

pub(super) fn parse_gpus(text: &str) -> Result<usize, String> {
    let count = text
        .trim()
        .parse()
        .ok()
        .filter(|count| (1..=MAX_GPUS).contains(count));
    count.ok_or_else(|| {
        format!(
            "{:?} is not a number of cards; write one from 1 to {MAX_GPUS}",
            excerpt(text)
        )
    })
}

fn parse_model(text: &str) -> Result<String, String> {
    if text.len() <= 64 && text.contains(char::is_alphanumeric) {
        return Ok(text.into());
    }
    Err(format!(
        "{:?} is not a model; write one such as H100 or A100 80GB",
        excerpt(text)
    ))
}

fn parse_uuid(text: &str) -> Result<String, String> {
    let lower = text.to_lowercase();
    let digits = lower.strip_prefix("gpu-").unwrap_or(&lower);
    let groups = digits.split('-').map(str::len);
    if groups.eq([8, 4, 4, 4, 12]) && digits.chars().all(|c| c == '-' || c.is_ascii_hexdigit()) {
        return Ok(format!("GPU-{digits}"));
    }
    Err(format!(
        "{:?} is not a card's UUID; kubectl get gpunodes -o yaml lists them",
        excerpt(text)
    ))
}

fn parse_label_key(text: &str) -> Result<String, String> {
    let key = text.trim();
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if (1..=317).contains(&key.len()) && key.chars().all(allowed) {
        return Ok(key.into());
    }
    Err(format!(
        "{:?} is not a label's key; write the key alone, such as app",
        excerpt(text)
    ))
}

//! Which cards a pod accepts, and the parsers of the annotations that say so.

use tranche_core::{Policy, excerpt, model};

/// The most models or UUIDs in one annotation.
const MAX_ENTRIES: usize = 64;
const MAX_MODEL_LENGTH: usize = 64;
/// Kubernetes allows a prefix of 253 characters, a slash, and a name of 63.
const MAX_LABEL_KEY_LENGTH: usize = 317;

/// Which cards a pod accepts, and which it prefers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceSelector {
    /// The acceptable product names.
    pub models: Choice,
    /// The acceptable UUIDs, spelled as the driver spells them.
    pub uuids: Choice,
    /// How to choose among the cards that fit. `None` leaves it to the cluster's default.
    pub policy: Option<Policy>,
    /// A label key. Pods of the namespace that have the same value for it get different cards.
    pub apart: Option<String>,
}

/// An allow list and a deny list. In an annotation, `!` marks the entries of the deny list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Choice {
    /// A card must match one of these, unless there are none.
    pub wanted: Vec<String>,
    /// A card must match none of these.
    pub avoided: Vec<String>,
}

impl DeviceSelector {
    /// Whether the pod accepts cards of this model.
    pub fn accepts_model(&self, name: &str) -> bool {
        self.models.accepts(|entry| model::matches(entry, name))
    }

    /// Whether the pod accepts the card with this UUID, leaving its model aside.
    pub fn accepts_uuid(&self, uuid: &str) -> bool {
        self.uuids.accepts(|entry| entry == uuid)
    }

    /// Whether the pod restricts its cards by model or by UUID.
    pub fn is_choosy(&self) -> bool {
        self.restricts_cards()
    }

    /// Whether the pod restricts its cards by model or by UUID.
    pub fn restricts_cards(&self) -> bool {
        !(self.models.is_empty() && self.uuids.is_empty())
    }
}

impl Choice {
    /// Whether both lists are empty, so that every card is accepted.
    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty() && self.avoided.is_empty()
    }

    fn accepts(&self, matches: impl Fn(&String) -> bool) -> bool {
        (self.wanted.is_empty() || self.wanted.iter().any(&matches))
            && !self.avoided.iter().any(matches)
    }

    fn parse<'a>(
        entries: impl Iterator<Item = &'a str>,
        parse_entry: impl Fn(&str) -> Result<String, String>,
    ) -> Result<Self, String> {
        // People also write the list in the syntax of JSON or YAML.
        let is_punctuation = |c: char| c.is_whitespace() || "[]\"'".contains(c);
        let entries = entries
            .map(|entry| entry.trim_matches(is_punctuation))
            .filter(|entry| !entry.is_empty());
        let mut choice = Self::default();
        for (index, entry) in entries.enumerate() {
            if index == MAX_ENTRIES {
                return Err(format!(
                    "the list has more than {MAX_ENTRIES} entries; select nodes by label instead"
                ));
            }
            match entry.strip_prefix('!') {
                Some(entry) => choice.avoided.push(parse_entry(entry.trim_start())?),
                None => choice.wanted.push(parse_entry(entry)?),
            }
        }
        if choice.is_empty() {
            // YAML takes an unquoted `!T4` for a tag on an empty value.
            let advice = "remove the annotation, or put quotes around a value that starts with !";
            return Err(format!("the list is empty; {advice}"));
        }
        Ok(choice)
    }
}

pub fn parse_models(text: &str) -> Result<Choice, String> {
    Choice::parse(text.split([',', ';', '|', '\n']), parse_model)
}

pub fn parse_uuids(text: &str) -> Result<Choice, String> {
    Choice::parse(text.split([',', ';', ' ', '\t', '\n']), parse_uuid)
}

fn parse_model(text: &str) -> Result<String, String> {
    if text.len() <= MAX_MODEL_LENGTH && text.contains(char::is_alphanumeric) {
        return Ok(text.into());
    }
    Err(format!(
        "{:?} is not a GPU model; write one such as H100 or A100 80GB",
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

pub fn parse_label_key(text: &str) -> Result<String, String> {
    let key = text.trim();
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    if (1..=MAX_LABEL_KEY_LENGTH).contains(&key.len()) && key.chars().all(allowed) {
        return Ok(key.into());
    }
    Err(format!(
        "{:?} is not a label key; write the key alone, such as app",
        excerpt(text)
    ))
}

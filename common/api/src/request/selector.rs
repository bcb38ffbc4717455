//! Parses the annotations that say which cards a pod accepts.

use tranche_core::{excerpt, selector::AllowList};

/// The most models or UUIDs in one annotation.
const MAX_ENTRIES: usize = 64;
const MAX_MODEL_LENGTH: usize = 64;
/// Kubernetes allows a prefix of 253 characters, a slash, and a name of 63.
const MAX_LABEL_KEY_LENGTH: usize = 317;

/// Parses a list in which `!` marks the entries to avoid.
fn parse_list<'a>(
    entries: impl Iterator<Item = &'a str>,
    parse_entry: impl Fn(&str) -> Result<String, String>,
) -> Result<AllowList, String> {
    // People also write the list in the syntax of JSON or YAML.
    let is_punctuation = |c: char| c.is_whitespace() || "[]\"'".contains(c);
    let entries = entries
        .map(|entry| entry.trim_matches(is_punctuation))
        .filter(|entry| !entry.is_empty());
    let mut list = AllowList::default();
    for (index, entry) in entries.enumerate() {
        if index == MAX_ENTRIES {
            return Err(format!(
                "the list has more than {MAX_ENTRIES} entries; select nodes by label instead"
            ));
        }
        match entry.strip_prefix('!') {
            Some(entry) => list.avoided.push(parse_entry(entry.trim_start())?),
            None => list.wanted.push(parse_entry(entry)?),
        }
    }
    if list.is_empty() {
        // YAML takes an unquoted `!T4` for a tag on an empty value.
        let advice = "remove the annotation, or put quotes around a value that starts with !";
        return Err(format!("the list is empty; {advice}"));
    }
    Ok(list)
}

pub fn parse_models(text: &str) -> Result<AllowList, String> {
    parse_list(text.split([',', ';', '|', '\n']), parse_model)
}

pub fn parse_uuids(text: &str) -> Result<AllowList, String> {
    parse_list(text.split([',', ';', ' ', '\t', '\n']), parse_uuid)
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

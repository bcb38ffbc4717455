//! What `why` is asked about, in kubectl's spellings.

use anyhow::{Result, bail};
use kube::core::{ApiResource, GroupVersionKind};

use crate::cluster::checked_name;

/// A kind of object that makes pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    CronJob,
    ReplicaSet,
}

impl Kind {
    pub const ALL: [Self; 6] = [
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::Job,
        Self::CronJob,
        Self::ReplicaSet,
    ];

    /// Its group, its name and its short name.
    fn names(self) -> [&'static str; 3] {
        match self {
            Self::Deployment => ["apps", "Deployment", "deploy"],
            Self::StatefulSet => ["apps", "StatefulSet", "sts"],
            Self::DaemonSet => ["apps", "DaemonSet", "ds"],
            Self::Job => ["batch", "Job", "job"],
            Self::CronJob => ["batch", "CronJob", "cj"],
            Self::ReplicaSet => ["apps", "ReplicaSet", "rs"],
        }
    }

    pub fn resource(self) -> ApiResource {
        let [group, kind, _] = self.names();
        ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind))
    }

    /// The kind through which it makes its pods, if it does not make them itself.
    pub fn delegate(self) -> Option<Self> {
        match self {
            Self::Deployment => Some(Self::ReplicaSet),
            Self::CronJob => Some(Self::Job),
            _ => None,
        }
    }

    /// An object of this kind, as kubectl takes it.
    pub fn label(self, name: &str) -> String {
        format!("{}/{name}", self.names()[1].to_lowercase())
    }

    fn read(word: &str) -> Option<Self> {
        let word = word.to_lowercase();
        let (word, qualifier) = word.split_once('.').unwrap_or((&word, ""));
        Self::ALL.into_iter().find(|kind| {
            let [group, name, short] = kind.names();
            let singular = word.strip_suffix('s').unwrap_or(word);
            (word == short || singular.eq_ignore_ascii_case(name))
                && ["", group].contains(&qualifier.trim_start_matches("v1."))
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Subject {
    /// None for a pod.
    pub kind: Option<Kind>,
    pub namespace: Option<String>,
    pub name: String,
}

impl Subject {
    /// Each thing that the words can mean, the likelier first: `jobs/x` may be a pod in the namespace `jobs`.
    pub fn readings(words: &[String]) -> Result<Vec<Self>> {
        let parts: Vec<_> = words
            .iter()
            .flat_map(|word| word.trim().split('/'))
            .collect();
        let subject = |namespace: Option<&str>, kind, name| {
            let namespace = namespace.map(checked_name).transpose()?;
            anyhow::Ok(Self {
                kind,
                namespace,
                name: checked_name(name)?,
            })
        };
        let is_pod = |word: &str| ["po", "pod", "pods"].contains(&&*word.to_lowercase());
        let mut readings = Vec::new();
        match parts[..] {
            [name] => readings.push(subject(None, None, name)?),
            [kind, name] if is_pod(kind) => readings.push(subject(None, None, name)?),
            [first, name] => {
                if let Some(kind) = Kind::read(first) {
                    readings.push(subject(None, Some(kind), name)?);
                }
                if words.len() == 1 && (readings.is_empty() || !first.contains('.')) {
                    readings.push(subject(Some(first), None, name)?);
                }
            }
            _ => {}
        }
        if readings.is_empty() {
            bail!("name one pod or workload, such as api-0, deploy/api or job/train");
        }
        Ok(readings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectls_spellings_are_read_and_a_namespace_may_be_named_like_a_kind() {
        let read = |line: &str| {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            let readings = Subject::readings(&words).unwrap_or_default();
            readings
                .into_iter()
                .map(|one| (one.kind, one.namespace))
                .collect::<Vec<_>>()
        };
        for line in ["x", "pod/x", "Pods x"] {
            assert_eq!(read(line), [(None, None)], "{line}");
        }
        for (line, kind) in [
            ("deploy x", Kind::Deployment),
            ("deployment.apps/x", Kind::Deployment),
            ("StatefulSets x", Kind::StatefulSet),
            ("cronjobs.v1.batch/x", Kind::CronJob),
            ("ds x", Kind::DaemonSet),
        ] {
            assert_eq!(read(line), [(Some(kind), None)], "{line}");
        }
        assert_eq!(read("team/x"), [(None, Some("team".into()))]);
        assert_eq!(
            read("jobs/x"),
            [(Some(Kind::Job), None), (None, Some("jobs".into()))]
        );
        assert!(
            ["svc x", "a/b/c", "job/", "jobs.apps x"]
                .iter()
                .all(|line| read(line).is_empty())
        );
    }
}

//! What `why` is asked about, in any of kubectl's spellings.

use anyhow::{Result, bail};
use kube::core::{ApiResource, GroupVersionKind};

use crate::cluster::client::checked_name;

/// A kind of object that creates pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WorkloadKind {
    Deployment,
    StatefulSet,
    DaemonSet,
    Job,
    CronJob,
    ReplicaSet,
}

struct KindNames {
    group: &'static str,
    kind: &'static str,
    short: &'static str,
}

impl WorkloadKind {
    pub const ALL: [Self; 6] = [
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::Job,
        Self::CronJob,
        Self::ReplicaSet,
    ];

    fn names(self) -> KindNames {
        let (group, kind, short) = match self {
            Self::Deployment => ("apps", "Deployment", "deploy"),
            Self::StatefulSet => ("apps", "StatefulSet", "sts"),
            Self::DaemonSet => ("apps", "DaemonSet", "ds"),
            Self::Job => ("batch", "Job", "job"),
            Self::CronJob => ("batch", "CronJob", "cj"),
            Self::ReplicaSet => ("apps", "ReplicaSet", "rs"),
        };
        KindNames { group, kind, short }
    }

    /// As it is written in a manifest.
    pub fn as_str(self) -> &'static str {
        self.names().kind
    }

    pub fn resource(self) -> ApiResource {
        ApiResource::from_gvk(&GroupVersionKind::gvk(
            self.names().group,
            "v1",
            self.as_str(),
        ))
    }

    /// The kind through which this one creates its pods, if it does not create them itself.
    pub fn child(self) -> Option<Self> {
        match self {
            Self::Deployment => Some(Self::ReplicaSet),
            Self::CronJob => Some(Self::Job),
            _ => None,
        }
    }

    /// An object of this kind as kubectl takes it, such as `deployment/api`.
    pub fn qualify(self, name: &str) -> String {
        format!("{}/{name}", self.as_str().to_lowercase())
    }

    /// Parses a singular, plural or short name, which may be followed by a version and a group.
    fn parse(word: &str) -> Option<Self> {
        let word = word.to_lowercase();
        let (resource, qualifier) = word.split_once('.').unwrap_or((&word, ""));
        let singular = resource.strip_suffix('s').unwrap_or(resource);
        let group = qualifier.trim_start_matches("v1.");
        Self::ALL.into_iter().find(|kind| {
            let names = kind.names();
            (resource == names.short || singular.eq_ignore_ascii_case(names.kind))
                && (group.is_empty() || group == names.group)
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct Subject {
    /// None for a pod.
    pub kind: Option<WorkloadKind>,
    pub namespace: Option<String>,
    pub name: String,
}

impl Subject {
    fn new(kind: Option<WorkloadKind>, namespace: Option<&str>, name: &str) -> Result<Self> {
        Ok(Self {
            kind,
            namespace: namespace.map(checked_name).transpose()?,
            name: checked_name(name)?,
        })
    }

    /// Each thing that the arguments can mean, the likelier first. There may be two, because `jobs/x`
    /// can also be a pod in the namespace `jobs`.
    pub fn candidates(arguments: &[String]) -> Result<Vec<Self>> {
        let parts: Vec<_> = arguments
            .iter()
            .flat_map(|argument| argument.trim().split('/'))
            .collect();
        let is_pod = |word: &str| ["po", "pod", "pods"].contains(&&*word.to_lowercase());
        let mut candidates = Vec::new();
        match parts[..] {
            [name] => candidates.push(Self::new(None, None, name)?),
            [kind, name] if is_pod(kind) => candidates.push(Self::new(None, None, name)?),
            [first, name] => {
                let kind = WorkloadKind::parse(first);
                if kind.is_some() {
                    candidates.push(Self::new(kind, None, name)?);
                }
                let is_qualified_kind = kind.is_some() && first.contains('.');
                if arguments.len() == 1 && !is_qualified_kind {
                    candidates.push(Self::new(None, Some(first), name)?);
                }
            }
            _ => {}
        }
        if candidates.is_empty() {
            bail!("name one pod or workload, such as api-0, deploy/api or job/train");
        }
        Ok(candidates)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kubectls_spellings_are_read_and_a_namespace_may_be_named_like_a_kind() {
        let read = |line: &str| {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            let candidates = Subject::candidates(&words).unwrap_or_default();
            candidates
                .into_iter()
                .map(|subject| (subject.kind, subject.namespace))
                .collect::<Vec<_>>()
        };
        for line in ["x", "pod/x", "Pods x"] {
            assert_eq!(read(line), [(None, None)], "{line}");
        }
        for (line, kind) in [
            ("deploy x", WorkloadKind::Deployment),
            ("deployment.apps/x", WorkloadKind::Deployment),
            ("StatefulSets x", WorkloadKind::StatefulSet),
            ("cronjobs.v1.batch/x", WorkloadKind::CronJob),
            ("ds x", WorkloadKind::DaemonSet),
        ] {
            assert_eq!(read(line), [(Some(kind), None)], "{line}");
        }
        assert_eq!(read("team/x"), [(None, Some("team".into()))]);
        assert_eq!(
            read("jobs/x"),
            [(Some(WorkloadKind::Job), None), (None, Some("jobs".into()))]
        );
        assert!(
            ["svc x", "a/b/c", "job/", "jobs.apps x"]
                .iter()
                .all(|line| read(line).is_empty())
        );
    }
}

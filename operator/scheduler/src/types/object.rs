//! Names and times.

/// Seconds since 1970. The API server keeps a pod's times in whole seconds.
pub type Timestamp = i64;

/// The difference of two timestamps.
pub type Seconds = i64;

/// A pod's `metadata.uid`.
pub type PodUid = String;

/// What names an object, after it has gone too.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "as in its metadata")]
pub struct ObjectKey {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

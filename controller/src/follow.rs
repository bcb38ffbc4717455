//! Watching a kind of object, as a plain series of changes.

use std::{collections::HashSet, convert::Infallible, fmt::Debug, pin::pin, time::Instant};

use futures::StreamExt;
use kube::{
    Api, Resource, ResourceExt,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Event, watcher},
    },
};
use serde::de::DeserializeOwned;

/// What names an object, after it has gone too.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "as in its metadata")]
pub struct Id {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Id {
    /// That of an object.
    pub fn of(object: &impl Resource) -> Self {
        Self {
            namespace: object.namespace().unwrap_or_default(),
            name: object.name_any(),
            uid: object.uid().unwrap_or_default(),
        }
    }
}

/// One step in following some objects.
pub enum Change<K> {
    /// An object as it now is. It may not have changed.
    Present(K),
    /// Also sent for an object whose deletion was missed. It may follow its namesake's `Present`.
    Gone(Id),
    /// Everything that existed at `began` has been sent.
    Listed {
        /// When the list was asked for.
        began: Instant,
    },
}

/// Follows the objects for ever, through any failure of the API server.
pub async fn follow<K>(
    api: Api<K>,
    config: Config,
    mut changed: impl FnMut(Change<K>),
) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = pin!(watcher(api, config).default_backoff());
    let (mut known, mut unconfirmed) = (HashSet::new(), HashSet::new());
    let mut began = Instant::now();
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Init) => {
                began = Instant::now();
                unconfirmed.clone_from(&known);
            }
            Ok(Event::InitApply(object) | Event::Apply(object)) => {
                let id = Id::of(&object);
                unconfirmed.remove(&id);
                known.insert(id);
                changed(Change::Present(object));
            }
            Ok(Event::Delete(object)) => {
                let id = Id::of(&object);
                known.remove(&id);
                changed(Change::Gone(id));
            }
            Ok(Event::InitDone) => {
                for id in unconfirmed.drain() {
                    known.remove(&id);
                    changed(Change::Gone(id));
                }
                changed(Change::Listed { began });
            }
            Err(error) => tracing::warn!(kind = %K::kind(&()), %error, "cannot watch"),
        }
    }
    // A watcher's stream has no end.
    std::future::pending().await
}

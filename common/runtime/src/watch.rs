//! Watching a kind of object, as a plain series of changes.

use std::{collections::HashSet, convert::Infallible, fmt::Debug, pin::pin, time::Instant};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::{
        WatchStreamExt,
        watcher::{Config, Error, Event, watcher},
    },
};
use serde::de::DeserializeOwned;

use crate::{lenient::Lenient, object_ref::ObjectRef};

/// One step in watching some objects.
pub enum Change<K> {
    /// An object as it now is. It may not have changed.
    Apply(K),
    /// Also sent for an object whose deletion was missed, or whose spec cannot be read. It may come
    /// after the `Apply` of a newer object with the same name.
    Delete(ObjectRef),
    /// Everything that existed at `began` has been sent.
    InitDone {
        /// When the list was asked for.
        began: Instant,
    },
}

/// Watches the objects for ever, through any failure of the API server. They are read as [`Lenient`].
pub async fn watch_objects<K>(
    api: Api<K>,
    config: Config,
    mut changed: impl FnMut(Change<K>),
) -> Infallible
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let mut events = pin!(watcher(Lenient::api(api), config).default_backoff());
    let mut known = HashSet::new();
    // The objects that a new list has not shown yet. Those left at its end have been deleted.
    let mut unconfirmed = HashSet::new();
    let mut warned_of = HashSet::new();
    let mut began = Instant::now();
    let kind = K::kind(&());
    while let Some(event) = events.next().await {
        let event = match event {
            Ok(event) => event,
            // Its objects went with it, so this is an empty list.
            Err(Error::InitialListFailed(kube::Error::Api(status))) if status.code == 404 => {
                tracing::warn!(%kind, "the CRD is missing; run helm upgrade to restore it");
                Event::InitDone
            }
            Err(error) => {
                tracing::warn!(%kind, %error, "cannot watch objects; trying again");
                continue;
            }
        };
        match event {
            Event::Init => {
                began = Instant::now();
                unconfirmed.clone_from(&known);
            }
            Event::InitApply(object) | Event::Apply(object) => {
                let id = ObjectRef::of(&object);
                if let Some(problem) = object.problem()
                    && warned_of.insert(id.uid.clone())
                {
                    tracing::warn!(%kind, id.namespace, id.name, problem, "cannot read an object");
                }
                unconfirmed.remove(&id);
                known.insert(id.clone());
                changed(
                    object
                        .into_readable()
                        .map_or(Change::Delete(id), Change::Apply),
                );
            }
            Event::Delete(object) => {
                let id = ObjectRef::of(&object);
                known.remove(&id);
                warned_of.remove(&id.uid);
                changed(Change::Delete(id));
            }
            Event::InitDone => {
                for id in unconfirmed.drain() {
                    known.remove(&id);
                    warned_of.remove(&id.uid);
                    changed(Change::Delete(id));
                }
                changed(Change::InitDone { began });
            }
        }
    }
    // A watcher's stream has no end.
    std::future::pending().await
}

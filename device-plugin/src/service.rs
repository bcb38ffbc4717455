//! The calls that the kubelet makes.

use std::{collections::HashSet, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use kube::ResourceExt;
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep},
};
use tonic::{Request, Response, Status};
use tranche_api::names::SLICES;

use crate::{
    Kubelet, NotYet, Provider, Slices,
    admission::{Admission, identify},
    proto::{
        ActivePod, Edit, Edits, Inventory, Nothing, Offers, Options, Selection, Selections,
        device_plugin_server::DevicePlugin, inventory::Item,
    },
};

/// How long to keep asking who is being admitted. A kubelet that has just started admits pods
/// before its ports are open.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(50);
/// How long a start is held before the kubelet is told why. It gives up at 30 s, and takes about 13 s
/// to ask again.
const START_PATIENCE: Duration = Duration::from_secs(20);
const START_PAUSE: Duration = Duration::from_millis(500);

pub const OPTIONS: Options = Options { wants_pre_start: true, has_preferences: true };

type Answer<T> = Result<Response<T>, Status>;

pub struct Service {
    pub kubelet: Kubelet,
    pub provider: Arc<dyn Provider>,
    pub slices: watch::Receiver<u64>,
    /// How many streams of the inventory the kubelet has open.
    pub watchers: watch::Sender<usize>,
    pub admission: Mutex<Option<Admission>>,
}

/// Counts as a watcher for as long as it lives.
struct Watching(watch::Sender<usize>);

impl Drop for Watching {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

#[tonic::async_trait]
impl DevicePlugin for Service {
    type ListAndWatchStream = stream::BoxStream<'static, Result<Inventory, Status>>;

    async fn get_device_plugin_options(&self, _: Request<Nothing>) -> Answer<Options> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(&self, _: Request<Nothing>) -> Answer<Self::ListAndWatchStream> {
        let mut slices = self.slices.clone();
        slices.mark_changed();
        self.watchers.send_modify(|count| *count += 1);
        let watching = Watching(self.watchers.clone());
        let updates = stream::unfold((slices, watching), async |(mut slices, watching)| {
            slices.changed().await.ok()?;
            let count = *slices.borrow_and_update();
            Some((Ok(inventory(count)), (slices, watching)))
        });
        Ok(Response::new(updates.boxed()))
    }

    /// Slices are all alike. This call matters because it is the one in which the kubelet can
    /// safely be asked whom it is admitting.
    async fn get_preferred_allocation(&self, request: Request<Offers>) -> Answer<Selections> {
        let active = self.find_admission().await.map_err(refusal)?;
        // Other programs' questions can make the kubelet offer slices that are held.
        let holdings =
            active.iter().flat_map(|pod| &pod.containers).flat_map(|holder| &holder.devices);
        let held: HashSet<_> = holdings
            .filter(|holding| holding.resource == SLICES)
            .flat_map(|holding| &holding.ids)
            .collect();
        let containers = request.into_inner().containers.into_iter().map(|mut offer| {
            let required: HashSet<_> = offer.required.iter().collect();
            offer.available.retain(|id| !required.contains(id));
            offer.available.sort_by_cached_key(|id| (held.contains(id), id.len(), id.clone()));
            let ids = offer.required.into_iter().chain(offer.available);
            Selection { ids: ids.take(offer.size.try_into().unwrap_or(0)).collect() }
        });
        Ok(Response::new(Selections { containers: containers.collect() }))
    }

    async fn allocate(&self, request: Request<Selections>) -> Answer<Edits> {
        let mut admission = self.admission.lock().await;
        let edits = request
            .get_ref()
            .containers
            .iter()
            .map(|selection| self.assign(admission.as_mut(), selection));
        Ok(Response::new(Edits { containers: edits.collect::<Result<_>>().map_err(refusal)? }))
    }

    async fn pre_start_container(&self, request: Request<Selection>) -> Answer<Nothing> {
        let slices = numbers(request.get_ref()).map_err(refusal)?;
        let deadline = Instant::now() + START_PATIENCE;
        loop {
            match self.provider.prepare(&slices) {
                Ok(()) => return Ok(Response::new(Nothing {})),
                Err(error) if error.is::<NotYet>() && Instant::now() < deadline => {
                    sleep(START_PAUSE).await;
                }
                Err(error) => return Err(refusal(error)),
            }
        }
    }
}

impl Service {
    /// Notes the pod that is being admitted, and gives all that are active.
    async fn find_admission(&self) -> Result<Vec<ActivePod>> {
        let mut current = self.admission.lock().await;
        let before = current.take().filter(|before| !before.remaining.is_empty());
        let deadline = Instant::now() + PATIENCE;
        loop {
            let attempt = async {
                let (pods, active) =
                    tokio::try_join!(self.kubelet.pods(), self.kubelet.active_pods())?;
                let found = identify(&pods, &active, |uid, container| {
                    self.provider.has_assigned(uid, container)
                })?;
                anyhow::Ok((found, active))
            };
            match attempt.await {
                Ok((found, active)) => {
                    *current =
                        before.filter(|before| before.pod.uid() == found.pod.uid()).or(Some(found));
                    return Ok(active);
                }
                Err(error) if Instant::now() >= deadline => return Err(error),
                Err(_) => sleep(PAUSE).await,
            }
        }
    }

    fn assign(&self, admission: Option<&mut Admission>, selection: &Selection) -> Result<Edit> {
        let Admission { pod, remaining } =
            admission.context("no pod is known to be in admission")?;
        let (container, expected) =
            remaining.pop_front().context("the pod has no container left to serve")?;
        let slices = numbers(selection)?;
        ensure!(
            slices.len() as u64 == expected,
            "{container} asks for {expected} slices, not {}",
            slices.len()
        );
        self.provider.assign(pod, &container, &slices)
    }
}

fn inventory(slices: u64) -> Inventory {
    Inventory {
        items: (0..slices)
            .map(|id| Item { id: id.to_string(), health: "Healthy".into() })
            .collect(),
    }
}

fn numbers(selection: &Selection) -> Result<Slices> {
    selection
        .ids
        .iter()
        .map(|id| id.parse().with_context(|| format!("{id:?} is not a slice")))
        .collect()
}

fn refusal(error: anyhow::Error) -> Status {
    let message = format!("{error:#}");
    tracing::warn!(message, "refused the kubelet");
    Status::failed_precondition(message)
}

#[cfg(test)]
mod tests {
    use prost::Message;

    #[test]
    fn sixteen_cards_of_a_tebibyte_fit_the_kubelets_message_limit() {
        assert!(super::inventory(16 * 4096).encoded_len() < 4 << 20);
    }
}

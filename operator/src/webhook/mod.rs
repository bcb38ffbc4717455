//! The admission webhook: prepares pods, and checks templates and quotas as they are applied.

mod certificates;
mod checks;
mod pods;
mod templates;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    routing::{MethodRouter, post},
};
use k8s_openapi::api::core::v1::Toleration;
use kube::{
    Api, Client,
    core::{
        DynamicObject,
        admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
    },
    runtime::watcher,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tranche_api::{
    Bound, Card, GpuNode,
    request::{Allocator, Problems},
};
use tranche_core::Bytes;

pub use self::certificates::parse_lifetime;
use crate::{
    Options,
    follow::{Change, Id, follow},
};

/// Room for the largest object that the API server stores, and its old version.
const MAX_BODY: usize = 7 << 20;

/// The capacities of the smallest and the largest card.
#[derive(Clone, Copy)]
struct CardSizes {
    smallest: Bytes,
    largest: Bytes,
}

/// What admission depends on besides the object.
struct Cluster {
    /// None while there are no cards.
    cards: Option<CardSizes>,
    allocator: Allocator,
    tolerations: Vec<Toleration>,
}

struct Webhook {
    capacities: Mutex<HashMap<Id, Vec<Bytes>>>,
    allocator: Allocator,
    tolerations: Vec<Toleration>,
}

/// Changes an object in place and gives warnings, or refuses it. The last argument is its old self.
type Rule = fn(&Cluster, &mut Value, Option<&Value>) -> Result<Vec<String>, Problems>;

pub async fn run(client: Client, options: &Options, ready: watch::Sender<bool>) -> Result<()> {
    let webhook = Arc::new(Webhook {
        capacities: Mutex::default(),
        allocator: options.pod_allocator,
        tolerations: options.pod_tolerations.clone(),
    });
    let routes = Router::new()
        .route("/pods", endpoint(pods::admit))
        .route("/templates", endpoint(templates::admit))
        .route("/quotas", endpoint(admit_quota))
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state(webhook.clone());

    let (set_listed, mut listed) = watch::channel(false);
    let cards = follow(Api::<GpuNode>::all(client.clone()), watcher::Config::default(), |change| {
        match change {
            Change::Present(node) => {
                webhook
                    .capacities
                    .lock()
                    .insert(Id::of(&node), node.cards().iter().map(Card::capacity).collect());
            }
            Change::Gone(id) => _ = webhook.capacities.lock().remove(&id),
            Change::Listed { .. } => _ = set_listed.send_replace(true),
        }
    });
    let serve = async {
        let mut keeper =
            certificates::Keeper::new(client, &options.name, options.certificate_lifetime);
        let tls = keeper.first().await;
        listed.wait_for(|listed| *listed).await?;
        let address = options.webhook_address;
        let listener = std::net::TcpListener::bind(address)
            .with_context(|| format!("cannot listen on {address}"))?;
        listener.set_nonblocking(true)?;
        let server =
            axum_server::from_tcp_rustls(listener, tls.clone())?.serve(routes.into_make_service());
        ready.send_replace(true);
        tokio::select! {
            result = server => Ok(result?),
            never = keeper.renew(tls) => match never {},
        }
    };
    tokio::select! {
        result = serve => result,
        () = cards => Ok(()),
    }
}

fn endpoint(rule: Rule) -> MethodRouter<Arc<Webhook>> {
    post(
        async move |State(webhook): State<Arc<Webhook>>,
                    Json(review): Json<AdmissionReview<DynamicObject>>| {
            let response = match review.try_into() {
                Ok(request) => webhook.review(rule, &request),
                Err(error) => AdmissionResponse::invalid(error),
            };
            Json(response.into_review())
        },
    )
}

impl Webhook {
    fn review(&self, rule: Rule, request: &AdmissionRequest<DynamicObject>) -> AdmissionResponse {
        let mut response = AdmissionResponse::from(request);
        // Objects stay JSON: a typed round trip would drop the fields of newer Kubernetes.
        let before = json!(request.object);
        let mut after = before.clone();
        match rule(
            &self.cluster(),
            &mut after,
            request.old_object.as_ref().map(|old| json!(old)).as_ref(),
        ) {
            Err(problems) => response.deny(problems),
            Ok(warnings) => {
                response.warnings = Some(warnings);
                if after == before {
                    return response;
                }
                let patched = response.clone().with_patch(json_patch::diff(&before, &after));
                patched.unwrap_or_else(|error| response.deny(error))
            }
        }
    }

    fn cluster(&self) -> Cluster {
        let capacities = self.capacities.lock();
        let all = || capacities.values().flatten().copied();
        let cards =
            all().min().zip(all().max()).map(|(smallest, largest)| CardSizes { smallest, largest });
        Cluster { cards, allocator: self.allocator, tolerations: self.tolerations.clone() }
    }
}

fn admit_quota(
    _: &Cluster,
    quota: &mut Value,
    old: Option<&Value>,
) -> Result<Vec<String>, Problems> {
    const LIMIT: &str = "/spec/limit";
    if let Some(limit) = quota.pointer_mut(LIMIT)
        && old.and_then(|old| old.pointer(LIMIT)) != Some(limit)
    {
        Bound(limit.clone())
            .parse()
            .map_err(|error| Problems(vec![format!("spec.limit: {error}")]))?;
        // YAML reads an unquoted 0.25 as a number, which the schema has no way to allow.
        if limit.is_f64() {
            *limit = limit.to_string().into();
        }
    }
    Ok(Vec::new())
}

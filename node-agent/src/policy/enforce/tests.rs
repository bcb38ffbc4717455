use std::{cell::Cell, sync::Arc};

use axum::{
    Json, Router,
    extract::State,
    http::{Method, StatusCode},
};
use clap::{Args, Command, FromArgMatches};
use parking_lot::Mutex;
use serde_json::Value;
use serde_json::json;
use tranche_api::reasons::LimitReason;
use tranche_runtime::ObjectRef;

use super::*;
use crate::policy::limit_status::Finding;

const OVER_LIMIT: Finding = Finding::WithShare(LimitReason::OverLimit);

/// An API server that lists what it is asked to write.
#[derive(Default)]
struct Server {
    writes: Vec<String>,
    /// Requests of this method get this status.
    refusal: Option<(Method, u16)>,
}

async fn answer(
    State(server): State<Arc<Mutex<Server>>>,
    method: Method,
    body: String,
) -> (StatusCode, Json<Value>) {
    let body: Value = serde_json::from_str(&body).unwrap();
    let write = match method {
        Method::DELETE if body.get("dryRun").is_some() => "may I delete".into(),
        Method::DELETE => "delete".into(),
        Method::POST => format!("event {}", body["reason"].as_str().unwrap()),
        _ => {
            let conditions = body["status"]["conditions"].as_array().unwrap().iter();
            let reasons: Vec<_> = conditions
                .map(|condition| condition["reason"].as_str().unwrap())
                .collect();
            format!("conditions {}", reasons.join(" "))
        }
    };
    let mut server = server.lock();
    server.writes.push(write);
    let (code, body) = match &server.refusal {
        Some((refused, code)) if *refused == method => (
            *code,
            json!({"kind": "Status", "status": "Failure", "code": code, "message": "no"}),
        ),
        _ => (200, json!({"metadata": {}})),
    };
    (StatusCode::from_u16(code).unwrap(), Json(body))
}

struct Fixture {
    server: Arc<Mutex<Server>>,
    client: Client,
    events: Events,
    options: Options,
    evictions: watch::Sender<u64>,
    now: Cell<Instant>,
}

impl Fixture {
    fn new(flag: &str, refusal: Option<(Method, u16)>) -> Self {
        let server = Arc::new(Mutex::new(Server {
            refusal,
            ..Server::default()
        }));
        let service: Router = Router::new().fallback(answer).with_state(server.clone());
        let client = Client::new(service, "default");
        let arguments = ["node", "--node-name=n", "--node-ip=192.0.2.1", flag];
        let matches = Options::augment_args(Command::new("node")).get_matches_from(arguments);
        Self {
            events: Events::new(client.clone(), "tranche.dev/node", "n"),
            options: Options::from_arg_matches(&matches).unwrap(),
            evictions: watch::Sender::new(0),
            now: Instant::now().into(),
            server,
            client,
        }
    }

    fn enforcer(&self) -> Enforcer<'_> {
        Enforcer::new(
            self.client.clone(),
            &self.events,
            &self.options,
            &self.evictions,
        )
    }

    /// What is written while the same status comes each second.
    async fn writes(
        &self,
        enforcer: &mut Enforcer<'_>,
        status: &LimitStatus,
        seconds: u32,
    ) -> String {
        for _ in 0..seconds {
            enforcer
                .enforce_all(vec![status.clone()], self.now.get())
                .await;
            self.now.set(self.now.get() + Duration::from_secs(1));
        }
        std::mem::take(&mut self.server.lock().writes).join(", ")
    }
}

fn reported(finding: Finding) -> LimitStatus {
    let pod = ObjectRef {
        namespace: "team".into(),
        name: "p".into(),
        uid: "u".into(),
    };
    LimitStatus {
        pod,
        finding,
        message: "figures".into(),
        is_eviction_due: false,
    }
}

fn evicted(finding: Finding) -> LimitStatus {
    LimitStatus {
        is_eviction_due: true,
        ..reported(finding)
    }
}

#[tokio::test]
async fn a_refused_eviction_is_reported_and_tried_until_it_succeeds() {
    for code in [400, 403, 409, 422, 500] {
        let fixture = Fixture::new("--evict=true", Some((Method::DELETE, code)));
        let mut enforcer = fixture.enforcer();
        let status = evicted(OVER_LIMIT);
        assert_eq!(
            fixture.writes(&mut enforcer, &status, 4).await,
            "may I delete, event GpuMemoryEvictionFailed, may I delete, may I delete"
        );
        fixture.server.lock().refusal = None;
        assert_eq!(
            fixture.writes(&mut enforcer, &status, 60).await,
            "may I delete, conditions OverLimit GpuMemoryOverLimit, delete, event GpuMemoryOverLimit"
        );
    }
}

#[tokio::test]
async fn a_refused_condition_is_tried_again_and_does_not_hold_up_an_eviction() {
    let fixture = Fixture::new("--evict=true", Some((Method::PATCH, 403)));
    let mut enforcer = fixture.enforcer();
    let tries = fixture
        .writes(&mut enforcer, &reported(OVER_LIMIT), 8)
        .await;
    assert_eq!(tries, ["conditions OverLimit"; 4].join(", "));
    let writes = fixture.writes(&mut enforcer, &evicted(OVER_LIMIT), 1).await;
    assert!(
        writes.ends_with(", delete, event GpuMemoryOverLimit"),
        "{writes}"
    );
}

#[tokio::test]
async fn a_pod_that_has_gone_gets_no_event() {
    let fixture = Fixture::new("--evict=true", Some((Method::DELETE, 404)));
    let writes = fixture
        .writes(&mut fixture.enforcer(), &evicted(OVER_LIMIT), 60)
        .await;
    assert_eq!(writes, "may I delete");
}

#[tokio::test]
async fn with_eviction_off_no_deletion_is_even_tried() {
    for (finding, expected) in [
        (OVER_LIMIT, "conditions OverLimit, event OverLimit"),
        (Finding::OnBookedMemory, "event GpuMemoryWithoutShare"),
    ] {
        let fixture = Fixture::new("--evict=false", None);
        assert_eq!(
            fixture
                .writes(&mut fixture.enforcer(), &evicted(finding), 60)
                .await,
            expected
        );
    }
}

#[tokio::test]
async fn a_pod_with_no_share_gets_no_condition_about_a_limit() {
    let fixture = Fixture::new("--evict=true", None);
    assert_eq!(
        fixture
            .writes(
                &mut fixture.enforcer(),
                &evicted(Finding::OnBookedMemory),
                60
            )
            .await,
        "may I delete, conditions GpuMemoryTakenWithoutShare, delete, event GpuMemoryTakenWithoutShare"
    );
}

//! An API server in memory, with only the verbs that a leader uses.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::{Body, Bytes},
    extract::State,
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use futures::stream;
use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tranche_api::reasons::EventReason;

/// Given a request's path and body, the code with which to refuse it.
type Rule = Box<dyn Fn(&str, &Value) -> Option<u16> + Send>;

#[derive(Default)]
struct Store {
    /// By the plural of the kind and the name. There is one namespace.
    objects: BTreeMap<(String, String), Value>,
    /// Each change, with its kind. An object's version is the length of this once it has been added.
    history: Vec<(String, String)>,
    watches: Vec<(String, mpsc::UnboundedSender<String>)>,
    rule: Option<Rule>,
}

#[derive(Clone, Default)]
pub struct Mock(Arc<Mutex<Store>>);

impl Mock {
    pub fn client(&self) -> Client {
        Client::new(
            Router::new().fallback(answer).with_state(self.clone()),
            "ns",
        )
    }

    /// Creates an object, or merges a change into it. Its name is its UID too.
    pub fn put(&self, kind: &str, name: &str, patch: &Value) {
        self.0.lock().put(kind, name, patch);
    }

    pub fn get(&self, kind: &str, name: &str) -> Option<Value> {
        self.0
            .lock()
            .objects
            .get(&(kind.into(), name.into()))
            .cloned()
    }

    pub fn names(&self, kind: &str) -> Vec<String> {
        let store = self.0.lock();
        store
            .objects
            .keys()
            .filter(|key| key.0 == kind)
            .map(|key| key.1.clone())
            .collect()
    }

    /// The reason and the note of each event on a pod.
    pub fn events(&self, pod: &str) -> Vec<String> {
        let events = self
            .names("events")
            .into_iter()
            .filter_map(|name| self.get("events", &name));
        let events = events.filter(|event| event["regarding"]["name"] == pod);
        events
            .map(|event| format!("{} {}", event["reason"], event["note"]))
            .collect()
    }

    pub async fn expect_event(&self, pod: &str, reason: EventReason, text: &str) {
        let matches =
            |event: &String| event.contains(&format!("{reason}\"")) && event.contains(text);
        until(|| self.events(pod).iter().any(matches)).await;
    }

    /// Replaces the rule by which requests are refused.
    pub fn refuse(&self, rule: impl Fn(&str, &Value) -> Option<u16> + Send + 'static) {
        self.0.lock().rule = Some(Box::new(rule));
    }
}

pub async fn until(holds: impl Fn() -> bool) {
    let poll = async {
        while !holds() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(30), poll)
        .await
        .expect("it did not happen");
}

impl Store {
    fn put(&mut self, kind: &str, name: &str, patch: &Value) -> Value {
        let blank = json!({"metadata": {"namespace": "ns", "name": name, "uid": name}});
        let object = self
            .objects
            .entry((kind.into(), name.into()))
            .or_insert(blank);
        json_patch::merge(object, patch);
        object["metadata"]["resourceVersion"] = (self.history.len() + 1).to_string().into();
        let object = object.clone();
        self.announce(kind, "MODIFIED", &object);
        object
    }

    fn announce(&mut self, kind: &str, change: &str, object: &Value) {
        let line = format!("{}\n", json!({"type": change, "object": object}));
        self.watches
            .retain(|(watched, lines)| watched != kind || lines.send(line.clone()).is_ok());
        self.history.push((kind.into(), line));
    }

    fn watch(&mut self, kind: &str, since: usize) -> Response {
        let (lines, mut received) = mpsc::unbounded_channel();
        for (_, line) in self.history[since..]
            .iter()
            .filter(|(changed, _)| changed == kind)
        {
            lines.send(line.clone()).unwrap();
        }
        self.watches.push((kind.into(), lines));
        let next = move |context: &mut std::task::Context| {
            received
                .poll_recv(context)
                .map(|line| line.map(Ok::<_, Infallible>))
        };
        Body::from_stream(stream::poll_fn(next)).into_response()
    }
}

fn failure(code: u16) -> Response {
    let reason = if code == 404 { "NotFound" } else { "" };
    let message = format!("refused with {code}");
    let status = json!({"status": "Failure", "code": code, "reason": reason, "message": message});
    (StatusCode::from_u16(code).unwrap(), Json(status)).into_response()
}

async fn answer(State(mock): State<Mock>, method: Method, uri: Uri, body: Bytes) -> Response {
    let mut store = mock.0.lock();
    let body = serde_json::from_slice(&body).unwrap_or(Value::Null);
    let path = uri.path().replace("/namespaces/ns", "");
    let prefix = if path.starts_with("/apis/") { 4 } else { 3 };
    let parts: Vec<_> = path.split('/').skip(prefix).collect();
    if let Some(code) = store
        .rule
        .as_ref()
        .and_then(|rule| rule(&parts.join("/"), &body))
    {
        return failure(code);
    }
    let query = |key| {
        uri.query()?
            .split('&')
            .find_map(|pair| pair.strip_prefix(key))
    };
    let key = (
        parts[0].to_owned(),
        parts.get(1).copied().unwrap_or_default().to_owned(),
    );
    match (method, &parts[..]) {
        (Method::GET, [kind]) if query("watch=").is_some() => {
            store.watch(kind, query("resourceVersion=").unwrap().parse().unwrap())
        }
        (Method::GET, [kind]) => {
            let items = store.objects.iter().filter(|(key, _)| key.0 == *kind);
            let items: Vec<_> = items.map(|(_, object)| object).collect();
            let version = store.history.len().to_string();
            Json(json!({"metadata": {"resourceVersion": version}, "items": items})).into_response()
        }
        (Method::POST, [kind]) => {
            let name = store.history.len().to_string();
            Json(store.put(kind, &name, &body)).into_response()
        }
        _ if !store.objects.contains_key(&key) => failure(404),
        (Method::GET, _) => Json(&store.objects[&key]).into_response(),
        (Method::PATCH, [kind, name, ..]) => Json(store.put(kind, name, &body)).into_response(),
        (Method::POST, [kind, _, "eviction"]) => {
            let pod = store.objects.remove(&key).unwrap();
            store.announce(kind, "DELETED", &pod);
            Json(json!({})).into_response()
        }
        _ => failure(405),
    }
}

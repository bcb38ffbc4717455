//! Kubernetes events on pods.

use k8s_openapi::api::core::v1::ObjectReference;
use kube::{
    Client,
    runtime::events::{Event, EventType, Recorder, Reporter},
};

use crate::object_ref::ObjectRef;

/// The API server refuses an event with a longer note.
const MAX_NOTE_BYTES: usize = 1024;

/// Writes events on pods. One that cannot be written is dropped, so it must not be the only record.
pub struct Events {
    client: Client,
    reporter: Reporter,
}

impl Events {
    /// A writer whose events name this instance of a controller as their source.
    pub fn new(client: Client, controller: &str, instance: &str) -> Self {
        let reporter = Reporter {
            controller: controller.into(),
            instance: Some(instance.into()),
        };
        Self { client, reporter }
    }

    /// Writes one event on a pod.
    pub async fn publish(&self, pod: &ObjectRef, type_: EventType, reason: &str, note: &str) {
        let pod = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(pod.namespace.clone()),
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()),
            ..ObjectReference::default()
        };
        let event = Event {
            type_,
            reason: reason.into(),
            note: Some(note[..note.floor_char_boundary(MAX_NOTE_BYTES)].into()),
            action: "ShareGpuMemory".into(),
            secondary: None,
        };
        // A recorder that was kept would fold events with one reason together, whatever their notes.
        let recorder = Recorder::new(self.client.clone(), self.reporter.clone());
        if let Err(error) = recorder.publish(&event, &pod).await {
            tracing::debug!(pod.namespace, pod.name, %error, "cannot write an event");
        }
    }
}

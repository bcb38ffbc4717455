//! The agent's parts talk through `watch` channels, each of which has one kind of value.

use tokio::sync::watch;

/// Sends a value, and wakes the receivers only if it differs from the last.
pub fn publish<T: PartialEq>(sender: &watch::Sender<T>, value: T) {
    sender.send_if_modified(|current| {
        let is_new = *current != value;
        if is_new {
            *current = value;
        }
        is_new
    });
}

/// Waits for a new value. It waits for ever once the sender has gone, as the agent stops.
pub async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending::<()>().await;
    }
}

/// Waits for a new value other than `None`, and returns it.
pub async fn next<T: Clone>(receiver: &mut watch::Receiver<Option<T>>) -> T {
    loop {
        changed(receiver).await;
        if let Some(value) = receiver.borrow_and_update().clone() {
            return value;
        }
    }
}

/// The current value, or the first one if that is still `None`.
pub async fn current<T: Clone>(receiver: &mut watch::Receiver<Option<T>>) -> T {
    receiver.mark_changed();
    next(receiver).await
}

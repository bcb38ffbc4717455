//! Running work that blocks, such as an `fsync` or a call to NVML, away from the async tasks.

use std::panic::resume_unwind;

use tokio::task::{JoinHandle, spawn_blocking};

/// Runs `work` on a thread of its own. A panic there is a panic here.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    join(spawn_blocking(work)).await
}

/// Waits for a task. A panic there is a panic here.
pub async fn join<T>(task: JoinHandle<T>) -> T {
    match task.await {
        Ok(result) => result,
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        // A task is cancelled only as the runtime shuts down, which drops this future too.
        Err(_) => std::future::pending().await,
    }
}

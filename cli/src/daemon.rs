//! What the long-running commands have in common: logs, a runtime, and a signal to stop on.

use std::{pin::Pin, process::ExitCode};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Ends at SIGTERM or SIGINT.
pub type Stop = Pin<Box<dyn Future<Output = ()>>>;

/// A node can have hundreds of cores, and this work needs few.
const THREADS: usize = 2;

/// Has the C library keep one heap, and give large blocks back at once. Call it before any thread starts.
pub fn stay_small() {
    for (setting, value) in [(libc::M_ARENA_MAX, 1), (libc::M_MMAP_THRESHOLD, 128 << 10)] {
        // SAFETY: these settings take a plain number, and no other thread is allocating.
        unsafe { libc::mallopt(setting, value) };
    }
}

pub fn run<F: Future<Output = Result<()>>>(daemon: impl FnOnce(Stop) -> F) -> ExitCode {
    let filter = EnvFilter::try_from_env("TRANCHE_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    // It would warn of the kubelet's own certificate on every connection.
    let filter = filter.add_directive("kube_client::client::tls=error".parse().unwrap_or_default());
    tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_env_filter(filter)
        .init();
    let work = async {
        let (mut terminate, mut interrupt) = (
            signal(SignalKind::terminate())?,
            signal(SignalKind::interrupt())?,
        );
        let stop = async move {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        daemon(Box::pin(stop)).await
    };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(THREADS)
        .enable_all()
        .build();
    match runtime
        .map_err(anyhow::Error::from)
        .and_then(|runtime| runtime.block_on(work))
    {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!(error = format!("{error:#}"), "stopping");
            ExitCode::FAILURE
        }
    }
}

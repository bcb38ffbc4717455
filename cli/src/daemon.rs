//! What the operator and the node agent have in common: logs, an async runtime and shutdown signals.

use std::{pin::Pin, process::ExitCode, thread, time::Duration};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

/// Completes when the process receives SIGTERM or SIGINT.
pub type Shutdown = Pin<Box<dyn Future<Output = ()>>>;

/// Tokio would start one for each core. A node can have hundreds, and this work needs few.
const WORKER_THREADS: usize = 2;

/// Has glibc keep one heap for all threads, and return large blocks to the system at once and free
/// pages soon. Call it before any thread starts. With 100 pools, this halves the agent's working set
/// (`make bench`).
pub fn keep_heap_small() {
    const LARGE_BLOCK: libc::c_int = 128 << 10;
    const TRIM_PERIOD: Duration = Duration::from_secs(2);
    for (setting, value) in [
        (libc::M_ARENA_MAX, 1),
        (libc::M_MMAP_THRESHOLD, LARGE_BLOCK),
    ] {
        // SAFETY: these settings take a plain number, and no other thread is allocating.
        unsafe { libc::mallopt(setting, value) };
    }
    // Where the node gives every process huge pages, each would be 2 MiB for a few bytes.
    // SAFETY: it takes plain numbers.
    unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
    // Reading the kubelet's list of pods leaves megabytes free below the top of the heap.
    thread::spawn(|| {
        loop {
            thread::sleep(TRIM_PERIOD);
            // SAFETY: it takes a plain number, and is thread-safe.
            unsafe { libc::malloc_trim(0) };
        }
    });
}

/// Runs a daemon to its end, and logs its error if it fails.
pub fn run<F: Future<Output = Result<()>>>(daemon: impl FnOnce(Shutdown) -> F) -> ExitCode {
    init_logging();
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(WORKER_THREADS)
        .enable_all()
        .build();
    let result = match runtime {
        Ok(runtime) => runtime.block_on(async { daemon(shutdown_signal()?).await }),
        Err(error) => Err(error.into()),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!(error = format!("{error:#}"), "stopping because of an error");
            ExitCode::FAILURE
        }
    }
}

fn init_logging() {
    let filter = EnvFilter::try_from_env("TRANCHE_LOG").unwrap_or_else(|_| EnvFilter::new("info"));
    // This module would warn of the kubelet's self-signed certificate on every connection.
    let filter = filter.add_directive("kube_client::client::tls=error".parse().unwrap_or_default());
    tracing_subscriber::fmt()
        .json()
        .flatten_event(true)
        .with_env_filter(filter)
        .init();
}

fn shutdown_signal() -> Result<Shutdown> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(Box::pin(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }))
}

//! The scheduler extender: the HTTP calls through which a stock `kube-scheduler` asks the leader where a
//! pod fits, and has it bind the pod.
//!
//! Each request and response has the fields of its namesake in `k8s.io/kube-scheduler/extender/v1`.

mod evict;

mod bind;
mod filter;
mod preempt;
mod prioritize;

mod server;

pub use self::server::serve;

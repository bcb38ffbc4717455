//! What the operator and the node agent share: watching objects, events on pods, ports and metrics.

#![forbid(unsafe_code)]

mod events;
pub mod http;
mod lenient;
pub mod metrics;
mod watch;

pub use events::Events;
pub use kube::runtime::events::EventType;
pub use lenient::Lenient;
pub use watch::{Change, ObjectRef, watch_objects};

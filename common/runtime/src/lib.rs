//! What the operator and the node agent share: watching objects, events on pods, HTTP servers
//! and metrics.

#![forbid(unsafe_code)]

mod lenient;
mod object_ref;

mod events;
mod watch;

pub mod http;
pub mod metrics;

pub use events::Events;
pub use kube::runtime::events::EventType;
pub use lenient::Lenient;
pub use object_ref::ObjectRef;
pub use watch::{Change, watch_objects};

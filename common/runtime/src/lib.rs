//! What the operator and the node agent share: watching objects, events on pods, ports and metrics.

#![forbid(unsafe_code)]

mod events;
mod follow;
pub mod http;
mod lenient;
pub mod metrics;

pub use events::Events;
pub use follow::{Change, Id, follow};
pub use lenient::Lenient;

//! What the operator and the node agent share: watching objects, events on pods, and health checks.

#![forbid(unsafe_code)]

mod events;
mod follow;
pub mod http;

pub use events::Events;
pub use follow::{Change, Id, follow};

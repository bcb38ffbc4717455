//! HTTP servers, with limits on the time and memory that any client can take.

mod connection_limit;
mod health;
mod limits;
mod listener;
mod server;

pub use self::{health::health, limits::Limits, server::Server};

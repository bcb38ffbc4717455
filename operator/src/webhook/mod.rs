//! The admission webhook. It prepares pods that ask for GPU memory, and checks workloads and quotas
//! as they are applied.
//!
//! [`review`] receives each request, takes a snapshot of the [`index`] as its [`context`], and calls
//! one of the [`handlers`]. A handler is a pure function of that context and the object. The steps
//! that several handlers share are in [`pod`] and [`compat`].
//!
//! Objects are kept as JSON, because a round trip through typed structs would drop the fields that
//! a newer Kubernetes has added.

// Each group imports only from the groups above it.
mod bindings;
mod cards;
mod certificate;
mod directory;
mod json;

mod cert_rotator;
mod compat;

mod settings;

mod context;

mod pod;

mod handlers;
mod resource_quotas;

mod index;

mod review;

mod server;

pub use self::{
    cert_rotator::parse_lifetime,
    server::{Config, run},
    settings::Settings,
};

//! The device plugin: advertises slices to the kubelet, and learns which container each call is for.
//!
//! What a container then gets is up to a [`Provider`]. The kubelet's other way to reach the agent, DRA, is
//! here too.

#![forbid(unsafe_code)]

pub mod proto;

mod partial_pod;

mod kubelet;

mod provider;

mod admission;

mod checkpoint;

mod service;

mod registration;

mod dra;

pub use checkpoint::{CheckpointEntry, read_checkpoint};
pub use dra::{ClaimProvider, DraRegistration, serve_dra};
pub use kubelet::{Devices, Kubelet};
pub use provider::{Provider, Retryable, Slices};
pub use registration::{PLUGIN_FOLDER, has_other_plugins, serve};

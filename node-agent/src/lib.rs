//! The node agent: publishes the node's cards, gives each container its pool and its card, and
//! checks from outside that limits hold. A running container needs nothing more of it.
//!
//! Each module below imports only those above it in the list. A pod takes this path:
//!
//! 1. `inventory` says which cards are shared, and `readiness` offers them to the operator.
//! 2. The kubelet calls a front end in `frontends`, which finds the pod and the container.
//! 3. `allocations` records what the container gets, checks that it fits, and makes its pool.
//!    `edits` describes what is added to it. If the pool is elastic, `elastic` then gives it grants.
//!    `compute` gives it its part of each card's time.
//! 4. `monitor` measures what it holds, and `policy` decides what that means and acts on it.
//! 5. `metering` adds up what it books and holds, and `status` tells the cluster.
//!
//! `agent` also watches the node's pods, and passes each change to `allocations`. That is how a
//! running pod gets a new size.

#![deny(unsafe_code)]

pub mod host;

mod blocking;

mod channels;

mod config;

mod conditions;

pub mod messages;

mod state_dir;

mod node;
mod resource_slices;

mod inventory;

mod edits;

mod allocations;

mod compute;
mod elastic;

mod monitor;

mod metering;

mod policy;

mod frontends;

mod readiness;

mod status;

mod startup;

mod agent;

pub use agent::run;
pub use config::{ManagedMemory, Options};
pub use inventory::LIST_CARDS;

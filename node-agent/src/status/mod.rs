//! Tells the cluster what the rest of the agent has found: the `GpuNode`, events and conditions
//! on pods, and metrics. Everything here subscribes, and nothing below it knows of it.

pub mod usage;

pub mod gpu_node;

pub mod metrics;

pub mod card_events;

pub mod parking;

pub mod refusal_events;

pub mod usage_conditions;

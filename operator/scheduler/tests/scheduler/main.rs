//! The scheduler, driven as the leader drives it, with the API server's part played by the tests.

mod objects;
mod world;

mod autoscaling;
mod compute;
mod draining;
mod elastic;
mod fairness;
mod leaders;
mod maintenance;
mod placing;
mod preempting;
mod preferences;
mod quotas;
mod requeueing;
mod resizing;
mod starvation;
mod teams;

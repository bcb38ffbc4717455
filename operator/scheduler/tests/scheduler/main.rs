//! The books, driven as the leader drives them, with the API server's part played by the tests.

mod autoscaling;
mod draining;
mod evicting;
mod holding;
mod leaders;
mod placing;
mod preferences;
mod quotas;
mod resizing;
mod waking;
mod world;

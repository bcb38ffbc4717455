//! The books, driven as the leader drives them, with the API server's part played by the tests.

mod autoscaling;
mod evicting;
mod holding;
mod leaders;
mod placing;
mod quotas;
mod resizing;
mod world;

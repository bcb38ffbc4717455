//! Connecting to a cluster as kubectl does, and fetching the objects that several commands need.

pub mod client;

pub mod connection;
pub mod fetch;

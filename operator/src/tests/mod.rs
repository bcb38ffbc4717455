//! Tests of a whole leader against a mock API server.

mod mock;

mod fixtures;

mod evacuations;
mod fence;
mod replicas;

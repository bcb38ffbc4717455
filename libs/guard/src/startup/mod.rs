//! What the guard changes in a process's environment before `main`.

mod loader_cache;
mod reexec;

mod node_driver;

mod python;

pub use node_driver::prefer_node_driver;
pub use python::prepare_python;

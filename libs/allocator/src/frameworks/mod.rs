//! The native halves of the Python package's adapters.
//!
//! What is exported here is for that package alone, which always comes with its own build of this
//! library. It is no part of the C ABI.

mod cupy;
pub mod dlpack;
pub mod torch;

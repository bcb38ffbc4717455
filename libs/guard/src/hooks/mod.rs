//! What the guard does around each of the driver's ioctls. Each concern has a module, and
//! `dispatch.rs` sends it its calls.
//!
//! A hook returns `Option<Reply>`. `None` means that it has not made the call, which then goes to the
//! driver unchanged. A hook also gives that for an argument that it cannot read, so that the program
//! gets the driver's own error.

mod charge;
mod free;
mod sizes;

mod managed;
mod sharing;

mod allocate;

mod dispatch;

pub use dispatch::handle;

//! Stands between the process's other libraries and some of the driver's functions.
//!
//! Later lookups find a hook in the driver's symbol table or through `cuGetProcAddress`. Earlier
//! ones are found where libraries keep them, in their own variables. No code is rewritten.
//!
//! Each module uses only those listed before it.

mod call;

mod table;

mod retry;

// The other handlers.
mod contexts;
mod ipc;
mod pointers;
mod proxy_pool;
mod streams;

mod xla;

mod list;

mod install;

pub use self::{install::install, proxy_pool::proxy_pool, xla::serve_xla};

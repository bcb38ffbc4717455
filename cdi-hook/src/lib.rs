//! The hook that the agent's CDI specification names. The container runtime runs it on the node,
//! as root, before a container's first process starts. It does what mounts alone cannot:
//!
//! - It keeps the libraries of the image's own `/etc/ld.so.preload`, which the guard's list hides.
//! - It lists the node's driver in the image's loader cache, or the image's own `compat` driver if
//!   that is newer.
//! - It tells EGL and Vulkan which cards the container has.
//!
//! Anyone can make an image, so the hook runs nothing from it, and confines itself to it with
//! `chroot` before it looks at any of its files. It is a `createRuntime` hook, which stays in the
//! node's mount namespace. There the image has no volume mounted in it, so no other process can
//! change a path while the hook follows it.

#![forbid(unsafe_code)]

mod arguments;
mod bundle;
mod image_files;
mod loader_cache;
pub mod preload;

mod compat;

mod hook;

pub use arguments::Arguments;
pub use hook::run;

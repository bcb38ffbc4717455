//! Making the state folder usable on a `noexec` file system, such as `/var` on GKE's Container-Optimized OS.

use std::{io, path::Path};

use rustix::mount::{
    MountFlags, MountPropagationFlags, UnmountFlags, mount_bind_recursive, mount_change,
    mount_remount, unmount,
};

/// The only folder of the agent's container that is writable and is not the node's.
const SCRATCH: &str = "/dev";

/// Mounts the folder on itself, without `noexec` and `nodev`. The node keeps that until it reboots.
///
/// A new mount propagates to the node, but a later change of its flags does not. So the mount is
/// first made elsewhere, and given its flags there.
pub fn allow_libraries_and_devices(folder: &Path) -> io::Result<()> {
    // Not left to be removed with its contents, which would be the state folder's if it stayed mounted.
    let staging = tempfile::tempdir_in(SCRATCH)?.keep();
    mount_bind_recursive(folder, &staging)?;
    // Until this succeeds, unmounting anything there would unmount it on the node too.
    let private = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
    mount_change(&staging, private)?;
    let mounted = mount_remount(&staging, MountFlags::BIND | MountFlags::NOSUID, "")
        .and_then(|()| mount_bind_recursive(&staging, folder));
    unmount(&staging, UnmountFlags::DETACH)?;
    std::fs::remove_dir(&staging)?;
    Ok(mounted?)
}

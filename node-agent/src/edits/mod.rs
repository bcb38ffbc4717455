//! What is added to a container: its cards, the driver's files, the guard and its pool.
//!
//! The [`Injector`] describes those as [`ContainerEdits`], which a front end translates for the
//! kubelet.

mod container_edits;

mod container_spec;

mod runtime_settings;

mod detect;

mod links;

mod driver_libraries;

mod driver_folder;

mod driver_mounts;

mod cdi;

mod container_device;

mod driver_edits;

mod preload;

mod injector;

pub use cdi::is_own_device;
pub use container_device::ContainerDevice;
pub use container_edits::{ContainerEdits, DeviceNode, Mount};
pub use container_spec::sets_variable;
pub use injector::{CONTROL_DEVICE, ContainerRequest, Injector};
pub use preload::{PreloadSource, reset_image_list};
pub use runtime_settings::CDI_FOLDER;

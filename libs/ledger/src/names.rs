//! The file names, paths and variables on which the guard, the agent and `tranche run` agree.

/// The limit's name in a pool's folder.
pub const LIMIT_FILE: &str = "limit";
/// The grant's name in an elastic pool's folder.
pub const GRANT_FILE: &str = "grant";
/// The compute file's name in a pool's folder.
pub const COMPUTE_FILE: &str = "compute";
/// The ledger's name in a pool's folder.
pub const LEDGER_FILE: &str = "ledger";
/// The guard's file name. Each folder from which `LD_PRELOAD` takes it is a pool.
pub const GUARD_FILE: &str = "libtranche_guard.so";

/// The folder under which a container gets Tranche's files. Its presence marks a pod.
pub const POD_ROOT: &str = "/.tranche";
/// Where a container finds its pool.
pub const POD_POOL: &str = "/.tranche/pool";
/// Where a container finds the guard.
pub const POD_LIBRARIES: &str = "/.tranche/lib";
/// Where a container finds the node's driver, unless NVIDIA's toolkit gives it that.
pub const POD_DRIVER: &str = "/.tranche/driver";
/// The same folder, where GKE has the driver. CUDA's images name it in `LD_LIBRARY_PATH`.
pub const NVIDIA_FOLDER: &str = "/usr/local/nvidia/lib64";

/// The fraction of a share that JAX takes unless the program chooses. `python/sitecustomize.py`
/// reads it.
pub const JAX_DEFAULT: &str = "TRANCHE_DEFAULT_XLA_PYTHON_CLIENT_MEM_FRACTION";

/// In a Python process, the guard puts this variable's folders at the front of `PYTHONPATH`.
pub const PYTHON_FOLDERS: &str = "TRANCHE_PYTHONPATH";

/// The most pools that one process can be in, as when `tranche run` is used inside a pod.
pub const MAX_POOLS: usize = 8;

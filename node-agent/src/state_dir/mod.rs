//! What the agent keeps on the node's disk. Running pods depend on it across upgrades.
//!
//! ```text
//! cards.json                          the cards since the last boot, and their fatal errors
//! contested                           the cards that other device plugins were last seen to have
//! lib/<digest>/                       one folder for each build of the libraries that is in use
//! lib/<digest>/ld.so.preload
//! pods/<uid>/assignments.json
//! pods/<uid>/<container>.preload      the guard, and what the container's own list names
//! pods/<uid>/<container>.image.preload   the guard, and what the image's own list names
//! pods/<uid>/<pool>/limit             pools are numbered as in the pod's placement
//! pods/<uid>/<pool>.ledger/ledger     on a file system of its own
//! so/<hash>                           links to the driver's libraries, which containers mount
//! so/<hash>.d/                        a folder of links to all of them
//! tested/<driver version>             marks a release that has passed the self-test
//! tranche-cdi-hook                    what the container runtime runs
//! ```
//!
//! [`ownership`] must know each of these from other people's files.

pub mod layout;

pub mod ownership;

mod remount;

pub mod selinux;

pub mod disk;

//! Withdraws a card that fails, and notices when the driver or its cards are no longer those that
//! the agent started with.

mod state;

mod checkpoint;

pub mod rescan;

mod initial;

mod watcher;

pub use checkpoint::forget;
pub use initial::InitialHealth;
pub use watcher::{Watcher, XidCounts};

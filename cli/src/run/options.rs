//! The flags of `tranche run`.

use std::{ffi::OsString, time::Duration};

use tranche_api::request::Allocator;
use tranche_core::{Share, compute};
use tranche_node_agent::ManagedMemory;

use crate::{cluster::connection::parse_duration, terminal::sanitize};

const MAX_NAME_CHARS: usize = 64;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is the command's. It is 124 if the time of --wait runs out, 125 \
    if the limit cannot be set up, 126 if the command cannot be run, and 127 if the command is not \
    found."
)]
pub struct Options {
    /// The limit on each card, which is also booked: an amount such as 4Gi, or a fraction of the card
    /// such as 30% [default with --allocator or a compute flag: the whole card, not booked]
    #[arg(
        long,
        short,
        value_name = "SHARE",
        allow_hyphen_values = true,
        required_unless_present_any = ["allocator", "compute_weight", "compute_limit"]
    )]
    pub memory: Option<Share>,
    /// Whether a Python program's frameworks all use Tranche's allocator (shared), or each uses its
    /// own (native)
    #[arg(long, value_name = "shared|native")]
    pub allocator: Option<Allocator>,
    /// The command's part of a busy card's time, from 1 to 100, where any other process has 10
    #[arg(long, value_name = "WEIGHT", allow_hyphen_values = true, value_parser = compute::parse_weight)]
    pub compute_weight: Option<u8>,
    /// The most of each card's time that the command gets, such as 30%, even on an idle card
    #[arg(long, value_name = "PERCENT", allow_hyphen_values = true, value_parser = compute::parse_limit)]
    pub compute_limit: Option<u8>,
    /// Use only these cards: numbers from nvidia-smi or UUIDs, such as 0 or 0,2. With `auto`, use one
    /// card that has room [default: every card in CUDA_VISIBLE_DEVICES]
    #[arg(long, short, value_name = "LIST|auto")]
    pub gpu: Option<String>,
    /// Wait in the machine's queue until the share fits; with a time such as 30m, for at most that long
    #[arg(
        long,
        value_name = "TIME",
        require_equals = true,
        value_parser = parse_duration,
        requires = "memory"
    )]
    pub wait: Option<Option<Duration>>,
    /// A name for `tranche resize` and `tranche top`, which every user of the machine can see
    #[arg(long, value_parser = parse_name)]
    pub name: Option<String>,
    /// When the command ends, print its peak and a suggested size
    #[arg(long)]
    pub summary: bool,
    /// Whether CUDA managed (unified) memory counts against the limit; `exempt` also leaves
    /// heterogeneous memory management (HMM) enabled
    #[arg(long, value_enum, default_value_t)]
    pub managed_memory: ManagedMemory,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

/// Rewrites the first `--wait 30m` as `--wait=30m`, if there is one. clap cannot be told that the flag
/// takes the next word only if that is a time, and not the command.
pub fn join_wait_and_time(words: &[OsString]) -> Option<Vec<OsString>> {
    let flag = words.iter().position(|word| word == "--wait")?;
    let time = words.get(flag + 1)?.to_str()?;
    // After `resize`, a bare number is a process ID.
    let is_pid = words.get(1)? == "resize" && time.parse::<u32>().is_ok();
    parse_duration(time).ok().filter(|_| !is_pid)?;
    let mut words = words.to_vec();
    words.splice(flag..=flag + 1, [format!("--wait={time}").into()]);
    Some(words)
}

fn parse_name(text: &str) -> Result<String, String> {
    let name = text.trim();
    if name.is_empty() || name.chars().count() > MAX_NAME_CHARS {
        Err(format!("a name has 1 to {MAX_NAME_CHARS} characters"))
    } else if name.parse::<u32>().is_ok() {
        Err(format!(
            "a number would be taken for a process ID; write job-{name}"
        ))
    } else if sanitize(name) != name {
        Err("a name cannot have control characters".into())
    } else {
        Ok(name.into())
    }
}

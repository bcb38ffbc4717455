//! What a job tells the machine's other jobs. This is a stored format: a field may be added if it
//! has a default, and any other change needs a new version.
//!
//! A file has two copies of the record, at the offsets 0 and [`COPY_SIZE`]. They are written in turn,
//! so a reader that meets one half written can use the other. Each is one line:
//!
//! ```text
//! tranche-job 1 CHECKSUM JSON
//! ```
//!
//! The checksum is the JSON's 64-bit FNV-1a, as 16 hexadecimal digits. Every user can read a record,
//! so it holds none of the command's arguments.

use std::{process, time::Duration};

use anyhow::{Result, ensure};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use tranche_core::Bytes;

use super::{enclosing, process::Process};

/// The most that one copy can take.
pub const COPY_SIZE: usize = 4096;
const KIND: &str = "tranche-job ";
const VERSION: &str = "1";

/// A time on the machine's monotonic clock, in microseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(pub u64);

impl Time {
    pub fn now() -> Self {
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        Self(now.as_micros().try_into().unwrap_or(u64::MAX))
    }

    /// Zero if the other time is later.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    /// It has booked nothing yet.
    #[default]
    Waiting,
    /// It has booked, and is checking that no other job took the same memory at the same moment.
    Claiming,
    Running,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    /// A random number.
    pub id: u64,
    /// From `--name`.
    pub name: Option<String>,
    pub state: State,
    /// The command, or after it has ended, some process that it left running.
    pub process: Process,
    /// The process that the user started.
    pub first_pid: u32,
    /// The [pool that the job was started in](enclosing::own_pool). It books a part of that pool.
    pub within: Option<String>,
    /// The folder of the job's own pool, once it has one.
    pub folder: Option<String>,
    /// If this is a `tranche resize`, the id of the same user's job that is to grow.
    pub resizes: Option<u64>,
    /// Whether it waits for any one of its cards, and not for all.
    pub needs_one_card: bool,
    pub cards: Vec<CardRecord>,
    pub queued_at: Time,
    /// While it waits, when it last went to the back of the queue. Afterwards, when it started.
    pub since: Time,
    pub written_at: Time,
}

/// A job's figures on one card, in bytes.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CardRecord {
    pub uuid: String,
    /// What it has booked, or waits to book. It is zero for a command with no `--memory`.
    pub booked: u64,
    pub limit: u64,
    /// This and the next two are copied from its ledger, which other users cannot open.
    pub held: u64,
    pub peak: u64,
    pub refusals: u64,
}

impl CardRecord {
    pub fn booking(uuid: String, size: Bytes) -> Self {
        Self {
            uuid,
            booked: size.0,
            limit: size.0,
            ..Self::default()
        }
    }
}

/// Why a file's contents are not a record.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadRecord {
    #[error("it is not a record of Tranche's")]
    Foreign,
    #[error("it is from a later release of Tranche")]
    LaterVersion,
    #[error("it is damaged")]
    Damaged,
}

impl Record {
    /// The record of this process, as it joins the queue.
    pub fn new(cards: Vec<CardRecord>) -> Self {
        let now = Time::now();
        Self {
            id: fastrand::u64(..),
            process: Process::with_pid(process::id()),
            first_pid: process::id(),
            within: enclosing::own_pool(),
            cards,
            queued_at: now,
            since: now,
            ..Self::default()
        }
    }

    pub fn card(&self, uuid: &str) -> Option<&CardRecord> {
        self.cards.iter().find(|card| card.uuid == uuid)
    }

    /// One copy.
    pub fn encode(&self) -> Result<String> {
        let json = serde_json::to_string(self)?;
        let line = format!("{KIND}{VERSION} {:016x} {json}\n", checksum(&json));
        ensure!(
            line.len() <= COPY_SIZE,
            "the job has too many cards to book; name fewer in CUDA_VISIBLE_DEVICES"
        );
        Ok(line)
    }

    /// Reads the start of a file.
    pub fn decode(file: &[u8]) -> Result<Self, BadRecord> {
        let (first, second) = file.split_at(file.len().min(COPY_SIZE));
        decode_copy(first).or_else(|error| decode_copy(second).map_err(|_| error))
    }
}

fn decode_copy(copy: &[u8]) -> Result<Record, BadRecord> {
    // What follows the line is left from longer ones.
    let text = copy.utf8_chunks().next().map_or("", |chunk| chunk.valid());
    let text = text.strip_prefix(KIND).ok_or(BadRecord::Foreign)?;
    let (version, text) = text.split_once(' ').ok_or(BadRecord::Damaged)?;
    match version.parse::<u32>() {
        _ if version == VERSION => {}
        Ok(2..) => return Err(BadRecord::LaterVersion),
        _ => return Err(BadRecord::Damaged),
    }
    let read = || {
        let (sum, json) = text.split_once('\n')?.0.split_once(' ')?;
        (u64::from_str_radix(sum, 16) == Ok(checksum(json))).then_some(())?;
        serde_json::from_str(json).ok()
    };
    read().ok_or(BadRecord::Damaged)
}

fn checksum(text: &str) -> u64 {
    let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
    for byte in text.bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    hash
}

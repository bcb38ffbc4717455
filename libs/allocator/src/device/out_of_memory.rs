//! Saying why a block was refused.

use std::{
    fmt::Write,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{state::Device, usage::usage_in_pod};
use crate::{
    error::{Error, Status, warn},
    holder::Holder,
    watchers::{self, Action, Event},
};

/// Frameworks run out on purpose, as when they search for the fastest kernel.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
const HOLDERS_NAMED: usize = 3;

fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

fn describe(holders: &[(Holder, u64)]) -> String {
    let largest = holders.iter().take(HOLDERS_NAMED);
    let parts: Vec<_> = largest
        .map(|(holder, live)| format!("{holder} {} MiB", mib(*live)))
        .collect();
    parts.join(", ")
}

impl Device {
    /// `tranche.cupy` knows this error by its first four words.
    #[cold]
    pub(super) fn refuse(&self, size: u64, stream: usize, holder: Holder) -> Error {
        let ordinal = self.ordinal;
        let usage = usage_in_pod(ordinal).unwrap_or_default();
        if watchers::is_any() {
            watchers::note(&Event {
                action: Action::Refuse,
                holder,
                device: ordinal,
                address: 0,
                size,
                stream: Some(stream),
                live: usage.live,
            });
        }
        let mut text = format!(
            "out of memory on GPU {ordinal}: {} MiB was asked for. Tranche's allocator has {} MiB \
             in use",
            mib(size),
            mib(usage.live)
        );
        if usage.live > 0 {
            let _ = write!(text, " ({})", describe(&self.live_by_holder()));
        }
        let _ = write!(
            text,
            " and holds {} MiB, under a limit of {} MiB. ",
            mib(usage.held),
            mib(usage.limit)
        );

        let own_limit = usage.limit_by_holder[holder as usize];
        let available = self.context.available_memory().unwrap_or(0);
        let fits_limit = usage.live.saturating_add(size) <= usage.limit;
        let _ = if usage.live_by_holder[holder as usize].saturating_add(size) > own_limit {
            let own_limit = mib(own_limit);
            write!(text, "The program has limited {holder} to {own_limit} MiB")
        } else if fits_limit && available >= size + usage.headroom + (2 << 20) {
            write!(
                text,
                "That limit leaves room, but the card itself has too little free: processes \
                 outside the limit hold the rest"
            )
        } else {
            write!(
                text,
                "Another {} MiB is free, of which {} MiB is to be kept as headroom. Use less GPU \
                 memory, or raise the limit",
                mib(available),
                mib(usage.headroom)
            )
        };
        Status::OutOfMemory.with_message(text)
    }

    /// For a framework whose own error cannot carry our message. It knows its own memory, so this
    /// speaks only when another holds a tenth as much as all do.
    #[cold]
    pub fn warn_of_other_holders(&self, refused: Holder) {
        static LAST_WARNING: Mutex<Option<Instant>> = Mutex::new(None);
        let mut last_warning = LAST_WARNING.lock();
        if last_warning.is_some_and(|time| time.elapsed() < WARNING_INTERVAL) {
            return;
        }
        let holders = self.live_by_holder();
        let total: u64 = holders.iter().map(|(_, live)| live).sum();
        let is_large_other =
            |&(holder, live): &(Holder, u64)| holder != refused && live > total / 10;
        if holders.iter().any(is_large_other) {
            *last_warning = Some(Instant::now());
            warn(format_args!(
                "{refused} was refused memory on GPU {}, where the largest holders are: {}",
                self.ordinal,
                describe(&holders)
            ));
        }
    }
}

//! What `--summary` prints.

use tranche_core::Bytes;
use tranche_ledger::reader::GpuUsage;
use tranche_node_agent::host::driver::Card;

use crate::{model::advice::round_up, terminal::format_bytes};

/// `usage` has the ledger's figures for each of `cards`.
pub fn describe(cards: &[Card], usage: &[GpuUsage]) -> String {
    let mut used: Vec<_> = cards.iter().zip(usage).collect();
    used.retain(|(_, usage)| usage.peak > 0 || usage.refusals > 0);
    let needs = used.iter().map(|(card, usage)| {
        let refused_at = Bytes(usage.last_held) + Bytes(usage.last_asked);
        (Bytes(usage.peak).max(refused_at), card.usable)
    });
    let Some((needed, capacity)) = needs.max() else {
        return "the job used no GPU memory".into();
    };
    let peak = |(card, usage): &(&Card, &GpuUsage)| {
        format!("{} on GPU {}", format_bytes(usage.peak), card.index)
    };
    let peaks = used.iter().map(peak).collect::<Vec<_>>().join(" and ");
    // As for a pod, it is a quarter above what was needed.
    let size = round_up(needed + Bytes(needed.0 / 4)).min(capacity);
    if used.iter().all(|(_, usage)| usage.refusals == 0) {
        format!("the job's peak was {peaks}. Suggested size: --memory {size}")
    } else if needed <= capacity {
        format!(
            "the job's peak was {peaks}, and it was refused more. Suggested size: --memory {size}, \
             or more if it stopped early"
        )
    } else {
        format!(
            "the job's peak was {peaks}, and it was refused more. It asked for {} in all, but the \
             card has only {}",
            format_bytes(needed.0),
            format_bytes(capacity.0)
        )
    }
}

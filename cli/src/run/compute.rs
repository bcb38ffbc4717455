//! A command's part of the time of each of its cards. No agent plans for the whole card here.

use std::{
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
    thread::sleep,
};

use tranche_core::compute::{Compute, DEFAULT_WEIGHT};
use tranche_ledger::compute::{
    CardTime, ComputeFile, MAX_SLICE_US, Sharing, USUAL_SLICE_US, Window, scale_slice,
};
use tranche_node_agent::host::driver::Card;

use crate::workstation::booking::FIGURES_INTERVAL;

/// Gives the compute file, and the sockets that must stay open for as long as the command runs.
pub fn plan(compute: Compute, cards: &[Card]) -> (ComputeFile, Vec<UnixDatagram>) {
    let (mut file, mut sockets) = (ComputeFile::default(), Vec::new());
    if compute.if_set().is_none() {
        return (file, sockets);
    }
    let percent = compute.limit_percent.map_or(100, u32::from);
    // The default weight stands for the slice that every other process has. A limit lengthens the slice,
    // so that the command gets nearer to its weight's worth while it runs.
    let weight = 100 * u32::from(compute.weight());
    let slice_us = scale_slice(USUAL_SLICE_US, weight, percent * u32::from(DEFAULT_WEIGHT));
    let mut numbers = take_numbers(if percent < 100 { cards } else { &[] }).into_iter();
    for time in file.cards.iter_mut().take(cards.len()) {
        let (number, socket) = numbers.next().flatten().unzip();
        sockets.extend(socket);
        *time = Some(CardTime {
            sharing: Sharing::Divided,
            slice_us: slice_us.min(MAX_SLICE_US),
            window: window(number.unwrap_or_else(|| fastrand::u8(..)), percent),
        });
    }
    (file, sockets)
}

/// In a sweep, a command starts as another ends, whose watcher takes a moment to give up its numbers.
fn take_numbers(cards: &[Card]) -> Vec<Option<(u8, UnixDatagram)>> {
    let taken: Vec<_> = cards.iter().map(take_number).collect();
    if taken.iter().flatten().all(|(number, _)| *number == 0) {
        return taken;
    }
    drop(taken);
    sleep(4 * FIGURES_INTERVAL);
    cards.iter().map(take_number).collect()
}

/// The lowest number that no other limited command on the card has. It is held as the name of an abstract
/// Unix socket, which any user can take, only one process gets, and nobody has to clean up.
fn take_number(card: &Card) -> Option<(u8, UnixDatagram)> {
    (0..=u8::MAX).find_map(|number| {
        let name = format!("tranche-window-{}-{number}", card.uuid);
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).ok()?);
        Some((number, socket.ok()?))
    })
}

/// Commands that run at the same moments take time from each other, while the card may be idle at others.
/// So each number's window is centred as far as can be from those before it: at 0, 1/2, 1/4, 3/4, 1/8 and
/// so on of the period.
fn window(number: u8, percent: u32) -> Window {
    let middle = 100 * u32::from(number.reverse_bits()) / 256;
    Window::of_limit(100 + middle - percent / 2, percent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_limits_that_fit_never_meet_nor_do_four_quarters() {
        let pairs = (1..100).map(|percent| vec![percent, 100 - percent]);
        for limits in pairs.chain([vec![25; 4]]) {
            let windows: Vec<_> = (0..)
                .zip(&limits)
                .map(|(n, limit)| window(n, *limit))
                .collect();
            for now in (0..Window::LIMIT_PERIOD_US.into()).step_by(50) {
                let open = windows.iter().filter(|window| window.at(now).0);
                assert!(open.count() <= 1, "{limits:?} at {now}");
            }
        }
    }
}

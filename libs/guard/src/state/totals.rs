//! CUDA reads a card's total once. This keeps the rest true to that figure after a raise.

use tranche_ledger::{MAX_CARDS, sys};

use super::{DEPTH, ProcessState};
use crate::{
    MIB,
    objects::{Key, Object, Role},
    pools::View,
    report::{Refusal, Refused},
};

/// PyTorch's expandable segments grow by pieces of this size.
const SEGMENT_PIECE: u64 = 20 * MIB;

/// For each thread that has them, the pieces that it has made in a row and has yet to map.
///
/// An expandable segment has addresses for little more than the total, and PyTorch crashes if a
/// tensor fills them all. It counts on running out of memory first. It makes all of a tensor's
/// pieces before it maps one, which is how such a tensor is told from several smaller ones.
pub struct UnmappedRuns([Option<(usize, u64)>; MAX_CARDS]);

impl UnmappedRuns {
    pub const fn new() -> Self {
        Self([None; MAX_CARDS])
    }

    fn take(&mut self) -> u64 {
        let me = sys::thread_id();
        let own = self
            .0
            .iter_mut()
            .find_map(|run| run.take_if(|(thread, _)| *thread == me));
        own.map_or(0, |(_, bytes)| bytes)
    }

    fn put(&mut self, bytes: u64) {
        // If every place is taken, by threads that have ended halfway, the first is reused.
        let place = self.0.iter().position(Option::is_none).unwrap_or(0);
        if let Some(run) = self.0.get_mut(place) {
            *run = Some((sys::thread_id(), bytes));
        }
    }
}

impl ProcessState {
    /// The pool's figures for the card that an object is on.
    pub fn view(&mut self, key: Key) -> View {
        let Some(device) = self.device_of(key) else {
            return View::NOTHING;
        };
        let view = self.pools.view(device.card);
        match device.role {
            Role::Device {
                first_total: 0,
                has_context,
            } => {
                let role = Role::Device {
                    first_total: view.total,
                    has_context,
                };
                self.objects.replace(Object { role, ..device });
                view
            }
            // NVML makes no context, and asks for both figures each time.
            Role::Device {
                first_total,
                has_context: true,
            } => View {
                free: view.free.min(first_total),
                ..view
            },
            _ => view,
        }
    }

    /// Call this when the thread maps or frees memory.
    pub fn end_unmapped_run(&mut self) {
        self.unmapped.take();
    }

    pub(super) fn extend_unmapped_run(&mut self, parent: Key, bytes: u64) -> Result<(), Refused> {
        let run = self.unmapped.take().saturating_add(bytes);
        if bytes == SEGMENT_PIECE
            && let Some(Object {
                card,
                role: Role::Device { first_total, .. },
                ..
            }) = self.device_of(parent)
        {
            if (1..run).contains(&first_total) && self.pools.view(card).total > first_total {
                return Err(Refused {
                    bytes,
                    why: Refusal::PastFirstTotal { card, first_total },
                });
            }
            self.unmapped.put(run);
        }
        Ok(())
    }

    pub(super) fn note_context(&mut self, parent: Key) {
        if let Some(
            device @ Object {
                role: Role::Device { first_total, .. },
                ..
            },
        ) = self.device_of(parent)
        {
            let role = Role::Device {
                first_total,
                has_context: true,
            };
            self.objects.replace(Object { role, ..device });
        }
    }

    fn device_of(&mut self, key: Key) -> Option<Object> {
        let mut object = self.objects.get(key)?;
        for _ in 0..DEPTH {
            if !matches!(object.role, Role::Device { .. }) {
                object = self.objects.get(Key {
                    handle: object.parent,
                    ..key
                })?;
            }
        }
        Some(object)
    }
}

//! What the guard does around each of the driver's ioctls.

use core::{mem::offset_of, sync::atomic::Ordering::Relaxed};

use tranche_ledger::sys::{self, Errno};

use crate::{
    MIB,
    abi::{self, Alloc, Control, Free, Heap, class, escape},
    driver::{CONTROL_FD, Client, Ioctl, Request},
    managed,
    memory::Region,
    objects::Key,
    process::with_state,
    reclaim::{self, charge_with_reclaim},
    report::{Refusal, Refused},
    sharing, sizes,
};

/// The driver rounds sizes up, as a rule to no more than this.
const LARGE_PAGE: u64 = 2 * MIB;
/// What the card loses to each CUDA context, and to each address space, beyond what ioctls show.
const CONTEXT_OVERHEAD: u64 = 8 * MIB;
const ADDRESS_SPACE_OVERHEAD: u64 = 2 * MIB;

/// Makes the program's ioctl, within its limit.
pub fn handle(call: Ioctl) -> sys::Result<usize> {
    let guarded = call.decode().and_then(|request| guard(call, request));
    guarded.unwrap_or_else(|| call.forward())
}

/// Makes the call, or leaves it to the caller. Not inlined, so that other ioctls need little stack.
#[inline(never)]
fn guard(call: Ioctl, request: Request) -> Option<sys::Result<usize>> {
    match request {
        Request::Control(number, argument) => control_device(call, number, argument),
        Request::Unknown(number) => {
            with_state(|state| {
                state.report(Refused {
                    bytes: 0,
                    why: Refusal::UnknownCall { number },
                })
            });
            Some(Err(Errno::ENOMEM))
        }
        Request::StartUvm(argument) => managed::start_uvm(call, argument),
        Request::ManagedRange(argument) => managed::validate(call, argument),
        Request::Map => {
            with_state(|state| state.note_mapping(call.fd));
            None
        }
    }
}

fn control_device(call: Ioctl, number: u32, argument: Region) -> Option<sys::Result<usize>> {
    CONTROL_FD.store(call.fd.0, Relaxed);
    match number {
        escape::SHARE => sharing::share(call, argument),
        escape::DUPLICATE => sharing::duplicate(call, argument),
        escape::ALLOC => alloc(call, argument),
        escape::HEAP => heap(call, argument),
        escape::FREE => {
            let Free { client, handle, .. } = argument.read(0)?;
            Some(free(
                call,
                Key { client, handle },
                argument,
                offset_of!(Free, status),
            ))
        }
        escape::CONTROL => {
            let control: Control = argument.read(0)?;
            sizes::control(call, argument, control)
                .or_else(|| sharing::control(call, argument, control))
        }
        _ => None,
    }
}

/// A call that makes an object. Every such argument starts with the client and the parent.
struct Creation {
    call: Ioctl,
    argument: Region,
    handle_offset: usize,
    status_offset: usize,
}

fn alloc(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    let request: Alloc = argument.read(0)?;
    let status_offset = Alloc::status_offset(argument.len())?;
    let creation = Creation {
        call,
        argument,
        handle_offset: offset_of!(Alloc, handle),
        status_offset,
    };
    // SAFETY: the call names these parameters, and each class has at least as many as are read.
    let parameters = |length| unsafe { argument.checked_nearby(request.parameters, length) };
    match request.class {
        class::VIDEO_MEMORY => {
            let parameters = parameters(abi::MEMORY_SIZE_OFFSET + 8)?;
            creation.charged(|| parameters.read(abi::MEMORY_SIZE_OFFSET))
        }
        class::CONTEXT_SHARE => {
            managed::watch_cuda();
            let parent = Key {
                client: request.client,
                handle: request.parent,
            };
            creation.charged_then(
                || Some(CONTEXT_OVERHEAD),
                || charge_with_reclaim(|state| state.add_context(parent)).is_some(),
            )
        }
        class::ADDRESS_SPACE => creation.charged(|| Some(ADDRESS_SPACE_OVERHEAD)),
        class::DEVICE => {
            // With no parameters the driver takes the first device.
            let instance = parameters(4)
                .and_then(|parameters| parameters.read(0))
                .unwrap_or(0);
            Some(creation.uncharged(|key| {
                let card = Client {
                    fd: call.fd,
                    handle: key.client,
                }
                .card(instance);
                with_state(|state| state.add_device(key, card));
            }))
        }
        class::SUBDEVICE | class::CHANNEL_GROUP => Some(
            creation.uncharged(|key| with_state(|state| state.add_parent(key, request.parent))),
        ),
        other if class::CLIENTS.contains(&other) => {
            Some(creation.uncharged(|Key { handle, .. }| {
                // A new client cannot have the handle of one that is still alive.
                with_state(|state| {
                    state.remove(
                        Key {
                            client: handle,
                            handle,
                        },
                        u64::MAX,
                    )
                });
            }))
        }
        _ => None,
    }
}

fn heap(call: Ioctl, argument: Region) -> Option<sys::Result<usize>> {
    let Heap {
        client,
        handle,
        function,
        ..
    } = argument.read(0)?;
    let status_offset = offset_of!(Heap, status);
    match function {
        Heap::FREE => Some(free(call, Key { client, handle }, argument, status_offset)),
        Heap::INFO => Some(sizes::heap_info(call, argument)),
        _ => Creation {
            call,
            argument,
            handle_offset: offset_of!(Heap, handle),
            status_offset,
        }
        .charged(|| argument.read::<Heap>(0)?.video_bytes()),
    }
}

fn free(call: Ioctl, key: Key, argument: Region, status_offset: usize) -> sys::Result<usize> {
    // Another thread may be given the same handle before this one is back at the books.
    let newest = with_state(|state| {
        state.end_unmapped_run();
        state.newest()
    });
    let (result, freed) = call.attempt(argument, status_offset);
    if freed {
        with_state(|state| state.remove(key, newest));
    }
    result
}

impl Creation {
    /// Makes the call, and gives the new object if it succeeded.
    fn forward(&self) -> (sys::Result<usize>, Option<Key>) {
        let (result, made) = self.call.attempt(self.argument, self.status_offset);
        let handles = self
            .argument
            .read(0)
            .zip(self.argument.read(self.handle_offset));
        (
            result,
            handles
                .filter(|_| made)
                .map(|(client, handle)| Key { client, handle }),
        )
    }

    fn uncharged(self, record: impl FnOnce(Key)) -> sys::Result<usize> {
        let (result, made) = self.forward();
        made.map(record);
        result
    }

    /// Charges for the object first, and settles up afterwards. `size` gives the video memory that
    /// is asked for before the call, and that was granted after it.
    fn charged(self, size: impl Fn() -> Option<u64>) -> Option<sys::Result<usize>> {
        self.charged_then(size, || true)
    }

    /// The same, but the object is freed and refused after all unless `may_stay` agrees.
    fn charged_then(
        self,
        size: impl Fn() -> Option<u64>,
        may_stay: impl FnOnce() -> bool,
    ) -> Option<sys::Result<usize>> {
        let parent = Key {
            client: self.argument.read(0)?,
            handle: self.argument.read(4)?,
        };
        let estimate = size()?
            .checked_next_multiple_of(LARGE_PAGE)
            .unwrap_or(u64::MAX);
        let Some(charge) =
            charge_with_reclaim(|state| state.reserve(self.call.fd, parent, estimate))
        else {
            return Some(self.argument.refuse(self.status_offset));
        };
        let (result, made) = self.forward();
        let Some(key) = made else {
            with_state(|state| state.cancel(charge));
            return Some(result);
        };
        let granted = size().unwrap_or(0);
        if with_state(|state| state.commit(charge, key, parent.handle, granted)) && may_stay() {
            return Some(result);
        }
        reclaim::discard(self.call, parent.handle, key);
        Some(self.argument.refuse(self.status_offset))
    }
}

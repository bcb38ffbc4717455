//! The calls that make objects. [`NewObject::create_charged`] is where an ordinary allocation is
//! refused.

use core::mem::offset_of;

use super::{
    charge::{charge_or_report, charge_or_shrink},
    free::free_refused_object,
    managed,
};
use crate::{
    abi::{
        self, NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS, NV_MEMORY_ALLOCATION_PARAMS,
        NV0080_ALLOC_PARAMETERS, NVOS21_PARAMETERS, NVOS32_AllocSize, NVOS32_AllocSizeRange,
        NVOS32_AllocTiledPitchHeight, NVOS32_PARAMETERS,
    },
    client::RmClient,
    compute, elastic,
    ioctl::{Reply, RmCall},
    region::Region,
    state::{Key, Role, with_state},
    units::MIB,
};

/// The driver rounds sizes up, as a rule to no more than this.
const LARGE_PAGE: u64 = 2 * MIB;
/// What the card loses to each CUDA context, and to each address space, beyond what ioctls show.
const CONTEXT_OVERHEAD: u64 = 8 * MIB;
const ADDRESS_SPACE_OVERHEAD: u64 = 2 * MIB;

/// A call that makes an object.
struct NewObject<'a> {
    call: &'a RmCall,
    parent: Key,
    /// Where in the argument the driver leaves the object's handle.
    handle_offset: usize,
}

impl NewObject<'_> {
    /// Charges for the object, has the driver make it, and then corrects the charge.
    ///
    /// `size` gives the video memory that is asked for before the call, and that was granted after
    /// it. Unless `may_stay` then agrees, the object is freed and refused after all.
    fn create_charged(
        &self,
        size: impl Fn() -> Option<u64>,
        may_stay: impl FnOnce() -> bool,
    ) -> Option<Reply> {
        let Self { call, parent, .. } = *self;
        let fd = call.ioctl.fd;
        let estimate = size()?
            .checked_next_multiple_of(LARGE_PAGE)
            .unwrap_or(u64::MAX);
        let Some(reservation) = charge_or_shrink(|state| state.reserve(fd, parent, estimate))
        else {
            return Some(call.refuse());
        };

        let (reply, created) = self.forward();
        let Some(key) = created else {
            with_state(|state| state.tracker.cancel(reservation));
            return Some(reply);
        };

        let granted = size().unwrap_or(0);
        let committed = charge_or_report(|state| {
            state
                .tracker
                .commit(reservation, key, parent.handle, granted)
        });
        if committed.is_some() && may_stay() {
            return Some(reply);
        }
        free_refused_object(fd, parent.handle, key);
        Some(call.refuse())
    }

    /// Has the driver make an object that takes no memory, and then shows it to `record`.
    fn create_uncharged(&self, record: impl FnOnce(Key)) -> Option<Reply> {
        let (reply, created) = self.forward();
        if let Some(key) = created {
            record(key);
        }
        Some(reply)
    }

    /// Makes the call, and gives the new object if it succeeded.
    fn forward(&self) -> (Reply, Option<Key>) {
        let outcome = self.call.forward();
        let created = if outcome.succeeded {
            self.created_key()
        } else {
            None
        };
        (outcome.reply, created)
    }

    fn created_key(&self) -> Option<Key> {
        // Every such argument starts with `hRoot`.
        let client = self.call.argument.read(0)?;
        let handle = self.call.argument.read(self.handle_offset)?;
        Some(Key::new(client, handle))
    }
}

/// `NV_ESC_RM_ALLOC`
pub fn rm_alloc(call: &RmCall) -> Option<Reply> {
    // Only the fields that it shares with `NVOS64_PARAMETERS` are used.
    let request: NVOS21_PARAMETERS = call.argument.read(0)?;
    let parent = Key::new(request.hRoot, request.hObjectParent);
    let object = NewObject {
        call,
        parent,
        handle_offset: offset_of!(NVOS21_PARAMETERS, hObjectNew),
    };
    // SAFETY: the call names these parameters, and each class has at least as many as are read.
    let parameters = |length| unsafe { call.argument.checked_nearby(request.pAllocParms, length) };
    match request.hClass {
        abi::NV01_MEMORY_LOCAL_USER => {
            let parameters = parameters(size_of::<NV_MEMORY_ALLOCATION_PARAMS>())?;
            let size = || parameters.read(offset_of!(NV_MEMORY_ALLOCATION_PARAMS, size));
            object.create_charged(size, || true)
        }
        abi::FERMI_CONTEXT_SHARE_A => {
            managed::hook_cuda_libraries();
            elastic::prepare_for_context();
            let managed_memory_fits =
                || charge_or_shrink(|state| state.add_context(parent)).is_some();
            object.create_charged(|| Some(CONTEXT_OVERHEAD), managed_memory_fits)
        }
        abi::FERMI_VASPACE_A => object.create_charged(|| Some(ADDRESS_SPACE_OVERHEAD), || true),
        abi::NV01_DEVICE_0 => {
            // With no parameters the driver takes the first device.
            let instance = parameters(size_of::<NV0080_ALLOC_PARAMETERS>())
                .and_then(|parameters| parameters.read::<NV0080_ALLOC_PARAMETERS>(0))
                .map_or(0, |parameters| parameters.deviceId);
            object.create_uncharged(|key| {
                let card = RmClient::new(call.ioctl.fd, key.client).card(instance);
                with_state(|state| state.tracker.add_device(key, card));
            })
        }
        abi::NV20_SUBDEVICE_0 => object.create_uncharged(|key| {
            with_state(|state| {
                state
                    .tracker
                    .add_uncharged(key, parent.handle, Role::Subdevice)
            });
        }),
        abi::KEPLER_CHANNEL_GROUP_A => {
            type Parameters = NV_CHANNEL_GROUP_ALLOCATION_PARAMETERS;
            let engine = parameters(size_of::<Parameters>())
                .and_then(|parameters| parameters.read(offset_of!(Parameters, engineType)));
            object.create_uncharged(|key| {
                if engine == Some(abi::NV2080_ENGINE_TYPE_GRAPHICS) {
                    compute::add_group(key, parent.handle, call.ioctl.fd);
                } else {
                    with_state(|state| {
                        state
                            .tracker
                            .add_uncharged(key, parent.handle, Role::Parent)
                    });
                }
            })
        }
        class if abi::is_channel_class(class) => object.create_uncharged(|key| {
            with_state(|state| {
                state
                    .compute_groups
                    .add_channel(&mut state.tracker, key, parent)
            });
        }),
        abi::NV01_ROOT | abi::NV01_ROOT_NON_PRIV | abi::NV01_ROOT_CLIENT => object
            .create_uncharged(|key| {
                elastic::prepare_for_client();
                // A new client cannot have the handle of one that is still alive.
                let client = Key::new(key.handle, key.handle);
                with_state(|state| state.tracker.remove(client));
            }),
        _ => None,
    }
}

/// The functions of `NV_ESC_RM_VID_HEAP_CONTROL` that allocate.
pub fn vid_heap_alloc(call: &RmCall, request: NVOS32_PARAMETERS) -> Option<Reply> {
    let object = NewObject {
        call,
        parent: Key::new(request.hRoot, request.hObjectParent),
        handle_offset: abi::NVOS32_HMEMORY_OFFSET,
    };
    object.create_charged(|| vid_heap_bytes(call.argument), || true)
}

/// The size that a call asks of video memory, or has been given. Nothing for any other call.
fn vid_heap_bytes(argument: Region) -> Option<u64> {
    const DATA: usize = offset_of!(NVOS32_PARAMETERS, data);
    let (flags, attr, size) = match argument.read(offset_of!(NVOS32_PARAMETERS, function))? {
        abi::NVOS32_FUNCTION_ALLOC_SIZE => {
            let data: NVOS32_AllocSize = argument.read(DATA)?;
            (data.flags, data.attr, data.size)
        }
        abi::NVOS32_FUNCTION_ALLOC_SIZE_RANGE => {
            let data: NVOS32_AllocSizeRange = argument.read(DATA)?;
            (data.flags, data.attr, data.size)
        }
        abi::NVOS32_FUNCTION_ALLOC_TILED_PITCH_HEIGHT => {
            let data: NVOS32_AllocTiledPitchHeight = argument.read(DATA)?;
            // This stands for the size until the driver has written that back.
            let area = u64::from(data.height) * u64::from(data.pitch);
            (data.flags, data.attr, data.size.max(area))
        }
        _ => return None,
    };
    let is_video_memory = flags & abi::NVOS32_ALLOC_FLAGS_VIRTUAL == 0
        && attr & abi::NVOS32_ATTR_LOCATION == abi::NVOS32_ATTR_LOCATION_VIDMEM;
    is_video_memory.then_some(size)
}

//! The simulated kernel driver. It speaks the real layouts.

use std::{
    collections::BTreeMap,
    process,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use crate::{
    cards::{self, Holdings, TABLE},
    raw::Raw,
    replay, scheduling,
    unowned::{self, Block, Handles},
};

const NO_MEMORY: u32 = 0x51;
const NOT_SUPPORTED: u32 = 0x56;
const NOT_FOUND: u32 = 0x57;
/// GPU ids are not indices, on a real card either.
const FIRST_GPU_ID: u32 = 0x100;

/// Whether the card may take the process's pageable memory.
pub static HAS_HMM: AtomicBool = AtomicBool::new(false);

type Status<T = ()> = Result<T, u32>;

struct Object {
    parent: u32,
    card: u32,
    /// That of an `RM_ALLOC` which took memory.
    class: u32,
    /// What it takes of the process's holdings.
    bytes: u64,
    /// What it refers to instead, once that is shared.
    block: Option<Block>,
}

impl Object {
    fn empty(parent: u32, card: u32) -> Self {
        Self {
            parent,
            card,
            class: 0,
            bytes: 0,
            block: None,
        }
    }

    fn is_memory(&self) -> bool {
        self.bytes != 0 || self.block.is_some()
    }
}

struct Driver {
    process: u32,
    holdings: Holdings,
    objects: BTreeMap<(u32, u32), Object>,
    last_handle: u32,
    handles: Handles,
    /// The ranges whose pages are on a card, by address.
    managed: BTreeMap<u64, Block>,
}

fn with_driver<T>(step: impl FnOnce(&mut Driver) -> T) -> T {
    static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
    let mut driver = DRIVER.lock().unwrap();
    let driver = driver.get_or_insert_with(|| Driver {
        process: process::id(),
        holdings: Holdings::new(),
        objects: BTreeMap::new(),
        last_handle: 0xC1D0_0000,
        handles: Handles::default(),
        managed: BTreeMap::new(),
    });
    if driver.process != process::id() {
        (driver.process, driver.holdings) = (process::id(), Holdings::new());
        (driver.handles, driver.managed) = Default::default();
        driver.objects.retain(|_, object| !object.is_memory());
    }
    step(driver)
}

/// The process id and bytes of everyone who holds memory on a card.
pub fn holders(card: u32) -> Vec<(i32, u64)> {
    with_driver(|driver| driver.holdings.holders(card))
}

/// An object that takes some of the process's holdings.
pub struct Holding {
    pub handle: u32,
    pub parent: u32,
    pub class: u32,
    pub bytes: u64,
}

/// Those of one client, from the oldest.
pub fn holdings_of(client: u32) -> Vec<Holding> {
    with_driver(|driver| {
        let own = driver.objects.range((client, 0)..=(client, u32::MAX));
        own.filter(|(_, object)| object.bytes != 0)
            .map(|(&(_, handle), object)| Holding {
                handle,
                parent: object.parent,
                class: object.class,
                bytes: object.bytes,
            })
            .collect()
    })
}

/// Moves the pages of a managed range to a card, or with none to the host.
pub fn move_managed(start: u64, bytes: u64, card: Option<u32>) {
    with_driver(|driver| {
        if let Some(block) = driver.managed.remove(&start) {
            driver.handles.remove(block);
        }
        if let Some(card) = card {
            let block = Block::new(card, (driver.process, start), bytes);
            driver.handles.add(block);
            driver.managed.insert(start, block);
        }
    });
}

/// Answers one call, or gives an error number.
pub fn ioctl(number: usize, size: usize, call: Raw) -> Result<(), i32> {
    let answer = |offset, step: fn(&mut Driver, Raw) -> Status| {
        call.set(
            offset,
            with_driver(|driver| step(driver, call)).err().unwrap_or(0),
        );
        Ok(())
    };
    if replay::answer(number, size, call) {
        return Ok(());
    }
    match (number, size) {
        (72, 0) => Ok(()),
        (1, 0x3000) => {
            HAS_HMM.store(call.get::<u64>(0) & 1 == 0, Relaxed);
            Ok(())
        }
        (0x34, 28) => answer(24, Driver::duplicate),
        (0x35, 24) => answer(20, |driver, call| {
            driver.share(call.get(0), call.get(4)).map(drop)
        }),
        (0x29, 16) => answer(12, |driver, call| driver.free(call.get(0), call.get(8))),
        (0x2A, 32) => answer(28, Driver::control),
        (0x2B, 32) => answer(28, Driver::alloc),
        (0x2B, 48) => answer(40, Driver::alloc),
        (0x4A, 184) => answer(20, Driver::heap),
        (211, 16) => ioctl(
            call.get::<u32>(0) as usize,
            call.get::<u32>(4) as usize,
            call.follow(8),
        ),
        _ => Err(libc::EINVAL),
    }
}

impl Driver {
    fn card_of(&self, client: u32, handle: u32) -> Status<u32> {
        self.objects
            .get(&(client, handle))
            .map(|object| object.card)
            .ok_or(NOT_FOUND)
    }

    /// Makes a child of the call's parent, and gives its size once rounded.
    fn create(&mut self, call: Raw, handle_offset: usize, bytes: u64) -> Status<u64> {
        let (client, parent) = (call.get(0), call.get(4));
        let card = self.card_of(client, parent)?;
        let page = if bytes < 1 << 20 { 1 << 16 } else { 2 << 20 };
        let bytes = bytes.checked_next_multiple_of(page).ok_or(NO_MEMORY)?;
        if !self.holdings.take(card, bytes) {
            return Err(NO_MEMORY);
        }
        let handle = self.name(call, handle_offset);
        self.objects.insert(
            (client, handle),
            Object {
                bytes,
                class: call.get(12),
                ..Object::empty(parent, card)
            },
        );
        Ok(bytes)
    }

    /// The handle that the caller chose, or else a new one.
    fn name(&mut self, call: Raw, offset: usize) -> u32 {
        if call.get::<u32>(offset) == 0 {
            self.last_handle += 1;
            call.set(offset, self.last_handle);
        }
        call.get(offset)
    }

    fn alloc(&mut self, call: Raw) -> Status {
        let parameters = call.follow(16);
        match call.get::<u32>(12) {
            0x41 => {
                // Other processes' clients have other handles.
                let own = |count| 1 << 31 | self.process << 9 | count;
                let unused = (0..512)
                    .map(own)
                    .find(|handle| !self.objects.contains_key(&(*handle, *handle)));
                let client = unused.ok_or(NO_MEMORY)?;
                call.set(8, client);
                self.objects.insert((client, client), Object::empty(0, 0));
            }
            0x80 => {
                let (client, card) = (call.get(0), parameters.get(0));
                cards::visible()
                    .contains(&card)
                    .then_some(())
                    .ok_or(NOT_FOUND)?;
                let handle = self.name(call, 8);
                self.objects
                    .insert((client, handle), Object::empty(client, card));
            }
            0x40 if parameters.is_null() => return Err(NOT_SUPPORTED),
            0x40 | cards::FUTURE_MEMORY_CLASS => {
                parameters.set(64, self.create(call, 8, parameters.get(64))?)
            }
            // A context costs the card a little that no size shows.
            0x9067 => _ = self.create(call, 8, 6 << 20)?,
            _ => _ = self.create(call, 8, 0)?,
        }
        Ok(())
    }

    fn heap(&mut self, call: Raw) -> Status {
        let (attributes, size) = match call.get::<u32>(8) {
            2 => (56, 88),
            14 => (56, 80),
            6 => {
                call.set(
                    88,
                    u64::from(call.get::<u32>(56)) * u64::from(call.get::<u32>(60)),
                );
                (64, 88)
            }
            3 => return self.free(call.get(0), call.get(44)),
            5 => {
                let card = self.card_of(call.get(0), call.get(4))?;
                call.set(24, TABLE.cards[card as usize].total);
                call.set(32, self.free_on(card));
                return Ok(());
            }
            _ => return Err(NOT_SUPPORTED),
        };
        if call.get::<u32>(52) & 0x8_0000 != 0 || call.get::<u32>(attributes) >> 25 & 3 != 0 {
            return self.create(call, 44, 0).map(drop);
        }
        call.set(size, self.create(call, 44, call.get(size))?);
        Ok(())
    }

    fn free(&mut self, client: u32, handle: u32) -> Status {
        let object = self.objects.remove(&(client, handle)).ok_or(NOT_FOUND)?;
        self.holdings.give_back(object.card, object.bytes);
        if let Some(block) = object.block {
            self.handles.remove(block);
        }
        if !object.is_memory() {
            let own = self.objects.range((client, 0)..=(client, u32::MAX));
            let children: Vec<_> = own
                .filter(|(_, child)| child.parent == handle)
                .map(|(key, _)| key.1)
                .collect();
            children
                .into_iter()
                .try_for_each(|child| self.free(client, child))?;
        }
        Ok(())
    }

    /// Moves an object's memory out of this process's holdings, so that it can outlast the handle.
    fn share(&mut self, client: u32, handle: u32) -> Status<Block> {
        let object = self.objects.get_mut(&(client, handle)).ok_or(NOT_FOUND)?;
        if object.bytes != 0 {
            let block = Block::new(object.card, (client, handle), object.bytes);
            self.handles.add(block);
            self.holdings.give_back(object.card, object.bytes);
            (object.bytes, object.block) = (0, Some(block));
        }
        object.block.ok_or(NOT_SUPPORTED)
    }

    fn duplicate(&mut self, call: Raw) -> Status {
        let (client, parent) = (call.get(0), call.get(4));
        let (card, source) = (self.card_of(client, parent)?, (call.get(12), call.get(16)));
        let block = self
            .share(source.0, source.1)
            .ok()
            .or_else(|| Block::find(card, source));
        let handle = self.name(call, 8);
        self.open(client, parent, handle, block)
    }

    fn open(&mut self, client: u32, parent: u32, handle: u32, block: Option<Block>) -> Status {
        let object = Object {
            block,
            ..Object::empty(parent, self.card_of(client, parent)?)
        };
        self.handles.add(block.ok_or(NOT_FOUND)?);
        self.objects.insert((client, handle), object);
        Ok(())
    }

    /// Gives a memory object's size, in units of 4 KiB, and where it lies.
    fn describe(&self, call: Raw, list: Raw) -> Status {
        let object = self
            .objects
            .get(&(call.get(0), call.get(4)))
            .ok_or(NOT_FOUND)?;
        let bytes = object.block.map_or(object.bytes, |block| block.bytes);
        for entry in (0..call.follow(16).get::<u32>(0) as usize).map(|i| 8 * i) {
            let value = match list.get::<u32>(entry) {
                7 => u32::try_from(bytes >> 12).unwrap(),
                9 => 1 + u32::from(object.is_memory()),
                _ => return Err(NOT_SUPPORTED),
            };
            list.set(entry + 4, value);
        }
        Ok(())
    }

    fn free_on(&self, card: u32) -> u64 {
        self.holdings
            .free(card)
            .saturating_sub(unowned::bytes_on(card))
    }

    fn control(&mut self, call: Raw) -> Status {
        let parameters = call.follow(16);
        let card_by_id = || parameters.get::<u32>(0) - FIRST_GPU_ID;
        match (call.get::<u32>(8), call.get::<u32>(24)) {
            (0x201, 128) => {
                parameters.set(0, [u32::MAX; 32]);
                for (i, card) in cards::visible().into_iter().enumerate() {
                    parameters.set(4 * i, FIRST_GPU_ID + card);
                }
            }
            (0x205, 32) => parameters.set(8, card_by_id()),
            (0x275, 268) => parameters.set_text(8, &TABLE.cards[card_by_id() as usize].uuid),
            (0x3D05, 24) => {
                self.share(call.get(0), parameters.get(12))?
                    .put_in_place(parameters.get(16), 0);
            }
            (0x3D0B, 2128) => {
                let block = self.share(call.get(0), parameters.get(76))?;
                block.put_in_place(parameters.get(0), parameters.get(2126));
            }
            (0x3D0C, 652) => {
                let block = Block::in_place(parameters.get(0), parameters.get(650));
                self.open(call.get(0), parameters.get(4), parameters.get(8), block)?;
                parameters.set(520, 1u8);
            }
            (0x41_0110, 16) => self.describe(call, parameters.follow(8))?,
            (0x2080_1301, 16) => self.sizes(call, parameters.follow(8), 0)?,
            (0x2080_1303, 1028) => self.sizes(call, parameters, 4)?,
            (command, size) => {
                let card = self
                    .card_of(call.get(0), call.get(4))
                    .or(Err(NOT_SUPPORTED))?;
                scheduling::control(card, command, size, parameters).ok_or(NOT_SUPPORTED)?;
            }
        }
        Ok(())
    }

    fn sizes(&self, call: Raw, list: Raw, start: usize) -> Status {
        let index = self.card_of(call.get(0), call.get(4))?;
        let card = &TABLE.cards[index as usize];
        for entry in (0..call.follow(16).get::<u32>(0) as usize).map(|i| start + 8 * i) {
            let bytes = match list.get::<u32>(entry) {
                0x7 | 0x8 => card.total,
                0x9 | 0x20 => card.total - card.reserved,
                0x16 => self.free_on(index),
                _ => 0,
            };
            list.set(entry + 4, u32::try_from(bytes >> 10).unwrap());
        }
        Ok(())
    }
}

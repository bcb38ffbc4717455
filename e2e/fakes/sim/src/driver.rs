//! The stand-in for the kernel driver. It speaks the real layouts.

use std::{collections::BTreeMap, process, sync::Mutex};

use crate::{
    cards::{self, Holdings, TABLE},
    raw::Raw,
    replay,
};

const NO_MEMORY: u32 = 0x51;
const NOT_SUPPORTED: u32 = 0x56;
const NOT_FOUND: u32 = 0x57;
/// GPU ids are not indices, on a real card either.
const FIRST_GPU_ID: u32 = 0x100;

type Status<T = ()> = Result<T, u32>;

struct Object {
    parent: u32,
    card: u32,
    bytes: u64,
}

struct Driver {
    process: u32,
    holdings: Holdings,
    objects: BTreeMap<(u32, u32), Object>,
    last_handle: u32,
}

fn with_driver<T>(step: impl FnOnce(&mut Driver) -> T) -> T {
    static DRIVER: Mutex<Option<Driver>> = Mutex::new(None);
    let mut driver = DRIVER.lock().unwrap();
    let driver = driver.get_or_insert_with(|| Driver {
        process: process::id(),
        holdings: Holdings::new(),
        objects: BTreeMap::new(),
        last_handle: 0xC1D0_0000,
    });
    if driver.process != process::id() {
        (driver.process, driver.holdings) = (process::id(), Holdings::new());
        driver.objects.retain(|_, object| object.bytes == 0);
    }
    step(driver)
}

/// The process id and bytes of everyone who holds memory on a card.
pub fn holders(card: u32) -> Vec<(i32, u64)> {
    with_driver(|driver| driver.holdings.holders(card))
}

/// Answers one call, or gives an error number.
pub fn ioctl(number: usize, size: usize, call: Raw) -> Result<(), i32> {
    let answer = |offset, step: fn(&mut Driver, Raw) -> Status| {
        call.set(offset, with_driver(|driver| step(driver, call)).err().unwrap_or(0));
        Ok(())
    };
    if replay::answer(number, size, call) {
        return Ok(());
    }
    match (number, size) {
        (72, 0) => Ok(()),
        // Whoever has a handle to shared memory is given one, but only its maker holds the card's.
        (0x34, 28) => answer(24, |driver, call| driver.create(call, 8, 0).map(drop)),
        (0x35, 24) => answer(20, |_, _| Ok(())),
        (0x29, 16) => answer(12, |driver, call| driver.free(call.get(0), call.get(8))),
        (0x2A, 32) => answer(28, Driver::control),
        (0x2B, 32) => answer(28, Driver::alloc),
        (0x2B, 48) => answer(40, Driver::alloc),
        (0x4A, 184) => answer(20, Driver::heap),
        (211, 16) => {
            ioctl(call.get::<u32>(0) as usize, call.get::<u32>(4) as usize, call.follow(8))
        }
        _ => Err(libc::EINVAL),
    }
}

impl Driver {
    fn card_of(&self, client: u32, handle: u32) -> Status<u32> {
        self.objects.get(&(client, handle)).map(|object| object.card).ok_or(NOT_FOUND)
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
        self.objects.insert((client, handle), Object { parent, card, bytes });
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
                let client = self.name(call, 8);
                self.objects.insert((client, client), Object { parent: 0, card: 0, bytes: 0 });
            }
            0x80 => {
                let (client, card) = (call.get(0), parameters.get(0));
                cards::visible().contains(&card).then_some(()).ok_or(NOT_FOUND)?;
                let handle = self.name(call, 8);
                self.objects.insert((client, handle), Object { parent: client, card, bytes: 0 });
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
                call.set(88, u64::from(call.get::<u32>(56)) * u64::from(call.get::<u32>(60)));
                (64, 88)
            }
            3 => return self.free(call.get(0), call.get(44)),
            5 => {
                let card = self.card_of(call.get(0), call.get(4))?;
                call.set(24, TABLE.cards[card as usize].total);
                call.set(32, self.holdings.free(card));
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
        if object.bytes == 0 {
            let own = self.objects.range((client, 0)..=(client, u32::MAX));
            let children: Vec<_> =
                own.filter(|(_, child)| child.parent == handle).map(|(key, _)| key.1).collect();
            children.into_iter().try_for_each(|child| self.free(client, child))?;
        }
        Ok(())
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
            (0x3D05, 24) | (0x3D0B, 2128) => {}
            (0x3D0C, 652) => {
                let (client, parent) = (call.get(0), parameters.get(4));
                let object = Object { parent, card: self.card_of(client, parent)?, bytes: 0 };
                self.objects.insert((client, parameters.get(8)), object);
                parameters.set(520, 1u8);
            }
            (0x2080_1301, 16) => self.sizes(call, parameters.follow(8), 0)?,
            (0x2080_1303, 1028) => self.sizes(call, parameters, 4)?,
            _ => return Err(NOT_SUPPORTED),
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
                0x16 => self.holdings.free(index),
                _ => 0,
            };
            list.set(entry + 4, u32::try_from(bytes >> 10).unwrap());
        }
        Ok(())
    }
}

//! The driver's objects that this process has made: a hash table on pages of its own.

use core::{ptr::NonNull, slice};

use tranche_ledger::{
    Import,
    limit::Uuid,
    reference_lock::ReferenceLocks,
    sys::{self, Fd},
};

const FIRST_CAPACITY: usize = 256;

/// An object's name. Handles are unique within a client, and no client is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub client: u32,
    pub handle: u32,
}

/// Why an object is tracked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, u8)]
pub enum Role {
    /// For its children's sake. It is first, so that zeroes are a valid role.
    Parent,
    /// The same, at the top. CUDA keeps the first total that it is told of a device.
    Device { first_total: u64, has_context: bool },
    /// It has been charged so many bytes. If it has beacons, others may hold it too.
    Own { bytes: u64, beacons: ReferenceLocks },
    /// Another has made it. Where the maker's beacon cannot be lit afresh, `copy` is a copy of the
    /// descriptor that it came through, and otherwise [`NO_COPY`].
    Imported { import: Import, copy: Fd },
    /// A range of managed memory.
    Managed { bytes: u64 },
}

pub const NO_COPY: Fd = Fd(usize::MAX);

impl Role {
    pub fn is_parent(self) -> bool {
        matches!(self, Self::Parent | Self::Device { .. })
    }
}

/// What the guard knows of an object. All zeroes is a vacant place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    pub key: Key,
    pub parent: u32,
    pub card: Uuid,
    pub role: Role,
    /// Rises with each object made.
    pub serial: u64,
}

impl Object {
    fn is_vacant(&self) -> bool {
        self.key.client == 0
    }
}

/// Open addressing with linear probing, at most half full.
pub struct Objects {
    places: NonNull<Object>,
    capacity: usize,
    count: usize,
}

impl Objects {
    pub const fn new() -> Self {
        Self {
            places: NonNull::dangling(),
            capacity: 0,
            count: 0,
        }
    }

    pub fn get(&mut self, key: Key) -> Option<Object> {
        let index = self.probe(key);
        self.places()
            .get(index)
            .copied()
            .filter(|object| !object.is_vacant())
    }

    /// Adds an object or replaces its namesake. Fails if the table cannot grow.
    #[must_use]
    pub fn insert(&mut self, object: Object) -> bool {
        if object.is_vacant() || (self.count >= self.capacity / 2 && self.grow().is_none()) {
            return false;
        }
        self.put(object);
        true
    }

    /// Changes an object that is there.
    pub fn replace(&mut self, object: Object) {
        if self.get(object.key).is_some() {
            self.put(object);
        }
    }

    pub fn remove(&mut self, key: Key) -> Option<Object> {
        let object = self.get(key)?;
        let mut index = self.probe(key);
        self.take(index);
        // Those that follow may have been pushed past this place.
        loop {
            index = self.next(index);
            match self.take(index) {
                Some(follower) => self.put(follower),
                None => return Some(object),
            }
        }
    }

    /// Removes every object that `doomed` picks, and shows each to `removed`.
    pub fn remove_all(
        &mut self,
        doomed: impl Fn(&mut Self, &Object) -> bool,
        mut removed: impl FnMut(Object),
    ) {
        for index in 0..self.capacity {
            // A removal can move a later object into this place.
            while let Some(object) = self.places().get(index).copied()
                && !object.is_vacant()
                && doomed(self, &object)
                && self.remove(object.key).is_some()
            {
                removed(object);
            }
        }
    }

    fn places(&mut self) -> &mut [Object] {
        // SAFETY: the table owns `capacity` places, which start as zeroes, a valid `Object`.
        unsafe { slice::from_raw_parts_mut(self.places.as_ptr(), self.capacity) }
    }

    fn next(&self, index: usize) -> usize {
        index.wrapping_add(1) & self.capacity.wrapping_sub(1)
    }

    /// The place that holds `key`, or the vacant one where it belongs.
    fn probe(&mut self, key: Key) -> usize {
        let name = u64::from(key.client) << 32 | u64::from(key.handle);
        let mut index = self.next((name.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize);
        while self
            .places()
            .get(index)
            .is_some_and(|place| !place.is_vacant() && place.key != key)
        {
            index = self.next(index);
        }
        index
    }

    fn put(&mut self, object: Object) {
        let index = self.probe(object.key);
        if let Some(place) = self.places().get_mut(index) {
            let added = core::mem::replace(place, object).is_vacant();
            self.count += usize::from(added);
        }
    }

    fn take(&mut self, index: usize) -> Option<Object> {
        let place = self
            .places()
            .get_mut(index)
            .filter(|place| !place.is_vacant())?;
        let object = *place;
        place.key.client = 0;
        self.count -= 1;
        Some(object)
    }

    fn grow(&mut self) -> Option<()> {
        let capacity = self.capacity.checked_mul(2)?.max(FIRST_CAPACITY);
        let places = sys::map(None, capacity.checked_mul(size_of::<Object>())?)
            .ok()?
            .cast();
        let mut old = core::mem::replace(
            self,
            Self {
                places,
                capacity,
                count: 0,
            },
        );
        old.places()
            .iter()
            .filter(|place| !place.is_vacant())
            .for_each(|object| self.put(*object));
        Some(())
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        if self.capacity != 0 {
            // SAFETY: the table owns the mapping, and every reference into it borrows the table.
            unsafe { sys::unmap(self.places.cast(), self.capacity * size_of::<Object>()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn the_table_agrees_with_a_map(steps in vec((0u32..200, 1u32..4, 0u32..300), 0..1500)) {
            let (mut table, mut model) = (Objects::new(), BTreeMap::new());
            for (serial, (step, client, handle)) in (0..).zip(steps) {
                let key = Key { client, handle };
                match step {
                    0 => {
                        let mut removed = Vec::new();
                        table.remove_all(|_, object| object.key.client == client, |object| removed.push(object.key));
                        removed.sort();
                        let expected: Vec<_> = model.extract_if(.., |key: &Key, _| key.client == client).map(|(key, _)| key).collect();
                        prop_assert_eq!(removed, expected);
                    }
                    1..50 => prop_assert_eq!(table.remove(key), model.remove(&key)),
                    _ => {
                        let object = Object { key, parent: 0, card: Uuid(1), role: Role::Parent, serial };
                        prop_assert!(table.insert(object));
                        model.insert(key, object);
                    }
                }
            }
            prop_assert_eq!(table.count, model.len());
            for (key, object) in model {
                prop_assert_eq!(table.get(key), Some(object));
            }
        }
    }
}

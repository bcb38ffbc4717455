//! The RM objects that this process has made: a hash table on pages of its own.

use core::{ptr::NonNull, slice};

use tranche_ledger::{Import, limit::Uuid, reference_lock::ReferenceLocks};
use tranche_sys::{self as sys, Fd};

const FIRST_CAPACITY: usize = 256;

/// An object's name. Handles are unique within a client, and no client is 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub client: u32,
    pub handle: u32,
}

impl Key {
    pub fn new(client: u32, handle: u32) -> Self {
        Self { client, handle }
    }

    /// Another object of the same client.
    pub fn with_handle(self, handle: u32) -> Self {
        Self { handle, ..self }
    }

    /// Whether it names the client itself.
    pub fn is_client(self) -> bool {
        self.handle == self.client
    }
}

/// Why an object is tracked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, u8)]
pub enum Role {
    /// Memory can be made under it. It is first, so that zeroes are a valid role.
    Parent,
    /// The top parent on a card. CUDA keeps the first total that it is told of a device.
    Device { first_total: u64, has_context: bool },
    /// This process made it, and has been charged for it. If it has locks, others may hold it too.
    Owned { bytes: u64, locks: ReferenceLocks },
    /// Another has made it. Where the creator's reference lock cannot be taken afresh, `source_copy`
    /// is a copy of the descriptor that it came through. Otherwise it is [`Fd::INVALID`].
    Imported { import: Import, source_copy: Fd },
    /// The card itself, under a device. Memory can be made under it too.
    Subdevice,
    /// The channel group in which a context's kernels run. It was made through `fd`.
    ComputeGroup { fd: Fd },
    /// One of those channels.
    Channel,
    /// A range of managed memory.
    Managed { bytes: u64 },
}

impl Role {
    pub fn is_compute_group(self) -> bool {
        matches!(self, Self::ComputeGroup { .. })
    }

    pub fn is_parent(self) -> bool {
        matches!(
            self,
            Self::Parent | Self::Device { .. } | Self::Subdevice | Self::ComputeGroup { .. }
        )
    }
}

/// What the guard knows of an object. All zeroes is a vacant bucket.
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
    pub fn parent_key(&self) -> Key {
        self.key.with_handle(self.parent)
    }

    fn is_vacant(&self) -> bool {
        self.key.client == 0
    }
}

/// Open addressing with linear probing, at most half full.
pub struct ObjectTable {
    buckets: NonNull<Object>,
    capacity: usize,
    count: usize,
}

impl ObjectTable {
    pub const fn new() -> Self {
        Self {
            buckets: NonNull::dangling(),
            capacity: 0,
            count: 0,
        }
    }

    pub fn get(&mut self, key: Key) -> Option<Object> {
        let index = self.find_bucket(key);
        self.buckets()
            .get(index)
            .copied()
            .filter(|object| !object.is_vacant())
    }

    /// Adds an object or replaces the one with its key. Fails if the table cannot grow.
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
        let mut index = self.find_bucket(key);
        self.take(index);
        // Those that follow may have been pushed past this bucket.
        loop {
            index = self.next(index);
            match self.take(index) {
                Some(follower) => self.put(follower),
                None => return Some(object),
            }
        }
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &Object> {
        self.buckets().iter().filter(|object| !object.is_vacant())
    }

    /// Removes every object that `should_remove` picks, and shows each to `removed`.
    pub fn remove_all(
        &mut self,
        should_remove: impl Fn(&mut Self, &Object) -> bool,
        mut removed: impl FnMut(Object),
    ) {
        for index in 0..self.capacity {
            // A removal can move a later object into this bucket.
            while let Some(object) = self.buckets().get(index).copied()
                && !object.is_vacant()
                && should_remove(self, &object)
                && self.remove(object.key).is_some()
            {
                removed(object);
            }
        }
    }

    fn buckets(&mut self) -> &mut [Object] {
        // SAFETY: the table owns `capacity` buckets, which start as zeroes, a valid `Object`.
        unsafe { slice::from_raw_parts_mut(self.buckets.as_ptr(), self.capacity) }
    }

    fn next(&self, index: usize) -> usize {
        index.wrapping_add(1) & self.capacity.wrapping_sub(1)
    }

    /// The bucket that holds `key`, or the vacant one where it belongs.
    fn find_bucket(&mut self, key: Key) -> usize {
        let name = u64::from(key.client) << 32 | u64::from(key.handle);
        let mut index = self.next((name.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize);
        while self
            .buckets()
            .get(index)
            .is_some_and(|bucket| !bucket.is_vacant() && bucket.key != key)
        {
            index = self.next(index);
        }
        index
    }

    fn put(&mut self, object: Object) {
        let index = self.find_bucket(object.key);
        if let Some(bucket) = self.buckets().get_mut(index) {
            let replaced = core::mem::replace(bucket, object);
            if replaced.is_vacant() {
                self.count += 1;
            }
        }
    }

    fn take(&mut self, index: usize) -> Option<Object> {
        let bucket = self
            .buckets()
            .get_mut(index)
            .filter(|bucket| !bucket.is_vacant())?;
        let object = *bucket;
        bucket.key.client = 0;
        self.count -= 1;
        Some(object)
    }

    fn grow(&mut self) -> Option<()> {
        let capacity = self.capacity.checked_mul(2)?.max(FIRST_CAPACITY);
        let buckets = sys::map_anonymous(capacity.checked_mul(size_of::<Object>())?)
            .ok()?
            .cast();
        let mut old = core::mem::replace(
            self,
            Self {
                buckets,
                capacity,
                count: 0,
            },
        );
        for object in old.buckets() {
            if !object.is_vacant() {
                self.put(*object);
            }
        }
        Some(())
    }
}

impl Drop for ObjectTable {
    fn drop(&mut self) {
        if self.capacity != 0 {
            // SAFETY: the table owns the mapping, and every reference into it borrows the table.
            unsafe { sys::unmap(self.buckets.cast(), self.capacity * size_of::<Object>()) };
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
            let mut table = ObjectTable::new();
            let mut model = BTreeMap::new();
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

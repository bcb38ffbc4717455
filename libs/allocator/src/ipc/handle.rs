//! The handle of a shared block: eight little-endian words, of which the first has the version.

use std::{
    array, io,
    ops::Range,
    os::{linux::net::SocketAddrExt, unix::net::SocketAddr},
};

use crate::error::{Result, Status};

/// The bytes of a `tranche_handle`, or of a `CUipcMemHandle`.
pub type RawHandle = [u8; 64];

const MAGIC: &[u8] = b"tranche";
const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpcHandle {
    /// A random number that names the owner's socket. Anyone can list those names.
    pub owner: u64,
    /// Random too, and known only to those who were given a handle.
    pub secret: [u64; 2],
    /// Tells it from the handles of blocks that had the same addresses before.
    pub serial: u64,
    pub address: u64,
    pub size: u64,
    pub page_size: u64,
}

/// Whether a handle is Tranche's, and not CUDA's.
pub fn is_ours(raw: &RawHandle) -> bool {
    raw.starts_with(MAGIC)
}

impl IpcHandle {
    pub fn encode(self) -> RawHandle {
        let words = [
            self.owner,
            self.secret[0],
            self.secret[1],
            self.serial,
            self.address,
            self.size,
            self.page_size,
        ];
        let mut raw = [0; 64];
        raw[..MAGIC.len()].copy_from_slice(MAGIC);
        raw[MAGIC.len()] = VERSION;
        raw[8..].copy_from_slice(words.map(u64::to_le_bytes).as_flattened());
        raw
    }

    /// Returns None for a handle of CUDA's.
    pub fn decode(raw: &RawHandle) -> Result<Option<Self>> {
        if !is_ours(raw) {
            return Ok(None);
        }
        if raw[MAGIC.len()] != VERSION {
            return Err(Status::Unsupported.with_message(
                "the handle is from a later release of Tranche; use the same release in both \
                 processes",
            ));
        }
        let (words, _) = raw.as_chunks();
        let [_, owner, first, second, serial, address, size, page_size] =
            array::from_fn(|index| u64::from_le_bytes(words[index]));
        Ok(Some(Self {
            owner,
            secret: [first, second],
            serial,
            address,
            size,
            page_size,
        }))
    }

    /// The name is abstract, so the containers of a pod need no folder in common.
    pub fn socket_address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tranche-{:016x}", self.owner))
    }

    /// The owner's addresses of the pages that the block lies on.
    pub fn pages(&self) -> Range<u64> {
        let start = self.address / self.page_size * self.page_size;
        let end = (self.address + self.size).next_multiple_of(self.page_size);
        start..end
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_as_released() {
        let handle = IpcHandle {
            owner: 1,
            secret: [2, 3],
            serial: 4,
            address: 5,
            size: 6,
            page_size: 7,
        };
        let mut raw = [0; 64];
        raw[..8].copy_from_slice(b"tranche\x01");
        for word in 1..8 {
            raw[8 * usize::from(word)] = word;
        }
        assert_eq!(handle.encode(), raw);
        assert_eq!(IpcHandle::decode(&raw), Ok(Some(handle)));
        raw[7] = 2;
        assert!(IpcHandle::decode(&raw).is_err());
    }
}

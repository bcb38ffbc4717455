//! What a handle says: eight little-endian words, of which the first gives the format's version.

use std::{
    io,
    ops::Range,
    os::{linux::net::SocketAddrExt, unix::net::SocketAddr},
};

use crate::error::{Result, Status};

/// `tranche_handle`
pub type RawHandle = [u8; 64];

const MARK: &[u8] = b"tranche";
const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpcHandle {
    /// Random. It names the owner's socket, which anyone can list.
    pub owner: u64,
    /// Random too, and known only to those who were given a handle.
    pub secret: [u64; 2],
    /// Makes each handle differ, because PyTorch keeps what it has opened by the handle.
    pub serial: u64,
    pub address: u64,
    pub size: u64,
    /// The size of the block's pages.
    pub page: u64,
}

pub fn is_ours(handle: &RawHandle) -> bool {
    handle.starts_with(MARK)
}

impl IpcHandle {
    pub fn to_handle(self) -> RawHandle {
        let Self {
            owner,
            secret: [first, second],
            serial,
            address,
            size,
            page,
        } = self;
        let words = [0, owner, first, second, serial, address, size, page].map(u64::to_le_bytes);
        let mut handle = [0; 64];
        handle.copy_from_slice(words.as_flattened());
        handle[..8].copy_from_slice(&[MARK, &[VERSION]].concat());
        handle
    }

    /// None for a handle of CUDA's.
    pub fn from_handle(handle: &RawHandle) -> Result<Option<Self>> {
        if !is_ours(handle) {
            return Ok(None);
        }
        if handle[MARK.len()] != VERSION {
            return Err(
                Status::Unsupported.because("the handle is from a later release of Tranche")
            );
        }
        let [_, owner, first, second, serial, address, size, page] =
            std::array::from_fn(|index| u64::from_le_bytes(handle.as_chunks().0[index]));
        Ok(Some(Self {
            owner,
            secret: [first, second],
            serial,
            address,
            size,
            page,
        }))
    }

    /// An abstract name, which needs no folder that the containers of a pod share.
    pub fn socket(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(format!("tranche-{:016x}", self.owner))
    }

    /// The owner's addresses of the pages that the block lies on.
    pub fn pages(&self) -> Range<u64> {
        self.address / self.page * self.page..(self.address + self.size).next_multiple_of(self.page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_as_released() {
        let ticket = IpcHandle {
            owner: 1,
            secret: [2, 3],
            serial: 4,
            address: 5,
            size: 6,
            page: 7,
        };
        let mut handle = [0; 64];
        handle[..8].copy_from_slice(b"tranche\x01");
        (1..8).for_each(|word| handle[8 * usize::from(word)] = word);
        assert_eq!(
            (ticket.to_handle(), IpcHandle::from_handle(&handle)),
            (handle, Ok(Some(ticket)))
        );
        handle[7] = 2;
        assert!(IpcHandle::from_handle(&handle).is_err());
    }
}

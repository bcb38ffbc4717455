//! Which block a descriptor holds at an export index, by the reference lock that it has taken.
//!
//! Testing a lock does not say whose it is, but `/proc/self/fdinfo` lists a descriptor's own.

use tranche_ledger::{limit::parse_decimal, reference_lock::ReferenceLock};
use tranche_sys::{Access, Errno, Fd};

use crate::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// A guard has exported it, and its creator's pool knows it by this lock.
    Lock(ReferenceLock),
    /// No guard has exported it, or that could not be found out.
    NoLock,
    /// This kernel lists no locks, as in gVisor, so the pool's own blocks look like any other.
    LocksNotListed,
}

impl Origin {
    pub fn of(source: Fd, export_index: u16) -> Self {
        let path = Text::<48>::format(format_args!("/proc/self/fdinfo/{}", source.0));
        let path = path.as_c_str().ok_or(Errno::ENOENT);
        match path.and_then(|path| Fd::open(path, Access::ReadOnly)) {
            Ok(info) => {
                let origin = Self::read(info, export_index);
                info.close();
                origin
            }
            Err(Errno::ENOENT) => Self::LocksNotListed,
            Err(_) => Self::NoLock,
        }
    }

    fn read(info: Fd, export_index: u16) -> Self {
        let mut buffer = [0; 2048];
        let mut offset = 0;
        let mut origin = Self::LocksNotListed;
        while let Ok(text) = info.read_at(offset, &mut buffer)
            && text.split(|byte| *byte == b'\n').nth(1).is_some()
        {
            let lines = text.split_inclusive(|byte| *byte == b'\n');
            for line in lines.filter(|line| line.ends_with(b"\n")) {
                offset += line.len();
                // A kernel that writes this line also lists locks.
                if line.starts_with(b"mnt_id:") {
                    origin = Self::NoLock;
                }
                if let Some(byte) = locked_byte(line)
                    && let Some(lock) = ReferenceLock::from_locked_byte(export_index, byte)
                {
                    return Self::Lock(lock);
                }
            }
        }
        origin
    }
}

/// A lock's line ends with its first and last bytes.
fn locked_byte(line: &[u8]) -> Option<u64> {
    let digits = line
        .strip_prefix(b"lock:")?
        .rsplit(|byte| *byte == b' ')
        .nth(1)?;
    parse_decimal(digits)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_shows_its_own_locks_and_not_those_of_others() {
        let [ours, theirs] = [(); 2].map(|()| Fd::open(c"/dev/null", Access::ReadWrite).unwrap());
        let lock = |export_index| ReferenceLock::exported(export_index, 77);
        assert!(
            (0..200).all(|export_index| lock(export_index).hold(ours, 3))
                && lock(200).hold(theirs, 0)
        );
        for export_index in 0..200 {
            assert_eq!(
                Origin::of(ours, export_index),
                Origin::Lock(lock(export_index))
            );
        }
        assert_eq!(Origin::of(ours, 200), Origin::NoLock);
    }
}

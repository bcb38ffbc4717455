//! Which block a place in a descriptor holds, by the beacon that the descriptor has lit.
//!
//! Testing a lock does not say whose it is, but `/proc/self/fdinfo` lists a descriptor's own.

use tranche_ledger::{
    reference_lock::ReferenceLock,
    sys::{Errno, Fd},
};

use crate::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Marked(ReferenceLock),
    /// No guard has exported it, or that could not be found out.
    Unmarked,
    /// This kernel lists no locks, as in gVisor, so the pool's own blocks look like any other.
    Hidden,
}

impl Origin {
    pub fn of(source: Fd, place: u16) -> Self {
        let path = Text::<48>::of(format_args!("/proc/self/fdinfo/{}", source.0));
        match path
            .as_c_str()
            .ok_or(Errno::ENOENT)
            .and_then(|path| Fd::open(path, false))
        {
            Ok(info) => {
                let origin = Self::read(info, place);
                info.close();
                origin
            }
            Err(Errno::ENOENT) => Self::Hidden,
            Err(_) => Self::Unmarked,
        }
    }

    fn read(info: Fd, place: u16) -> Self {
        let (mut buffer, mut offset, mut origin) = ([0; 2048], 0, Self::Hidden);
        while let Ok(text) = info.read_at(offset, &mut buffer)
            && text.split(|byte| *byte == b'\n').nth(1).is_some()
        {
            let lines = text.split_inclusive(|byte| *byte == b'\n');
            for line in lines.filter(|line| line.ends_with(b"\n")) {
                offset += line.len();
                if line.starts_with(b"mnt_id:") {
                    origin = Self::Unmarked;
                }
                if let Some(beacon) =
                    locked_byte(line).and_then(|at| ReferenceLock::in_place(place, at))
                {
                    return Self::Marked(beacon);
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
    digits.iter().try_fold(0u64, |value, digit| {
        value
            .checked_mul(10)?
            .checked_add(char::from(*digit).to_digit(10)?.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_descriptor_shows_its_own_beacons_and_not_those_of_others() {
        let [ours, theirs] = [(); 2].map(|()| Fd::open(c"/dev/null", true).unwrap());
        let beacon = |place| ReferenceLock::exported(place, 77);
        assert!((0..200).all(|place| beacon(place).hold(ours, 3)) && beacon(200).hold(theirs, 0));
        for place in 0..200 {
            assert_eq!(Origin::of(ours, place), Origin::Marked(beacon(place)));
        }
        assert_eq!(Origin::of(ours, 200), Origin::Unmarked);
    }
}

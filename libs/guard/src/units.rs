//! Units of size, in bytes.

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

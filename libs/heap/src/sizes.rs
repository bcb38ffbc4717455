//! The sizes that the heap is built around.

/// Every block is aligned to this, and its size is a multiple of it. PyTorch and CuPy promise as much.
pub const ALIGNMENT: u64 = 512;
/// The smaller page size, which wastes least.
pub const FINE_PAGE: u64 = 2 << 20;
/// The larger page size. Mapping a page takes about as long whatever its size.
pub const COARSE_PAGE: u64 = 16 << 20;
/// Only blocks of at least this size lie on coarse pages. A smaller one would pin a whole page.
pub const LARGE_BLOCK: u64 = 2 * COARSE_PAGE;

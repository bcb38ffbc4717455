//! Standing between some of NVIDIA's functions and their callers: in the library's symbol table,
//! behind `cuGetProcAddress`, and in the variables of libraries that have looked them up already.

mod page_map;

mod lookups;

mod table;

pub use lookups::{find_function, is_driver_library, redirect_earlier_lookups};
pub use table::{CUDA_SUCCESS, Function, HookTable};

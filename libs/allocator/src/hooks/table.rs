//! The installed hooks, found by the driver's own function.

use std::{
    ffi::CStr,
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use super::call::Call;
use crate::cuda::SUCCESS;

pub struct Hook {
    pub name: &'static CStr,
    /// Where the entry point finds the driver's own function.
    pub real: &'static AtomicUsize,
    /// The address that other libraries are given instead.
    pub entry: usize,
}

impl Hook {
    pub fn real_address(&self) -> usize {
        self.real.load(Relaxed)
    }
}

/// They are sorted by [`Hook::real_address`].
pub static HOOKS: OnceLock<Vec<Hook>> = OnceLock::new();

/// The entry point of the hook on one of the driver's functions, if it has one.
pub fn entry_for(real: usize) -> Option<usize> {
    let hooks = HOOKS.get()?;
    let hook = hooks.get(hooks.partition_point(|hook| hook.real_address() < real))?;
    (hook.real_address() == real).then_some(hook.entry)
}

/// Handles `cuGetProcAddress`, so that it finds the hooks.
pub fn get_proc_address(call: &Call) -> u32 {
    let code = call.forward();
    // SAFETY: the second argument is the place for the function.
    let function = unsafe { call.output::<usize>(1) };
    if code == SUCCESS
        && let Some(function) = function
    {
        *function = entry_for(*function).unwrap_or(*function);
    }
    code
}

//! A set of hooks, and what their names meant before.

use core::{
    ffi::CStr,
    mem, ptr,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use tranche_sys::loader::{self, Image};

use super::lookups::{is_driver_library, redirect_earlier_lookups};

pub const CUDA_SUCCESS: u32 = 0;
/// It has this number in both CUDA and NVML.
const ERROR_UNKNOWN: u32 = 999;

/// Each of the functions takes at most five integers or pointers.
pub type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> u32;

pub struct HookTable<const N: usize> {
    hooks: [(&'static CStr, Function); N],
    /// What each name meant before. That may be the allocator's hook, or another table's.
    originals: [AtomicUsize; N],
}

impl<const N: usize> HookTable<N> {
    pub const fn new(hooks: [(&'static CStr, Function); N]) -> Self {
        Self {
            hooks,
            originals: [const { AtomicUsize::new(0) }; N],
        }
    }

    /// Puts the hooks in place, once for each time that their library is loaded.
    pub fn install(&self) {
        let mut is_new = false;
        loader::each_image(|image| {
            if !is_driver_library(image) {
                return;
            }
            for ((name, hook), original) in self.hooks.iter().zip(&self.originals) {
                // The allocator may have put its hook in front of ours, which must then not call it.
                if let Some(found) = image.find_export(name)
                    && (original.load(SeqCst) == 0 || image.extent().contains(&found))
                {
                    original.store(found, SeqCst);
                    image.redirect_export(name, *hook as usize);
                    is_new = true;
                }
            }
        });
        if is_new {
            self.redirect_earlier_lookups();
        }
    }

    /// Calls what hook `index` stands in front of.
    ///
    /// # Safety
    ///
    /// The program must be calling that hook with these arguments.
    pub unsafe fn forward(&self, index: usize, [a, b, c, d, e]: [usize; 5]) -> u32 {
        let original = self.originals.get(index);
        let address = original.map_or(0, |original| original.load(SeqCst));
        // SAFETY: it is null or the address of a function.
        let original = unsafe { mem::transmute::<usize, Option<Function>>(address) };
        match original {
            // SAFETY: it is the function that the caller meant, which ignores words beyond its own.
            Some(original) => unsafe { original(a, b, c, d, e) },
            None => ERROR_UNKNOWN,
        }
    }

    /// The same for a version of `cuGetProcAddress`, which then finds this table's hooks.
    ///
    /// # Safety
    ///
    /// As for [`Self::forward`].
    pub unsafe fn get_proc_address(&self, index: usize, arguments: [usize; 5]) -> u32 {
        let [_, result, ..] = arguments;
        // SAFETY: the caller's own call. When it succeeds, it has written a function to `result`.
        unsafe {
            let status = self.forward(index, arguments);
            if status == CUDA_SUCCESS
                && let Some(found) = ptr::with_exposed_provenance_mut::<usize>(result).as_mut()
            {
                *found = self.hook_for(*found).unwrap_or(*found);
            }
            status
        }
    }

    fn redirect_earlier_lookups(&self) {
        let originals = self.originals.iter().map(|original| original.load(SeqCst));
        // A library that has one of these functions must go on calling the one behind it.
        let has_one = |image: &Image| {
            let extent = image.extent();
            originals
                .clone()
                .any(|address| address != 0 && extent.contains(&address))
        };
        redirect_earlier_lookups(&self.originals, &has_one, &|word| self.hook_for(word));
    }

    fn hook_for(&self, address: usize) -> Option<usize> {
        let mut hooks = self.hooks.iter().zip(&self.originals);
        let ((_, hook), _) =
            hooks.find(|(_, original)| address != 0 && original.load(SeqCst) == address)?;
        Some(*hook as usize)
    }
}

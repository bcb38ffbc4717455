//! One call that a library meant for the driver.

use std::mem;

use crate::{
    cuda::{self, OUT_OF_MEMORY, SUCCESS, sys::CUresult},
    error::{Error, Result, Status, warn},
    panic_boundary::{self, catch_ffi},
    streams::PER_THREAD,
};

/// Every hooked function takes integers and pointers, or a struct of them. This many words cover
/// the six registers and the most that any has on the stack.
pub const ARGUMENT_WORDS: usize = 14;

pub struct Call {
    /// The address of the driver's own function.
    pub function: usize,
    pub arguments: [usize; ARGUMENT_WORDS],
}

/// Gives a call to its handler, or straight to the driver once the allocator has stopped.
#[inline]
pub fn dispatch(call: &Call, handler: fn(&Call) -> u32) -> u32 {
    if !panic_boundary::is_running() {
        return call.forward();
    }
    catch_ffi(|| Ok(handler(call))).unwrap_or(CUresult::CUDA_ERROR_UNKNOWN as u32)
}

impl Call {
    /// Makes the call to the driver, and returns the driver's code.
    #[inline]
    pub fn forward(&self) -> u32 {
        type W = usize;
        type Function = unsafe extern "C" fn(W, W, W, W, W, W, W, W, W, W, W, W, W, W) -> u32;
        let [a, b, c, d, e, f, g, h, i, j, k, l, m, n] = self.arguments;
        // SAFETY: it is the function that the caller meant, with each word where the caller put it.
        // On x86-64 a function ignores the words beyond its own.
        unsafe {
            let function = mem::transmute::<usize, Function>(self.function);
            function(a, b, c, d, e, f, g, h, i, j, k, l, m, n)
        }
    }

    /// An argument that is an `int`.
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_possible_wrap,
        reason = "the upper half of its register means nothing"
    )]
    pub fn int(&self, index: usize) -> i32 {
        self.arguments[index] as i32
    }

    /// What an argument points to, unless it is null.
    ///
    /// # Safety
    ///
    /// The function must take a pointer to a `T` there.
    #[expect(clippy::mut_from_ref, reason = "it is the caller's memory")]
    pub unsafe fn output<T>(&self, index: usize) -> Option<&mut T> {
        // SAFETY: our caller has promised the type, and the program the pointer.
        unsafe { cuda::pointer::<T>(self.arguments[index]).as_mut() }
    }

    /// A stream argument of a function for which null means the calling thread's own stream.
    pub fn per_thread_stream(&self, index: usize) -> usize {
        match self.arguments[index] {
            0 => PER_THREAD,
            stream => stream,
        }
    }
}

/// The code that the driver would have returned. If a code cannot say what went wrong, a line on
/// standard error does.
pub fn driver_code(result: Result<()>) -> u32 {
    let error = match result {
        Ok(()) => return SUCCESS,
        Err(Error::Cuda(_, code)) => return code,
        Err(error) => error,
    };
    let code = match error.status() {
        Status::OutOfMemory => return OUT_OF_MEMORY,
        Status::Unsupported => CUresult::CUDA_ERROR_NOT_SUPPORTED,
        _ => CUresult::CUDA_ERROR_INVALID_VALUE,
    };
    warn(cuda::describe(error));
    code as u32
}

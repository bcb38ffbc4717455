//! Replacements for each of the C library's ways to start a program. All are needed, since the C
//! library's functions do not call each other by their public names.

use core::{
    arch::naked_asm,
    ffi::{c_char, c_int, c_void},
};

use tranche_sys::Errno;

use super::{
    next::next,
    preload::{self, CStringList, with_guards},
};
use crate::{environment::environ, errno};

type CString = *const c_char;
type Opaque = *mut c_void;

fn refuse<T>(result: T) -> T {
    errno::set(Errno::EACCES);
    result
}

/// Replaces a function that is given the new program's environment.
macro_rules! given_an_environment {
    ($name:ident, $symbol:literal, ($($before:ident: $first:ty),*), ($($after:ident: $last:ty),*), $refused:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($before: $first,)* environment: CStringList, $($after: $last),*) -> c_int {
            type Function = unsafe extern "C" fn($($first,)* CStringList, $($last),*) -> c_int;
            // SAFETY: that is the function's signature, and the caller's arguments are fit for it.
            let result = unsafe {
                next::<Function>($symbol)
                    .and_then(|next| with_guards(environment, &mut |ours| next($($before,)* ours, $($after),*)))
            };
            result.unwrap_or_else(|| refuse($refused))
        }
    };
}

given_an_environment!(execve, c"execve", (path: CString, arguments: CStringList), (), -1);
given_an_environment!(execvpe, c"execvpe", (file: CString, arguments: CStringList), (), -1);
given_an_environment!(fexecve, c"fexecve", (file: c_int, arguments: CStringList), (), -1);
given_an_environment!(execveat, c"execveat", (folder: c_int, path: CString, arguments: CStringList), (flags: c_int), -1);
given_an_environment!(posix_spawn, c"posix_spawn", (pid: Opaque, path: CString, actions: Opaque, attributes: Opaque, arguments: CStringList), (), Errno::EACCES.0);
given_an_environment!(posix_spawnp, c"posix_spawnp", (pid: Opaque, file: CString, actions: Opaque, attributes: Opaque, arguments: CStringList), (), Errno::EACCES.0);

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: CString, arguments: CStringList) -> c_int {
    // SAFETY: the caller's arguments, and the process's environment.
    unsafe { execve(path, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: CString, arguments: CStringList) -> c_int {
    // SAFETY: the caller's arguments, and the process's environment.
    unsafe { execvpe(file, arguments, environ) }
}

/// `execle`, once its arguments are a list. The environment follows the null that ends them.
unsafe extern "C" fn execle_from_list(path: CString, arguments: CStringList) -> c_int {
    // SAFETY: the caller of `execle` has passed both the null and the environment.
    unsafe {
        let count = (0..)
            .take_while(|index| !arguments.add(*index).read().is_null())
            .count();
        execve(path, arguments, arguments.add(count + 1).read().cast())
    }
}

/// Replaces a variadic function, which Rust cannot define. The five arguments that came in
/// registers are pushed just below those that came on the stack, which makes one list of them all.
macro_rules! variadic {
    ($name:ident, $from_list:ident) => {
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            // The six pushes keep the stack aligned, and the return address is put back in its place.
            naked_asm!(
                "pop r11",
                "push r9",
                "push r8",
                "push rcx",
                "push rdx",
                "push rsi",
                "mov rsi, rsp",
                "push r11",
                "call {}@PLT",
                "pop r11",
                "add rsp, 40",
                "push r11",
                "ret",
                sym $from_list,
            )
        }
    };
}

variadic!(execl, execv);
variadic!(execlp, execvp);
variadic!(execle, execle_from_list);

#[unsafe(no_mangle)]
unsafe extern "C" fn system(command: CString) -> c_int {
    // SAFETY: that is the function's signature, and the caller's argument is fit for it.
    let result = unsafe {
        let next = next::<unsafe extern "C" fn(CString) -> c_int>(c"system");
        preload::add_to_own_environment()
            .and(next)
            .map(|next| next(command))
    };
    result.unwrap_or_else(|| refuse(-1))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: CString, mode: CString) -> Opaque {
    // SAFETY: that is the function's signature, and the caller's arguments are fit for it.
    let result = unsafe {
        let next = next::<unsafe extern "C" fn(CString, CString) -> Opaque>(c"popen");
        preload::add_to_own_environment()
            .and(next)
            .map(|next| next(command, mode))
    };
    result.unwrap_or_else(|| refuse(core::ptr::null_mut()))
}

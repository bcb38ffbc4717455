//! Keeps the guard in `LD_PRELOAD` for every program that a command of `tranche run` starts,
//! whatever environment that program is given. Pods have `/etc/ld.so.preload`, and not this.
//!
//! Each of the C library's ways to start a program is replaced, since they do not call each other
//! by their public names. They may be called between `vfork` and `exec`, so they take no lock.

mod folders;
mod preload;

use core::{
    arch::naked_asm,
    ffi::{CStr, c_char, c_int, c_void},
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use self::preload::{List, with_guards};
use crate::{__errno_location, environment::environ};

const EACCES: c_int = 13;

type Text = *const c_char;
type Opaque = *mut c_void;

/// The functions that ours call in the end, each with its address once that has been looked up.
static NEXT: [(&CStr, AtomicUsize); 8] = [
    (c"execve", AtomicUsize::new(0)),
    (c"execvpe", AtomicUsize::new(0)),
    (c"fexecve", AtomicUsize::new(0)),
    (c"execveat", AtomicUsize::new(0)),
    (c"posix_spawn", AtomicUsize::new(0)),
    (c"posix_spawnp", AtomicUsize::new(0)),
    (c"system", AtomicUsize::new(0)),
    (c"popen", AtomicUsize::new(0)),
];

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    look_up_next();
    folders::note_owners();
}

/// Finds each function in the first library that has it and was loaded after this one.
fn look_up_next() {
    let mut is_after_us = false;
    tranche_sys::loader::each_image(|image| {
        for (name, address) in NEXT.iter().filter(|_| is_after_us) {
            if address.load(Relaxed) == 0 {
                address.store(image.find_export(name).unwrap_or(0), Relaxed);
            }
        }
        is_after_us |= image.extent().contains(&NEXT.as_ptr().addr());
    });
}

/// # Safety
///
/// `F` must be the type of a pointer to that function.
unsafe fn next<F>(name: &CStr) -> Option<F> {
    let (_, address) = NEXT.iter().find(|(known, _)| *known == name)?;
    // Another library's constructor may get here before ours has run.
    if address.load(Relaxed) == 0 {
        look_up_next();
    }
    // SAFETY: the caller's promise. Zero stands for `None`.
    unsafe { mem::transmute_copy(&address.load(Relaxed)) }
}

fn refuse<T>(result: T) -> T {
    // SAFETY: the C library keeps this thread's `errno` there.
    unsafe { __errno_location().write(EACCES) };
    result
}

/// Replaces a function that is given the new program's environment.
macro_rules! given_an_environment {
    ($name:ident, $symbol:literal, ($($before:ident: $first:ty),*), ($($after:ident: $last:ty),*), $refused:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($before: $first,)* theirs: List, $($after: $last),*) -> c_int {
            type Function = unsafe extern "C" fn($($first,)* List, $($last),*) -> c_int;
            // SAFETY: that is the function's signature, and the caller's arguments are fit for it.
            let result = unsafe {
                next::<Function>($symbol)
                    .and_then(|next| with_guards(theirs, &mut |ours| next($($before,)* ours, $($after),*)))
            };
            result.unwrap_or_else(|| refuse($refused))
        }
    };
}

given_an_environment!(execve, c"execve", (path: Text, arguments: List), (), -1);
given_an_environment!(execvpe, c"execvpe", (file: Text, arguments: List), (), -1);
given_an_environment!(fexecve, c"fexecve", (file: c_int, arguments: List), (), -1);
given_an_environment!(execveat, c"execveat", (folder: c_int, path: Text, arguments: List), (flags: c_int), -1);
given_an_environment!(posix_spawn, c"posix_spawn", (pid: Opaque, path: Text, actions: Opaque, attributes: Opaque, arguments: List), (), EACCES);
given_an_environment!(posix_spawnp, c"posix_spawnp", (pid: Opaque, file: Text, actions: Opaque, attributes: Opaque, arguments: List), (), EACCES);

#[unsafe(no_mangle)]
unsafe extern "C" fn execv(path: Text, arguments: List) -> c_int {
    // SAFETY: the caller's arguments, and the process's environment.
    unsafe { execve(path, arguments, environ) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn execvp(file: Text, arguments: List) -> c_int {
    // SAFETY: the caller's arguments, and the process's environment.
    unsafe { execvpe(file, arguments, environ) }
}

/// `execle`, once its arguments are a list. The environment follows the null that ends them.
unsafe extern "C" fn execle_from_list(path: Text, arguments: List) -> c_int {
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
unsafe extern "C" fn system(command: Text) -> c_int {
    // SAFETY: that is the function's signature, and the caller's argument is fit for it.
    let result = unsafe {
        let next = next::<unsafe extern "C" fn(Text) -> c_int>(c"system");
        preload::add_to_own_environment()
            .and(next)
            .map(|next| next(command))
    };
    result.unwrap_or_else(|| refuse(-1))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn popen(command: Text, mode: Text) -> Opaque {
    // SAFETY: that is the function's signature, and the caller's arguments are fit for it.
    let result = unsafe {
        let next = next::<unsafe extern "C" fn(Text, Text) -> Opaque>(c"popen");
        preload::add_to_own_environment()
            .and(next)
            .map(|next| next(command, mode))
    };
    result.unwrap_or_else(|| refuse(core::ptr::null_mut()))
}

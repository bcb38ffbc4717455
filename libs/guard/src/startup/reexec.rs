//! Starting this process again, so that the loader reads a changed environment.

use core::{convert::Infallible, ffi::CStr, ptr};

use tranche_sys::{self as sys, Access, Fd, FileId, Syscall};

use crate::{buffer::Buffer, environment::environ, text::Text};

/// Linux allows no more for a program's arguments.
const MAX_COMMAND_LINE: usize = 6 << 20;
/// Keys of the auxiliary vector. See `getauxval(3)`.
const AT_SECURE: usize = 23;
const AT_EXECFN: usize = 31;

/// Runs what the kernel was asked to run, with the present environment. It returns only on failure.
pub fn reexec() -> Option<Infallible> {
    let mut buffer = [0; 1024];
    let auxiliary_vector = read(c"/proc/self/auxv", &mut buffer)?;
    // The loader takes `LD_LIBRARY_PATH` from a setuid program, which would start again for ever.
    if auxiliary_value(auxiliary_vector, AT_SECURE)? != 0 {
        return None;
    }
    let called = ptr::with_exposed_provenance(auxiliary_value(auxiliary_vector, AT_EXECFN)?);
    // SAFETY: the kernel keeps that C string on the first stack.
    let called = unsafe { CStr::from_ptr(called) };
    let running = Text::<4096>::concat(&[sys::read_link(c"/proc/self/exe", &mut [0; 4096])?]);
    let running = running.as_c_str()?;
    // They differ for a script, whose arguments are already those of its interpreter.
    let program = if file_id(called) == file_id(running) {
        called
    } else {
        running
    };

    let mut text = Buffer::new(MAX_COMMAND_LINE)?;
    let command_line = read(c"/proc/self/cmdline", text.bytes())?.strip_suffix(b"\0")?;
    let arguments = command_line.split(|byte| *byte == 0);
    let mut argv = Buffer::new((arguments.clone().count() + 1) * size_of::<usize>())?;
    let (pointers, _) = argv.bytes().as_chunks_mut();
    for (pointer, argument) in pointers.iter_mut().zip(arguments) {
        *pointer = argument.as_ptr().expose_provenance().to_ne_bytes();
    }
    let program = program.as_ptr().expose_provenance();
    let argv_address = sys::out_address(argv.bytes());
    // SAFETY: the path is a C string, and both lists are of C strings and end in null.
    let _ = unsafe {
        sys::syscall(
            Syscall::Execve,
            [program, argv_address, environ.expose_provenance()],
        )
    };
    None
}

/// The file that a path leads to.
pub fn file_id(path: &CStr) -> Option<FileId> {
    let file = Fd::open(path, Access::ReadOnly).ok()?;
    let id = file.file_id();
    file.close();
    id
}

fn auxiliary_value(vector: &[u8], key: usize) -> Option<usize> {
    let (words, _) = vector.as_chunks();
    let (entries, _) = words.as_chunks();
    let [_, value] = entries
        .iter()
        .find(|[name, _]| *name == key.to_ne_bytes())?;
    Some(usize::from_ne_bytes(*value))
}

fn read<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let file = Fd::open(path, Access::ReadOnly).ok()?;
    let contents = file.read_at(0, buffer);
    file.close();
    contents.ok()
}

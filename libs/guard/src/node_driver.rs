//! Makes the loader choose the right driver, in a container that has the node's as plain mounts.
//!
//! NVIDIA's toolkit rebuilds the image's loader cache as a container starts. Mounts cannot, so a
//! `libcuda.so.1` in that cache would win over the node's. `LD_LIBRARY_PATH` wins over both, but the
//! loader reads it only once. A process that would get the wrong driver therefore extends the
//! variable and starts again, before `main`. Its children inherit the variable.

use core::{convert::Infallible, ffi::CStr, ptr::NonNull, slice};

use tranche_ledger::{
    NVIDIA_FOLDER, POD_DRIVER,
    sys::{self, Call, Fd, FileId},
};

use crate::{
    environment::{find, put},
    loader_cache,
    text::Text,
};

const DRIVER: &str = "libcuda.so.1";
const SEARCH_PATH: &str = "LD_LIBRARY_PATH";
/// Debian's loader looks here before it looks where the node's driver is mounted.
const FIRST_DEFAULT_FOLDER: &[u8] = b"/usr/lib/x86_64-linux-gnu";
/// Linux allows no more for a program's arguments.
const LONGEST_COMMAND: usize = 6 << 20;

type Path = Text<4096>;

unsafe extern "C" {
    static mut environ: *mut *const core::ffi::c_char;
}

/// Does not return if the process has to start again. Only for before `main`.
pub fn prefer() {
    if let Some(nodes) = driver_in(POD_DRIVER.as_bytes())
        && extend_search_path(nodes).is_some()
    {
        start_again();
    }
}

/// Triton looks in the loader's cache unless it has this variable, which `ssh` and `env -i` drop.
pub fn tell_triton() {
    if find("TRITON_LIBCUDA_PATH").is_none() && driver_in(POD_DRIVER.as_bytes()).is_some() {
        let setting = ["TRITON_LIBCUDA_PATH=", POD_DRIVER, "\0"].map(str::as_bytes);
        set(None, &setting);
    }
}

/// Gives nothing if the loader makes the right choice as it is.
fn extend_search_path(nodes: FileId) -> Option<()> {
    let cached = cached_folder();
    let images = cached.as_ref().map_or(FIRST_DEFAULT_FOLDER, Path::as_bytes);
    // The variable cannot carry these characters.
    if driver_in(images)? == nodes || images.iter().any(|byte| matches!(byte, b':' | b';' | b'$')) {
        return None;
    }
    let (place, theirs) = find(SEARCH_PATH).unzip();
    let theirs = theirs
        .and_then(|value| value.strip_suffix(b"\0"))
        .unwrap_or_default();
    let first_with_driver = theirs
        .split(|byte| matches!(byte, b':' | b';'))
        .find(|folder| !folder.is_empty() && driver_in(folder).is_some());
    let (before, after) = match (first_with_driver, is_newer_compat(images)) {
        (None, false) => (theirs, POD_DRIVER.as_bytes()),
        (Some(folder), true) if folder == NVIDIA_FOLDER.as_bytes() => (images, theirs),
        _ => return None,
    };
    // An empty folder in the list would stand for the current one.
    let between: &[u8] = if before.is_empty() { b"" } else { b":" };
    set(
        place,
        &[SEARCH_PATH.as_bytes(), b"=", before, between, after, b"\0"],
    )
}

/// The folder from which the image's cache would have the driver loaded.
fn cached_folder() -> Option<Path> {
    let file = Fd::open(c"/etc/ld.so.cache", false).ok()?;
    let memory = file
        .stat()
        .ok()
        .and_then(|(_, size)| Memory::new(usize::try_from(size).ok()?));
    let folder = memory.and_then(|mut memory| {
        let cache = file.read_at(0, memory.bytes()).ok()?;
        let path = loader_cache::find(cache, DRIVER.as_bytes())?;
        Some(join(&[path
            .strip_suffix(DRIVER.as_bytes())?
            .strip_suffix(b"/")?]))
    });
    file.close();
    folder
}

/// Whether a folder has NVIDIA's libraries for running a newer CUDA on an older driver, and this
/// node's driver is such a one. The toolkit prefers them then too.
fn is_newer_compat(folder: &[u8]) -> bool {
    folder
        .split(|byte| *byte == b'/')
        .any(|part| part == b"compat")
        && matches!(
            (branch_in(folder), branch_in(POD_DRIVER.as_bytes())),
            (Some(images), Some(nodes)) if images > nodes
        )
}

/// Such as 580, where the driver's name is a link to `libcuda.so.580.65.06`.
fn branch_in(folder: &[u8]) -> Option<u32> {
    let mut buffer = [0; 256];
    let target = read_link(driver_path(folder).as_c_str()?, &mut buffer)?;
    let release = target
        .rsplit(|byte| *byte == b'/')
        .next()?
        .strip_prefix(b"libcuda.so.")?;
    release
        .iter()
        .take_while(|byte| byte.is_ascii_digit())
        .try_fold(0u32, |number, digit| {
            number
                .checked_mul(10)?
                .checked_add(u32::from(digit.wrapping_sub(b'0')))
        })
}

fn driver_in(folder: &[u8]) -> Option<FileId> {
    identity(driver_path(folder).as_c_str()?)
}

fn driver_path(folder: &[u8]) -> Path {
    join(&[folder, b"/", DRIVER.as_bytes()])
}

fn join(parts: &[&[u8]]) -> Path {
    let mut path = Path::new();
    parts.iter().for_each(|part| path.push(part));
    path
}

fn identity(path: &CStr) -> Option<FileId> {
    let file = Fd::open(path, false).ok()?;
    let found = file.stat();
    file.close();
    Some(found.ok()?.0)
}

fn read_link<'a>(link: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let arguments = [
        link.as_ptr().expose_provenance(),
        sys::out(buffer),
        buffer.len(),
    ];
    // SAFETY: the path ends in NUL, and the kernel writes at most `buffer.len()` bytes.
    let length = unsafe { sys::syscall(Call::Readlink, arguments) }.ok()?;
    buffer
        .get(..length)
        .filter(|target| target.len() < buffer.len())
}

fn read<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let file = Fd::open(path, false).ok()?;
    let contents = file.read_at(0, buffer);
    file.close();
    contents.ok()
}

/// Puts a variable, given in parts that end with a NUL, into the environment for good.
fn set(place: Option<*mut *const core::ffi::c_char>, parts: &[&[u8]]) -> Option<()> {
    let mut memory = Memory::new(parts.iter().map(|part| part.len()).sum())?;
    let bytes = parts.iter().flat_map(|part| part.iter());
    memory
        .bytes()
        .iter_mut()
        .zip(bytes)
        .for_each(|(place, byte)| *place = *byte);
    put(place, memory.start.as_ptr().cast())?;
    core::mem::forget(memory);
    Some(())
}

/// Runs what the kernel was asked to run, with the present environment.
fn start_again() -> Option<Infallible> {
    const AT_SECURE: usize = 23;
    const AT_EXECFN: usize = 31;
    let mut buffer = [0; 1024];
    let words = read(c"/proc/self/auxv", &mut buffer)?.as_chunks().0;
    let given = |key: usize| {
        let entry = words
            .as_chunks()
            .0
            .iter()
            .find(|[name, _]| *name == key.to_ne_bytes());
        entry.map(|[_, value]| usize::from_ne_bytes(*value))
    };
    // The loader takes the variable from a setuid program, which would start again for ever.
    if given(AT_SECURE)? != 0 {
        return None;
    }
    // SAFETY: the kernel keeps that C string on the first stack.
    let called = unsafe { CStr::from_ptr(core::ptr::with_exposed_provenance(given(AT_EXECFN)?)) };
    let running = join(&[read_link(c"/proc/self/exe", &mut [0; 4096])?]);
    let running = running.as_c_str()?;
    // They differ for a script, whose arguments are already those of its interpreter.
    let program = if identity(called) == identity(running) {
        called
    } else {
        running
    };

    let mut text = Memory::new(LONGEST_COMMAND)?;
    let command = read(c"/proc/self/cmdline", text.bytes())?.strip_suffix(b"\0")?;
    let arguments = command.split(|byte| *byte == 0);
    let mut list = Memory::new((arguments.clone().count() + 1) * size_of::<usize>())?;
    for (place, argument) in list.bytes().as_chunks_mut().0.iter_mut().zip(arguments) {
        *place = argument.as_ptr().expose_provenance().to_ne_bytes();
    }
    // SAFETY: the path is a C string, and both lists are of C strings and end in null.
    let _ = unsafe {
        let (program, variables) = (program.as_ptr(), environ.expose_provenance());
        sys::syscall(
            Call::Execve,
            [
                program.expose_provenance(),
                sys::out(list.bytes()),
                variables,
            ],
        )
    };
    None
}

/// Zeroed bytes, too many for the stack.
struct Memory {
    start: NonNull<u8>,
    length: usize,
}

impl Memory {
    fn new(length: usize) -> Option<Self> {
        Some(Self {
            start: sys::map(None, length).ok()?,
            length,
        })
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and only this value refers to it.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.length) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: no slice of it outlives this value.
        unsafe { sys::unmap(self.start, self.length) }
    }
}

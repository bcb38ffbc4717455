//! Changes what a name means to one loaded library, in this process only.
//!
//! Only tables of addresses are written, never code. The layouts are ELF's. Like the guard, which
//! uses it, this module links nothing and cannot panic.

use core::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::offset_of,
    ops::Range,
    ptr, slice,
    sync::atomic::{AtomicUsize, Ordering::Release},
};

use crate::{Call, syscall};

const PAGE: usize = 4096;
const PT_LOAD: u32 = 1;
const PT_DYNAMIC: u32 = 2;
const PT_GNU_RELRO: u32 = 0x6474_E552;
const DT_PLTRELSZ: usize = 2;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_RELA: usize = 7;
const DT_RELASZ: usize = 8;
const DT_JMPREL: usize = 23;
const DT_GNU_HASH: usize = 0x6FFF_FEF5;
const DT_VERSYM: usize = 0x6FFF_FFF0;
const DT_RELACOUNT: usize = 0x6FFF_FFF9;
/// `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`
const IMPORT_KINDS: [u32; 2] = [6, 7];
const STT_FUNC: u8 = 2;
const SHN_UNDEF: u16 = 0;
const VERSYM_HIDDEN: u16 = 0x8000;
const PROT_READ: usize = 1;
const PROT_WRITE: usize = 2;
const PROT_EXEC: usize = 4;

/// The start of `struct dl_phdr_info`. It is only ever lent by the loader, which keeps the library
/// and the tables that it points to in place meanwhile.
#[repr(C)]
pub struct Image {
    base: usize,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

/// `Elf64_Phdr`
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    _offset: usize,
    start: usize,
    _file: [usize; 2],
    size: usize,
    _alignment: usize,
}

/// `Elf64_Sym`
#[derive(Clone, Copy)]
#[repr(C)]
struct Symbol {
    name: u32,
    info: u8,
    _visibility: u8,
    section: u16,
    value: usize,
    _size: usize,
}

/// `Elf64_Rela`
#[derive(Clone, Copy)]
#[repr(C)]
struct Relocation {
    place: usize,
    kind: u32,
    symbol: u32,
    _addend: usize,
}

const _: () = assert!(
    size_of::<Segment>() == 56 && size_of::<Symbol>() == 24 && size_of::<Relocation>() == 24
);

type Visitor = extern "C" fn(&Image, usize, *mut c_void) -> c_int;

unsafe extern "C" {
    fn dl_iterate_phdr(visitor: Visitor, context: *mut c_void) -> c_int;
}

/// Shows `visit` each loaded library. The loader's lock keeps two threads from doing so at once.
pub fn each_image<F: FnMut(&Image)>(mut visit: F) {
    extern "C" fn visitor<F: FnMut(&Image)>(
        image: &Image,
        _: usize,
        context: *mut c_void,
    ) -> c_int {
        // SAFETY: the context is the closure below.
        (unsafe { &mut *context.cast::<F>() })(image);
        0
    }
    // SAFETY: the visitor has the right signature, and the closure outlives the call.
    unsafe { dl_iterate_phdr(visitor::<F>, ptr::from_mut(&mut visit).cast()) };
}

impl Image {
    /// Its path, which is empty for the program itself.
    pub fn name(&self) -> &[u8] {
        // SAFETY: the loader gives null or a C string.
        unsafe { self.name.as_ref().map_or(c"", |name| CStr::from_ptr(name)) }.to_bytes()
    }

    /// Makes every later lookup of one of this library's functions find `address` instead.
    pub fn redirect_export(&self, name: &CStr, address: usize) -> Option<()> {
        self.each_export(name, |_, place, _| {
            self.overwrite(
                place + offset_of!(Symbol, value),
                address.wrapping_sub(self.base),
            );
        })
    }

    /// The address of the default version of one of this library's functions.
    pub fn find_export(&self, name: &CStr) -> Option<usize> {
        let (versions, mut found) = (self.address(DT_VERSYM), None);
        self.each_export(name, |index, _, symbol| {
            let version = versions.map_or(0, |table| self.entry::<u16>(table, index as usize));
            if version & VERSYM_HIDDEN == 0 && symbol.section != SHN_UNDEF {
                found = Some(self.base.wrapping_add(symbol.value));
            }
        });
        found
    }

    /// Shows `visit` each version of a function: its index, its address in the table, and its entry.
    fn each_export(&self, name: &CStr, mut visit: impl FnMut(u32, usize, Symbol)) -> Option<()> {
        let table = self.address(DT_GNU_HASH)?;
        let [buckets, first_hashed, filter_words, _]: [u32; 4] = self.entry(table, 0);
        let hash = name.to_bytes().iter().fold(5381u32, |hash, byte| {
            hash.wrapping_mul(33).wrapping_add((*byte).into())
        });
        let bucket_list = table + 16 + 8 * filter_words as usize;
        let mut index: u32 = self.entry(bucket_list, hash.checked_rem(buckets)? as usize);
        loop {
            let link: u32 = self.entry(
                bucket_list + 4 * buckets as usize,
                index.checked_sub(first_hashed)? as usize,
            );
            let (place, symbol, found) = self.symbol(index)?;
            if found == name && symbol.info & 0xF == STT_FUNC {
                visit(index, place, symbol);
            }
            if link & 1 != 0 {
                return Some(());
            }
            index += 1;
        }
    }

    /// Sends this library's own calls of some functions to other addresses.
    pub fn redirect_imports(&self, functions: &[(&CStr, usize)]) {
        // The bulk of a library's relocations come first, and name no symbol.
        let unnamed = self.value(DT_RELACOUNT).unwrap_or(0);
        for (table, size, first) in [(DT_JMPREL, DT_PLTRELSZ, 0), (DT_RELA, DT_RELASZ, unnamed)] {
            let Some((table, size)) = self.address(table).zip(self.value(size)) else {
                continue;
            };
            for index in first..size / size_of::<Relocation>() {
                let relocation: Relocation = self.entry(table, index);
                if IMPORT_KINDS.contains(&relocation.kind)
                    && let Some((_, _, name)) = self.symbol(relocation.symbol)
                    && let Some((_, address)) = functions.iter().find(|(wanted, _)| *wanted == name)
                {
                    self.overwrite(self.base + relocation.place, *address);
                }
            }
        }
    }

    /// Replaces addresses that this library has looked up and kept in its own variables. `replace`
    /// is shown every word of them that lies `within`. The library may have protected some of its
    /// pages itself, so only those that the loader has sealed, or that `is_writable`, are read.
    pub fn redirect_kept(
        &self,
        within: &Range<usize>,
        is_writable: impl Fn(usize) -> bool,
        replace: impl Fn(usize) -> Option<usize>,
    ) {
        let has_variables = |segment: &&Segment| segment.kind == PT_LOAD && segment.flags & 2 != 0;
        for Range { start, end } in self
            .segments()
            .iter()
            .filter(has_variables)
            .map(|it| self.bounds(it))
        {
            let pages = (start & !(PAGE - 1)..end)
                .step_by(PAGE)
                .map(|page| page.max(start));
            for first in pages.filter(|first| self.is_sealed(*first) || is_writable(*first)) {
                let last = ((first | (PAGE - 1)) + 1).min(end & !7);
                for place in (first.next_multiple_of(8)..last).step_by(8) {
                    // SAFETY: the word is aligned and readable. Any bits are a number.
                    let word =
                        unsafe { ptr::with_exposed_provenance::<usize>(place).read_volatile() };
                    if within.contains(&word) {
                        replace(word).and_then(|address| self.overwrite(place, address));
                    }
                }
            }
        }
    }

    /// The addresses that it is loaded at.
    pub fn extent(&self) -> Range<usize> {
        let loaded = self
            .segments()
            .iter()
            .filter(|segment| segment.kind == PT_LOAD);
        let all = loaded.map(|segment| self.bounds(segment));
        all.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            .unwrap_or_default()
    }

    fn bounds(&self, segment: &Segment) -> Range<usize> {
        self.base + segment.start..self.base + segment.start + segment.size
    }

    fn segments(&self) -> &[Segment] {
        // SAFETY: the loader gives the library's program headers and their number.
        unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) }
    }

    fn entry<T: Copy>(&self, table: usize, index: usize) -> T {
        // SAFETY: callers name entries of the library's own tables, which hold plain numbers, within
        // the bounds that the loader itself has relied on.
        unsafe {
            ptr::with_exposed_provenance::<T>(table)
                .add(index)
                .read_unaligned()
        }
    }

    fn value(&self, tag: usize) -> Option<usize> {
        let dynamic = self
            .segments()
            .iter()
            .find(|segment| segment.kind == PT_DYNAMIC)?;
        let entries = (0..dynamic.size / 16)
            .map(|index| self.entry::<[usize; 2]>(self.base + dynamic.start, index));
        entries
            .take_while(|[found, _]| *found != 0)
            .find_map(|[found, value]| (found == tag).then_some(value))
    }

    /// glibc adds the base to these in place. Other loaders do not.
    fn address(&self, tag: usize) -> Option<usize> {
        self.value(tag).map(|value| {
            if value < self.base {
                value + self.base
            } else {
                value
            }
        })
    }

    /// A symbol's address in its table, its entry and its name.
    fn symbol(&self, index: u32) -> Option<(usize, Symbol, &CStr)> {
        let place = self.address(DT_SYMTAB)? + index as usize * size_of::<Symbol>();
        let symbol: Symbol = self.entry(place, 0);
        let name = ptr::with_exposed_provenance(self.address(DT_STRTAB)? + symbol.name as usize);
        // SAFETY: a symbol's name is a C string in the string table.
        Some((place, symbol, unsafe { CStr::from_ptr(name) }))
    }

    /// Whether the loader has made a place read-only. It does that to whole pages of one segment.
    fn is_sealed(&self, place: usize) -> bool {
        let relro = self
            .segments()
            .iter()
            .filter(|segment| segment.kind == PT_GNU_RELRO);
        relro
            .map(|it| self.bounds(it))
            .any(|it| it.contains(&place) && place | (PAGE - 1) < it.end)
    }

    /// Writes a word, and leaves its page as protected as it was. Where policy forbids, it does nothing.
    fn overwrite(&self, place: usize, value: usize) -> Option<()> {
        let page = place & !(PAGE - 1);
        let holds =
            |segment: &&Segment| segment.kind == PT_LOAD && self.bounds(segment).contains(&place);
        let flags = self.segments().iter().find(holds)?.flags;
        let writable = flags & 2 != 0 && !self.is_sealed(place);
        let access = PROT_READ | if flags & 1 != 0 { PROT_EXEC } else { 0 };
        let protect = |access| match writable {
            true => Ok(0),
            // SAFETY: the page only gains write access, and then loses it again.
            false => unsafe { syscall(Call::Mprotect, [page, PAGE, access]) },
        };
        if place.is_multiple_of(8) && self.entry::<usize>(place, 0) != value {
            protect(access | PROT_WRITE).ok()?;
            // SAFETY: the word is aligned and writable, and other threads only ever read it whole.
            unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(place)) }
                .store(value, Release);
            protect(access).ok()?;
        }
        Some(())
    }
}

//! Changes what a name means to one loaded library, in this process only.
//!
//! Only tables of addresses are written, never code.

use core::{
    ffi::{CStr, c_char, c_int, c_void},
    mem::offset_of,
    ops::Range,
    ptr, slice,
    sync::atomic::{AtomicUsize, Ordering::Release},
};

use crate::{
    elf::{
        DT_GNU_HASH, DT_JMPREL, DT_PLTRELSZ, DT_RELA, DT_RELACOUNT, DT_RELASZ, DT_STRTAB,
        DT_SYMTAB, DT_VERSYM, IMPORT_KINDS, PF_W, PF_X, PT_DYNAMIC, PT_GNU_RELRO, PT_LOAD,
        Relocation, SHN_UNDEF, STT_FUNC, Segment, Symbol, VERSYM_HIDDEN,
    },
    memory::{PAGE, PROT_EXEC, PROT_READ, PROT_WRITE},
    syscall::{Syscall, syscall},
};

/// The start of `struct dl_phdr_info`. It is only ever lent by the loader, which keeps the library
/// and the tables that it points to in place meanwhile.
#[repr(C)]
pub struct Image {
    base: usize,
    name: *const c_char,
    segments: *const Segment,
    segment_count: u16,
}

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

    /// The last part of its path.
    pub fn file_name(&self) -> &[u8] {
        self.name()
            .rsplit(|byte| *byte == b'/')
            .next()
            .unwrap_or_default()
    }

    /// Makes every later lookup of one of this library's functions find `address` instead.
    pub fn redirect_export(&self, name: &CStr, address: usize) -> Option<()> {
        self.each_export(name, |_, location, _| {
            self.overwrite(
                location + offset_of!(Symbol, value),
                address.wrapping_sub(self.base),
            );
        })
    }

    /// Shows `replace` the name and address of each of this library's functions. Every later lookup finds
    /// the address that it gives, if it gives one.
    pub fn redirect_exports(&self, replace: impl Fn(&CStr, usize) -> Option<usize>) -> Option<()> {
        let table = self.dynamic_address(DT_GNU_HASH)?;
        let [buckets, ..]: [u32; 4] = self.entry(table, 0);
        for bucket in 0..buckets {
            self.each_in_bucket(table, bucket, |_, location, symbol, name| {
                if symbol.section != SHN_UNDEF
                    && let Some(address) = replace(name, self.base.wrapping_add(symbol.value))
                {
                    let value = address.wrapping_sub(self.base);
                    self.overwrite(location + offset_of!(Symbol, value), value);
                }
            });
        }
        Some(())
    }

    /// The address of the default version of one of this library's functions.
    pub fn find_export(&self, name: &CStr) -> Option<usize> {
        let versions = self.dynamic_address(DT_VERSYM);
        let mut found = None;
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
        let table = self.dynamic_address(DT_GNU_HASH)?;
        let [buckets, ..]: [u32; 4] = self.entry(table, 0);
        let hash = name.to_bytes().iter().fold(5381u32, |hash, byte| {
            hash.wrapping_mul(33).wrapping_add((*byte).into())
        });
        let bucket = hash.checked_rem(buckets)?;
        self.each_in_bucket(table, bucket, |index, location, symbol, found| {
            if found == name {
                visit(index, location, symbol);
            }
        })
    }

    /// The same, with its name, for each function in one bucket of the hash table.
    fn each_in_bucket(
        &self,
        table: usize,
        bucket: u32,
        mut visit: impl FnMut(u32, usize, Symbol, &CStr),
    ) -> Option<()> {
        let [buckets, first_hashed, filter_words, _]: [u32; 4] = self.entry(table, 0);
        let bucket_list = table + 16 + 8 * filter_words as usize;
        let mut index: u32 = self.entry(bucket_list, bucket as usize);
        loop {
            let link: u32 = self.entry(
                bucket_list + 4 * buckets as usize,
                index.checked_sub(first_hashed)? as usize,
            );
            let (location, symbol, found) = self.symbol(index)?;
            if symbol.info & 0xF == STT_FUNC {
                visit(index, location, symbol, found);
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
        let unnamed = self.dynamic_value(DT_RELACOUNT).unwrap_or(0);
        for (table, size, first) in [(DT_JMPREL, DT_PLTRELSZ, 0), (DT_RELA, DT_RELASZ, unnamed)] {
            let Some((table, size)) = self.dynamic_address(table).zip(self.dynamic_value(size))
            else {
                continue;
            };
            for index in first..size / size_of::<Relocation>() {
                let relocation: Relocation = self.entry(table, index);
                if IMPORT_KINDS.contains(&relocation.kind)
                    && let Some((_, _, name)) = self.symbol(relocation.symbol)
                    && let Some((_, address)) = functions.iter().find(|(wanted, _)| *wanted == name)
                {
                    self.overwrite(self.base + relocation.offset, *address);
                }
            }
        }
    }

    /// Replaces addresses that this library has looked up and kept in its own variables. `replace`
    /// is shown every word of them that lies `within`. The library may have protected some of its
    /// pages itself, so only those that the loader has made read-only, or that `is_writable`, are read.
    pub fn redirect_kept(
        &self,
        within: &Range<usize>,
        is_writable: impl Fn(usize) -> bool,
        replace: impl Fn(usize) -> Option<usize>,
    ) {
        let with_variables = self
            .segments_of(PT_LOAD)
            .filter(|segment| segment.flags & PF_W != 0);
        for segment in with_variables {
            let Range { start, end } = self.bounds(segment);
            let pages = (start & !(PAGE - 1)..end)
                .step_by(PAGE)
                .map(|page| page.max(start));
            for first in pages.filter(|first| self.is_relro(*first) || is_writable(*first)) {
                let last = ((first | (PAGE - 1)) + 1).min(end & !7);
                for location in (first.next_multiple_of(8)..last).step_by(8) {
                    // SAFETY: the word is aligned and readable. Any bits are a number.
                    let word =
                        unsafe { ptr::with_exposed_provenance::<usize>(location).read_volatile() };
                    if within.contains(&word)
                        && let Some(address) = replace(word)
                    {
                        self.overwrite(location, address);
                    }
                }
            }
        }
    }

    /// The addresses that it is loaded at.
    pub fn extent(&self) -> Range<usize> {
        self.segments_of(PT_LOAD)
            .map(|segment| self.bounds(segment))
            .reduce(|all, next| all.start.min(next.start)..all.end.max(next.end))
            .unwrap_or_default()
    }

    fn bounds(&self, segment: &Segment) -> Range<usize> {
        self.base + segment.start..self.base + segment.start + segment.size
    }

    fn segments_of(&self, kind: u32) -> impl Iterator<Item = &Segment> {
        // SAFETY: the loader gives the library's program headers and their number.
        let segments = unsafe { slice::from_raw_parts(self.segments, self.segment_count.into()) };
        segments.iter().filter(move |segment| segment.kind == kind)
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

    /// The value of a tag in the dynamic section.
    fn dynamic_value(&self, tag: usize) -> Option<usize> {
        let dynamic = self.segments_of(PT_DYNAMIC).next()?;
        let entries = (0..dynamic.size / 16)
            .map(|index| self.entry::<[usize; 2]>(self.base + dynamic.start, index));
        entries
            .take_while(|[found, _]| *found != 0)
            .find_map(|[found, value]| (found == tag).then_some(value))
    }

    /// The address that a tag gives. glibc adds the base to these in place, and other loaders do not.
    fn dynamic_address(&self, tag: usize) -> Option<usize> {
        self.dynamic_value(tag).map(|value| {
            if value < self.base {
                value + self.base
            } else {
                value
            }
        })
    }

    /// A symbol's address in its table, its entry and its name.
    fn symbol(&self, index: u32) -> Option<(usize, Symbol, &CStr)> {
        let location = self.dynamic_address(DT_SYMTAB)? + index as usize * size_of::<Symbol>();
        let symbol: Symbol = self.entry(location, 0);
        let name =
            ptr::with_exposed_provenance(self.dynamic_address(DT_STRTAB)? + symbol.name as usize);
        // SAFETY: a symbol's name is a C string in the string table.
        Some((location, symbol, unsafe { CStr::from_ptr(name) }))
    }

    /// Whether the loader has made an address read-only after relocation. It does that to whole pages of one segment.
    fn is_relro(&self, location: usize) -> bool {
        let page_end = location | (PAGE - 1);
        self.segments_of(PT_GNU_RELRO)
            .map(|segment| self.bounds(segment))
            .any(|relro| relro.contains(&location) && page_end < relro.end)
    }

    /// Writes a word, and leaves its page as protected as it was. Where policy forbids, it does nothing.
    fn overwrite(&self, location: usize, value: usize) -> Option<()> {
        let page = location & !(PAGE - 1);
        let flags = self
            .segments_of(PT_LOAD)
            .find(|segment| self.bounds(segment).contains(&location))?
            .flags;
        let is_writable = flags & PF_W != 0 && !self.is_relro(location);
        let access = if flags & PF_X != 0 {
            PROT_READ | PROT_EXEC
        } else {
            PROT_READ
        };
        let protect = |access| {
            if is_writable {
                return Ok(0);
            }
            // SAFETY: the page only gains write access, and then loses it again.
            unsafe { syscall(Syscall::Mprotect, [page, PAGE, access]) }
        };
        if location.is_multiple_of(8) && self.entry::<usize>(location, 0) != value {
            protect(access | PROT_WRITE).ok()?;
            // SAFETY: the word is aligned and writable, and other threads only ever read it whole.
            unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(location)) }
                .store(value, Release);
            protect(access).ok()?;
        }
        Some(())
    }
}

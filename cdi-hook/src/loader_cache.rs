//! Changes `/etc/ld.so.cache`, glibc's table of where each library is.
//!
//! `ldconfig` would read every library of the image again, which takes far longer, and would forget
//! the folders that the image's builder named on its command line.

use std::cmp::Ordering;

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
/// The offsets of the header's fields.
const ENTRY_COUNT: usize = 20;
const STRINGS_SIZE: usize = 24;
const EXTENSION_OFFSET: usize = 32;
/// Before glibc 2.32, a table in an older format comes first. No loader needs it.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER_SIZE: usize = 16;
const OLD_ENTRY_SIZE: usize = 12;
/// An entry's flags, for a library of glibc on x86-64.
const X86_64: u32 = 0x303;
const EXTENSION_MAGIC: u32 = 0xEAA4_2174;
const EXTENSION_HEADER_SIZE: usize = 8;
const SECTION_HEADER_SIZE: usize = 16;
/// The extension's section with the names of the `glibc-hwcaps` folders, such as `x86-64-v3`.
const HWCAPS_TAG: u32 = 1;
/// Entries can share their text, so without these a small file could describe a huge table.
const MAX_ENTRIES: usize = 50_000;
const MAX_TEXT: usize = 1024;

#[derive(Debug, Default, PartialEq)]
pub struct LoaderCache<'a> {
    entries: Vec<Entry<'a>>,
    /// Entries refer to these by their positions.
    hwcaps_folders: Vec<&'a [u8]>,
}

#[derive(Debug, PartialEq)]
struct Entry<'a> {
    flags: u32,
    name: &'a [u8],
    path: &'a [u8],
    /// The kernel and the processor that it needs.
    requirements: [u8; 12],
}

impl<'a> LoaderCache<'a> {
    /// `None` if the file is damaged. The loader ignores such a one.
    pub fn parse(file: &'a [u8]) -> Option<Self> {
        let mut start = 0;
        if file.starts_with(OLD_MAGIC) {
            let old_entries = size(file, OLD_HEADER_SIZE - 4)? * OLD_ENTRY_SIZE;
            start = (OLD_HEADER_SIZE + old_entries).next_multiple_of(8);
        }
        let table = file.get(start..).filter(|table| table.starts_with(MAGIC))?;
        let count = size(table, ENTRY_COUNT).filter(|count| *count <= MAX_ENTRIES)?;
        let entries = table.get(HEADER_SIZE..)?.get(..count * ENTRY_SIZE)?;
        let parse_entry = |entry: &[u8]| {
            Some(Entry {
                flags: word(entry, 0)?,
                name: text(table, size(entry, 4)?)?,
                path: text(table, size(entry, 8)?)?,
                requirements: *entry.last_chunk()?,
            })
        };
        let entries = entries.chunks(ENTRY_SIZE).map(parse_entry);
        Some(Self {
            entries: entries.collect::<Option<_>>()?,
            hwcaps_folders: hwcaps_folders(file, table).unwrap_or_default(),
        })
    }

    /// The path that the loader would take for a library's name.
    pub fn find(&self, name: &str) -> Option<&'a str> {
        let is_wanted = |entry: &&Entry| entry.flags == X86_64 && entry.name == name.as_bytes();
        str::from_utf8(self.entries.iter().find(is_wanted)?.path).ok()
    }

    /// Has the loader take this file for the name that it ends in.
    pub fn set(&mut self, path: &'a str) {
        let name = path.rsplit('/').next().unwrap_or(path).as_bytes();
        self.entries
            .retain(|entry| entry.flags != X86_64 || entry.name != name);
        // The loader does a binary search, and the greatest name comes first.
        let position = self
            .entries
            .partition_point(|entry| compare_names(entry.name, name).is_gt());
        let entry = Entry {
            flags: X86_64,
            name,
            path: path.as_bytes(),
            requirements: [0; 12],
        };
        self.entries.insert(position, entry);
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let strings_start = HEADER_SIZE + self.entries.len() * ENTRY_SIZE;
        let mut file = vec![0; strings_start];
        file[..MAGIC.len()].copy_from_slice(MAGIC);
        set_size(&mut file, ENTRY_COUNT, self.entries.len());
        for (number, entry) in self.entries.iter().enumerate() {
            let at = HEADER_SIZE + number * ENTRY_SIZE;
            let name = append_text(&mut file, entry.name);
            let path = append_text(&mut file, entry.path);
            file[at..at + 4].copy_from_slice(&entry.flags.to_le_bytes());
            set_size(&mut file, at + 4, name);
            set_size(&mut file, at + 8, path);
            file[at + 12..at + ENTRY_SIZE].copy_from_slice(&entry.requirements);
        }
        let folders = self.hwcaps_folders.iter();
        let folders: Vec<_> = folders.map(|name| append_text(&mut file, name)).collect();
        let strings_size = file.len() - strings_start;
        set_size(&mut file, STRINGS_SIZE, strings_size);
        if !folders.is_empty() {
            append_extension(&mut file, &folders);
        }
        file
    }
}

/// The extension is found from the start of the file, and its text from the start of the table.
fn hwcaps_folders<'a>(file: &[u8], table: &'a [u8]) -> Option<Vec<&'a [u8]>> {
    let extension = file.get(size(table, EXTENSION_OFFSET)?..)?;
    if word(extension, 0)? != EXTENSION_MAGIC {
        return None;
    }
    let sections = extension.get(EXTENSION_HEADER_SIZE..)?;
    let mut sections = sections
        .chunks(SECTION_HEADER_SIZE)
        .take(size(extension, 4)?);
    let section = sections.find(|section| word(section, 0) == Some(HWCAPS_TAG))?;
    let offsets = file.get(size(section, 8)?..)?.get(..size(section, 12)?)?;
    let folders = offsets.chunks(4).take(MAX_ENTRIES);
    folders
        .map(|offset| text(table, size(offset, 0)?))
        .collect()
}

/// `folders` are the offsets of the names of the `glibc-hwcaps` folders.
fn append_extension(file: &mut Vec<u8>, folders: &[usize]) {
    let start = file.len().next_multiple_of(4);
    let section = start + EXTENSION_HEADER_SIZE;
    let contents = section + SECTION_HEADER_SIZE;
    file.resize(contents + 4 * folders.len(), 0);
    set_size(file, EXTENSION_OFFSET, start);
    set_size(file, start, EXTENSION_MAGIC as usize);
    set_size(file, start + 4, 1);
    set_size(file, section, HWCAPS_TAG as usize);
    set_size(file, section + 8, contents);
    set_size(file, section + 12, 4 * folders.len());
    for (number, offset) in folders.iter().enumerate() {
        set_size(file, contents + 4 * number, *offset);
    }
}

/// The loader's order. A run of digits counts as a number, and is greater than any other character.
fn compare_names(left: &[u8], right: &[u8]) -> Ordering {
    fn parts(name: &[u8]) -> impl Iterator<Item = (bool, i64)> {
        let runs = name.chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
        runs.map(|run| match run {
            [other] if !other.is_ascii_digit() => (false, other.cast_signed().into()),
            digits => {
                let append = |number: i64, digit: &u8| {
                    let tens = number.saturating_mul(10);
                    tens.saturating_add((digit - b'0').into())
                };
                (true, digits.iter().fold(0, append))
            }
        })
    }
    parts(left).cmp(parts(right))
}

fn word(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn size(bytes: &[u8], offset: usize) -> Option<usize> {
    word(bytes, offset)?.try_into().ok()
}

fn text(table: &[u8], offset: usize) -> Option<&[u8]> {
    let rest = table.get(offset..)?;
    let length = rest.iter().take(MAX_TEXT).position(|byte| *byte == 0)?;
    rest.get(..length)
}

/// The limits above keep every size within 32 bits.
fn set_size(file: &mut [u8], offset: usize, size: usize) {
    file[offset..offset + 4].copy_from_slice(&size.to_le_bytes()[..4]);
}

/// Returns its offset.
fn append_text(file: &mut Vec<u8>, text: &[u8]) -> usize {
    let offset = file.len();
    file.extend_from_slice(text);
    file.push(0);
    offset
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path, process::Command};

    use super::*;

    /// What glibc's own program prints, a line for each entry.
    fn listing(cache: &Path) -> Vec<String> {
        let mut ldconfig = Command::new("/sbin/ldconfig");
        let output = ldconfig.arg("-pC").arg(cache).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let text = String::from_utf8(output.stdout).unwrap();
        let entries = text.lines().filter(|line| line.contains(" => "));
        entries.map(|line| line.trim().to_owned()).collect()
    }

    /// This machine's libraries, and one for a particular level of processor.
    fn written_by_ldconfig(folder: &Path, format: &str) -> Vec<u8> {
        let level = folder.join("glibc-hwcaps/x86-64-v2");
        fs::create_dir_all(&level).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-xc", "/dev/null", "-o"]);
        assert!(
            cc.arg(level.join("libfast.so.1"))
                .status()
                .unwrap()
                .success()
        );
        let mut ldconfig = Command::new("/sbin/ldconfig");
        ldconfig.args(["-iX", "-c", format, "-C"]);
        ldconfig.arg(folder.join("before"));
        // Only the new format can name a level.
        ldconfig.args((format == "new").then_some(folder));
        assert!(ldconfig.status().unwrap().success());
        fs::read(folder.join("before")).unwrap()
    }

    #[test]
    fn ldconfig_lists_all_that_it_did_before_and_the_new_library() {
        for format in ["new", "compat"] {
            let folder = tempfile::tempdir().unwrap();
            let file = written_by_ldconfig(folder.path(), format);
            let mut cache = LoaderCache::parse(&file).unwrap();
            cache.set("/driver/libm.so.6");
            cache.set("/driver/libonly-here.so.1");
            fs::write(folder.path().join("after"), cache.to_bytes()).unwrap();

            let mut before = listing(&folder.path().join("before"));
            let after = listing(&folder.path().join("after"));
            let (added, kept): (Vec<_>, _) = after
                .into_iter()
                .partition(|line| line.contains("/driver/"));
            before.retain(|line| !line.starts_with("libm.so.6 (libc6,x86-64"));
            assert!(kept == before, "{format}: an entry has changed");
            assert!(format == "compat" || kept.iter().any(|line| line.contains("\"x86-64-v2\"")));
            let expected = [
                "libonly-here.so.1 (libc6,x86-64) => /driver/libonly-here.so.1",
                "libm.so.6 (libc6,x86-64) => /driver/libm.so.6",
            ];
            assert_eq!(added, expected);
        }
    }

    #[test]
    fn names_are_ordered_as_ldconfig_orders_them() {
        let folder = tempfile::tempdir().unwrap();
        let file = written_by_ldconfig(folder.path(), "new");
        let entries = LoaderCache::parse(&file).unwrap().entries;
        assert!(entries.len() > 20);
        assert!(entries.is_sorted_by(|a, b| compare_names(a.name, b.name).is_ge()));
        assert!(compare_names(b"liba.so.10", b"liba.so.9").is_gt());
    }

    #[test]
    fn a_damaged_file_never_causes_a_panic() {
        let mut cache = LoaderCache::default();
        cache.set("/usr/lib/libcuda.so.1");
        cache.hwcaps_folders.push(b"x86-64-v3");
        let file = cache.to_bytes();
        assert_eq!(LoaderCache::parse(&file), Some(cache));
        for at in 0..file.len() {
            let mut changed = file.clone();
            changed[at] ^= 0xFF;
            for damaged in [&changed, &file[..at]] {
                let mut cache = LoaderCache::parse(damaged).unwrap_or_default();
                cache.set("/a/libb.so");
                let written = cache.to_bytes();
                let found = LoaderCache::parse(&written).unwrap().find("libb.so");
                assert_eq!(found, Some("/a/libb.so"));
            }
        }
    }
}

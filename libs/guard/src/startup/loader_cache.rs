//! Reads `/etc/ld.so.cache`, as any `ldconfig` of glibc writes it.

const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
const HEADER_SIZE: usize = 48;
const ENTRY_SIZE: usize = 24;
/// Before glibc 2.32, a table in an older format comes first.
const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const OLD_HEADER_SIZE: usize = 16;
const OLD_ENTRY_SIZE: usize = 12;
/// An entry's flags, for a library of glibc on x86-64.
const X86_64: usize = 0x303;

/// The path that the loader would take for a library's name.
pub fn find<'a>(cache: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    let mut table = cache;
    if cache.starts_with(OLD_MAGIC) {
        let end = OLD_HEADER_SIZE + word(cache, OLD_HEADER_SIZE - 4)? * OLD_ENTRY_SIZE;
        table = cache.get((end + 7) & !7..)?;
    }
    let count = word(table.strip_prefix(MAGIC)?, 0)?;
    let text = |offset: usize| table.get(offset..)?.split(|byte| *byte == 0).next();
    let entries = table.get(HEADER_SIZE..)?.as_chunks::<ENTRY_SIZE>().0;
    entries.iter().take(count).find_map(|entry| {
        let matches = word(entry, 0)? == X86_64 && text(word(entry, 4)?)? == name;
        if matches { text(word(entry, 8)?) } else { None }
    })
}

fn word(bytes: &[u8], offset: usize) -> Option<usize> {
    u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?)
        .try_into()
        .ok()
}

#[cfg(test)]
mod tests {
    use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, path::Path, process::Command};

    use super::*;

    #[test]
    fn what_ldconfig_writes_is_read_in_both_formats_and_when_cut_short() {
        for format in ["new", "compat"] {
            let file = std::env::temp_dir().join(format!("cache-{format}-{}", std::process::id()));
            let mut ldconfig = Command::new("/sbin/ldconfig");
            assert!(
                ldconfig
                    .args(["-iX", "-c", format, "-C"])
                    .arg(&file)
                    .status()
                    .unwrap()
                    .success()
            );
            let cache = fs::read(&file).unwrap();
            fs::remove_file(file).unwrap();

            let path = Path::new(OsStr::from_bytes(find(&cache, b"libc.so.6").unwrap()));
            assert!(path.is_absolute() && path.ends_with("libc.so.6") && path.exists());
            assert_eq!(find(&cache, b"libc.so."), None);
            for length in 0..200 {
                assert_eq!(find(&cache[..length], b"libc.so.6"), None);
            }
        }
    }
}

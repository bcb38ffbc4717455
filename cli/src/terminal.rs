//! Writing for people.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use tranche_core::Bytes;

/// Text from a cluster or a process, with nothing left in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    let reorders = |c| matches!(c, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| {
            if c.is_control() || reorders(c) {
                ' '
            } else {
                c
            }
        })
        .collect()
}

/// An amount to three figures or so.
pub fn short(bytes: u64) -> String {
    let (mib, tenths) = (
        bytes.div_ceil(1 << 20),
        (Bytes(bytes).whole_mib() * 10 + 512) / 1024,
    );
    match mib {
        0 => "0".into(),
        1..1024 => format!("{mib}Mi"),
        _ if tenths % 10 == 0 || tenths >= 1000 => format!("{}Gi", (tenths + 5) / 10),
        _ => format!("{}.{}Gi", tenths / 10, tenths % 10),
    }
}

/// A few names, and a count of the rest.
pub fn some_of(names: &[String]) -> String {
    match names.len() {
        ..=3 => names.join(", "),
        count => format!("{} and {} more", names[..2].join(", "), count - 2),
    }
}

/// Writes to standard output, which may be a pipe that its reader has closed.
pub fn show(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}

/// Says what went wrong, if anything did.
pub fn finish(result: anyhow::Result<ExitCode>) -> ExitCode {
    let is_unread = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match result {
        Ok(status) => status,
        Err(error) if error.downcast_ref().is_some_and(is_unread) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tranche: {}", plain(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_short() {
        let mib = [0, 1, 1023, 1024, 1100, 6143, 143_155];
        assert_eq!(
            mib.map(|it| short(it << 20)),
            ["0", "1Mi", "1023Mi", "1Gi", "1.1Gi", "6Gi", "140Gi"]
        );
    }
}

//! Formatting and printing for people.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use tranche_core::Bytes;

/// Replaces every character that a terminal would obey with a space. Text from a cluster or from
/// another process must pass through this before it is printed.
pub fn sanitize(text: &str) -> String {
    let is_bidi_control =
        |character| matches!(character, '\u{202A}'..='\u{202E}' | '\u{2066}'..='\u{2069}');
    text.replace(
        |character: char| character.is_control() || is_bidi_control(character),
        " ",
    )
}

/// Rounds a number of bytes to about three digits, such as `5.1Gi`.
pub fn format_bytes(bytes: u64) -> String {
    let mib = bytes.div_ceil(1 << 20);
    let tenths_of_gib = (Bytes(bytes).whole_mib() * 10 + 512) / 1024;
    match mib {
        0 => "0".into(),
        1..1024 => format!("{mib}Mi"),
        _ if tenths_of_gib.is_multiple_of(10) || tenths_of_gib >= 1000 => {
            format!("{}Gi", (tenths_of_gib + 5) / 10)
        }
        _ => format!("{}.{}Gi", tenths_of_gib / 10, tenths_of_gib % 10),
    }
}

/// Lists up to three names. Of a longer list, it gives two and counts the rest.
pub fn format_names(names: &[String]) -> String {
    match names.len() {
        ..=3 => names.join(", "),
        count => format!("{} and {} more", names[..2].join(", "), count - 2),
    }
}

/// Puts a noun before the names of its objects: `pod a`, or `pods a and b`.
pub fn noun_and_names(noun: &str, names: &[impl AsRef<str>]) -> String {
    let names: Vec<&str> = names.iter().map(AsRef::as_ref).collect();
    let plural = if names.len() == 1 { "" } else { "s" };
    format!("{noun}{plural} {}", names.join(" and "))
}

/// Writes to standard output. Unlike `print!`, it does not panic when the reader has closed the pipe.
pub fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    stdout.write_all(text.as_bytes())?;
    stdout.flush()
}

/// Writes a line to standard error. Unlike `eprintln!`, it does not panic if nobody reads that, and
/// the lines of several processes do not mix.
pub fn say(message: &str) {
    let _ = io::stderr().write_all(format!("tranche: {}\n", sanitize(message)).as_bytes());
}

/// Prints a command's error, if it has one, and returns its exit status. A closed pipe is no error.
pub fn exit_status(result: anyhow::Result<ExitCode>) -> ExitCode {
    let is_closed_pipe = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    match result {
        Ok(status) => status,
        Err(error) if error.downcast_ref().is_some_and(is_closed_pipe) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tranche: {}", sanitize(&format!("{error:#}")));
            ExitCode::FAILURE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_rounded_to_about_three_digits() {
        let sizes = [0, 1, 1023, 1024, 1100, 6143, 143_155];
        assert_eq!(
            sizes.map(|mib| format_bytes(mib << 20)),
            ["0", "1Mi", "1023Mi", "1Gi", "1.1Gi", "6Gi", "140Gi"]
        );
    }
}

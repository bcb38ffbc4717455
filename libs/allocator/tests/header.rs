//! `include/tranche.h` holds what `src/ffi/` says. With `WRITE_HEADER=1`, this test writes it again.

use std::{env, fs, path::Path};

fn generate(crate_folder: &Path) -> String {
    let config = cbindgen::Config::from_file(crate_folder.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new()
        .with_config(config)
        .with_src(crate_folder.join("src/ffi/types.rs"))
        .with_src(crate_folder.join("src/ffi/functions.rs"))
        .generate()
        .unwrap();
    let mut text = Vec::new();
    bindings.write(&mut text);
    to_c89(&String::from_utf8(text).unwrap())
        .replace("@major@", env!("CARGO_PKG_VERSION_MAJOR"))
        .replace("@minor@", env!("CARGO_PKG_VERSION_MINOR"))
        .replace("@patch@", env!("CARGO_PKG_VERSION_PATCH"))
}

/// Programs may be compiled as C89 or C++98. Neither allows a comma at the end of an enum, and C89
/// has no `//` comments. cbindgen's own block comments would take three lines each.
fn to_c89(header: &str) -> String {
    let header = header.replace(",\n};", "\n};");
    let is_comment = |line: &str| line.trim_start().starts_with("//");
    let mut converted = String::new();
    let mut is_in_comment = false;
    let mut lines = header.lines().peekable();
    while let Some(line) = lines.next() {
        if let Some((before, comment)) = line.split_once("//") {
            let opening = if is_in_comment { " *" } else { "/*" };
            is_in_comment = is_comment(line) && lines.peek().is_some_and(|next| is_comment(next));
            let closing = if is_in_comment { "" } else { " */" };
            converted += &format!("{before}{opening}{comment}{closing}\n");
        } else {
            converted += &format!("{line}\n");
        }
    }
    converted
}

#[test]
fn the_header_matches_the_functions() {
    let crate_folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let path = crate_folder.join("include/tranche.h");
    let text = generate(crate_folder);
    if env::var_os("WRITE_HEADER").is_some() {
        fs::write(&path, &text).unwrap();
    }
    assert!(
        fs::read_to_string(&path).unwrap() == text,
        "{} is stale: run `WRITE_HEADER=1 cargo test --package tranche-allocator --test header`",
        path.display()
    );
}

//! Builds the guard, which the binary carries inside it.
//!
//! It takes a Cargo of its own, because `panic = "abort"` cannot be set for one package.

use std::{env, path::PathBuf, process::Command};

fn main() {
    for input in ["../guard", "../ledger", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={input}");
    }
    let target = PathBuf::from(env::var_os("OUT_DIR").expect("OUT_DIR")).join("guard");
    let mut cargo = Command::new(env::var_os("CARGO").expect("CARGO"));
    cargo.args([
        "rustc",
        "--offline",
        "--package",
        "tranche-guard",
        "--profile",
        "hook",
        "--target-dir",
    ]);
    cargo.arg(&target).args(["--crate-type", "cdylib", "--", "-C", "link-arg=-nostdlib"]);
    // Flags, linters and targets that are meant for this crate would spoil that one.
    for variable in
        ["CARGO_ENCODED_RUSTFLAGS", "RUSTFLAGS", "RUSTC_WORKSPACE_WRAPPER", "CARGO_BUILD_TARGET"]
    {
        cargo.env_remove(variable);
    }
    assert!(cargo.status().expect("cargo").success(), "the guard did not build");
    println!(
        "cargo::rustc-env=TRANCHE_GUARD={}",
        target.join("hook/libtranche_guard.so").display()
    );
}

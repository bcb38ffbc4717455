//! Builds the libraries, which the binary carries inside it along with the Python package.
//!
//! Each takes a Cargo of its own, because a profile cannot be set for one package.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Where `scripts/setup` puts an old C library. Linked against that, the allocator and the binary
/// load on old systems.
const SYSROOT: &str = "../.cache/glibc-2.17/x86_64-conda-linux-gnu/sysroot";

fn main() {
    let root = fs::canonicalize("..").expect("the workspace");
    for input in ["libs", "common/core", "Cargo.toml"] {
        // In full, since the list of files has full paths, and a target folder can outlive a checkout.
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    println!("cargo::rerun-if-changed={SYSROOT}/usr/lib64/libc.so");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("OUT_DIR"));
    // The libraries are the same under every profile and under Clippy, so `make` names one folder
    // for all of them.
    let target = env::var_os("TRANCHE_LIBRARIES_TARGET_DIR").map_or(out.clone(), PathBuf::from);

    // Threads and hooks keep pointing into the allocator, so it must never be unloaded.
    let mut linking = vec!["-Wl,-soname,libtranche.so,-z,nodelete,-Bsymbolic".to_owned()];
    if let Ok(root) = fs::canonicalize(SYSROOT) {
        let root = root.display();
        let old = [
            format!("--sysroot={root}"),
            format!("-B{root}/usr/lib64"),
            format!("-L{root}/usr/lib64"),
        ];
        old.iter()
            .for_each(|flag| println!("cargo::rustc-link-arg-bins={flag}"));
        // This machine's libgcc_s wants its own C library, and is not the one that will be loaded.
        println!("cargo::rustc-link-arg-bins=-Wl,--allow-shlib-undefined");
        linking.extend(old);
    }
    let guard = |features: &str, name: &str| {
        let built = build(&target, "guard", "hook", features, &["-nostdlib".into()]);
        fs::copy(built, out.join(name)).expect("a copy of the guard");
        out.join(name)
    };
    guard("exec", "guard_for_run.so");
    let mut files = vec![
        ("libtranche_guard.so".to_owned(), guard("", "guard.so")),
        (
            "libtranche.so".into(),
            build(&target, "allocator", "allocator", "", &linking),
        ),
        (
            "include/tranche.h".into(),
            "../libs/allocator/include/tranche.h".into(),
        ),
    ];
    files.push((
        "python/sitecustomize.py".into(),
        "../libs/python/sitecustomize.py".into(),
    ));
    add_python("python/tranche", &mut files);

    let entry = |(name, path): &(String, PathBuf)| {
        format!(
            "({name:?}, include_bytes!({:?})),\n",
            path.canonicalize().expect("a file")
        )
    };
    let list = format!("&[\n{}]", files.iter().map(entry).collect::<String>());
    fs::write(out.join("libraries.rs"), list).expect("a list of files");
}

fn build(target: &Path, name: &str, profile: &str, features: &str, linking: &[String]) -> PathBuf {
    let mut cargo = Command::new(env::var_os("CARGO").expect("CARGO"));
    cargo.args([
        "rustc",
        "--locked",
        "--package",
        &format!("tranche-{name}"),
        "--profile",
        profile,
        "--features",
        features,
    ]);
    cargo
        .arg("--target-dir")
        .arg(target)
        .args(["--crate-type", "cdylib", "--"]);
    cargo.args(linking.iter().map(|flag| format!("-Clink-arg={flag}")));
    // Flags, linters and targets that are meant for this crate would spoil that one.
    for variable in [
        "CARGO_ENCODED_RUSTFLAGS",
        "RUSTFLAGS",
        "RUSTC_WORKSPACE_WRAPPER",
        "CARGO_BUILD_TARGET",
    ] {
        cargo.env_remove(variable);
    }
    assert!(
        cargo.status().expect("cargo").success(),
        "the {name} did not build"
    );
    target.join(profile).join(format!("libtranche_{name}.so"))
}

fn add_python(folder: &str, files: &mut Vec<(String, PathBuf)>) {
    let entries = fs::read_dir(Path::new("../libs").join(folder)).expect("the Python package");
    let mut paths: Vec<_> = entries.map(|entry| entry.expect("a file").path()).collect();
    paths.sort();
    for path in paths {
        let name = format!("{folder}/{}", path.file_name().expect("a name").display());
        if path.is_dir() {
            add_python(&name, files);
        } else if name.ends_with(".py") || name.ends_with(".typed") {
            files.push((name, path));
        }
    }
}

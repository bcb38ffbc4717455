//! Builds the libraries that the binary carries inside it, and lists them with the Python package.
//!
//! Each library takes a nested Cargo build, because `panic` and `lto` cannot be set for one package.
//! The libraries are the same under every profile and under Clippy. `make` and the scripts therefore
//! name one target folder for all of them in `TRANCHE_LIBRARIES_TARGET_DIR`, where Cargo finds them
//! already built. Without it, as under `cargo install`, they are built in `OUT_DIR`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// Where `scripts/setup` puts an old C library. Linked against that, the allocator and the binary
/// load on old systems.
const SYSROOT: &str = ".cache/glibc-2.17/x86_64-conda-linux-gnu/sysroot";

/// Threads and hooks keep pointing into the allocator, so `nodelete` keeps it from being unloaded.
const ALLOCATOR_LINK_ARG: &str = "-Wl,-soname,libtranche.so,-z,nodelete,-Bsymbolic";

/// These are meant for this crate, and would break a library's build.
const VARIABLES_NOT_INHERITED: [&str; 4] = [
    "CARGO_ENCODED_RUSTFLAGS",
    "RUSTFLAGS",
    "RUSTC_WORKSPACE_WRAPPER",
    "CARGO_BUILD_TARGET",
];

struct Library {
    package: &'static str,
    profile: &'static str,
    features: &'static str,
    link_args: Vec<String>,
}

fn main() {
    // Paths are absolute, because a target folder can outlive the checkout that it was built from.
    let root = fs::canonicalize("..").expect("the workspace");
    let sysroot = root.join(SYSROOT);
    for input in ["libs", "common/core", "Cargo.toml"] {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    println!("cargo::rerun-if-changed=../{SYSROOT}/usr/lib64/libc.so");
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").expect("OUT_DIR"));
    let target_dir =
        env::var_os("TRANCHE_LIBRARIES_TARGET_DIR").map_or(out_dir.clone(), PathBuf::from);

    let mut allocator = Library {
        package: "tranche-allocator",
        profile: "allocator",
        features: "",
        link_args: vec![ALLOCATOR_LINK_ARG.into()],
    };
    if let Ok(sysroot) = fs::canonicalize(sysroot) {
        let sysroot = sysroot.display();
        for link_arg in [
            format!("--sysroot={sysroot}"),
            format!("-B{sysroot}/usr/lib64"),
            format!("-L{sysroot}/usr/lib64"),
        ] {
            println!("cargo::rustc-link-arg-bins={link_arg}");
            allocator.link_args.push(link_arg);
        }
        // This machine's libgcc_s needs its own C library, and is not the one that will be loaded.
        println!("cargo::rustc-link-arg-bins=-Wl,--allow-shlib-undefined");
    }
    let guard = |features| Library {
        package: "tranche-guard",
        profile: "hook",
        features,
        link_args: vec!["-nostdlib".into()],
    };

    // Both builds of the guard have one file name in the target folder, so each library is copied out.
    let build = |library: Library, name: &str| {
        let copy = out_dir.join(name);
        fs::copy(library.build(&target_dir), &copy).expect("a copy of the library");
        (name.to_owned(), copy)
    };
    build(guard("exec"), "guard_for_run.so");
    let libs = root.join("libs");
    let mut files = vec![
        build(guard(""), "libtranche_guard.so"),
        build(allocator, "libtranche.so"),
        (
            "include/tranche.h".into(),
            libs.join("allocator/include/tranche.h"),
        ),
        (
            "pkgconfig/tranche.pc".into(),
            write_pkg_config(&libs, &out_dir),
        ),
        (
            "python/sitecustomize.py".into(),
            libs.join("python/sitecustomize.py"),
        ),
    ];
    add_python_files(&libs, "python/tranche", &mut files);

    let entries: String = files
        .iter()
        .map(|(name, path)| format!("({name:?}, include_bytes!({path:?})),\n"))
        .collect();
    fs::write(out_dir.join("libraries.rs"), format!("&[\n{entries}]")).expect("the list of files");
}

impl Library {
    /// Returns the path of the shared object.
    fn build(&self, target_dir: &Path) -> PathBuf {
        let mut cargo = Command::new(env::var_os("CARGO").expect("CARGO"));
        cargo
            .args(["rustc", "--locked", "--crate-type", "cdylib"])
            .args(["--package", self.package])
            .args(["--profile", self.profile])
            .args(["--features", self.features])
            .arg("--target-dir")
            .arg(target_dir)
            .arg("--");
        for link_arg in &self.link_args {
            cargo.arg(format!("-Clink-arg={link_arg}"));
        }
        for variable in VARIABLES_NOT_INHERITED {
            cargo.env_remove(variable);
        }
        let status = cargo.status().expect("cargo");
        assert!(status.success(), "{} did not build", self.package);
        let file_name = format!("lib{}.so", self.package.replace('-', "_"));
        target_dir.join(self.profile).join(file_name)
    }
}

/// Returns the path of the allocator's pkg-config file.
fn write_pkg_config(libs: &Path, out_dir: &Path) -> PathBuf {
    let template = fs::read_to_string(libs.join("allocator/tranche.pc.in")).expect("the template");
    let path = out_dir.join("tranche.pc");
    let text = template.replace("@version@", env!("CARGO_PKG_VERSION"));
    fs::write(&path, text).expect("the pkg-config file");
    path
}

/// Adds each file of a Python package under `libs`, with the name that it has when it is unpacked.
fn add_python_files(libs: &Path, folder: &str, files: &mut Vec<(String, PathBuf)>) {
    let entries = fs::read_dir(libs.join(folder)).expect("the Python package");
    let mut paths: Vec<_> = entries.map(|entry| entry.expect("a file").path()).collect();
    paths.sort();
    for path in paths {
        let name = format!("{folder}/{}", path.file_name().expect("a name").display());
        if path.is_dir() {
            add_python_files(libs, &name, files);
        } else if name.ends_with(".py") || name.ends_with(".typed") {
            files.push((name, path));
        }
    }
}

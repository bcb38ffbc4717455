//! Keeps the library loaded after `dlclose`, because its signal handler stays installed.

fn main() {
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}

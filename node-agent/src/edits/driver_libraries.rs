//! Which of the driver's libraries a container mounts, and where.

use crate::host::installation::{DriverLibrary, PLAIN_NAMES};

/// Between them, these are on the default library path of every glibc distribution. Nothing then
/// depends on the environment, and the image's `LD_LIBRARY_PATH` stays its own.
pub const LIBRARY_FOLDERS: [&str; 2] = ["/usr/lib", "/usr/lib64"];

/// Each library under its shortest versioned name, which is the one that the loader asks for. Every
/// mount slows the start of later pods.
pub fn names_in_use(all: &[DriverLibrary]) -> impl Iterator<Item = &DriverLibrary> {
    all.iter().filter(|library| {
        let soname = all
            .iter()
            .filter(|alias| alias.file == library.file && stem(alias) == stem(library))
            .map(|alias| &alias.name)
            .min_by_key(|name| (name.ends_with(".so"), name.len()));
        soname == Some(&library.name) || PLAIN_NAMES.contains(&library.name.as_str())
    })
}

fn stem(library: &DriverLibrary) -> Option<&str> {
    library.name.split_once(".so").map(|(stem, _)| stem)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_mounted_only_under_the_names_that_programs_use() {
        let all = [
            ("libcuda.so", "cuda"),
            ("libcuda.so.1", "cuda"),
            ("libcuda.so.580.1", "cuda"),
            ("libnvidia-ml.so", "ml"),
            ("libnvidia-ml.so.1", "ml"),
            ("libnvidia-ml.so.580.1", "ml"),
            ("libnvidia-gpucomp.so.580.1", "gpucomp"),
            ("libnvidia-tileiras.so", "tileiras"),
        ]
        .map(|(name, file)| DriverLibrary {
            name: name.into(),
            file: file.into(),
        });
        let mounted: Vec<_> = names_in_use(&all).map(|library| &library.name).collect();
        let expected = [
            "libcuda.so",
            "libcuda.so.1",
            "libnvidia-ml.so.1",
            "libnvidia-gpucomp.so.580.1",
            "libnvidia-tileiras.so",
        ];
        assert_eq!(mounted, expected);
    }
}

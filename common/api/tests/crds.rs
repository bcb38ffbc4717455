//! `crds/` holds what the Rust types say. `make crds` writes it again.

use std::{env, fs, path::Path};

#[test]
fn the_files_match_the_types() {
    for crd in tranche_api::crds() {
        let file = format!("../../crds/{}.yaml", crd.spec.names.plural);
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(file);
        let text = format!(
            "# Generated from common/api by `make crds`.\n{}",
            serde_yaml::to_string(&crd).unwrap()
        );
        if env::var_os("WRITE_CRDS").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == text,
            "{} is stale: run `make crds`",
            path.display()
        );
    }
}

//! The node's files, seen from inside the agent's container.

use std::{
    fs,
    path::{Component, Path, PathBuf},
};

/// The kernel's own limit on the links in one path.
const MAX_LINKS: u32 = 40;

/// A folder that some other process takes for `/`.
#[derive(Clone)]
pub struct HostRoot {
    root: PathBuf,
}

impl HostRoot {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    /// Follows links as that process would, so that an absolute one stays inside the root.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        let mut resolved = PathBuf::from("/");
        let mut links = 0;
        self.walk(&mut resolved, path, &mut links);
        resolved
    }

    /// Where the agent finds one of the node's paths.
    pub fn view(&self, path: impl AsRef<Path>) -> PathBuf {
        under(&self.root, &self.resolve(path.as_ref()))
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.view(path).exists()
    }

    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        fs::read_to_string(self.view(path)).ok()
    }

    /// The node's paths of what is in a folder, in order. There are none if it is not one.
    pub fn list(&self, folder: impl AsRef<Path>) -> Vec<PathBuf> {
        let Ok(entries) = fs::read_dir(self.view(&folder)) else {
            return Vec::new();
        };
        let mut paths: Vec<_> = entries
            .flatten()
            .map(|entry| folder.as_ref().join(entry.file_name()))
            .collect();
        paths.sort();
        paths
    }

    fn walk(&self, resolved: &mut PathBuf, path: &Path, links: &mut u32) {
        for part in path.components() {
            match part {
                Component::RootDir => *resolved = "/".into(),
                Component::ParentDir => _ = resolved.pop(),
                Component::Normal(name) => {
                    match fs::read_link(under(&self.root, resolved).join(name)) {
                        Ok(target) if *links < MAX_LINKS => {
                            *links += 1;
                            self.walk(resolved, &target, links);
                        }
                        _ => resolved.push(name),
                    }
                }
                Component::CurDir | Component::Prefix(_) => {}
            }
        }
    }
}

/// An absolute path, moved under another root.
pub fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

#[cfg(test)]
pub mod tests {
    use std::os::unix::fs::symlink;

    use tempfile::TempDir;

    use super::*;

    /// A node with these files. Contents that start with `->` make a link.
    pub fn node_with(files: &[(&str, &str)]) -> (TempDir, HostRoot) {
        let root = TempDir::new().unwrap();
        for (path, contents) in files {
            let path = under(root.path(), path.as_ref());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match contents.strip_prefix("->") {
                Some(target) => symlink(target, path).unwrap(),
                None => fs::write(path, contents).unwrap(),
            }
        }
        let host = HostRoot::new(root.path());
        (root, host)
    }

    #[test]
    fn links_stay_on_the_node() {
        let (_root, host) = node_with(&[
            ("/var/run", "->/run"),
            ("/run/a", "->../../../b"),
            ("/b", "text"),
            ("/loop", "->loop"),
        ]);
        assert_eq!(host.read("/var/run/a").unwrap(), "text");
        assert!(!host.has("/loop"));
    }
}

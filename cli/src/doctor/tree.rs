//! A folder of the kernel's small text files, any of which may be missing.

use std::fs;
use std::path::{Path, PathBuf};

pub struct Tree(PathBuf);

impl Tree {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn at(&self, path: impl AsRef<Path>) -> Self {
        Self(self.0.join(path))
    }

    /// A file's text, without the white space around it.
    pub fn read(&self, path: impl AsRef<Path>) -> Option<String> {
        Some(String::from_utf8_lossy(&fs::read(self.0.join(path)).ok()?).trim().to_owned())
    }

    /// What follows `key` on the first of a file's lines that begins with it.
    pub fn field(&self, path: &str, key: &str) -> Option<String> {
        let text = self.read(path)?;
        let value = text.lines().find_map(|line| line.strip_prefix(key))?;
        Some(value.trim_start_matches([':', ' ', '\t']).to_owned())
    }

    /// The names in a folder. Numbers come in their order.
    pub fn list(&self, path: &str) -> Vec<String> {
        let entries = fs::read_dir(self.0.join(path)).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.map(|it| it.file_name().to_string_lossy().into_owned()).collect();
        names.sort_by_key(|name| (name.len(), name.clone()));
        names
    }

    pub fn is_writable(&self, path: &str) -> bool {
        rustix::fs::access(self.0.join(path), rustix::fs::Access::WRITE_OK).is_ok()
    }
}

/// A tree of the given files, for as long as it lives.
#[cfg(test)]
pub struct Fixture {
    tree: Tree,
    _folder: tempfile::TempDir,
}

#[cfg(test)]
impl Fixture {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        Self { tree: Tree::new(folder.path()), _folder: folder }
    }
}

#[cfg(test)]
impl std::ops::Deref for Fixture {
    type Target = Tree;

    fn deref(&self) -> &Tree {
        &self.tree
    }
}

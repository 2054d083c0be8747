//! The files. Nothing outside the folder is written or removed: names are checked, and links are never followed.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use reconcilia::Key;

/// No namespace starts with a dot, so these files cannot be mistaken for one.
const UNFINISHED: &str = ".unfinished-";

/// The part of a namespace's folder that holds one kind.
#[derive(Clone, Copy)]
pub struct Shelf {
    pub name: &'static str,
    pub private: bool,
}

/// Objects share their parent folders, so one change is made at a time.
pub struct Folder(Mutex<PathBuf>);

impl Folder {
    pub fn new(root: PathBuf) -> anyhow::Result<Self> {
        ensure!(!root.exists() || root.is_dir(), "--folder {} is not a folder", root.display());
        Ok(Self(Mutex::new(root)))
    }

    pub fn store(&self, shelf: Shelf, object: &Key, files: &BTreeMap<&str, &[u8]>) -> anyhow::Result<()> {
        let root = self.0.lock();
        let store = || {
            fs::create_dir_all(&*root)?;
            let mut folder = root.clone();
            for (depth, step) in steps(shelf, object).into_iter().enumerate() {
                folder.push(checked(step)?);
                if !is_folder(&folder) {
                    remove(&folder)?;
                    DirBuilder::new().mode(if shelf.private && depth > 0 { 0o700 } else { 0o755 }).create(&folder)?;
                }
            }
            for (name, content) in files {
                replace(&root, &folder.join(checked(name)?), content, if shelf.private { 0o600 } else { 0o644 })?;
            }
            entries(&folder)?
                .iter()
                .filter(|name| !files.contains_key(&***name))
                .try_for_each(|name| remove(&folder.join(name)))
        };
        store().with_context(|| format!("cannot write to {}", root.display()))
    }

    pub fn remove(&self, shelf: Shelf, object: &Key) -> anyhow::Result<()> {
        Ok(remove_object(&self.0.lock(), shelf, object)?)
    }

    /// `wanted` is asked under the lock, so that it knows of every object that has been stored.
    pub fn keep_only(&self, shelf: Shelf, wanted: impl Fn() -> anyhow::Result<Vec<Key>>) -> anyhow::Result<()> {
        let root = self.0.lock();
        let wanted = wanted()?;
        fs::create_dir_all(&*root).with_context(|| format!("cannot make {}", root.display()))?;
        for namespace in entries(&root)? {
            let folder = root.join(&namespace).join(shelf.name);
            if namespace.starts_with(UNFINISHED) {
                remove(&root.join(&namespace))?;
            } else if is_folder(&folder) {
                let stored = entries(&folder)?.into_iter().map(|name| Key::new(&namespace, &name));
                stored
                    .filter(|key| wanted.binary_search(key).is_err())
                    .try_for_each(|key| remove_object(&root, shelf, &key))?;
            }
        }
        Ok(())
    }
}

fn steps(shelf: Shelf, object: &Key) -> [&str; 3] {
    [object.namespace().unwrap_or_default(), shelf.name, object.name()]
}

fn checked(step: &str) -> io::Result<&str> {
    let is_plain = !matches!(step, "" | "." | "..") && !step.contains('/');
    if is_plain { Ok(step) } else { Err(io::Error::other(format!("{step:?} cannot be a file's name"))) }
}

fn is_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

fn entries(folder: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn remove(path: &Path) -> io::Result<()> {
    match if is_folder(path) { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn remove_object(root: &Path, shelf: Shelf, object: &Key) -> io::Result<()> {
    let [namespace, kind, name] = steps(shelf, object);
    let namespace = root.join(checked(namespace)?);
    let kind = namespace.join(kind);
    if is_folder(&namespace) && is_folder(&kind) {
        remove(&kind.join(checked(name)?))?;
        // These fail, rightly, while other objects are in them.
        let _ = fs::remove_dir(kind).and_then(|()| fs::remove_dir(namespace));
    }
    Ok(())
}

/// A reader sees the old content or the new, never a part.
fn replace(root: &Path, path: &Path, content: &[u8], mode: u32) -> io::Result<()> {
    let is_right =
        path.symlink_metadata().is_ok_and(|found| found.is_file() && found.permissions().mode() & 0o777 == mode);
    if is_right && fs::read(path)? == content {
        return Ok(());
    }
    if is_folder(path) {
        remove(path)?;
    }
    let mut file = tempfile::Builder::new().prefix(UNFINISHED).tempfile_in(root)?;
    file.write_all(content)?;
    file.as_file().set_permissions(Permissions::from_mode(mode))?;
    file.persist(path)?;
    Ok(())
}

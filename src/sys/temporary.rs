//! Folders in the system's temporary folder that do not pile up when their owners are killed.
//!
//! The owner locks a file in its folder, and the kernel ends that lock with the process, however it ends. So any
//! process that shares the temporary folder, even from another container, can tell which are abandoned.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io, mem};

const PREFIX: &str = "stepserve-";
/// A folder without this file is not ours to remove.
const LOCK: &str = "stepserve.lock";

/// Removed when dropped, or else when the next one is made.
pub struct TemporaryFolder {
    root: PathBuf,
    lock: Option<File>,
}

impl TemporaryFolder {
    pub fn new() -> io::Result<Self> {
        remove_abandoned(&env::temp_dir());
        let private = fs::Permissions::from_mode(0o700);
        let root = tempfile::Builder::new().prefix(PREFIX).permissions(private).tempdir()?.keep();
        let mut folder = Self { root, lock: None };
        // It gets its name once it is locked, so nobody takes a new folder for an abandoned one. On a file
        // system without locks, it never does.
        let unnamed = folder.root.join("new");
        if folder.lock.insert(File::create_new(&unnamed)?).try_lock().is_ok() {
            fs::rename(unnamed, folder.root.join(LOCK))?;
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Whether a library cannot be loaded from it, because of how it is mounted.
    pub fn is_noexec(&self) -> bool {
        // SAFETY: the struct is plain integers, and `fstatvfs` writes only to it.
        self.lock.as_ref().is_some_and(|file| unsafe {
            let mut figures: libc::statvfs = mem::zeroed();
            libc::fstatvfs(file.as_raw_fd(), &mut figures) == 0 && figures.f_flag & libc::ST_NOEXEC != 0
        })
    }

    /// A phrase for any trouble with the temporary folder, with the fix.
    pub fn explain(cause: impl std::fmt::Display) -> String {
        format!(
            "the temporary folder {} is unusable: {cause}; set TMPDIR to a folder that is writable, has room, \
             and is not mounted noexec",
            env::temp_dir().display()
        )
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        _ = remove(&self.root, self.lock.take());
    }
}

/// Another user's folders are left alone.
fn remove_abandoned(parent: &Path) {
    // SAFETY: it has no preconditions.
    let user = unsafe { libc::geteuid() };
    let is_ours = |entry: &fs::DirEntry| {
        entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(|found| found.is_dir() && found.uid() == user)
    };
    for root in fs::read_dir(parent).into_iter().flatten().flatten().filter(is_ours).map(|entry| entry.path())
    {
        // NFS locks only a file that is open for writing.
        if let Ok(lock) = File::options().read(true).write(true).open(root.join(LOCK))
            && lock.try_lock().is_ok()
        {
            _ = remove(&root, Some(lock));
        }
    }
}

/// The lock's file goes last, so that a removal that is cut short is taken up again.
fn remove(root: &Path, lock: Option<File>) -> io::Result<()> {
    for entry in fs::read_dir(root)?.flatten().filter(|entry| entry.file_name() != LOCK) {
        if entry.file_type()?.is_dir() {
            fs::remove_dir_all(entry.path())?;
        } else {
            fs::remove_file(entry.path())?;
        }
    }
    drop(lock);
    fs::remove_dir_all(root)
}

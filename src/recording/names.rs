//! The files of a recording: `traffic.mcap`, `traffic.1.mcap`, `traffic.2.mcap` and so on.

use std::fs::{self, File, OpenOptions, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

const OWNER_ONLY: u32 = 0o600;

pub struct FileNames {
    folder: PathBuf,
    stem: String,
    /// With its dot, or empty.
    extension: String,
}

impl FileNames {
    /// Derives the names from any one of the files, and the number in its name.
    pub fn from_file(path: &Path, number: u64) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let unnumbered = name.rsplit_once(&format!(".{number}")).filter(|_| number > 0);
        let dot = name.rfind('.').filter(|&dot| dot > 0).unwrap_or(name.len());
        let (stem, extension) = unnumbered.unwrap_or(name.split_at(dot));
        let folder = path.parent().unwrap_or(path).to_owned();
        Self { folder, stem: stem.to_owned(), extension: extension.to_owned() }
    }

    pub fn path(&self, number: u64) -> PathBuf {
        let Self { folder, stem, extension } = self;
        folder.join(match number {
            0 => format!("{stem}{extension}"),
            _ => format!("{stem}.{number}{extension}"),
        })
    }

    /// The numbers from 1 up that have a file, in order.
    pub fn numbers(&self) -> Vec<u64> {
        let entries = fs::read_dir(Path::new(".").join(&self.folder)).into_iter().flatten().flatten();
        let number = |name: &str| {
            name.strip_prefix(&self.stem)?.strip_prefix('.')?.strip_suffix(&self.extension)?.parse().ok()
        };
        let mut numbers: Vec<u64> = entries.filter_map(|entry| number(entry.file_name().to_str()?)).collect();
        numbers.sort_unstable();
        numbers
    }

    /// Takes the first file from `number` on that is free. Only its owner may read users' data.
    pub fn create(&self, mut number: u64) -> io::Result<(File, u64)> {
        loop {
            let path = self.path(number);
            let claimed = match OpenOptions::new().write(true).create_new(true).mode(OWNER_ONLY).open(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && number < u64::MAX => {
                    claim_empty(&path)
                }
                created => {
                    Some(created?).filter(|file| !matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
                }
            };
            match claimed {
                Some(file) => return Ok((file, number)),
                None => number += 1,
            }
        }
    }
}

/// An empty file, as `mktemp` leaves one, may be reused. The lock keeps two servers from both taking it.
fn claim_empty(path: &Path) -> Option<File> {
    let is_empty = |found: fs::Metadata| found.is_file() && found.len() == 0;
    let file =
        fs::metadata(path).is_ok_and(is_empty).then(|| OpenOptions::new().write(true).open(path))?.ok()?;
    file.try_lock().ok()?;
    file.metadata()
        .is_ok_and(is_empty)
        .then(|| file.set_permissions(Permissions::from_mode(OWNER_ONLY)))?
        .ok()?;
    Some(file)
}

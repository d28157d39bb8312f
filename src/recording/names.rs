//! The files of a recording: `traffic.mcap`, `traffic.1.mcap`, `traffic.2.mcap` and so on.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

pub struct Names {
    folder: PathBuf,
    stem: String,
    /// With its dot, or empty.
    extension: String,
}

impl Names {
    /// From any one of the files, and the number that it was given.
    pub fn around(path: &Path, number: u64) -> Self {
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

    /// Makes the first file from `number` on that does not exist. Only its owner may read users' data.
    pub fn create(&self, mut number: u64) -> io::Result<(File, u64)> {
        loop {
            match OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.path(number)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists && number < u64::MAX => number += 1,
                created => return Ok((created?, number)),
            }
        }
    }
}

//! A POSIX shared-memory object that another process controls.
//!
//! It is read and written by system calls and never mapped, since touching a mapping of a file that has shrunk kills
//! the process.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::Path;

use bytes::Bytes;

/// Where `shm_open` keeps its objects.
const FOLDER: &str = "/dev/shm";
/// libtorch's, so that a step can use what was read where it is.
const ALIGNMENT: usize = 64;

pub struct SharedFile {
    file: File,
    pub is_writable: bool,
}

impl SharedFile {
    /// `key` is as for `shm_open`. A file that may not be written is opened for reading.
    pub fn open(key: &str) -> io::Result<Self> {
        let name = key.trim_start_matches('/');
        if matches!(name, "" | "." | "..") || name.contains(['/', '\0']) {
            return Err(io::Error::other(format!("expected the name of a file directly in {FOLDER}")));
        }
        let path = Path::new(FOLDER).join(name);
        // Opening a pipe or a device has effects of its own. The flags are for one that is swapped in after this.
        check_plain(&fs::symlink_metadata(&path)?)?;
        let open = |is_writable| {
            let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
            let file = OpenOptions::new().read(true).write(is_writable).custom_flags(flags).open(&path)?;
            check_plain(&file.metadata()?).map(|()| Self { file, is_writable })
        };
        open(true).or_else(|error| match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => open(false),
            _ => Err(error),
        })
    }

    /// Whether it has `bytes` from `offset` on, as of now.
    pub fn check_holds(&self, offset: u64, bytes: u64) -> io::Result<()> {
        match self.file.metadata()?.len() {
            size if offset.checked_add(bytes).is_some_and(|end| end <= size) => Ok(()),
            size => Err(io::Error::other(format!(
                "expected its file to hold {bytes} bytes from offset {offset}, but that has {size} in all"
            ))),
        }
    }

    /// The buffer is not zeroed first, as `read_exact_at` would need.
    pub fn read(&self, offset: u64, bytes: usize) -> io::Result<Bytes> {
        let mut data = Vec::<u8>::with_capacity(bytes + ALIGNMENT);
        let padding = data.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        data.resize(padding, 0);
        while data.len() < padding + bytes {
            let (filled, spare) = (data.len() - padding, data.spare_capacity_mut().as_mut_ptr());
            let from = offset.saturating_add(filled as u64).try_into().map_err(io::Error::other)?;
            // SAFETY: the vector has room for at least `bytes - filled` more at `spare`.
            let read = unsafe { libc::pread(self.file.as_raw_fd(), spare.cast(), bytes - filled, from) };
            match usize::try_from(read).map_err(|_| io::Error::last_os_error()) {
                Ok(0) => {
                    self.check_holds(offset, bytes as u64)?;
                    return Err(io::Error::other("its file shrank while it was read"));
                }
                // SAFETY: the kernel has written that many more.
                Ok(read) => unsafe { data.set_len(padding + filled + read) },
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Bytes::from(data).slice(padding..))
    }

    /// Refuses to write past the end. A file that shrinks during the write grows back, but no further than it was.
    pub fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        self.check_holds(offset, data.len() as u64)?;
        self.file.write_all_at(data, offset)
    }
}

/// A second name could be that of a file in a folder which keys cannot reach.
fn check_plain(metadata: &Metadata) -> io::Result<()> {
    let got = match metadata {
        _ if metadata.is_symlink() => "a symbolic link",
        _ if metadata.is_dir() => "a folder",
        _ if !metadata.is_file() => "a pipe, socket or device",
        _ if metadata.nlink() > 1 => "one with several hard links",
        _ => return Ok(()),
    };
    Err(io::Error::other(format!("expected a plain file, got {got}")))
}

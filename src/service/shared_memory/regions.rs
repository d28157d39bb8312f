//! The regions that clients have registered, and the parts of them that tensors name.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::api::{Error, Result, invalid, quoted, unknown_name};
use crate::service::wait;
use crate::sys::SharedFile;
use crate::wire::proto::inference::system_shared_memory_status_response::RegionStatus;
use crate::wire::shared_memory::Location;

/// For a name, and for a key, which is a file's name after a slash.
const MAX_NAME_BYTES: usize = 256;

struct Region {
    status: RegionStatus,
    file: SharedFile,
    /// Requests keep a region open after it has been unregistered, and it counts until then.
    _descriptor: OwnedSemaphorePermit,
}

pub struct Regions {
    by_name: Mutex<BTreeMap<String, Arc<Region>>>,
    descriptors: Arc<Semaphore>,
    most: usize,
    /// It bounds a request together with its inputs' bytes, so that any recording of one can be sent.
    pub(super) max_message_bytes: usize,
}

impl Regions {
    /// Each of the `most` regions takes an open file.
    pub fn new(most: usize, max_message_bytes: usize) -> Self {
        Self {
            by_name: Mutex::default(),
            descriptors: Arc::new(Semaphore::new(most)),
            most,
            max_message_bytes,
        }
    }

    pub fn register(&self, status: RegionStatus) -> Result<()> {
        let (name, subject) = (status.name.clone(), subject(&status.name));
        let region = self.open(status).map_err(|error| error.about(&subject))?;
        let mut by_name = self.by_name.lock();
        if by_name.contains_key(&name) {
            return Err(Error::Precondition(format!("{subject} is registered already; unregister it first")));
        }
        by_name.insert(name, Arc::new(region));
        Ok(())
    }

    /// An empty name means every region. An unknown one is no error, so that a client can clean up before it begins.
    pub async fn unregister(&self, name: &str) -> Result<()> {
        let removed: Vec<_> = match name {
            "" => std::mem::take(&mut *self.by_name.lock()).into_values().collect(),
            _ => self.by_name.lock().remove(name).into_iter().collect(),
        };
        // Closing a file that has been unlinked frees all its pages.
        wait::offload(usize::MAX, move || drop(removed)).await
    }

    /// An empty name means every region.
    pub fn status(&self, name: &str) -> Result<Vec<RegionStatus>> {
        if name.is_empty() {
            return Ok(self.by_name.lock().values().map(|region| region.status.clone()).collect());
        }
        Ok(vec![self.find(name).map_err(Error::NotFound)?.status.clone()])
    }

    pub(super) fn part(&self, Location { region, offset, bytes }: Location<'_>) -> Result<Part> {
        let region = self.find(region).map_err(Error::Invalid)?;
        let RegionStatus { name, byte_size, .. } = &region.status;
        if offset.checked_add(bytes).is_none_or(|end| end > *byte_size) {
            let subject = subject(name);
            return Err(invalid!("{subject} has {byte_size} bytes, so not {bytes} from offset {offset}"));
        }
        Ok(Part { region, offset, bytes })
    }

    fn find(&self, name: &str) -> Result<Arc<Region>, String> {
        let by_name = self.by_name.lock();
        let unknown = || unknown_name("shared-memory region", name, by_name.keys().map(String::as_str));
        by_name.get(name).cloned().ok_or_else(unknown)
    }

    fn open(&self, status: RegionStatus) -> Result<Region> {
        for (field, text) in [("name", &status.name), ("key", &status.key)] {
            if !(1..=MAX_NAME_BYTES).contains(&text.len()) {
                return Err(invalid!("`{field}`: expected 1 to {MAX_NAME_BYTES} bytes, got {}", text.len()));
            }
        }
        let descriptor = self.descriptors.clone().try_acquire_owned().map_err(|_| {
            Error::TooLarge(format!("the server holds its limit of {} regions; unregister some", self.most))
        })?;
        let file = SharedFile::open(&status.key).and_then(|file| {
            file.check_holds(status.offset, status.byte_size)?;
            Ok(file)
        });
        let file = file.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::NotFound => "; the client and the server must have the same /dev/shm",
                ErrorKind::PermissionDenied => "; run the client and the server as the same user",
                _ => "",
            };
            invalid!("key {}: {error}{advice}", quoted(&status.key))
        })?;
        Ok(Region { status, file, _descriptor: descriptor })
    }
}

fn subject(name: &str) -> String {
    format!("shared-memory region {}", quoted(name))
}

/// Bytes that lie inside a region. Its file may have shrunk since.
#[derive(Clone)]
pub(super) struct Part {
    region: Arc<Region>,
    offset: u64,
    pub bytes: u64,
}

impl Part {
    pub fn location(&self) -> Location<'_> {
        Location { region: &self.region.status.name, offset: self.offset, bytes: self.bytes }
    }

    /// Cuts off its first `bytes`, if it has so many.
    pub fn take_front(&mut self, bytes: u64) -> Option<Self> {
        let (rest, front) = (self.bytes.checked_sub(bytes)?, Self { bytes, ..self.clone() });
        (self.offset, self.bytes) = (self.offset + bytes, rest);
        Some(front)
    }

    pub fn read(&self) -> Result<Bytes, String> {
        self.region.file.read(self.start(), self.bytes as usize).map_err(|error| self.explain(error))
    }

    pub fn check_writable(&self) -> Result<(), String> {
        if !self.region.file.is_writable {
            return Err(self.explain(io::Error::other("the server may only read its file")));
        }
        self.region.file.check_holds(self.start(), self.bytes).map_err(|error| self.explain(error))
    }

    pub fn write(&self, data: &[u8]) -> Result<(), String> {
        debug_assert_eq!(data.len() as u64, self.bytes);
        self.region.file.write(self.start(), data).map_err(|error| self.explain(error))
    }

    /// In the file, which held the whole region once, so that this cannot overflow.
    fn start(&self) -> u64 {
        self.region.status.offset + self.offset
    }

    fn explain(&self, error: io::Error) -> String {
        format!("{}: {error}", subject(&self.region.status.name))
    }
}

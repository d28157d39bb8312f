//! One sequence's folder in the store: numbered entries, of which the highest counts.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStoreExt, PutPayload};

use super::format::{self, Entry, Header, Key, Snapshot};
use super::place::{Store, failed, patiently};
use crate::api::{Error, Result};
use crate::memory::HostReservation;

pub const SEQUENCES: &str = "sequences";
const EXTENSION: &str = ".safetensors";
/// Written when a sequence that is only read would otherwise expire.
const TOUCHED: &str = "touched";
/// Enough for the header of a model with a thousand inputs.
const HEADER_BYTES: u64 = 256 << 10;
/// How often to look again when another writer has moved the log on.
pub const TRIES: usize = 8;

/// What the store has for a sequence.
pub enum Stored {
    Nothing,
    /// A replica has begun it, and has written no checkpoint.
    Unsaved,
    State(StoredState),
}

pub struct StoredState {
    /// It is closed only if nobody has claimed it since, or that claim was released.
    pub snapshot: Snapshot,
    /// For messages.
    pub file: String,
    /// The numbers of the log's newest entry, and of the snapshot's.
    pub(super) newest: u64,
    pub(super) entry: u64,
}

pub struct Log {
    pub store: Arc<Store>,
    pub key: Key,
    folder: Path,
}

/// The entries of a log, oldest first.
pub type Listing = Vec<(u64, ObjectMeta)>;

/// Whether a file is one that a log's folder holds.
pub fn is_ours(path: &Path) -> bool {
    path.parts().count() == 3 && (number_of(path).is_some() || path.filename() == Some(TOUCHED))
}

fn number_of(path: &Path) -> Option<u64> {
    path.filename()?.strip_suffix(EXTENSION).filter(|digits| digits.len() == 20)?.parse().ok()
}

pub fn age(file: &ObjectMeta) -> std::time::Duration {
    SystemTime::from(file.last_modified).elapsed().unwrap_or_default()
}

impl Store {
    /// Reads a sequence's newest state, and claims nothing.
    pub async fn load(self: Arc<Self>, key: Key) -> Result<Stored> {
        let log = Log::new(self, key);
        for _ in 0..TRIES {
            if let Some(stored) = log.try_load().await? {
                return Ok(stored);
            }
        }
        Err(failed("another replica keeps replacing the sequence's snapshot"))
    }

    pub(super) async fn list(&self, folder: &Path) -> Result<Vec<ObjectMeta>> {
        // Not `list`, which takes two turns on a blocking thread for a folder on disk.
        Ok(patiently(0, self.objects.list_with_delimiter(Some(folder))).await?.map_err(failed)?.objects)
    }
}

impl Log {
    /// The folder's name is a hash, so that no id or model's name ever becomes a path.
    pub fn new(store: Arc<Store>, key: Key) -> Self {
        let hash = ring::digest::digest(&ring::digest::SHA256, key.parts().join("\0").as_bytes());
        let name: String = hash.as_ref()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { store, key, folder: Path::from_iter([SEQUENCES, &name]) }
    }

    pub fn path(&self, number: u64) -> Path {
        self.folder.clone().join(format!("{number:020}{EXTENSION}"))
    }

    pub async fn list(&self) -> Result<Listing> {
        let mut files = self.store.list(&self.folder).await?;
        if files.iter().all(|file| number_of(&file.location).is_none()) {
            self.store.check_present().await?;
            // A listing is not atomic, and can miss both an entry and the one that replaced it.
            files = self.store.list(&self.folder).await?;
        }
        let mut listing: Listing =
            files.into_iter().filter_map(|file| Some((number_of(&file.location)?, file))).collect();
        listing.sort_by_key(|&(number, _)| number);
        Ok(listing)
    }

    /// `None` if the entry has been deleted since it was listed.
    pub async fn header(&self, file: &ObjectMeta) -> Result<Option<Header>> {
        if file.size == 0 {
            return Ok(Some(Header::default()));
        }
        let start = self.store.objects.get_range(&file.location, 0..file.size.min(HEADER_BYTES));
        Ok(if_found(patiently(0, start).await?)?.map(|start| Header::read(&start)))
    }

    /// Whether an entry that has just been created is the one that was written. A folder links a temporary file by its
    /// name, and if the volume comes back meanwhile, that name may be an earlier try's.
    pub async fn holds(&self, file: &ObjectMeta, written: &Header) -> Result<bool> {
        if self.store.folder.is_none() {
            return Ok(true);
        }
        Ok(self.header(file).await?.is_some_and(|found| found.checksum() == written.checksum()))
    }

    /// An entry that stays behind does no harm, and goes with the next.
    pub async fn delete(&self, number: u64) {
        _ = patiently(0, self.store.objects.delete(&self.path(number))).await;
    }

    /// `None` if the log has changed meanwhile.
    async fn try_load(&self) -> Result<Option<Stored>> {
        let listing = self.list().await?;
        let Some((newest, file)) = listing.last() else { return Ok(Some(Stored::Nothing)) };
        let (entry, snapshot) = match self.read(file).await? {
            None => return Ok(None),
            Some(Entry::Tombstone) => return Ok(Some(Stored::Nothing)),
            Some(Entry::Claim(None)) => return Ok(Some(Stored::Unsaved)),
            Some(Entry::Snapshot(snapshot)) => (*newest, snapshot),
            Some(pointer @ (Entry::Claim(Some(entry)) | Entry::Release(entry))) => {
                let is_closed = matches!(pointer, Entry::Release(_));
                let read = match listing.iter().find(|&&(number, _)| number == entry) {
                    Some((_, file)) => self.read(file).await?,
                    None => None,
                };
                match read {
                    Some(Entry::Snapshot(snapshot)) => (entry, Snapshot { is_closed, ..snapshot }),
                    _ if self.list().await?.last().is_none_or(|(now, _)| now != newest) => return Ok(None),
                    _ => return Err(refused(&self.path(entry), "it is missing")),
                }
            }
        };
        if age(file) > self.store.settings.ttl / 2 {
            let touched = self.folder.clone().join(TOUCHED);
            _ = patiently(0, self.store.objects.put(&touched, PutPayload::new())).await;
        }
        Ok(Some(Stored::State(StoredState {
            snapshot,
            file: self.path(entry).to_string(),
            newest: *newest,
            entry,
        })))
    }

    async fn read(&self, file: &ObjectMeta) -> Result<Option<Entry>> {
        let memory = self.store.settings.host.empty();
        memory.grow_to(file.size as usize)?;
        let get = async { self.store.objects.get(&file.location).await?.bytes().await };
        let Some(bytes) = if_found(patiently(file.size, get).await?)? else { return Ok(None) };
        let bytes = Bytes::from_owner(Counted { bytes, _memory: memory });
        format::decode(&self.key, &bytes).map(Some).map_err(|problem| refused(&file.location, &problem))
    }
}

impl StoredState {
    /// The error for a snapshot that cannot be used.
    pub fn refusal(&self, problem: &str) -> Error {
        refused(&self.file, problem)
    }
}

fn refused(file: &impl std::fmt::Display, problem: &str) -> Error {
    Error::Precondition(format!(
        "cannot resume from the snapshot {file}: {problem}. It is kept, and `sequence_start` replaces it"
    ))
}

pub fn if_found<T>(outcome: object_store::Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).map_err(failed),
    }
}

/// A file that counts in the host's budget for as long as any tensor of it lives.
struct Counted {
    bytes: Bytes,
    _memory: HostReservation,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

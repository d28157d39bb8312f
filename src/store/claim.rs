//! The right to add to one sequence's log.
//!
//! Each entry is created only if absent, and numbered one past the last that its writer knew. So of two replicas that
//! start from the same entry, just one goes on. Old entries are deleted, which would let a stale writer create one
//! again, so a write counts only if it then proves to be the newest.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::time::SystemTime;

use super::format::{self, Entry, Header, Key, Snapshot};
use super::log::{Log, StoredState, TRIES};
use super::place::{Store, failed};
use crate::api::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Ownership {
    Held,
    /// Another writer has added to the log, or it has expired.
    Lost,
}

pub struct Claim {
    log: Log,
    /// In each of its entries, so that it knows one whose write seemed to fail.
    writer: String,
    /// Held while it writes.
    end: tokio::sync::Mutex<LogEnd>,
    /// A copy of the end's number, which can be read during a write.
    newest: AtomicU64,
    /// A closed snapshot may be in the store, or on its way there.
    may_be_closed: AtomicBool,
}

/// The log as its writer knows it.
#[derive(Clone, Copy)]
struct LogEnd {
    newest: u64,
    /// False for a log that is yet to begin.
    exists: bool,
    /// The entry that holds the state.
    snapshot: Option<u64>,
    /// That is a closed snapshot, and this writer has added nothing but claims to it.
    found_closed: bool,
}

impl Claim {
    /// Claims a sequence as it was loaded. `None` if another replica has been quicker.
    pub fn resume(
        store: Arc<Store>,
        key: Key,
        from: &StoredState,
    ) -> impl Future<Output = Result<Option<Self>>> + use<> {
        let (snapshot, found_closed) = (Some(from.entry), from.snapshot.is_closed);
        let end = LogEnd { newest: from.newest, exists: true, snapshot, found_closed };
        Self::new(Log::new(store, key), end).begin()
    }

    /// Claims an id, whoever has it, and says whether it has state. That stays until the first snapshot replaces it.
    /// It gives up once `caller` has been dropped.
    pub async fn take_over(store: Arc<Store>, key: Key, caller: Weak<()>) -> Result<(Self, bool)> {
        for _ in 0..TRIES {
            let log = Log::new(store.clone(), key.clone());
            let Some(end) = find_end(&log).await? else { continue };
            if caller.strong_count() == 0 {
                return Err(Error::Cancelled("its request has ended".into()));
            }
            if let Some(claim) = Self::new(log, end).begin().await? {
                return Ok((claim, end.snapshot.is_some()));
            }
        }
        Err(failed("another replica keeps claiming the sequence"))
    }

    /// Ends the sequence that is stored under an id, unless a replica has written to it `since`.
    pub async fn discard(store: Arc<Store>, key: Key, since: SystemTime) -> Result<Ownership> {
        let log = Log::new(store, key);
        let newest = log.list().await?.pop();
        if let Some((newest, _)) = newest.filter(|(_, file)| SystemTime::from(file.last_modified) <= since) {
            _ = Self::new(log, LogEnd { newest, exists: true, snapshot: None, found_closed: false })
                .end()
                .await?;
        }
        Ok(Ownership::Held)
    }

    fn new(log: Log, end: LogEnd) -> Self {
        *log.store.claims.lock().entry(log.key.clone()).or_default() += 1;
        Self {
            log,
            writer: format!("{:032x}", fastrand::u128(..)),
            end: end.into(),
            newest: end.newest.into(),
            may_be_closed: false.into(),
        }
    }

    async fn begin(self) -> Result<Option<Self>> {
        Ok((self.append(Entry::Claim(None)).await? == Ownership::Held).then_some(self))
    }

    /// Asks the store whether it still holds. Afterwards no other replica takes its snapshot for a closed one.
    pub async fn confirm(&self) -> Result<Ownership> {
        if self.may_be_closed.load(Ordering::Relaxed) {
            return self.append(Entry::Claim(None)).await;
        }
        if self
            .log
            .list()
            .await?
            .last()
            .is_some_and(|&(number, _)| number == self.newest.load(Ordering::Relaxed))
        {
            return Ok(Ownership::Held);
        }
        // One of its own writes may be under way.
        self.catch_up(&mut *self.end.lock().await).await
    }

    pub async fn save(&self, snapshot: Snapshot) -> Result<Ownership> {
        self.append(Entry::Snapshot(snapshot)).await
    }

    /// Gives up a claim under which no step has run. A snapshot that it found closed is closed again.
    pub async fn release(&self) -> Result<Ownership> {
        let end = *self.end.lock().await;
        match end.snapshot.filter(|_| end.found_closed) {
            Some(snapshot) => self.append(Entry::Release(snapshot)).await,
            None => Ok(Ownership::Held),
        }
    }

    /// Deletes the state, and leaves a tombstone that stops stale writers.
    pub async fn end(&self) -> Result<Ownership> {
        self.append(Entry::Tombstone).await
    }

    async fn append(&self, mut entry: Entry) -> Result<Ownership> {
        let (log, end) = (&self.log, &mut *self.end.lock().await);
        let closes = matches!(entry, Entry::Snapshot(Snapshot { is_closed: true, .. }) | Entry::Release(_));
        self.may_be_closed.fetch_or(closes, Ordering::Relaxed);
        for _ in 0..TRIES {
            let number = end.newest + 1;
            let snapshot = match &mut entry {
                Entry::Claim(snapshot) => {
                    *snapshot = end.snapshot;
                    end.snapshot
                }
                Entry::Release(snapshot) => Some(*snapshot),
                Entry::Snapshot(_) => Some(number),
                Entry::Tombstone => None,
            };
            let pieces = format::encode(&log.key, &self.writer, &entry);
            let (written, mut listing) = (Header::read(&pieces[0]), Vec::new());
            let mut is_created = log.store.create(&log.path(number), pieces).await?;
            if is_created {
                listing = log.list().await?;
                let Some((_, file)) = listing.last().filter(|(newest, _)| *newest == number) else {
                    return Ok(Ownership::Lost);
                };
                is_created = log.holds(file, &written).await?;
            }
            if !is_created {
                match self.catch_up(end).await? {
                    Ownership::Held => continue,
                    Ownership::Lost => return Ok(Ownership::Lost),
                }
            }
            let numbers: Vec<_> = listing.into_iter().map(|(number, _)| number).collect();
            if end.exists && !numbers.contains(&end.newest) {
                // The log had gone, tombstone and all, and this entry must not bring it back.
                log.delete(number).await;
                return log.store.check_present().await.map(|()| Ownership::Lost);
            }
            self.move_to(end, number, snapshot);
            self.may_be_closed.store(closes, Ordering::Relaxed);
            for old in numbers.into_iter().filter(|&old| old < number && Some(old) != snapshot) {
                log.delete(old).await;
            }
            return Ok(Ownership::Held);
        }
        Err(failed("its listings do not show what has been written"))
    }

    /// Takes up an entry of its own whose write seemed to fail, if that is the newest.
    async fn catch_up(&self, end: &mut LogEnd) -> Result<Ownership> {
        let Some((newest, file)) = self.log.list().await?.pop() else { return Ok(Ownership::Lost) };
        if newest == end.newest {
            return Ok(Ownership::Held);
        }
        let Some(header) = self.log.header(&file).await?.filter(|header| header.writer() == self.writer)
        else {
            return Ok(Ownership::Lost);
        };
        self.move_to(end, newest, header.snapshot(newest));
        Ok(Ownership::Held)
    }

    fn move_to(&self, end: &mut LogEnd, newest: u64, snapshot: Option<u64>) {
        let found_closed = end.found_closed && snapshot == end.snapshot;
        *end = LogEnd { newest, exists: true, snapshot, found_closed };
        self.newest.store(newest, Ordering::Relaxed);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = self.log.store.claims.lock();
        let count = claims.get_mut(&self.log.key).expect("each claim is counted");
        *count -= 1;
        if *count == 0 {
            claims.remove(&self.log.key);
        }
    }
}

/// `None` if the log has changed meanwhile.
async fn find_end(log: &Log) -> Result<Option<LogEnd>> {
    let Some((newest, file)) = log.list().await?.pop() else {
        // Past the numbers of any earlier log that has expired, whose writer may still be about.
        let microseconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
        return Ok(Some(LogEnd { newest: microseconds, exists: false, snapshot: None, found_closed: false }));
    };
    Ok(log.header(&file).await?.map(|header| LogEnd {
        newest,
        exists: true,
        snapshot: header.snapshot(newest),
        found_closed: header.is_closed(),
    }))
}

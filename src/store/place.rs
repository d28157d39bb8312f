//! The folder or bucket of `--state-dir`, and the threads that talk to it.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};
use parking_lot::Mutex;

use super::format::Key;
use crate::api::{Error, Result, invalid, quoted};
use crate::memory::HostBudget;

/// A file at the root. Without it, a store that has been unmounted would look empty.
const MARKER: &str = "stepserve-state-v1";
/// How long an operation may take, and then a second for each so many bytes that it moves.
const PATIENCE: Duration = Duration::from_secs(10);
const SLOWEST_BYTES_A_SECOND: u64 = 2 << 20;

pub struct StoreSettings {
    /// A folder, or an `s3://` URL.
    pub place: String,
    pub checkpoint_every: Duration,
    pub ttl: Duration,
    pub host: Arc<HostBudget>,
}

type Spawn = Box<dyn Fn(BoxFuture<'static, ()>) + Send + Sync>;

pub struct Store {
    pub settings: StoreSettings,
    pub(super) objects: Arc<dyn ObjectStore>,
    pub(super) folder: Option<PathBuf>,
    /// How many of this process's claims each sequence has.
    pub(super) claims: Mutex<HashMap<Key, usize>>,
    /// Cloned by each request that has room for a sequence which it only reads, and so will soon free that.
    pub reads: Arc<()>,
    spawn: Spawn,
    running: Arc<AtomicUsize>,
}

impl Store {
    pub(super) fn open(settings: StoreSettings) -> Result<Arc<Self>> {
        let place = settings.place.clone();
        let refuse = |error: &dyn Display| invalid!("cannot use --state-dir {place}: {error}");
        let (objects, folder) = connect(&place).map_err(|error| refuse(&error))?;
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime =
            builder.worker_threads(2).max_blocking_threads(32).thread_name("store").enable_all().build();
        // It runs for as long as the process does.
        let runtime = &*Box::leak(Box::new(runtime.map_err(|error| refuse(&error))?));
        let store = Self::new(settings, objects, folder, Box::new(|work| drop(runtime.spawn(work))));
        runtime.block_on(store.mark()).map_err(|error| refuse(&error))?;
        Ok(store)
    }

    pub(super) fn new(
        settings: StoreSettings,
        objects: Arc<dyn ObjectStore>,
        folder: Option<PathBuf>,
        spawn: Spawn,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            objects,
            folder,
            claims: Mutex::default(),
            reads: Arc::default(),
            spawn,
            running: Arc::default(),
        })
    }

    /// Also shows that the store can be written, and that it refuses to create a file twice.
    pub(super) async fn mark(&self) -> Result<()> {
        for _ in 0..2 {
            if !self.create(&MARKER.into(), Vec::new()).await? {
                return Ok(());
            }
        }
        Err(invalid!("it ignores `If-None-Match`, without which two replicas could overwrite each other"))
    }

    /// Runs `work` on the store's threads.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let running = self.running.clone();
        running.fetch_add(1, Ordering::SeqCst);
        self.spawn_endless(async move {
            work.await;
            running.fetch_sub(1, Ordering::SeqCst);
        });
    }

    pub(super) fn spawn_endless(&self, work: impl Future<Output = ()> + Send + 'static) {
        (self.spawn)(Box::pin(work));
    }

    /// Whether all the work given to [`Self::spawn`] is over.
    pub fn is_idle(&self) -> bool {
        self.running.load(Ordering::SeqCst) == 0
    }

    /// How many durable sequences this process has in memory.
    pub fn claims(&self) -> usize {
        self.claims.lock().len()
    }

    pub fn has_claim(&self, key: &Key) -> bool {
        self.claims.lock().contains_key(key)
    }

    /// False if the file exists already. Once it is true, the file is whole and synced.
    pub(super) async fn create(&self, path: &Path, pieces: Vec<bytes::Bytes>) -> Result<bool> {
        let bytes = pieces.iter().map(|piece| piece.len() as u64).sum();
        let put = self.objects.put_opts(path, pieces.into_iter().collect(), PutMode::Create.into());
        match patiently(bytes, put).await? {
            Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
            outcome => outcome.map(|_| true).map_err(failed),
        }
    }

    /// For when something is missing: fails unless the store itself is there.
    pub(super) async fn check_present(&self) -> Result<()> {
        match patiently(0, self.objects.head(&MARKER.into())).await? {
            Err(object_store::Error::NotFound { .. }) => {
                Err(failed(format_args!("its file `{MARKER}` has gone")))
            }
            outcome => outcome.map(drop).map_err(failed),
        }
    }
}

type ConnectError = Box<dyn std::error::Error>;

fn connect(place: &str) -> Result<(Arc<dyn ObjectStore>, Option<PathBuf>), ConnectError> {
    let Some((scheme, rest)) = place.split_once("://") else {
        std::fs::create_dir_all(place)?;
        let files = LocalFileSystem::new_with_prefix(place)?.with_fsync(true).with_automatic_cleanup(true);
        return Ok((Arc::new(files), Some(std::fs::canonicalize(place)?)));
    };
    if scheme != "s3" {
        return Err(format!("expected a folder or an s3:// URL, got the scheme {}", quoted(scheme)).into());
    }
    let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
    let client = AmazonS3ConfigKey::Client;
    let mut builder = AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        // A client is waiting, and what nobody waits for is tried again later.
        .with_retry(RetryConfig { max_retries: 2, ..RetryConfig::default() })
        // Ours depends on the size.
        .with_config(client(ClientConfigKey::Timeout), "1day");
    let endpoints = [AmazonS3ConfigKey::Endpoint, AmazonS3ConfigKey::S3Endpoint];
    if endpoints.iter().filter_map(|key| builder.get_config_value(key)).any(|url| url.starts_with("http://"))
    {
        builder = builder.with_allow_http(true);
    }
    Ok((Arc::new(PrefixStore::new(builder.build()?, Path::parse(prefix)?)), None))
}

/// Gives up on an operation that moves so many `bytes` if the store hangs. The operation may still take effect.
pub(super) async fn patiently<T>(bytes: u64, operation: impl Future<Output = T>) -> Result<T> {
    // A simulation has no timers.
    if cfg!(test) && tokio::runtime::Handle::try_current().is_err() {
        return Ok(operation.await);
    }
    let patience = PATIENCE + Duration::from_secs(bytes / SLOWEST_BYTES_A_SECOND);
    let outcome = tokio::time::timeout(patience, operation).await;
    outcome.map_err(|_| failed(format_args!("it gave no answer in {patience:?}")))
}

/// It may end up in a header, and a server's own words may be long.
pub(super) fn failed(cause: impl Display) -> Error {
    let cause: String = cause
        .to_string()
        .chars()
        .map(|letter| if letter.is_control() { ' ' } else { letter })
        .take(600)
        .collect();
    Error::Unavailable(format!("the state store failed: {cause}"))
}

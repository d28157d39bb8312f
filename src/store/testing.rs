//! A store in memory that is as slow and as unreliable as a test wants, with no threads and no clock.

use std::fmt;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use async_trait::async_trait;
use fastrand::Rng;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

use super::{Store, StoreSettings};
use crate::memory::HostBudget;

pub struct Faults {
    rng: Rng,
    /// One operation in so many fails, before or after it takes effect. 0 is none.
    pub odds: u32,
    /// The most polls that an operation takes on its way to the store, and again on its way back.
    pub slowest: u32,
}

/// One replica's way to the shared files.
#[derive(Clone)]
struct Unreliable {
    files: Arc<InMemory>,
    faults: Arc<Mutex<Faults>>,
}

/// A replica's store. Dropping it abandons the work in progress, as a crash does.
pub struct SimulatedStore {
    pub store: Arc<Store>,
    pub faults: Arc<Mutex<Faults>>,
    work: Arc<Mutex<Vec<BoxFuture<'static, ()>>>>,
}

/// The files that replicas share.
#[derive(Default)]
pub struct SharedFiles(pub(super) Arc<InMemory>);

impl SharedFiles {
    pub fn connect(&self, seed: u64, checkpoint_every: Duration, host: Arc<HostBudget>) -> SimulatedStore {
        let faults = Arc::new(Mutex::new(Faults { rng: Rng::with_seed(seed), odds: 0, slowest: 0 }));
        let objects = Arc::new(Unreliable { files: self.0.clone(), faults: faults.clone() });
        let settings =
            StoreSettings { place: "memory".into(), checkpoint_every, ttl: Duration::from_secs(3600), host };
        let work = Arc::<Mutex<Vec<_>>>::default();
        let queue = Arc::downgrade(&work);
        let spawn = move |future| {
            queue.upgrade().into_iter().zip([future]).for_each(|(queue, future)| queue.lock().push(future))
        };
        let store = Store::new(settings, objects, None, Box::new(spawn));
        store.mark().now_or_never().expect("nothing is slow yet").unwrap();
        SimulatedStore { store, faults, work }
    }
}

impl SimulatedStore {
    /// Polls each piece of work once.
    pub fn advance(&self) {
        let mut work = std::mem::take(&mut *self.work.lock());
        work.retain_mut(|work| work.poll_unpin(&mut Context::from_waker(Waker::noop())).is_pending());
        self.work.lock().splice(..0, work);
    }
}

impl Unreliable {
    async fn call<T>(&self, operation: impl Future<Output = Result<T>>) -> Result<T> {
        self.travel().await?;
        let outcome = operation.await;
        self.travel().await.and(outcome)
    }

    async fn travel(&self) -> Result<()> {
        let (mut polls, fails) = {
            let Faults { rng, odds, slowest } = &mut *self.faults.lock();
            // Mostly quick, so that a slow one is overtaken.
            (rng.u32(..=*slowest) >> rng.u32(..5), *odds > 0 && rng.u32(..*odds) == 0)
        };
        std::future::poll_fn(|_| {
            polls.checked_sub(1).map_or(Poll::Ready(()), |left| {
                polls = left;
                Poll::Pending
            })
        })
        .await;
        if fails { Err(Error::Generic { store: "simulated", source: "as planned".into() }) } else { Ok(()) }
    }
}

#[async_trait]
impl ObjectStore for Unreliable {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.call(self.files.put_opts(path, payload, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.call(self.files.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.streamed(move |files| files.delete_stream(paths))
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let prefix = prefix.cloned();
        self.streamed(move |files| files.list(prefix.as_ref()))
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("the store does not use it")
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.call(self.files.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("the store does not use it")
    }
}

impl Unreliable {
    fn streamed<T: Send + 'static>(
        &self,
        open: impl FnOnce(&InMemory) -> BoxStream<'static, Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        let this = self.clone();
        let all = async move { this.call(async { open(&this.files).try_collect::<Vec<_>>().await }).await };
        stream::once(all).map_ok(|items| stream::iter(items).map(Ok)).try_flatten().boxed()
    }
}

impl fmt::Debug for Unreliable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Unreliable")
    }
}

impl fmt::Display for Unreliable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt};
use object_store::{ObjectStore, ObjectStoreExt};

use super::format::{Entry, decode, encode};
use super::testing::SharedFiles;
use super::{Claim, Key, Ownership, Snapshot, Store, Stored};
use crate::api::{DType, Result, SequenceId, Tensor};
use crate::memory::HostBudget;

fn key(id: &str) -> Key {
    Key { model: "model".into(), id: SequenceId::Text(id.into()) }
}

fn snapshot(position: u64, is_closed: bool) -> Snapshot {
    let tensor = |dtype: DType| Tensor::new(dtype, [3][..].into(), vec![1; 3 * dtype.size()].into()).unwrap();
    let tensors = vec![("wide".into(), tensor(DType::F64)), ("checksum".into(), tensor(DType::Bool))];
    Snapshot { version: 2, position, seed: u64::MAX, is_closed, tensors }
}

fn now<T>(work: impl Future<Output = Result<T>>) -> T {
    work.now_or_never().expect("the store is not slow").unwrap()
}

fn connect(files: &SharedFiles) -> Arc<Store> {
    files.connect(0, Duration::MAX, HostBudget::new()).store
}

/// The stored position, and whether it is closed.
fn stored(store: &Arc<Store>) -> Option<(u64, bool)> {
    let Stored::State(state) = now(store.clone().load(key("a"))) else { return None };
    Some((state.snapshot.position, state.snapshot.is_closed))
}

fn resume(store: &Arc<Store>) -> impl Future<Output = Result<Option<Claim>>> + use<> {
    let Stored::State(state) = now(store.clone().load(key("a"))) else { panic!("nothing is stored") };
    Claim::resume(store.clone(), key("a"), &state)
}

fn take_over(store: &Arc<Store>) -> Claim {
    let caller = Arc::new(());
    now(Claim::take_over(store.clone(), key("a"), Arc::downgrade(&caller))).0
}

#[test]
fn a_start_whose_request_has_ended_claims_nothing() {
    let store = connect(&SharedFiles::default());
    let first = take_over(&store);
    assert!(Claim::take_over(store.clone(), key("a"), Default::default()).now_or_never().unwrap().is_err());
    assert_eq!(now(first.confirm()), Ownership::Held);
}

#[test]
fn a_file_reads_back_and_any_changed_byte_is_refused() {
    let (key, entry) = (key("\"checksum\":\"12345678\\"), Entry::Snapshot(snapshot(7, true)));
    let file = encode(&key, "writer", &entry).concat();
    assert_eq!(decode(&key, &file.clone().into()), Ok(entry));
    for at in 0..file.len() {
        let mut changed = file.clone();
        changed[at] ^= 1;
        assert!(decode(&key, &changed.into()).is_err(), "byte {at}");
        assert!(decode(&key, &Bytes::copy_from_slice(&file[..at])).is_err(), "{at} bytes");
    }
}

#[test]
fn of_two_replicas_that_load_one_snapshot_only_one_claims_it() {
    let store = connect(&SharedFiles::default());
    let first = take_over(&store);
    assert_eq!(now(first.save(snapshot(1, true))), Ownership::Held);
    assert_eq!(stored(&store), Some((1, true)));
    let (second, third) = (resume(&store), resume(&store));
    assert!(now(second).is_some() && now(third).is_none());
    assert_eq!(stored(&store), Some((1, false)));
}

#[test]
fn a_stale_writer_changes_nothing_however_far_the_log_has_moved_on() {
    for later_writes in 0..4 {
        let store = connect(&SharedFiles::default());
        let stale = take_over(&store);
        assert_eq!(now(stale.save(snapshot(0, false))), Ownership::Held);
        let owner = now(resume(&store)).unwrap();
        (1..=later_writes).for_each(|position| _ = now(owner.save(snapshot(position, false))));
        assert_eq!(now(stale.confirm()), Ownership::Lost);
        assert_eq!([now(stale.save(snapshot(99, true))), now(stale.end())], [Ownership::Lost; 2]);
        assert_eq!((stored(&store), now(owner.confirm())), (Some((later_writes, false)), Ownership::Held));
    }
}

#[test]
fn a_stale_writer_does_not_bring_back_a_log_that_has_expired() {
    let files = SharedFiles::default();
    let store = connect(&files);
    let stale = take_over(&store);
    let listed =
        files.0.list(Some(&"sequences".into())).try_collect::<Vec<_>>().now_or_never().unwrap().unwrap();
    listed.iter().for_each(|file| files.0.delete(&file.location).now_or_never().unwrap().unwrap());
    assert_eq!(now(stale.save(snapshot(5, true))), Ownership::Lost);
    assert_eq!(stored(&store), None);
}

#[test]
fn a_lone_writer_keeps_its_claim_through_writes_that_fail_before_or_after_they_land() {
    let replica = SharedFiles::default().connect(1, Duration::MAX, HostBudget::new());
    let claim = take_over(&replica.store);
    for position in 0..300 {
        replica.faults.lock().odds = 4;
        let saved = claim.save(snapshot(position, true)).now_or_never().unwrap();
        assert_ne!(saved, Ok(Ownership::Lost));
        replica.faults.lock().odds = 0;
        assert!(saved.is_err() || stored(&replica.store) == Some((position, true)));
        assert_eq!(now(claim.confirm()), Ownership::Held);
        assert!(stored(&replica.store).is_none_or(|(_, is_closed)| !is_closed));
    }
}

//! Two servers share a store that is slow and fails, and each crashes now and then. Clients go to either.
//!
//! A sequence always adds the same number, so its position alone says what its state must be.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;

use super::driver::encode;
use super::reference::{Script, ToyRequest};
use super::toy::{self, MAX_SEQUENCES, WIDTHS};
use crate::api::{Error, Message, Result, SequenceId};
use crate::program::{Job, ProgramExecutor, Submission, Version};
use crate::store::testing::{SharedFiles, SimulatedStore};
use crate::store::{Key, Stored};
use crate::telemetry::{Metrics, ModelMetrics};
use crate::torch::Device;
use crate::worker::reply::ReplyReceiver;
use crate::worker::simulation::{NOW, simulated_worker};
use crate::worker::{ExecutorHandle, QueueBudget, Worker, WorkerLoop};

const MODEL: &str = "toy";
const TICK: Duration = Duration::from_micros(100);
const CHECKPOINT_EVERY: Duration = Duration::from_millis(30);
/// More than one replica holds, so that they are evicted.
const SEQUENCES: usize = 2 * MAX_SEQUENCES;

struct Replica {
    worker: Worker,
    worker_loop: WorkerLoop,
    handle: ExecutorHandle<ProgramExecutor>,
    store: SimulatedStore,
}

#[derive(Clone, Copy, PartialEq)]
enum Knowledge {
    /// It has not begun its sequence with a confirmed checkpoint.
    Nothing,
    /// A request has failed, so it must read the position.
    Lost,
    /// It has just done so.
    Read(u64),
    Stepped(u64),
}

struct Client {
    knowledge: Knowledge,
    /// It sends `expect_position` only after a read.
    is_careless: bool,
    replica: usize,
    /// With its steps, and whether it asked for a checkpoint.
    call: Option<(ReplyReceiver, u64, bool)>,
    /// The furthest position that a checkpoint has confirmed, and that the store has been seen to hold.
    confirmed: u64,
    stored: u64,
}

pub struct Cluster {
    rng: Rng,
    device: Device,
    version: Arc<Version>,
    metrics: Arc<ModelMetrics>,
    queue: Arc<QueueBudget>,
    files: SharedFiles,
    /// A way to the store that never fails.
    observer: SimulatedStore,
    replicas: Vec<Replica>,
    clients: Vec<Client>,
    outcomes: Vec<String>,
}

impl Cluster {
    pub fn new(device: Device, seed: u64) -> Self {
        let ([version, _], files, queue) =
            (toy::load_models(device), SharedFiles::default(), QueueBudget::new(64 << 20));
        let client = |index| Client {
            knowledge: Knowledge::Nothing,
            is_careless: index % 2 == 0,
            replica: 0,
            call: None,
            confirmed: 0,
            stored: 0,
        };
        let mut cluster = Self {
            rng: Rng::with_seed(seed),
            device,
            version: Arc::new(version),
            metrics: Metrics::default().of_model(MODEL),
            observer: files.connect(0, CHECKPOINT_EVERY, queue.host().clone()),
            queue,
            files,
            replicas: Vec::new(),
            clients: (0..SEQUENCES).map(client).collect(),
            outcomes: Vec::new(),
        };
        cluster.replicas = vec![cluster.start_replica(), cluster.start_replica()];
        cluster
    }

    /// Says how each request ended.
    pub fn run(mut self, turns: usize) -> Vec<String> {
        for _ in 0..turns {
            let replica = self.rng.usize(..2);
            match self.rng.u32(..1000) {
                0 => self.crash(replica),
                1..4 => {
                    self.replicas[replica].store.faults.lock().odds = [0, 0, 0, 40, 8, 1][self.rng.usize(..6)]
                }
                4..8 => self.replicas[replica].store.faults.lock().slowest = self.rng.u32(..40),
                8..14 => self.hang_up(),
                14..500 => self.send(),
                _ => {}
            }
            self.turn(TICK);
        }
        self.drain();
        self.outcomes
    }

    fn start_replica(&mut self) -> Replica {
        let (worker, worker_loop) = simulated_worker(self.device, TICK);
        let store = self.files.connect(self.rng.u64(..), CHECKPOINT_EVERY, self.queue.host().clone());
        let versions = Arc::new(Mutex::new(BTreeMap::from([(1, Arc::downgrade(&self.version))])));
        let handle = worker.install(ProgramExecutor::new(
            MODEL.into(),
            self.metrics.clone(),
            Some((store.store.clone(), versions)),
        ));
        Replica { worker, worker_loop, handle, store }
    }

    fn crash(&mut self, replica: usize) {
        self.clients.iter_mut().filter(|client| client.replica == replica).for_each(Client::hang_up);
        self.replicas[replica] = self.start_replica();
    }

    fn hang_up(&mut self) {
        self.clients[self.rng.usize(..SEQUENCES)].hang_up();
    }

    fn send(&mut self) {
        let index = self.rng.usize(..SEQUENCES);
        let client = &mut self.clients[index];
        if client.call.is_some() {
            return;
        }
        if matches!(client.knowledge, Knowledge::Stepped(_) | Knowledge::Lost) && self.rng.u32(..6) == 0 {
            client.replica = 1 - client.replica;
        }
        let starts = client.knowledge == Knowledge::Nothing;
        let steps = if client.knowledge == Knowledge::Lost { 0 } else { self.rng.u64(1..6) };
        let rows = vec![Script { initial: 1, addend: index as i64 + 1, ..Script::default() }];
        let mut request = encode(&ToyRequest {
            sequence: Some(0),
            starts,
            rows,
            width: WIDTHS[1],
            steps,
            ..Default::default()
        });
        request.inputs.retain(|_| steps > 0);
        request.outputs = vec!["state[-1]".into()];
        let options = &mut request.options;
        (options.durable, options.checkpoint) =
            (starts.then_some(true), starts || steps > 0 && self.rng.u32(..4) == 0);
        options.expect_position = match client.knowledge {
            Knowledge::Read(position) => Some(position),
            Knowledge::Stepped(position) if !client.is_careless => Some(position),
            _ => None,
        };
        let checkpoints = options.checkpoint;
        let mut submission =
            Submission::new(self.version.clone(), None, Some(key(index).id), Ok(request)).unwrap();
        submission.arrived = NOW.get();
        let permit = self.queue.admit(submission.held_bytes()).unwrap();
        let answers = self.replicas[client.replica]
            .handle
            .submit(permit, self.metrics.wait(), |replier| Job { submission, replier });
        client.call = Some((answers.unwrap(), steps, checkpoints));
    }

    fn turn(&mut self, pause: Duration) {
        NOW.set(NOW.get() + pause);
        for replica in &mut self.replicas {
            replica.worker_loop.turn().unwrap();
            replica.worker_loop.audit();
            replica.store.advance();
        }
        for index in 0..SEQUENCES {
            if let Some((answers, ..)) = &mut self.clients[index].call
                && let Poll::Ready(outcome) = answers.poll_next(&mut Context::from_waker(Waker::noop()))
            {
                let outcome = self.clients[index].conclude(index, outcome);
                self.outcomes.push(outcome);
                self.observe(index);
            }
        }
        let index = self.rng.usize(..8 * SEQUENCES);
        if index < SEQUENCES {
            self.observe(index);
        }
    }

    /// Whether the stored snapshot is closed.
    fn observe(&mut self, index: usize) -> bool {
        let client = &mut self.clients[index];
        if client.knowledge == Knowledge::Nothing {
            return true;
        }
        let loaded = self.observer.store.clone().load(key(index)).now_or_never().unwrap();
        let Ok(Stored::State(stored)) = loaded else {
            panic!("sequence {index} has left the store: {:?}", loaded.err())
        };
        let position = stored.snapshot.position;
        assert!(
            position >= client.confirmed,
            "sequence {index} has lost its checkpoint at {}",
            client.confirmed
        );
        assert!(position >= client.stored, "sequence {index} went back from {} to {position}", client.stored);
        client.stored = position;
        stored.snapshot.is_closed
    }

    /// With a store that works again, both must write all that they hold and come to rest.
    fn drain(&mut self) {
        for replica in &self.replicas {
            replica.store.faults.lock().odds = 0;
            replica.worker.drain();
        }
        let is_at_rest = |_| {
            self.turn(50 * TICK);
            self.replicas.iter().all(|replica| !replica.worker.holds_work() && replica.store.store.is_idle())
                && self.clients.iter().all(|client| client.call.is_none())
        };
        assert!((0..20_000).any(is_at_rest), "it never came to rest");
        self.turn(TICK);
        assert!((0..SEQUENCES).filter(|&index| self.observe(index)).count() > 0);
        assert!(self.replicas.iter().all(|replica| replica.store.store.claims() == 0));
        assert_eq!((self.version.state_bytes(), self.queue.host().held_bytes()), (0, 0));
    }
}

impl Client {
    fn hang_up(&mut self) {
        // A start that may still be under way could come after the one that is sent in its place.
        if self.knowledge != Knowledge::Nothing && self.call.take().is_some() {
            self.knowledge = Knowledge::Lost;
        }
    }

    fn conclude(&mut self, index: usize, outcome: Result<Message>) -> String {
        let (_, steps, checkpoints) = self.call.take().expect("it has just been answered");
        let message = match outcome {
            Ok(message) => message,
            Err(error) => {
                let has_begun = self.knowledge != Knowledge::Nothing;
                let is_fair = matches!(
                    error,
                    Error::Precondition(_)
                        | Error::Unavailable(_)
                        | Error::Aborted(_)
                        | Error::Stopping { .. }
                );
                assert!(is_fair || !has_begun, "sequence {index}: {error:?}");
                self.knowledge = if has_begun { Knowledge::Lost } else { Knowledge::Nothing };
                return error.to_string();
            }
        };
        let position = message.position.expect("it is in a sequence");
        let state = 1 + (index as u64 + 1) * position * (position + 1) / 2;
        assert_eq!(message.outputs[0].1.data(), state.to_le_bytes(), "sequence {index} at {position}");
        let known = std::mem::replace(&mut self.knowledge, Knowledge::Stepped(position));
        match known {
            Knowledge::Nothing => assert_eq!(position, steps),
            Knowledge::Lost => {
                assert!(
                    position >= self.confirmed,
                    "sequence {index} was read at {position}, before its checkpoint"
                );
                self.knowledge = Knowledge::Read(position);
            }
            Knowledge::Read(before) | Knowledge::Stepped(before) => {
                assert_eq!(position, before + steps, "sequence {index} was moved in silence")
            }
        }
        if checkpoints {
            self.confirmed = self.confirmed.max(position);
        }
        let outcome = if let Knowledge::Read(_) = known {
            "resumed"
        } else if checkpoints {
            "checkpointed"
        } else {
            "ok"
        };
        outcome.to_owned()
    }
}

fn key(index: usize) -> Key {
    Key { model: MODEL.into(), id: SequenceId::Number(index as i128 + 1) }
}

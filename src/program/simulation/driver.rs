//! Plays the clients of two models on one small device, and turns the worker's loop by hand.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;

use super::reference::{self, Exchange, Script, ToyRequest};
use super::toy::{self, MAX_SEQUENCES, WIDTHS};
use crate::api::{DType, Delivery, Error, Message, Request, SequenceId, StepOptions, Tensor};
use crate::memory::Purpose;
use crate::program::{Job, ProgramExecutor, Submission, Version};
use crate::telemetry::{Metrics, ModelMetrics};
use crate::torch::{Device, HostCharge};
use crate::worker::reply::{ReplyReceiver, WINDOW_BYTES};
use crate::worker::simulation::{NOW, simulated_worker};
use crate::worker::{ExecutorHandle, QueueBudget, Turn, Worker, WorkerLoop};

pub const MEMORY_BYTES: usize = 1 << 20;
const QUEUE_BYTES: usize = 16 << 20;
/// Some are below the quarter of the memory that is always kept for steps, some far above, and one never fits.
const SCRATCH_BYTES: [i64; 8] = [0, 0, 0, 0, 120 << 10, 300 << 10, 600 << 10, 1 << 20];
/// A large request of low priority may rightly wait for about a thousand.
const STARVED_AFTER_TURNS: usize = 5000;
const TICK: Duration = Duration::from_micros(100);

struct Model {
    version: Arc<Version>,
    handle: ExecutorHandle<ProgramExecutor>,
    metrics: Arc<ModelMetrics>,
}

/// A request that has not ended.
struct Call {
    exchange: usize,
    answers: ReplyReceiver,
    reads_slowly: bool,
}

pub struct Simulation {
    rng: Rng,
    device: Device,
    worker: Worker,
    worker_loop: WorkerLoop,
    models: [Model; 2],
    queue: Arc<QueueBudget>,
    /// The memory of a model that is loading.
    load: Option<(HostCharge, usize)>,
    exchanges: Vec<Exchange>,
    calls: Vec<Call>,
    /// Turns in a row that neither stepped nor slept.
    busy_turns: u32,
}

impl Simulation {
    pub fn new(device: Device, seed: u64) -> Self {
        let ((worker, worker_loop), metrics) = (simulated_worker(device, TICK), Metrics::default());
        let models = toy::load_models(device).map(|version| {
            let name = format!("model {}", version.serial);
            let metrics = metrics.of_model(&name);
            let handle = worker.install(ProgramExecutor::new(name, metrics.clone(), None));
            Model { version: Arc::new(version), handle, metrics }
        });
        Self {
            rng: Rng::with_seed(seed),
            device,
            worker,
            worker_loop,
            models,
            queue: QueueBudget::new(QUEUE_BYTES),
            load: None,
            exchanges: Vec::new(),
            calls: Vec::new(),
            busy_turns: 0,
        }
    }

    /// Requests arrive, time out, raise, lack memory, go unread and are cancelled, while loads come and go. Returns
    /// the errors that clients got.
    pub fn run_with_faults(mut self, turns: usize) -> Vec<Error> {
        let (loader, mut loading) = (self.worker.loader(), None);
        let turns_per_arrival = self.rng.u32(3..12);
        for _ in 0..turns {
            if self.one_in(turns_per_arrival) {
                let (request, reads_slowly) = (self.any_request(), self.one_in(6));
                self.send(request, reads_slowly);
            }
            if !self.calls.is_empty() && self.one_in(30) {
                let index = self.rng.usize(..self.calls.len());
                if self.rng.bool() {
                    self.calls[index].answers.withdraw();
                } else {
                    let hung_up = Err(Error::Cancelled("the client hung up".into()));
                    self.exchanges[self.calls.remove(index).exchange].outcome = Some(hung_up);
                }
            }
            if loading.is_none() && self.one_in(400) {
                let bytes = self.rng.usize(..=self.device.memory().free_bytes());
                (loading, self.load) = (Some(loader.begin()), HostCharge::new(bytes).zip(Some(bytes)));
            } else if self.one_in(50) {
                (self.load, loading) = (None, None);
            }
            self.turn(20 * TICK);
        }
        self.load = None;
        drop(loading);
        self.finish().into_iter().filter_map(|exchange| exchange.outcome?.err()).collect()
    }

    /// Each client sends its request again as soon as it has ended. All must go on succeeding past `turns`.
    pub fn run_steady_clients(mut self, turns: usize) {
        let mut client = |index| {
            let (model, size) = if index == 0 { (1, 2) } else { (self.rng.usize(..2), self.rng.usize(..2)) };
            // The same for each size of row, so that the executor can learn what a step needs.
            let scratch_bytes = [[300 << 10; 3], [600 << 10, 0, 0]][model][size];
            let rows = if index == 0 { 5 } else { self.rng.usize(1..=2) };
            let request = ToyRequest {
                model,
                starts: true,
                rows: vec![Script { addend: index, scratch_bytes, ..Script::default() }; rows],
                width: WIDTHS[if model == 0 { 1 } else { size }],
                steps: if index == 0 { 2 } else { self.rng.u64(1..4) },
                priority: self.rng.u64(..3),
                ..ToyRequest::default()
            };
            (request, None::<usize>, 0)
        };
        let mut clients: Vec<_> = (0..8).map(&mut client).collect();
        for turn in 0.. {
            if clients.iter().all(|&(_, _, succeeded_at)| succeeded_at > turns) {
                break;
            }
            for (request, exchange, succeeded_at) in &mut clients {
                let outcome = exchange.map_or(Some(Ok(())), |index| self.exchanges[index].outcome.clone());
                if let Some(outcome) = outcome {
                    *succeeded_at = if outcome.is_ok() { turn } else { *succeeded_at };
                    *exchange = Some(self.send(request.clone(), false).expect("the queue has room"));
                }
                assert!(turn - *succeeded_at < STARVED_AFTER_TURNS, "starved: {request:?}");
            }
            self.turn(Duration::from_secs(1));
        }
        self.finish();
    }

    fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }

    fn any_request(&mut self) -> ToyRequest {
        let (model, sequence) =
            (self.rng.usize(..2), self.rng.bool().then(|| self.rng.i128(..).rem_euclid(8)));
        let rows = if sequence.is_some() { 1 } else { self.rng.usize(1..=MAX_SEQUENCES + 1) };
        let scratch_bytes = SCRATCH_BYTES[self.rng.usize(..SCRATCH_BYTES.len())];
        let script = |_| Script {
            initial: self.rng.i64(1..1 << 40),
            addend: self.rng.i64(1..1 << 20),
            raise_at: if self.one_in(4 * rows as u32) { self.rng.i64(1..12) } else { 0 },
            done_at: if self.one_in(6) { self.rng.i64(1..12) } else { 0 },
            scratch_bytes,
        };
        ToyRequest {
            rows: (0..rows).map(script).collect(),
            model,
            sequence,
            starts: sequence.is_none() || self.one_in(3),
            ends: sequence.is_some() && self.one_in(6),
            width: WIDTHS[if model == 0 { 1 } else { self.rng.usize(..WIDTHS.len()) }],
            steps: self.rng.u64(1..8),
            every: if self.one_in(3) { self.rng.u64(2..5) } else { 0 },
            chunk: self.rng.u64(..3),
            priority: self.rng.u64(..3),
            timeout: self.one_in(5).then(|| TICK * self.rng.u32(..50)),
        }
    }

    /// Returns the index of its exchange, unless it is refused before it reaches the worker.
    fn send(&mut self, request: ToyRequest, reads_slowly: bool) -> Option<usize> {
        let (Model { version, handle, metrics }, sent) = (&self.models[request.model], NOW.get());
        let sequence = request.sequence.map(SequenceId::Number);
        let mut submission = Submission::new(version.clone(), None, sequence, Ok(encode(&request))).ok()?;
        submission.arrived = sent;
        let permit = self.queue.admit(submission.held_bytes()).ok()?;
        let answers = handle.submit(permit, metrics.wait(), |replier| Job { submission, replier }).unwrap();
        self.calls.push(Call { exchange: self.exchanges.len(), answers, reads_slowly });
        self.exchanges.push(Exchange { request, sent, values: Vec::new(), outcome: None });
        Some(self.exchanges.len() - 1)
    }

    /// One turn of the worker, an audit, and a chance for each client to read. False if the worker would sleep for ever.
    fn turn(&mut self, longest_sleep: Duration) -> bool {
        let turn = self.worker_loop.turn().unwrap();
        self.audit();
        let is_busy = matches!(turn, Turn::IdleUntil(Some(wake)) if wake <= NOW.get());
        self.busy_turns = if is_busy { self.busy_turns + 1 } else { 0 };
        assert!(self.busy_turns < 100, "the worker spins");
        if let Turn::IdleUntil(wake) = turn {
            let (now, latest) = (NOW.get(), NOW.get() + longest_sleep);
            NOW.set(wake.unwrap_or(latest).clamp(now, latest));
        }
        self.calls.retain_mut(|call| {
            let exchange = &mut self.exchanges[call.exchange];
            if !call.reads_slowly || self.rng.u32(..40) == 0 {
                read(&mut call.answers, exchange);
            }
            exchange.outcome.is_none()
        });
        !matches!(turn, Turn::IdleUntil(None))
    }

    fn audit(&self) {
        self.worker_loop.audit();
        let (ledger, load_bytes) = (self.device.ledger(), self.load.as_ref().map_or(0, |load| load.1));
        let booked_bytes = ledger.loaded_bytes() + ledger.total_bytes(Purpose::State) + load_bytes;
        assert_eq!(
            self.device.memory().active_bytes,
            booked_bytes,
            "the ledger disagrees with the allocator"
        );
        assert_eq!(ledger.total_bytes(Purpose::Retained), 0, "the program keeps nothing");
        for model in &self.models {
            assert!(model.metrics.sequences_active.get() <= MAX_SEQUENCES as i64);
        }
    }

    /// Lets every request end and every sequence expire. Then nothing may be held, and every answer must be right.
    fn finish(mut self) -> Vec<Exchange> {
        let is_at_rest = |_| !self.turn(Duration::from_secs(1)) && self.calls.is_empty();
        assert!((0..20_000).any(is_at_rest), "it never came to rest");
        // The last client to read may have left a notice.
        assert!(!self.turn(TICK) && !self.worker.holds_work());
        assert_eq!((self.queue.held_bytes(), self.queue.host().held_bytes()), (0, 0));
        for Model { version, metrics, .. } in self.models {
            assert_eq!((metrics.sequences_active.get(), metrics.requests_waiting.get()), (0, 0));
            assert_eq!(version.state_bytes(), 0, "state outlived its sequence");
            assert!(Arc::into_inner(version).is_some(), "something still holds the version");
        }
        assert_eq!(self.device.memory().active_bytes, 0);
        let balances = self.device.ledger().balances();
        assert!(balances.iter().all(|&(_, _, bytes)| bytes == 0), "a reservation leaked: {balances:?}");
        reference::check(&self.exchanges);
        self.exchanges
    }
}

pub fn encode(request: &ToyRequest) -> Request {
    let input = |name: &str, width, row_bytes: &dyn Fn(&Script) -> Vec<u8>| {
        let data = request.rows.iter().map(row_bytes).collect::<Vec<_>>().concat();
        (name.into(), Tensor::new(DType::I64, [request.rows.len(), width][..].into(), data.into()).unwrap())
    };
    let script = input("script", 4, &|row| {
        [row.addend, row.raise_at, row.done_at, row.scratch_bytes].map(i64::to_le_bytes).concat()
    });
    let state = || input("state", request.width, &|row| row.initial.to_le_bytes().repeat(request.width));
    Request {
        delivery: if request.chunk > 0 { Delivery::Stream } else { Delivery::Unary },
        inputs: [script].into_iter().chain(request.starts.then(state)).collect(),
        outputs: vec!["next".into()],
        priority: NonZeroU64::new(request.priority),
        timeout: request.timeout,
        options: StepOptions {
            steps: Some(request.steps),
            every: NonZeroU64::new(request.every),
            chunk: NonZeroU64::new(request.chunk),
            sequence_start: request.starts && request.sequence.is_some(),
            sequence_end: request.ends,
            ..StepOptions::default()
        },
    }
}

/// Takes all that has been sent.
fn read(answers: &mut ReplyReceiver, exchange: &mut Exchange) {
    let mut unread_bytes = 0;
    while let Poll::Ready(event) = answers.poll_next(&mut Context::from_waker(Waker::noop())) {
        assert!(exchange.outcome.is_none(), "{event:?} came after the end of {exchange:?}");
        let Message { outputs, step, last, .. } = match event {
            Ok(message) => message,
            Err(error) => {
                exchange.outcome = Some(Err(error));
                continue;
            }
        };
        assert!(unread_bytes < WINDOW_BYTES, "it stepped for a reader that had fallen behind");
        assert_eq!((step / exchange.request.every.max(1)) as usize, exchange.values.len());
        let (data, &[rows, steps, width]) = (outputs[0].1.data(), outputs[0].1.shape()) else {
            panic!("expected rows, steps and elements")
        };
        unread_bytes += data.len();
        let value = |row: usize, step: usize| {
            let cell = &data[(row * steps + step) * width * 8..][..width * 8];
            assert!(cell[8..] == cell[..cell.len() - 8], "the elements of a row differ");
            i64::from_le_bytes(cell[..8].try_into().unwrap())
        };
        exchange.values.extend((0..steps).map(|step| (0..rows).map(|row| value(row, step)).collect()));
        exchange.outcome = last.then_some(Ok(()));
    }
}

//! Plays the clients of one language model on a small device, and turns the worker's loop by hand.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;

use super::client::{Client, EVERY_THIRD_IS_1, STALL_TIMEOUT};
use super::toy::{POISON, TOKEN_BYTES, ToyBackend, VOCAB_SIZE};
use crate::llm::live::MATCHER_TOKEN_BYTES;
use crate::llm::masks::compute_queued_masks;
use crate::llm::model::{BackendKind, Footprint};
use crate::llm::reserved_memory::{CacheLimits, ReservedMemory};
use crate::llm::speculation::Guesser;
use crate::llm::{
    BackendChoice, LanguageModel, Prompt, SamplingParams, TextExecutor, TextJob, TextRequest, TextSettings,
};
use crate::memory::Purpose;
use crate::schedule::TokenLimits;
use crate::telemetry::{Metrics, Statistics};
use crate::text::{Constraint, Tokenizer};
use crate::torch::{Device, HostCharge};
use crate::worker::reply::{MESSAGE_OVERHEAD_BYTES, WINDOW_BYTES};
use crate::worker::simulation::{NOW, simulated_worker};
use crate::worker::{ExecutorHandle, QueueBudget, Turn, Worker, WorkerLoop};

pub const MEMORY_BYTES: usize = 1 << 20;
const FOOTPRINT: Footprint = Footprint { weight_bytes: 5000, scratch_bytes: 300, page_bytes: 32 << 10 };
const TICK: Duration = Duration::from_micros(500);

pub struct Simulation {
    rng: Rng,
    model: Arc<LanguageModel>,
    worker: Worker,
    worker_loop: WorkerLoop,
    executor: ExecutorHandle<TextExecutor>,
    queue: Arc<QueueBudget>,
    clients: Vec<Client>,
    /// Some steps fail only because they hold guesses. No prompt is scored then, since its steps would look the same.
    guesses_fail: bool,
    /// Memory that something else on the device has taken, and its size.
    neighbour: Option<(HostCharge, usize)>,
}

impl Simulation {
    pub fn new(device: Device, metrics: &Metrics, tokenizer: Arc<Tokenizer>, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (step_tokens, least_pages) = (rng.usize(1..12), rng.usize(2..14));
        let full = TokenLimits {
            step_tokens,
            step_rows: rng.usize(1..=step_tokens),
            page_tokens: rng.usize(1..=6),
            pages: least_pages + rng.usize(..6),
            idle_pages: rng.usize(..14),
        };
        let limits = Arc::new(CacheLimits::new(full, least_pages, FOOTPRINT, 1, Vec::new()));
        let model = Arc::new(LanguageModel {
            name: "toy".into(),
            number: 1,
            fingerprint: String::new(),
            statistics: Statistics::default(),
            metrics: metrics.of_model("toy"),
            vocab_size: VOCAB_SIZE,
            // The longest request just fits the smallest cache, since its last token needs no slot.
            context_tokens: least_pages * full.page_tokens + 1,
            limits: limits.clone(),
            settings: TextSettings {
                backend: BackendChoice::Auto,
                quantization: None,
                step_tokens: None,
                kv_tokens: None,
                speculate: !seed.is_multiple_of(8),
                cuda_graphs: false,
                stall_timeout: STALL_TIMEOUT,
                max_message_bytes: usize::MAX,
            },
            grammars: Default::default(),
            tokenizer,
            device,
        });
        let kind = BackendKind::Tuned { threads: 1 };
        let memory = ReservedMemory::new(("toy", 1), device, kind, limits.clone(), least_pages).unwrap();
        let guesses_fail = rng.u8(..4) == 0;
        let backend = Box::new(ToyBackend::new(limits.current(), guesses_fail, rng.fork()));
        let (worker, worker_loop) = simulated_worker(device, TICK);
        let executor = worker.install(TextExecutor::new(
            model.clone(),
            backend,
            memory,
            metrics.of_language_model("toy"),
        ));
        let queue = QueueBudget::new(16 << 20);
        Self {
            rng,
            model,
            worker,
            worker_loop,
            executor,
            queue,
            clients: Vec::new(),
            guesses_fail,
            neighbour: None,
        }
    }

    /// Requests arrive, time out, fail, go unread and are cancelled, while memory and the cache shrink and grow.
    pub fn run(mut self, turns: usize) {
        for _ in 0..turns {
            let client = self.rng.choice(0..self.clients.len());
            match (self.rng.u8(..100), client) {
                (0..25, _) if self.clients.len() < 8 => self.submit(),
                (25..28, Some(index)) => drop(self.clients.remove(index)),
                (28..33, Some(index)) => self.clients[index].withdraw(),
                (33, _) => {
                    self.model.limits.asked_to_shrink.store(true, Relaxed);
                    self.worker.trim(drop);
                }
                (34..36, _) if self.neighbour.is_none() => {
                    let free_bytes = self.model.device.memory().free_bytes();
                    // Mostly this only stops the cache from growing. libtorch takes milliseconds to refuse a tensor.
                    let bytes = free_bytes.saturating_sub(self.rng.usize(..6 * FOOTPRINT.page_bytes));
                    self.neighbour = HostCharge::new(bytes).zip(Some(bytes));
                }
                (36..40, _) => self.neighbour = None,
                (40..80, _) => compute_queued_masks(),
                _ => {}
            }
            self.turn();
        }
        self.finish();
    }

    /// A constraint costs the same on admission however long the answer may be, and then more with each token.
    /// An answer without one pays for an index of its repeats, but only once it guesses.
    pub fn check_charges_of_a_constraint(mut self) {
        let request = |max_tokens, is_constrained: bool| TextRequest {
            constraint: is_constrained.then(|| Constraint::Lark(EVERY_THIRD_IS_1.into())),
            prompt: Prompt::Tokens(vec![0]),
            sampling: SamplingParams { max_tokens, ..Default::default() },
            priority: None,
            timeout: None,
            open_ended: false,
            cumulative_logprob: false,
            echo: false,
            streams: true,
        };
        let most = self.model.context_tokens - 1;
        let size =
            |tokens, is_constrained| self.model.check_and_size(&request(tokens, is_constrained)).unwrap();
        let growth = |is_constrained| size(most, is_constrained) - size(1, is_constrained);
        assert_eq!(growth(true), growth(false));

        let index_bytes = Guesser::new(1, most).unallocated_bytes().unwrap();
        for (is_constrained, expected) in [(true, (most - 1) * MATCHER_TOKEN_BYTES), (false, index_bytes)] {
            let mut long = request(most, is_constrained);
            long.sampling.min_tokens = most;
            let mut submission = self.model.constrain(self.model.prepare(long, NOW.get()).unwrap()).unwrap();
            let permit = self.queue.admit(0).unwrap();
            // Or the room that every request gets would hide a small charge.
            submission.held_bytes += self.queue.held_bytes();
            let admitted = submission.bytes();
            let answers = self
                .executor
                .submit(permit, self.model.metrics.wait(), |replier| TextJob { submission, replier });
            let held = (0..4 * most).map(|_| {
                compute_queued_masks();
                self.turn();
                self.queue.held_bytes()
            });
            let grown = held.max().unwrap().saturating_sub(admitted);
            assert!(grown >= expected, "{most} tokens were charged {grown} bytes, not {expected}");
            drop(answers);
            self.turn();
        }
        self.finish();
    }

    fn submit(&mut self) {
        let (rng, context_tokens) = (&mut self.rng, self.model.context_tokens);
        let mut tokens: Vec<_> =
            (0..rng.usize(1..context_tokens)).map(|_| u32::from(rng.u8(..4) == 0)).collect();
        if rng.u8(..12) == 0 {
            let at = rng.usize(..tokens.len());
            tokens[at] = POISON;
        }
        let max_tokens = rng.usize(1..=context_tokens - tokens.len());
        let n = if rng.u8(..3) == 0 { rng.usize(2..5) } else { 1 };
        let (is_scored, is_constrained) = (rng.u8(..4) == 0 && !self.guesses_fail, rng.u8(..4) == 0);
        let request = TextRequest {
            constraint: is_constrained.then(|| Constraint::Lark(EVERY_THIRD_IS_1.into())),
            prompt: Prompt::Tokens(tokens.clone()),
            sampling: SamplingParams {
                max_tokens,
                temperature: 0.0,
                logprobs: Some(0),
                prompt_logprobs: is_scored.then_some(0),
                n,
                ..Default::default()
            },
            priority: NonZeroU64::new(rng.u64(..3)),
            timeout: (rng.u8(..4) == 0).then(|| TICK * rng.u32(..60)),
            open_ended: false,
            cumulative_logprob: false,
            echo: false,
            streams: true,
        };
        let submission = self.model.prepare(request, NOW.get()).unwrap();
        let (mut submission, reads_slowly) = (self.model.constrain(submission).unwrap(), rng.bool());
        if reads_slowly {
            // The first token's text is so large that a few more fill the reply channel.
            submission.echo = "x".repeat(WINDOW_BYTES - rng.usize(..5) * MESSAGE_OVERHEAD_BYTES);
        }
        let (start_by, permit) = (submission.start_by, self.queue.admit(0).unwrap());
        let answers = self
            .executor
            .submit(permit, self.model.metrics.wait(), |replier| TextJob { submission, replier });
        self.clients.push(Client {
            answers: answers.unwrap(),
            prompt: tokens,
            choices: vec![Vec::new(); n],
            is_scored,
            is_constrained,
            max_tokens,
            start_by,
            reads_slowly,
            guesses: if self.model.settings.speculate && !is_constrained {
                self.model.limits.full.step_rows - 1
            } else {
                0
            },
            last_read: NOW.get(),
            lacked_memory: false,
        });
    }

    /// One turn of the worker, an audit, and a chance for each client to read. False if the worker would sleep for ever.
    fn turn(&mut self) -> bool {
        let turn = self.worker_loop.turn().unwrap();
        self.audit();
        // The allocator rounds sizes up, so one token may need more than its own bytes.
        let lacks_memory = self.model.device.memory().free_bytes() < 2 * TOKEN_BYTES;
        self.clients.retain_mut(|client| {
            client.lacked_memory |= lacks_memory;
            client.reads_slowly && self.rng.u8(..12) > 0 || client.read()
        });
        !matches!(turn, Turn::IdleUntil(None))
    }

    fn audit(&self) {
        self.worker_loop.audit();
        let (device, cache) = (self.model.device, self.model.limits.current());
        let (ledger, neighbour_bytes) =
            (device.ledger(), self.neighbour.as_ref().map_or(0, |(_, bytes)| *bytes));
        assert_eq!(ledger.total_bytes(Purpose::KvCache), cache.pages * FOOTPRINT.page_bytes);
        assert_eq!(ledger.loaded_bytes(), self.model.loaded_bytes());
        let active_bytes = device.memory().active_bytes;
        assert_eq!(
            ledger.loaded_bytes() + neighbour_bytes,
            active_bytes,
            "the ledger disagrees with the allocator"
        );
    }

    /// Left alone, every request ends and the cache regains its full size. Unloading then gives everything back.
    fn finish(mut self) {
        self.neighbour = None;
        self.clients.iter_mut().for_each(|client| client.reads_slowly = false);
        let is_at_rest = |_| {
            compute_queued_masks();
            !self.turn() && self.clients.is_empty()
        };
        assert!((0..20_000).any(is_at_rest), "it never came to rest");
        assert!(!self.worker.holds_work());
        assert_eq!((self.model.limits.bytes_to_grow(), self.queue.held_bytes()), (0, 0));
        drop(self.executor);
        self.worker_loop.turn().unwrap();
        let device = self.model.device;
        assert_eq!((device.ledger().loaded_bytes(), device.memory().active_bytes), (0, 0));
    }
}

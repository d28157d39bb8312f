//! Threads that work out a constrained answer's next mask while the model computes its next logits.
//!
//! The worker never waits for them. A grammar that has been slow moves to one thread of low priority, where it takes
//! little from the model or from other grammars.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::api::{Error, Result};
use crate::sys::{lower_thread_priority, thread_time};
use crate::text::{Matcher, TokenMask};
use crate::worker::Wakeup;

/// So that a grammar that turns slow leaves threads for the others.
const QUICK_THREADS: usize = 4;
const STACK_BYTES: usize = 64 << 20;
/// A grammar is slow once its masks have taken `SLOW_DEBT` more than `ALLOWANCE` each.
const ALLOWANCE: Duration = Duration::from_millis(1);
const SLOW_DEBT: Duration = Duration::from_millis(10);

static QUICK: Lane = Lane::new();
static SLOW: Lane = Lane::new();

/// Call it before the first [`Masks::advance`]. The threads serve every model, and never end.
pub fn start_mask_threads() -> Result<()> {
    static STARTED: Mutex<usize> = Mutex::new(0);
    let mut started = STARTED.lock();
    while *started <= QUICK_THREADS {
        let is_slow = *started == 0;
        let serve = move || {
            if is_slow {
                lower_thread_priority();
            }
            loop {
                if is_slow { &SLOW } else { &QUICK }.take().run(is_slow);
            }
        };
        let spawned =
            thread::Builder::new().name(format!("masks-{started}")).stack_size(STACK_BYTES).spawn(serve);
        spawned
            .map_err(|error| Error::Unavailable(format!("cannot start a thread for grammars: {error}")))?;
        *started += 1;
    }
    Ok(())
}

/// Does the threads' work in a simulation, which has none.
#[cfg(test)]
pub(super) fn compute_queued_masks() {
    for lane in [&QUICK, &SLOW] {
        std::mem::take(&mut *lane.jobs.lock()).into_iter().for_each(|job| job.run(true));
    }
}

/// One answer's masks, a token at a time. Dropping it cancels the one that is queued.
pub(super) struct Masks(Arc<Shared>);

struct Shared {
    /// Only the threads lock this.
    matcher: Mutex<Matcher>,
    next: Mutex<NextMask>,
    /// Common to a request's choices.
    debt: Arc<Mutex<Duration>>,
}

struct NextMask {
    mask: Option<Result<TokenMask>>,
    wanted_by: Option<Wakeup>,
}

impl Masks {
    /// As many as are taken, for the choices of one request. Each has its first mask ready.
    pub fn for_choices(matcher: Matcher, first: TokenMask) -> impl Iterator<Item = Self> {
        let debt = Arc::<Mutex<Duration>>::default();
        std::iter::repeat_with(move || {
            let next = Mutex::new(NextMask { mask: Some(Ok(first.clone())), wanted_by: None });
            Self(Arc::new(Shared { matcher: Mutex::new(matcher.clone()), next, debt: debt.clone() }))
        })
    }

    /// Whether [`Self::take`] may be called. If not, `wakeup` says when.
    pub fn is_ready(&self, wakeup: &Wakeup) -> bool {
        let mut next = self.0.next.lock();
        next.wanted_by = next.mask.is_none().then(|| wakeup.clone());
        next.mask.is_some()
    }

    pub fn take(&self) -> Result<TokenMask> {
        self.0.next.lock().mask.take().expect("the caller has seen that it is ready")
    }

    /// Begins on the mask that follows `token`.
    pub fn advance(&self, token: u32) {
        if self.0.is_slow() { &SLOW } else { &QUICK }.add(Job { answer: Arc::downgrade(&self.0), token });
    }
}

impl Shared {
    fn is_slow(&self) -> bool {
        *self.debt.lock() > SLOW_DEBT
    }
}

struct Job {
    answer: Weak<Shared>,
    token: u32,
}

impl Job {
    fn run(self, may_be_slow: bool) {
        let Some(answer) = self.answer.upgrade() else { return };
        // Another choice may have shown this since the job was queued.
        if answer.is_slow() && !may_be_slow {
            return SLOW.add(self);
        }
        let began = thread_time();
        let mask = answer.matcher.lock().advance(self.token);
        let took = thread_time() - began;
        {
            let mut debt = answer.debt.lock();
            *debt = (*debt + took).saturating_sub(ALLOWANCE).min(2 * SLOW_DEBT);
        }
        let ready = NextMask { mask: Some(mask), wanted_by: None };
        let wanted_by = std::mem::replace(&mut *answer.next.lock(), ready).wanted_by;
        wanted_by.iter().for_each(Wakeup::wake);
    }
}

/// It needs no bound, since an answer queues one job at a time.
struct Lane {
    jobs: Mutex<VecDeque<Job>>,
    added: Condvar,
}

impl Lane {
    const fn new() -> Self {
        Self { jobs: Mutex::new(VecDeque::new()), added: Condvar::new() }
    }

    fn add(&self, job: Job) {
        self.jobs.lock().push_back(job);
        self.added.notify_one();
    }

    fn take(&self) -> Job {
        let mut jobs = self.jobs.lock();
        self.added.wait_while(&mut jobs, |jobs| jobs.is_empty());
        jobs.pop_front().expect("it waited for one")
    }
}

//! Threads that work out a constrained answer's next mask while the model computes its next logits.
//!
//! The worker never waits for them. A grammar that has been slow moves to one thread of low priority, where it takes
//! little from the model or from other grammars.

use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::lanes::{Lane, Lanes, SharedBacklog};
use crate::api::{Error, Result};
use crate::sys::{lower_thread_priority, thread_time};
use crate::text::{Matcher, TokenMask};
use crate::worker::Wakeup;

/// So that a grammar that turns slow leaves threads for the others.
const QUICK_THREADS: usize = 4;
const STACK_BYTES: usize = 64 << 20;

static LANES: Lanes<Job> = Lanes::new();

/// Call it before the first [`Masks::advance`]. The threads serve every model, and never end.
pub fn start_mask_threads() -> Result<()> {
    static STARTED: Mutex<usize> = Mutex::new(0);
    let mut started = STARTED.lock();
    while *started <= QUICK_THREADS {
        let lane = if *started == 0 { Lane::Slow } else { Lane::Quick };
        let serve = move || {
            if lane == Lane::Slow {
                lower_thread_priority();
            }
            loop {
                LANES.wait(lane);
                while LANES.run_next(lane, Job::run) {}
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
    while LANES.run_next(Lane::Quick, Job::run) || LANES.run_next(Lane::Slow, Job::run) {}
}

/// One answer's masks, a token at a time. Dropping it cancels the one that is queued.
pub(super) struct Masks(Arc<Shared>);

struct Shared {
    /// Only the threads lock this.
    matcher: Mutex<Matcher>,
    next: Mutex<NextMask>,
    /// Common to a request's choices.
    backlog: SharedBacklog<Job>,
}

struct NextMask {
    mask: Option<Result<TokenMask>>,
    wanted_by: Option<Wakeup>,
}

impl Masks {
    /// As many as are taken, for the choices of one request. Each has its first mask ready.
    pub fn for_choices(matcher: Matcher, first: TokenMask) -> impl Iterator<Item = Self> {
        let backlog = SharedBacklog::default();
        std::iter::repeat_with(move || {
            let next = Mutex::new(NextMask { mask: Some(Ok(first.clone())), wanted_by: None });
            Self(Arc::new(Shared { matcher: Mutex::new(matcher.clone()), next, backlog: backlog.clone() }))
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
        LANES.add(&self.0.backlog, Job { answer: Arc::downgrade(&self.0), token });
    }
}

struct Job {
    answer: Weak<Shared>,
    token: u32,
}

impl Job {
    /// Returns the processor time that it took.
    fn run(self) -> Duration {
        let Some(answer) = self.answer.upgrade() else { return Duration::ZERO };
        let began = thread_time();
        let mask = answer.matcher.lock().advance(self.token);
        let took = thread_time() - began;
        let ready = NextMask { mask: Some(mask), wanted_by: None };
        let wanted_by = std::mem::replace(&mut *answer.next.lock(), ready).wanted_by;
        wanted_by.iter().for_each(Wakeup::wake);
        took
    }
}

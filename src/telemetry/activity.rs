//! What each thread that runs models is doing, so that a crash or a hang can be put down to a model.

use std::cell::RefCell;
use std::fmt::{self, Display};
use std::io::{self, Write};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sys::{self, SignalStack};

/// So that a crash's line fits its buffer whole, even if every character needs escaping.
const LONGEST_NAME_BYTES: usize = 128;
const MOST_DIMENSIONS: usize = 48;
/// A signal handler cannot wait for a lock, whose holder may be the thread that crashed.
const LOCK_TRIES: usize = 100_000;

static ALL: Mutex<Vec<Weak<Activity>>> = Mutex::new(Vec::new());

thread_local! {
    static OWN: RefCell<Option<Arc<Activity>>> = const { RefCell::new(None) };
}

/// That of a worker, or of one version's load.
#[derive(Default)]
pub struct Activity(Mutex<State>);

#[derive(Default)]
struct State {
    thread: [u8; 16],
    /// When the step began, or when the load last made progress. `None` while there is neither.
    since: Option<Instant>,
    is_reported: bool,
    busy: Duration,
    work: Work,
}

#[derive(Debug, Clone, Default)]
pub struct Work {
    pub is_load: bool,
    pub model: String,
    pub version: u64,
    pub batch: BatchShape,
}

/// Shown as `[4, 2] [4, 3, 8]`: the shape of each input, in the manifest's order.
#[derive(Debug, Clone, Default)]
pub struct BatchShape {
    /// Zero before a load has begun its warm-up.
    pub rows: usize,
    /// For each input, its rank and then its dimensions. It is flat so that a step allocates nothing.
    dimensions: Vec<usize>,
}

impl Work {
    pub fn stage(&self) -> &'static str {
        match (self.is_load, self.batch.rows) {
            (false, _) => "step",
            (true, 0) => "load",
            (true, _) => "warm-up",
        }
    }
}

impl Display for BatchShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut rest, mut separator) = (&self.dimensions[..], "");
        while let [rank, later @ ..] = rest {
            if self.dimensions.len() - later.len() + rank > MOST_DIMENSIONS {
                return write!(f, "{separator}...");
            }
            write!(f, "{separator}{:?}", &later[..*rank])?;
            (rest, separator) = (&later[*rank..], " ");
        }
        Ok(())
    }
}

impl Activity {
    pub fn of_load(model: &str, version: u64) -> Arc<Self> {
        let work = Work { is_load: true, model: model.to_owned(), version, ..Work::default() };
        Arc::new(Self(Mutex::new(State { since: Some(Instant::now()), work, ..State::default() })))
    }

    /// Runs `job` as this activity. It covers the compute threads too, since they inherit this thread's name.
    pub fn run<T>(self: &Arc<Self>, job: impl FnOnce() -> T) -> T {
        let _stack = SignalStack::install();
        self.0.lock().thread = sys::thread_name();
        let mut all = ALL.lock();
        all.retain(|activity| activity.strong_count() > 0);
        all.push(Arc::downgrade(self));
        drop(all);
        OWN.set(Some(self.clone()));
        let result = job();
        OWN.take();
        self.end(Instant::now());
        result
    }

    pub fn begin(&self, now: Instant) {
        self.0.lock().since = Some(now);
    }

    pub fn end(&self, now: Instant) {
        let mut state = self.0.lock();
        let took = state.since.take().map_or(Duration::ZERO, |since| now.saturating_duration_since(since));
        state.busy += took;
        if std::mem::take(&mut state.is_reported) {
            let Work { model, version, .. } = state.work.clone();
            drop(state);
            tracing::warn!(model, version, "no longer stuck");
        }
    }

    /// For how long it has made no progress.
    pub fn age(&self) -> Duration {
        self.0.lock().since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// The time in steps so far, with the one that is running.
    pub fn busy_time(&self) -> Duration {
        let state = self.0.lock();
        state.busy + state.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    /// The work and its age, if it has made no progress for `limit`.
    pub fn stuck(&self, limit: Duration) -> Option<(Work, Duration)> {
        let state = self.0.lock();
        let age = state.since?.elapsed();
        (age >= limit).then(|| (state.work.clone(), age))
    }

    /// Logs the work if it is stuck, but only once.
    pub fn report_if_stuck(&self, limit: Duration) {
        let mut state = self.0.lock();
        let Some(age) = state.since.map(|since| since.elapsed()).filter(|&age| age >= limit) else { return };
        if !std::mem::replace(&mut state.is_reported, true) {
            let work = state.work.clone();
            drop(state);
            let (during, seconds) = (work.stage(), age.as_secs_f64());
            let Work { model, version, batch, .. } = work;
            tracing::error!(model, version, during, rows = batch.rows, shapes = %batch, seconds, "stuck");
        }
    }
}

/// Keeps the calling thread's load, if it has one, from counting as stuck while it reads large files.
pub fn note_progress() {
    OWN.with_borrow(|own| own.iter().for_each(|own| own.begin(Instant::now())));
}

/// Notes the batch that the calling thread is about to run. Each of `shapes` is one input's.
pub fn note_batch(
    model: &str,
    version: u64,
    rows: usize,
    shapes: impl IntoIterator<Item = impl IntoIterator<Item = usize>>,
) {
    OWN.with_borrow(|own| {
        let Some(own) = own else { return };
        let State { work, since, .. } = &mut *own.0.lock();
        model.clone_into(&mut work.model);
        (work.version, work.batch.rows) = (version, rows);
        let dimensions = &mut work.batch.dimensions;
        dimensions.clear();
        for shape in shapes {
            let rank_at = dimensions.len();
            dimensions.extend([0].into_iter().chain(shape));
            dimensions[rank_at] = dimensions.len() - rank_at - 1;
        }
        if work.is_load {
            *since = Some(Instant::now());
        }
    });
}

/// Writes a line in the log's format by hand, since it runs in a signal handler.
pub(super) fn describe_crash(json: bool, signal: &str, line: &mut &mut [u8]) -> io::Result<()> {
    let now = jiff::Timestamp::now();
    if json {
        write!(line, r#"{{"timestamp":"{now:.6}","level":"ERROR","message":"crashed","signal":"{signal}""#)?;
    } else {
        write!(line, r#"{now:.6} ERROR crashed signal="{signal}""#)?;
    }
    with_work_of_this_thread(|work| {
        let (during, Work { model, version, batch, .. }) = (work.stage(), work);
        let (model, rows) = (&model[..model.floor_char_boundary(LONGEST_NAME_BYTES)], batch.rows);
        line.write_all(if json { br#","model":"# } else { b" model=" })?;
        serde_json::to_writer(&mut *line, model)?;
        if json {
            write!(line, r#","version":{version},"during":"{during}","rows":{rows},"shapes":"{batch}""#)
        } else {
            write!(line, r#" version={version} during="{during}" rows={rows} shapes="{batch}""#)
        }
    })
    .transpose()?;
    line.write_all(if json { b"}\n" } else { b"\n" })
}

/// Loaders share a name, and the newest is the likeliest: an older one that is still there is stuck.
fn with_work_of_this_thread<T>(read: impl FnOnce(&Work) -> T) -> Option<T> {
    let (thread, all) = (sys::thread_name(), (0..LOCK_TRIES).find_map(|_| ALL.try_lock())?);
    for activity in all.iter().rev().filter_map(Weak::upgrade).map(std::mem::ManuallyDrop::new) {
        if let Some(state) = (0..LOCK_TRIES).find_map(|_| activity.0.try_lock())
            && state.thread == thread
            && state.since.is_some()
        {
            return Some(read(&state.work));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crashs_line_stays_whole_json_for_any_name_and_shapes() {
        let name = "\u{1}\"".repeat(200);
        let record: serde_json::Value = Activity::of_load("", 0).run(|| {
            note_batch(&name, 7, 4, std::iter::repeat_n([4, 1_000_000], 100));
            let mut line = [0; 1536];
            let mut unused = &mut line[..];
            describe_crash(true, "SIGSEGV", &mut unused).unwrap();
            let length = 1536 - unused.len();
            serde_json::from_slice(&line[..length]).unwrap()
        });
        assert_eq!(record["model"], name[..LONGEST_NAME_BYTES]);
        assert_eq!(record["shapes"], "[4, 1000000] ".repeat(16) + "...");
    }
}

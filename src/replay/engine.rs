//! Sends each job when it is due and there is room, and a sequence's jobs one after another.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::num::NonZeroUsize;
use std::pin::pin;
use std::str::FromStr;
use std::time::{Duration, Instant};

use futures_util::future::{LocalBoxFuture, OptionFuture};
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustc_hash::FxHashMap;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::input::{Feed, Supply};
use super::job::{Job, Role};
use super::output::Writing;
use super::play::{Played, Stage};
use super::progress::Progress;
use super::server::Server;
use super::summary::ServerSample;
use super::{Ending, Finished, Tolerance};
use crate::api::{Error, Result};
use crate::wire::status::Code;

const CONCURRENCY: usize = 64;
/// An open loop has no limit but the streams that a connection carries.
const PACED_CONCURRENCY: usize = 4096;
const FLYING_BYTES: usize = 256 << 20;
/// Of jobs behind an earlier one of their sequence: how far to read on in search of other sequences.
const WAITING_BYTES: usize = 4 << 20;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const DIFFERENCES_SHOWN: usize = 10;

/// A multiple of the recorded pace, or `None` for as fast as possible.
#[derive(Clone, Copy)]
pub struct Speed(pub Option<f64>);

impl FromStr for Speed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().trim_end_matches(['x', '×']).parse::<f64>() {
            _ if text.trim().eq_ignore_ascii_case("max") => Ok(Self(None)),
            Ok(speed) if speed.is_finite() && speed > 0.0 => Ok(Self(Some(speed))),
            _ => Err("expected a number above 0, or `max`"),
        }
    }
}

impl Speed {
    pub fn scale(self, recorded: Duration) -> Option<Duration> {
        // Longer than any replay, and short enough to add to an `Instant`.
        const MOST_SECONDS: f64 = 1e9;
        self.0.map(|speed| Duration::from_secs_f64((recorded.as_secs_f64() / speed).min(MOST_SECONDS)))
    }
}

#[derive(Clone, Copy)]
pub struct Pace {
    pub speed: Speed,
    pub concurrency: Option<NonZeroUsize>,
}

/// What the engine knows of a job that it has admitted.
#[derive(Clone, Copy)]
struct Ticket {
    /// Its place among the results.
    place: u64,
    bytes: usize,
    scheduled: Option<Duration>,
}

pub struct Engine<'a> {
    stage: &'a Stage<'a>,
    concurrency: Option<NonZeroUsize>,
    /// Read, and yet to be admitted.
    upcoming: VecDeque<Job>,
    /// When the first job with a time was sent, and that time.
    origin: Option<(Duration, Duration)>,
    /// Rings when the next job is due. Tokio's timer would add a millisecond or two to every latency.
    alarm: Option<JoinHandle<()>>,
    flying: FuturesUnordered<LocalBoxFuture<'a, (Ticket, Played)>>,
    flying_bytes: usize,
    /// Each lane that has a job in flight, with those behind it.
    lanes: FxHashMap<u64, VecDeque<(Ticket, Job)>>,
    waiting_bytes: usize,
    places: u64,
    output: Option<Writing>,
    progress: Progress,
    /// The earliest in the file, by their places.
    differences: Vec<(u64, String)>,
    warnings: Vec<String>,
}

impl<'a> Engine<'a> {
    pub async fn run(
        server: &Server,
        feed: Feed,
        output: Option<Writing>,
        pace: Pace,
        tolerance: Option<Tolerance>,
    ) -> Result<Finished> {
        let baseline = sample(server).await;
        let stage = Stage {
            server,
            began: Instant::now(),
            speed: pace.speed,
            tolerance,
            keeps_responses: output.is_some(),
            first_id: fastrand::u64(1 << 32..1 << 52),
            tally: Default::default(),
        };
        let note = |found| stage.tally.borrow_mut().server(stage.began.elapsed(), found);
        baseline.into_iter().for_each(note);
        let mut engine = Engine::new(&stage, pace.concurrency, output);
        let ending = tokio::select! {
            ending = engine.play_all(feed) => ending,
            stopped = interruption() => Ending::Stopped(stopped?.into()),
            () = watch(server, baseline.is_some(), note) => unreachable!("it never ends"),
        };
        let (elapsed, paced) = (stage.began.elapsed(), engine.origin.is_some());
        if baseline.is_some() && matches!(ending, Ending::Complete) {
            sample(server).await.into_iter().for_each(note);
        }
        let Engine { output, differences, warnings, .. } = { engine };
        let ending = match output.map(|output| output.finish(matches!(ending, Ending::Complete))) {
            Some(Err(cause)) => Ending::Stopped(cause),
            _ => ending,
        };
        let differences = differences.into_iter().map(|(_, difference)| difference).collect();
        Ok(Finished {
            tally: stage.tally.take(),
            elapsed,
            paced,
            differences,
            warnings,
            earlier_faults: 0,
            ending,
        })
    }

    fn new(stage: &'a Stage<'a>, concurrency: Option<NonZeroUsize>, output: Option<Writing>) -> Self {
        Self {
            stage,
            concurrency,
            upcoming: VecDeque::new(),
            origin: None,
            alarm: None,
            flying: FuturesUnordered::new(),
            flying_bytes: 0,
            lanes: FxHashMap::default(),
            waiting_bytes: 0,
            places: 0,
            output,
            progress: Progress::new(),
            differences: Vec::new(),
            warnings: Vec::new(),
        }
    }

    async fn play_all(&mut self, mut feed: Feed) -> Ending {
        let mut ending = None;
        let mut redraw = pin!(interval(SAMPLE_INTERVAL));
        redraw.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while self.admit() {}
            if self.flying.is_empty()
                && self.upcoming.is_empty()
                && let Some(ending) = ending
            {
                return ending;
            }
            tokio::select! {
                biased;
                _ = redraw.tick() => self.progress.draw(self.flying.len()),
                Some(_) = OptionFuture::from(self.alarm.as_mut()) => self.alarm = None,
                supply = feed.next(), if self.upcoming.is_empty() && ending.is_none() => match supply {
                    Supply::Jobs(jobs) => self.upcoming = jobs.into(),
                    Supply::End { warnings, error } => {
                        self.warnings = warnings;
                        ending = Some(error.map_or(Ending::Complete, Ending::BadInput));
                    }
                },
                Some((ticket, played)) = self.flying.next() => {
                    if let Err(cause) = self.land(ticket, played).await {
                        return Ending::Stopped(cause);
                    }
                }
            }
        }
    }

    /// Takes the file's next job, if it is due and there is room.
    fn admit(&mut self) -> bool {
        let Some(job) = self.upcoming.front() else { return false };
        let scheduled = job.at.and_then(|at| self.stage.speed.scale(at)).map(|at| {
            let (sent, first) = *self.origin.get_or_insert_with(|| (self.stage.began.elapsed(), at));
            sent + at.saturating_sub(first)
        });
        let usual = if scheduled.is_some() { PACED_CONCURRENCY } else { CONCURRENCY };
        if self.flying.len() >= self.concurrency.map_or(usual, usize::from)
            || self.flying_bytes >= FLYING_BYTES
            || self.waiting_bytes >= WAITING_BYTES
        {
            return false;
        }
        if let Some(due) = scheduled.map(|time| self.stage.began + time).filter(|&due| due > Instant::now()) {
            let wait = move || std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.alarm.get_or_insert_with(|| spawn_blocking(wait));
            return false;
        }
        let job = self.upcoming.pop_front().expect("it was just looked at");
        let ticket = Ticket { place: self.places, bytes: job.bytes(), scheduled };
        self.places += u64::from(job.is_counted());
        match job.lane.map(|lane| self.lanes.entry(lane)) {
            Some(Entry::Occupied(mut lane)) => {
                self.waiting_bytes += ticket.bytes;
                lane.get_mut().push_back((ticket, job));
                return true;
            }
            Some(Entry::Vacant(lane)) => _ = lane.insert(VecDeque::new()),
            None => {}
        }
        self.launch(ticket, job);
        true
    }

    fn launch(&mut self, ticket: Ticket, job: Job) {
        let stage = self.stage;
        self.flying_bytes += ticket.bytes;
        self.flying.push(Box::pin(async move { (ticket, stage.play(job, ticket.scheduled).await) }));
    }

    /// Fails with the reason to stop.
    async fn land(&mut self, ticket: Ticket, played: Played) -> Result<(), String> {
        self.flying_bytes -= ticket.bytes;
        if let Some(lane) = played.job.lane {
            // The next takes this one's place in flight.
            match self.lanes.get_mut(&lane).and_then(VecDeque::pop_front) {
                Some((ticket, job)) => {
                    self.waiting_bytes -= ticket.bytes;
                    self.launch(ticket, job);
                }
                None => _ = self.lanes.remove(&lane),
            }
        }
        if played.job.is_counted() {
            self.stage.tally.borrow_mut().add(&played.outcome);
            self.progress
                .add(played.job.share, played.outcome.mismatched || played.outcome.failure.is_some());
            if let Some(difference) = &played.difference {
                let index = self.differences.partition_point(|(place, _)| *place < ticket.place);
                self.differences
                    .insert(index, (ticket.place, format!("{}: {difference}", played.job.title())));
                self.differences.truncate(DIFFERENCES_SHOWN);
            }
        }
        match &self.output {
            _ if played.is_lost => Err(format!("the server has gone: {}", played.status.message())),
            _ if let Role::Repeat { must_succeed } = played.job.role
                && (played.status.code() == Code::Unavailable
                    || must_succeed && played.outcome.failure.is_some()) =>
            {
                Err(format!("cannot run {} again: {}", played.job.title(), played.status.message()))
            }
            Some(output) if played.job.is_counted() => output.put(ticket.place, played).await,
            _ => Ok(()),
        }
    }
}

async fn interruption() -> Result<&'static str> {
    let listen =
        |kind| signal(kind).map_err(|error| Error::Internal(format!("cannot handle signals: {error}")));
    let (mut interrupt, mut terminate) = (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?);
    tokio::select! {
        _ = interrupt.recv() => Ok("the replay was interrupted"),
        _ = terminate.recv() => Ok("the replay was terminated"),
    }
}

/// Never ends.
async fn watch(server: &Server, has_status: bool, note: impl Fn(ServerSample)) {
    if !has_status {
        return std::future::pending().await;
    }
    loop {
        sleep(SAMPLE_INTERVAL).await;
        sample(server).await.into_iter().for_each(&note);
    }
}

/// Only stepserve gives one.
async fn sample(server: &Server) -> Option<ServerSample> {
    let status = server.status().await.ok()?;
    Some(ServerSample {
        steps: status.models.iter().map(|model| model.steps).sum(),
        rows: status.models.iter().map(|model| model.rows).sum(),
        active_bytes: status.devices.iter().map(|device| device.active_bytes).sum(),
        reserved_bytes: status.devices.iter().map(|device| device.reserved_bytes).sum(),
    })
}

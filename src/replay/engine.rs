//! Sends each job when it is due and there is room, and a sequence's jobs one after another.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::num::NonZeroUsize;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::{LocalBoxFuture, OptionFuture};
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustc_hash::FxHashMap;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::compare::Tolerance;
use super::input::{JobBatch, JobReader};
use super::job::{Job, Role};
use super::output::ResultWriter;
use super::pace::Pace;
use super::play::{Played, Player};
use super::progress::ReplayProgress;
use super::server::Server;
use super::summary::{Mismatch, ServerSample};
use super::{Ending, Finished};
use crate::api::Result;
use crate::sys::{StopSignal, StopSignals};
use crate::wire::status::Code;

const CONCURRENCY: usize = 64;
/// An open loop has no limit but the streams that a connection carries.
const PACED_CONCURRENCY: usize = 4096;
const IN_FLIGHT_BYTES: usize = 256 << 20;
/// Of jobs behind an earlier one of their sequence: how far to read on in search of other sequences.
const WAITING_BYTES: usize = 4 << 20;
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// What the engine knows of a job that it has admitted.
#[derive(Clone, Copy)]
struct Admission {
    /// Its place among the results.
    place: u64,
    bytes: usize,
    scheduled: Option<Duration>,
}

pub struct Engine<'a> {
    player: &'a Player<'a>,
    concurrency: Option<NonZeroUsize>,
    /// Read, and yet to be admitted.
    upcoming: VecDeque<Job>,
    /// When the first job with a time was sent, and that time.
    origin: Option<(Duration, Duration)>,
    /// Ends when the next job is due. Tokio's timer would add a millisecond or two to every latency.
    timer: Option<JoinHandle<()>>,
    in_flight: FuturesUnordered<LocalBoxFuture<'a, (Admission, Played)>>,
    in_flight_bytes: usize,
    /// Each sequence that has a job under way, with those behind it. A branch may wait in two places.
    sequences_in_flight: FxHashMap<u64, VecDeque<Rc<(Admission, Job)>>>,
    /// Jobs whose turn in their sequences has come.
    released: VecDeque<(Admission, Job)>,
    waiting_bytes: usize,
    places: u64,
    output: Option<ResultWriter>,
    progress: ReplayProgress,
    /// The earliest in the file, with its place.
    first_difference: Option<(u64, String)>,
    warnings: Vec<String>,
}

impl<'a> Engine<'a> {
    pub async fn run(
        server: &Server,
        reader: JobReader,
        output: Option<ResultWriter>,
        pace: Pace,
        tolerance: Option<Tolerance>,
    ) -> Result<Finished> {
        let baseline = sample(server).await;
        let player = Player {
            server,
            began: Instant::now(),
            speed: pace.speed,
            tolerance,
            keeps_responses: output.is_some(),
            first_id: fastrand::u64(1 << 32..1 << 52),
            measurements: Default::default(),
        };
        let note = |found| player.measurements.borrow_mut().server(player.began.elapsed(), found);
        baseline.into_iter().for_each(note);
        let mut engine = Engine::new(&player, pace.concurrency, output);
        let ending = tokio::select! {
            ending = engine.play_all(reader) => ending,
            stopped = interruption() => Ending::Stopped(stopped?.into()),
            () = watch(server, note), if baseline.is_some() => unreachable!("it never ends"),
        };
        let (elapsed, paced) = (player.began.elapsed(), engine.origin.is_some());
        if baseline.is_some() && matches!(ending, Ending::Complete) {
            sample(server).await.into_iter().for_each(note);
        }
        let Engine { output, first_difference, warnings, .. } = { engine };
        let ending = match output.map(|output| output.finish(matches!(ending, Ending::Complete))) {
            Some(Err(cause)) => Ending::Stopped(cause),
            _ => ending,
        };
        Ok(Finished {
            tally: player.measurements.take(),
            elapsed,
            paced,
            first_difference: first_difference.map(|(_, sentence)| sentence),
            warnings,
            earlier_faults: 0,
            ending,
        })
    }

    fn new(player: &'a Player<'a>, concurrency: Option<NonZeroUsize>, output: Option<ResultWriter>) -> Self {
        Self {
            player,
            concurrency,
            upcoming: VecDeque::new(),
            origin: None,
            timer: None,
            in_flight: FuturesUnordered::new(),
            in_flight_bytes: 0,
            sequences_in_flight: FxHashMap::default(),
            released: VecDeque::new(),
            waiting_bytes: 0,
            places: 0,
            output,
            progress: ReplayProgress::new(),
            first_difference: None,
            warnings: Vec::new(),
        }
    }

    async fn play_all(&mut self, mut reader: JobReader) -> Ending {
        let mut ending = None;
        let mut redraw = interval(SAMPLE_INTERVAL);
        redraw.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            while self.admit() {}
            if self.in_flight.is_empty()
                && self.upcoming.is_empty()
                && let Some(ending) = ending
            {
                return ending;
            }
            tokio::select! {
                biased;
                _ = redraw.tick() => self.progress.draw(self.in_flight.len()),
                Some(_) = OptionFuture::from(self.timer.as_mut()) => self.timer = None,
                batch = reader.next(), if self.upcoming.is_empty() && ending.is_none() => match batch {
                    JobBatch::Jobs(jobs) => self.upcoming = jobs.into(),
                    JobBatch::End { warnings, error } => {
                        self.warnings = warnings;
                        ending = Some(error.map_or(Ending::Complete, Ending::BadInput));
                    }
                },
                Some((admission, played)) = self.in_flight.next() => {
                    if let Err(cause) = self.complete(admission, played).await {
                        return Ending::Stopped(cause);
                    }
                }
            }
        }
    }

    /// Takes a job that has been released, or else the file's next, if it is due and there is room.
    fn admit(&mut self) -> bool {
        if let Some(scheduled) = self.released.front().map(|(admission, _)| admission.scheduled) {
            let Some((admission, job)) =
                self.has_place(scheduled).then(|| self.released.pop_front()).flatten()
            else {
                return false;
            };
            self.waiting_bytes -= admission.bytes;
            self.launch(admission, job);
            return true;
        }
        let Some(job) = self.upcoming.front() else { return false };
        let scheduled = job.at.and_then(|at| self.player.speed.scale(at)).map(|at| {
            let (sent, first) = *self.origin.get_or_insert_with(|| (self.player.began.elapsed(), at));
            sent + at.saturating_sub(first)
        });
        if !self.has_place(scheduled)
            || self.in_flight_bytes >= IN_FLIGHT_BYTES
            || self.waiting_bytes >= WAITING_BYTES
        {
            return false;
        }
        if let Some(due) = scheduled.map(|time| self.player.began + time).filter(|&due| due > Instant::now())
        {
            let wait = move || std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.timer.get_or_insert_with(|| spawn_blocking(wait));
            return false;
        }
        let job = self.upcoming.pop_front().expect("it was just looked at");
        let admission = Admission { place: self.places, bytes: job.bytes(), scheduled };
        self.places += u64::from(job.is_counted());
        let (numbers, waiting) = (job.sequence_numbers(), Rc::new((admission, job)));
        for number in numbers {
            match self.sequences_in_flight.entry(number) {
                Entry::Occupied(mut queue) => queue.get_mut().push_back(waiting.clone()),
                Entry::Vacant(entry) => _ = entry.insert(VecDeque::new()),
            }
        }
        match Rc::into_inner(waiting) {
            Some((admission, job)) => self.launch(admission, job),
            None => self.waiting_bytes += admission.bytes,
        }
        true
    }

    fn has_place(&self, scheduled: Option<Duration>) -> bool {
        let usual = if scheduled.is_some() { PACED_CONCURRENCY } else { CONCURRENCY };
        self.in_flight.len() < self.concurrency.map_or(usual, usize::from)
    }

    fn launch(&mut self, admission: Admission, job: Job) {
        let player = self.player;
        self.in_flight_bytes += admission.bytes;
        let play = async move { (admission, player.play(job, admission.scheduled).await) };
        self.in_flight.push(Box::pin(play));
    }

    /// Fails with the reason to stop.
    async fn complete(&mut self, admission: Admission, played: Played) -> Result<(), String> {
        self.in_flight_bytes -= admission.bytes;
        for number in played.job.sequence_numbers() {
            match self.sequences_in_flight.get_mut(&number).and_then(VecDeque::pop_front) {
                Some(next) => self.released.extend(Rc::into_inner(next)),
                None => _ = self.sequences_in_flight.remove(&number),
            }
        }
        let Played { job, outcome, status, .. } = &played;
        if job.is_counted() {
            let mut measurements = self.player.measurements.borrow_mut();
            measurements.add(&job.model, outcome);
            self.progress.add(job.share, outcome.is_fault());
            if let Some((difference, size)) = played.difference.as_ref().zip(outcome.largest_difference) {
                let (place, sentence) = (admission.place, format!("{}: {difference}", job.title()));
                if self.first_difference.as_ref().is_none_or(|(first, _)| place < *first) {
                    self.first_difference = Some((place, sentence.clone()));
                }
                measurements.mismatch(&job.model, Mismatch { size, place, sentence });
            }
        }
        match &self.output {
            _ if played.is_lost => Err(format!("the server has gone: {}", status.message())),
            _ if let Role::Repeat { must_succeed } = job.role
                && (status.code() == Code::Unavailable || must_succeed && outcome.failure.is_some()) =>
            {
                Err(format!("cannot run {} again: {}", job.title(), status.message()))
            }
            Some(output) if job.is_counted() => output.put(admission.place, played).await,
            _ => Ok(()),
        }
    }
}

async fn interruption() -> Result<&'static str> {
    Ok(match StopSignals::listen()?.next().await {
        StopSignal::Interrupt => "the replay was interrupted",
        StopSignal::Terminate => "the replay was terminated",
    })
}

/// Never ends.
async fn watch(server: &Server, note: impl Fn(ServerSample)) {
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

//! How many compute threads a model's steps get.
//!
//! OpenMP's threads spin while they wait for each other. That is fastest on idle cores, but wastes the time that
//! a partner needs on shared ones. So a model uses every thread until they are seen to wait for cores. Then it
//! times fewer, and keeps the count that is faster. Time is an argument throughout.
//!
//! Threads that have just woken may share one core until the system spreads them. So the larger count always gets
//! the better of two windows.

use std::time::{Duration, Instant};

use crate::sys::CoreTime;

const BRIEF_STEP: Duration = Duration::from_millis(2);
/// One slow step may only have met cold memory, so it takes this much in a row to show a heavy model.
const SLOW_STREAK: Duration = Duration::from_millis(20);
/// A brief step takes back only its own share of that, since a heavy model has them too: its start program, or a
/// request that reads state. This bounds how many it takes to show that a model has become light.
const LONGEST_STREAK: Duration = Duration::from_millis(200);

/// A count of threads is timed over this much stepping, which is several of the system's time slices.
const WINDOW: Duration = Duration::from_millis(30);
/// Cores count as shared when the threads spend this part of their time waiting for one.
const SHARED_FROM: f64 = 0.1;
/// Threads must also have waited for this many windows, which is more than a trial can lose. So a passing neighbour
/// does not cost a slow model a trial.
const WINDOWS_WAITED: u32 = 2;
/// Fewer threads must take less than this part of the time that more took.
const CLEAR_GAIN: f64 = 0.9;
/// The pause between trials doubles from the first of these to the second while they change nothing.
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(1600);
/// The model must also step for this many times what the last trial lost, which bounds the cost of trying. Idle
/// time does not count, or each short request to a slow model could pay for a trial.
const STEPPING_PER_LOSS: u32 = 40;
/// Fewer threads are not tried if a step might then take longer than this.
const LONGEST_TRIAL_STEP: Duration = Duration::from_secs(1);

#[derive(Default, Clone, Copy)]
struct Window {
    time: Duration,
    steps: u32,
}

impl Window {
    fn mean(self) -> Duration {
        self.time / self.steps
    }
}

#[derive(Clone, Copy)]
struct ThreadTrial {
    threads: usize,
    /// The mean step just before it.
    to_beat: Duration,
    /// What an earlier window of this trial lost.
    lost: Option<Duration>,
}

pub(super) struct ThreadPolicy {
    all: usize,
    chosen: usize,
    window: Window,
    /// The mean step of the window before, if that had the same threads.
    last_mean: Option<Duration>,
    trial: Option<ThreadTrial>,
    trials: usize,
    next_trial: Option<Instant>,
    pause: Duration,
    stepping_before_trial: Duration,
    core_time: CoreTime,
    /// How long the threads have waited for cores since those last counted as idle.
    waited: Duration,
    /// The CPU time of steps on one thread beside traffic, less the brief ones since.
    slow_streak: Duration,
}

impl ThreadPolicy {
    pub fn new(threads: usize) -> Self {
        Self {
            all: threads,
            chosen: threads,
            window: Window::default(),
            last_mean: None,
            trial: None,
            trials: 0,
            next_trial: None,
            pause: SHORTEST_PAUSE,
            stepping_before_trial: Duration::ZERO,
            core_time: CoreTime::default(),
            waited: Duration::ZERO,
            slow_streak: Duration::ZERO,
        }
    }

    /// `beside_traffic` means that the front end is busy and cores are few. Spinning threads then take
    /// more from it than they give a brief step.
    pub fn threads(&self, beside_traffic: bool) -> usize {
        if beside_traffic && self.slow_streak < SLOW_STREAK {
            return 1;
        }
        self.trial.map_or(self.chosen, |trial| trial.threads)
    }

    /// `cpu_time` is that of the worker's own thread.
    pub fn stepped_beside_traffic(&mut self, threads: usize, cpu_time: Duration) {
        if cpu_time * (threads as u32) < BRIEF_STEP {
            self.slow_streak = self.slow_streak.saturating_sub(BRIEF_STEP);
        } else if threads == 1 {
            // A shared step proves nothing by being slow: it may have spun for a thread that had lost its core.
            self.slow_streak = LONGEST_STREAK.min(self.slow_streak + cpu_time);
        }
    }

    /// Times a step that ended at `now`. `core_time` is slow, and is called at most once in `SHORTEST_PAUSE`.
    pub fn stepped(
        &mut self,
        threads: usize,
        took: Duration,
        now: Instant,
        core_time: impl FnOnce() -> Option<CoreTime>,
    ) {
        if self.all == 1 || threads != self.threads(false) {
            return;
        }
        self.stepping_before_trial = self.stepping_before_trial.saturating_sub(took);
        self.window = Window { time: self.window.time + took, steps: self.window.steps + 1 };
        if self.window.time < WINDOW {
            return;
        }
        let window = std::mem::take(&mut self.window);
        if let Some(trial) = self.trial.take() {
            self.last_mean = None;
            return self.judge(trial, window, now);
        }
        let Some(last_mean) = self.last_mean.replace(window.mean()) else { return };
        if self.stepping_before_trial.is_zero() && self.next_trial.is_none_or(|due| due <= now) {
            self.next_trial = Some(now + SHORTEST_PAUSE);
            if self.chosen < self.all || self.cores_are_shared(core_time(), window.time) {
                self.trial = self.plan_trial(window.mean().min(last_mean));
            }
        }
    }

    /// Where the system does not say, only timing can tell.
    fn cores_are_shared(&mut self, total: Option<CoreTime>, window: Duration) -> bool {
        let Some(total) = total else { return true };
        let before = std::mem::replace(&mut self.core_time, total);
        let waited = total.waited.saturating_sub(before.waited);
        let is_shared = waited > (waited + total.ran.saturating_sub(before.ran)).mul_f64(SHARED_FROM);
        self.waited = if is_shared { self.waited + waited } else { Duration::ZERO };
        self.waited > window * WINDOWS_WAITED
    }

    /// Takes the other counts in turn. Half of the threads suits a large machine with a few busy cores.
    fn plan_trial(&mut self, to_beat: Duration) -> Option<ThreadTrial> {
        let mut counts = vec![self.all, self.all / 2, 1];
        counts.dedup();
        let is_safe = |threads: usize| to_beat * self.chosen as u32 <= LONGEST_TRIAL_STEP * threads as u32;
        counts.retain(|&threads| threads > self.chosen || (threads < self.chosen && is_safe(threads)));
        let threads = *counts.get(self.trials.checked_rem(counts.len())?)?;
        self.trials += 1;
        Some(ThreadTrial { threads, to_beat, lost: None })
    }

    /// A draw goes to more threads, so that a model returns to its usual count, and rounding, on idle cores.
    fn judge(&mut self, trial: ThreadTrial, window: Window, now: Instant) {
        let ThreadTrial { threads, to_beat, .. } = trial;
        let lost = trial.lost.unwrap_or_default() + window.time.saturating_sub(to_beat * window.steps);
        let wins = match threads < self.chosen {
            true => window.mean() < to_beat.mul_f64(CLEAR_GAIN),
            false => window.mean().mul_f64(CLEAR_GAIN) <= to_beat,
        };
        if wins {
            tracing::debug!(threads, step = ?window.mean(), before = ?to_beat, "changed a model's threads");
            (self.chosen, self.pause) = (threads, SHORTEST_PAUSE);
        } else if threads > self.chosen && trial.lost.is_none() {
            self.trial = Some(ThreadTrial { lost: Some(lost), ..trial });
            return;
        } else {
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
        self.next_trial = Some(now + self.pause);
        self.stepping_before_trial = if wins { Duration::ZERO } else { lost * STEPPING_PER_LOSS };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A model that steps without a break, on cores whose state the test decides.
    struct Simulation {
        policy: ThreadPolicy,
        now: Instant,
        core_time: Option<CoreTime>,
        readings: u32,
        rng: fastrand::Rng,
    }

    impl Simulation {
        fn new(threads: usize) -> Self {
            let (policy, rng) = (ThreadPolicy::new(threads), fastrand::Rng::with_seed(1));
            Self { policy, now: Instant::now(), core_time: Some(CoreTime::default()), readings: 0, rng }
        }

        /// Steps take `micros(threads)`, give or take a fifth. Returns each step's count of threads.
        fn run(&mut self, seconds: u64, waiting: f64, micros: impl Fn(usize) -> u64) -> Vec<usize> {
            let (end, mut counts) = (self.now + Duration::from_secs(seconds), Vec::new());
            while self.now < end {
                let threads = self.policy.threads(false);
                let took = Duration::from_micros(micros(threads)).mul_f64(0.8 + 0.4 * self.rng.f64());
                self.now += took;
                if let Some(CoreTime { ran, waited }) = &mut self.core_time {
                    (*ran, *waited) = (*ran + took.mul_f64(1.0 - waiting), *waited + took.mul_f64(waiting));
                }
                self.policy.stepped(threads, took, self.now, || {
                    self.readings += 1;
                    self.core_time
                });
                counts.push(threads);
            }
            counts
        }

        /// The rate over `seconds`, as a part of what the best count gives.
        fn efficiency(&mut self, seconds: u64, waiting: f64, micros: impl Fn(usize) -> u64) -> f64 {
            let best = (1..=self.policy.all).map(&micros).min().unwrap();
            (self.run(seconds, waiting, micros).len() as u64 * best) as f64 / (seconds * 1_000_000) as f64
        }
    }

    fn idle(threads: usize) -> u64 {
        1000 / threads as u64
    }

    fn collapsing(threads: usize) -> u64 {
        if threads == 1 { 2000 } else { 20_000 }
    }

    #[test]
    fn idle_cores_get_every_thread_at_every_step_and_are_seldom_asked() {
        let mut simulation = Simulation::new(8);
        assert!(simulation.run(10, 0.02, idle).iter().all(|&threads| threads == 8));
        assert!(simulation.readings <= 50, "{}", simulation.readings);
    }

    #[test]
    fn a_passing_neighbour_does_not_cost_a_slow_model_a_trial() {
        let (mut simulation, micros) = (Simulation::new(2), |threads| 400_000 / threads as u64);
        for waiting in [0.15, 0.0].repeat(10) {
            assert!(simulation.run(1, waiting, micros).iter().all(|&threads| threads == 2));
        }
        assert!(simulation.run(10, 0.15, micros).contains(&1));
    }

    #[test]
    fn it_follows_neighbours_that_come_and_go() {
        for core_time in [Some(CoreTime::default()), None] {
            let mut simulation = Simulation { core_time, ..Simulation::new(2) };
            for _ in 0..3 {
                assert!(simulation.efficiency(30, 0.0, idle) > 0.93);
                assert!(simulation.efficiency(30, 0.5, collapsing) > 0.9);
            }
            simulation.run(3, 0.0, idle);
            assert_eq!(simulation.policy.chosen, 2);
        }
    }

    #[test]
    fn a_large_machine_with_a_few_busy_cores_keeps_half_of_its_threads() {
        let micros = |threads| if threads > 8 { 5000 } else { 8000 / threads as u64 };
        assert!(Simulation::new(16).efficiency(60, 0.2, micros) > 0.93);
    }

    #[test]
    fn trials_cost_little_where_all_threads_stay_best() {
        for step_micros in [100, 10_000, 200_000] {
            let micros = |threads| 4 * step_micros / threads as u64;
            assert!(Simulation::new(4).efficiency(300, 0.5, micros) > 0.95, "{step_micros}");
        }
    }

    #[test]
    fn a_model_that_threads_do_not_help_loses_nothing_and_keeps_its_count() {
        let mut simulation = Simulation::new(2);
        assert!(simulation.efficiency(10, 0.5, |_| 50) > 0.99);
        assert_eq!(simulation.policy.chosen, 2);
    }

    #[test]
    fn a_long_step_is_never_tried_on_fewer_threads() {
        let counts = Simulation::new(8).run(100, 0.5, |threads| 8_000_000 / threads as u64);
        assert!(counts.iter().all(|&threads| threads == 8));
    }

    #[test]
    fn beside_traffic_a_model_has_one_thread_until_its_steps_on_one_thread_are_slow() {
        let mut policy = ThreadPolicy::new(2);
        policy.stepped_beside_traffic(2, SLOW_STREAK * 10);
        policy.stepped_beside_traffic(1, SLOW_STREAK / 2);
        assert_eq!((policy.threads(true), policy.threads(false)), (1, 2));
        policy.stepped_beside_traffic(1, SLOW_STREAK / 2);
        policy.stepped_beside_traffic(2, BRIEF_STEP / 2);
        assert_eq!(policy.threads(true), 2);
        policy.stepped_beside_traffic(2, BRIEF_STEP / 4);
        assert_eq!(policy.threads(true), 1);
    }

    #[test]
    fn short_requests_to_a_slow_model_do_not_each_pay_for_a_trial() {
        let (mut policy, mut now, mut trials) = (ThreadPolicy::new(2), Instant::now(), 0);
        for step in 0..400 {
            let threads = policy.threads(false);
            let took = Duration::from_millis(200) / threads as u32;
            now += took + Duration::from_secs(if step % 8 == 0 { 60 } else { 0 });
            policy.stepped(threads, took, now, || None);
            trials += usize::from(threads == 1);
        }
        assert!((1..=10).contains(&trials), "{trials}");
    }

    #[test]
    fn a_slow_step_after_threads_wake_neither_loses_them_nor_keeps_them_away() {
        for chosen in [2, 1] {
            let (mut policy, mut now) = (ThreadPolicy { chosen, ..ThreadPolicy::new(2) }, Instant::now());
            let mut are_awake = false;
            for step in 0..200 {
                let threads = policy.threads(false);
                let millis = if threads == 1 {
                    95
                } else if are_awake {
                    55
                } else {
                    165
                };
                are_awake = threads == 2 && step % 12 != 11;
                now += Duration::from_millis(millis);
                policy.stepped(threads, Duration::from_millis(millis), now, || None);
                assert!(policy.chosen == 2 || chosen == 1 && step < 4, "step {step}");
            }
        }
    }

    #[test]
    fn a_brief_start_program_does_not_cost_a_heavy_model_its_threads() {
        let mut policy = ThreadPolicy::new(2);
        policy.stepped_beside_traffic(1, SLOW_STREAK * 100);
        policy.stepped_beside_traffic(2, BRIEF_STEP / 100);
        assert_eq!(policy.threads(true), 2);
        (0..100).for_each(|_| policy.stepped_beside_traffic(2, BRIEF_STEP / 100));
        assert_eq!(policy.threads(true), 1);
    }
}

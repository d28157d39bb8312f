//! The order in which masks are computed: requests take turns, and those that have been slow have their own queue.
//!
//! A request has one job in flight, because its matchers share a lock and a second thread would only wait for it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// A request is slow once its jobs have taken `SLOW_DEBT` more than `ALLOWANCE` each.
const ALLOWANCE: Duration = Duration::from_millis(1);
const SLOW_DEBT: Duration = Duration::from_millis(10);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Quick,
    Slow,
}

/// One request's jobs. They need no bound, since a choice has one at a time.
pub struct Backlog<J> {
    jobs: VecDeque<J>,
    /// It is in a lane, or one of its jobs is running.
    is_active: bool,
    debt: Duration,
    /// It doubles each time the request turns slow. So one slow start is soon forgiven, and a habit is not.
    most_debt: Duration,
}

pub type SharedBacklog<J> = Arc<Mutex<Backlog<J>>>;

impl<J> Default for Backlog<J> {
    fn default() -> Self {
        Self { jobs: VecDeque::new(), is_active: false, debt: Duration::ZERO, most_debt: SLOW_DEBT }
    }
}

impl<J> Backlog<J> {
    fn lane(&self) -> Lane {
        if self.debt > SLOW_DEBT { Lane::Slow } else { Lane::Quick }
    }

    fn charge(&mut self, took: Duration) {
        let debt = (self.debt + took).saturating_sub(ALLOWANCE);
        if self.lane() == Lane::Quick && debt > SLOW_DEBT {
            self.most_debt = self.most_debt.saturating_mul(2);
        }
        self.debt = debt.min(self.most_debt);
    }
}

pub struct Lanes<J> {
    queues: [Mutex<VecDeque<SharedBacklog<J>>>; 2],
    added: [Condvar; 2],
}

impl<J> Lanes<J> {
    pub const fn new() -> Self {
        Self { queues: [const { Mutex::new(VecDeque::new()) }; 2], added: [const { Condvar::new() }; 2] }
    }

    pub fn add(&self, request: &SharedBacklog<J>, job: J) {
        let mut backlog = request.lock();
        backlog.jobs.push_back(job);
        if !std::mem::replace(&mut backlog.is_active, true) {
            let lane = backlog.lane() as usize;
            drop(backlog);
            self.queues[lane].lock().push_back(request.clone());
            self.added[lane].notify_one();
        }
    }

    pub fn wait(&self, lane: Lane) {
        self.added[lane as usize]
            .wait_while(&mut self.queues[lane as usize].lock(), |queue| queue.is_empty());
    }

    /// Gives the next job, if there is one, to `run`, which says how long it took. Call it until it returns false.
    pub fn run_next(&self, lane: Lane, run: impl FnOnce(J) -> Duration) -> bool {
        let Some(request) = self.queues[lane as usize].lock().pop_front() else { return false };
        let job = request.lock().jobs.pop_front().expect("a request in a lane has a job");
        let took = run(job);
        let mut backlog = request.lock();
        backlog.charge(took);
        backlog.is_active = !backlog.jobs.is_empty();
        if backlog.is_active {
            let next = backlog.lane();
            drop(backlog);
            self.queues[next as usize].lock().push_back(request);
            // This thread is about to look at its own lane.
            if next != lane {
                self.added[next as usize].notify_one();
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_take_turns_with_one_job_in_flight() {
        let (lanes, many, one) = (Lanes::new(), Arc::default(), Arc::default());
        (0..3).for_each(|job| lanes.add(&many, job));
        lanes.run_next(Lane::Quick, |_| {
            lanes.add(&many, 3);
            assert!(!lanes.run_next(Lane::Quick, |_| ALLOWANCE), "a second thread took a sibling");
            ALLOWANCE
        });
        lanes.add(&one, 9);
        let mut order = Vec::new();
        while lanes.run_next(Lane::Quick, |job| {
            order.push(job);
            ALLOWANCE
        }) {}
        assert_eq!(order, [1, 9, 2, 3]);
    }

    #[test]
    fn a_request_stays_in_the_slow_lane_for_longer_each_time() {
        let (lanes, request) = (Lanes::new(), Arc::default());
        (0..200).for_each(|job| lanes.add(&request, job));
        let stays = [(); 3].map(|()| {
            assert!(lanes.run_next(Lane::Quick, |_| Duration::from_secs(1)));
            (0..).take_while(|_| lanes.run_next(Lane::Slow, |_| Duration::ZERO)).count()
        });
        assert_eq!(stays, [10, 30, 70]);
    }
}

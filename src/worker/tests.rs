//! The worker's promises to callers, with an executor that misbehaves on demand.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::reply::{ReplyReceiver, ReplySender};
use super::*;
use crate::api::Error;
use crate::schedule::RequestKey;
use crate::telemetry::Metrics;
use crate::torch::Device;

/// Holds its jobs, and fails its first step once told how.
struct Doomed {
    held: Vec<ReplySender>,
    stepping: mpsc::Sender<()>,
    panics: mpsc::Receiver<bool>,
}

impl Executor for Doomed {
    type Job = ReplySender;

    fn submit(&mut self, job: ReplySender, _: &mut Context) {
        self.held.push(job);
    }

    fn poll(&mut self, context: &mut Context) -> ExecutorStatus {
        let empty = self.held.is_empty();
        ExecutorStatus {
            next_step: (!empty).then_some(context.now),
            next_deadline: None,
            has_requests: !empty,
            empty,
        }
    }

    fn launch(&mut self, _: &mut Context) -> Result<Launch, Fatal> {
        self.stepping.send(()).unwrap();
        assert!(!self.panics.recv().unwrap(), "a bug");
        Err(Fatal("poisoned".into()))
    }

    fn notice(&mut self, _: RequestKey, _: &mut Context) {}
    fn drop_idle(&mut self, _: &mut Context) {}
    fn abort(&mut self, _: &str, _: &mut Context) {}
}

#[test]
fn a_poisoned_device_or_a_panic_fails_every_caller_and_stops_the_worker() {
    for (panics, cause) in [(false, "poisoned"), (true, "panicked")] {
        let ((stepping, in_step), (fail, failing), (exited, exit)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        let worker = spawn(move |outcome| exited.send(outcome).unwrap());
        let port = worker.install(Doomed { held: Vec::new(), stepping, panics: failing });
        let (queue_budget, metrics) =
            (QueueBudget::new(1 << 20), Metrics::new(Device::PLAIN_CPU).of_model("doomed"));
        let submit = || port.submit(queue_budget.admit(0).unwrap(), metrics.wait(), |replier| replier);

        let running = submit().unwrap();
        in_step.recv().unwrap();
        let in_inbox = submit().unwrap();
        assert!(worker.is_running());
        fail.send(panics).unwrap();

        assert!(exit.recv().unwrap().unwrap_err().to_string().contains(cause));
        assert!(!worker.is_running());
        for mut answers in Vec::<ReplyReceiver>::from([running, in_inbox]) {
            let event = answers.poll_next(&mut std::task::Context::from_waker(Waker::noop()));
            assert!(matches!(event, Poll::Ready(Err(Error::Internal(_)))));
        }
        assert!(matches!(submit(), Err(Error::Unavailable(_))));
        assert_eq!((queue_budget.held_bytes(), metrics.requests_waiting.get()), (0, 0));
    }
}

/// Does what each job says, and counts the times that it is polled.
#[derive(Default)]
struct Scripted {
    polls: Arc<AtomicUsize>,
    steps_left: usize,
    /// When its idle sequence expires.
    expires: Option<Instant>,
    events: Option<mpsc::Sender<&'static str>>,
    /// If present, a step stays in flight, and its launch waits for a word from here.
    launches: Option<mpsc::Receiver<()>>,
}

enum Script {
    Step(usize),
    Park(Duration),
}

impl Scripted {
    fn tell(&self, event: &'static str) {
        self.events.iter().for_each(|events| _ = events.send(event));
    }
}

impl Executor for Scripted {
    type Job = Script;

    fn submit(&mut self, job: Script, context: &mut Context) {
        match job {
            Script::Step(steps) => self.steps_left += steps,
            Script::Park(time) => self.expires = Some(context.now + time),
        }
        self.tell("submitted");
    }

    fn poll(&mut self, context: &mut Context) -> ExecutorStatus {
        self.polls.fetch_add(1, Ordering::Relaxed);
        if self.expires.take_if(|expires| *expires <= context.now).is_some() {
            self.tell("expired");
        }
        let has_requests = self.steps_left > 0;
        let (next_step, empty) =
            (has_requests.then_some(context.now), !has_requests && self.expires.is_none());
        ExecutorStatus { next_step, next_deadline: self.expires, has_requests, empty }
    }

    fn launch(&mut self, _: &mut Context) -> Result<Launch, Fatal> {
        self.steps_left -= 1;
        if let Some(launches) = &self.launches {
            self.tell("launched");
            launches.recv().unwrap();
            return Ok(Launch::InFlight);
        }
        if self.steps_left == 0 {
            self.tell("finished");
        }
        Ok(Launch::Complete)
    }

    fn complete(&mut self, _: &mut Context) -> Result<(), Fatal> {
        self.tell("completed");
        Ok(())
    }

    fn release_memory(&mut self) {
        self.tell("released");
    }

    fn notice(&mut self, _: RequestKey, _: &mut Context) {}
    fn drop_idle(&mut self, _: &mut Context) {}
    fn abort(&mut self, _: &str, _: &mut Context) {}
}

fn spawn(on_exit: impl FnOnce(Result<(), Fatal>) + Send + 'static) -> Arc<Worker> {
    let settings = WorkerSettings { low_memory: false, crowded: false, adapts_threads: false };
    Worker::spawn("worker".into(), Device::PLAIN_CPU, settings, on_exit).unwrap()
}

/// Returns a function that sends one job.
fn sender() -> impl Fn(&ExecutorHandle<Scripted>, Script) {
    let (queue_budget, metrics) =
        (QueueBudget::new(1 << 30), Metrics::new(Device::PLAIN_CPU).of_model("scripted"));
    move |port, job| {
        drop(port.submit(queue_budget.admit(0).unwrap(), metrics.wait(), |_: ReplySender| job).unwrap())
    }
}

fn expect(events: &mpsc::Receiver<&'static str>, expected: &[&str]) {
    let heard: Vec<_> =
        expected.iter().map(|_| events.recv_timeout(Duration::from_secs(60)).unwrap()).collect();
    assert_eq!(heard, expected);
}

#[test]
fn idle_models_are_not_polled_beside_a_busy_one_until_their_deadline() {
    let (worker, send, (events, heard)) = (spawn(drop), sender(), mpsc::channel());
    let polls = Arc::new(AtomicUsize::new(0));
    let install = |_| worker.install(Scripted { polls: polls.clone(), ..Scripted::default() });
    let idle: Vec<_> = (0..1000).map(install).collect();
    idle.iter().step_by(2).for_each(|port| send(port, Script::Park(Duration::from_secs(3600))));
    let busy = worker.install(Scripted { events: Some(events), ..Scripted::default() });
    send(&busy, Script::Step(1));
    expect(&heard, &["submitted", "finished"]);

    let before = polls.load(Ordering::Relaxed);
    send(&busy, Script::Step(500));
    expect(&heard, &["submitted", "finished"]);
    send(&busy, Script::Park(Duration::from_millis(5)));
    expect(&heard, &["submitted", "expired"]);
    assert_eq!(polls.load(Ordering::Relaxed), before);
    assert!(worker.holds_work(), "idle sequences hold up a drain");
}

#[test]
fn a_step_in_flight_lets_requests_in_and_makes_a_trim_wait() {
    let (worker, send, (events, heard), (go, launches)) =
        (spawn(drop), sender(), mpsc::channel(), mpsc::channel());
    let port =
        worker.install(Scripted { events: Some(events), launches: Some(launches), ..Scripted::default() });
    send(&port, Script::Step(1));
    expect(&heard, &["submitted", "launched"]);
    worker.trim(|_| {});
    send(&port, Script::Step(0));
    go.send(()).unwrap();
    expect(&heard, &["submitted", "completed", "released"]);
}

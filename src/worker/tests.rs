//! The worker's promises to callers, with an executor that misbehaves on demand.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::reply::ReplySender;
use super::*;
use crate::api::Error;
use crate::schedule::RequestKey;
use crate::telemetry::Metrics;
use crate::torch::Device;

/// Does what each job says, and counts the times that it is polled.
#[derive(Default)]
struct Scripted {
    polls: Arc<AtomicUsize>,
    steps_left: usize,
    /// When its idle sequence expires.
    expires: Option<Instant>,
    events: Option<mpsc::Sender<&'static str>>,
    /// If present, each launch waits to be told from here how it ends.
    launches: Option<mpsc::Receiver<Ending>>,
    unanswered: Vec<ReplySender>,
}

type Ending = fn() -> Result<Launch, Fatal>;

enum Script {
    Step(usize),
    Idle(Duration),
}

impl Scripted {
    fn tell(&self, event: &'static str) {
        self.events.iter().for_each(|events| _ = events.send(event));
    }
}

impl Executor for Scripted {
    type Job = (Script, ReplySender);

    fn submit(&mut self, (script, replier): Self::Job, context: &mut Context) {
        self.unanswered.push(replier);
        match script {
            Script::Step(steps) => self.steps_left += steps,
            Script::Idle(time) => self.expires = Some(context.now + time),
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
            return launches.recv().unwrap()();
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
    Worker::spawn("worker".into(), Device::PLAIN_CPU, WorkerSettings::default(), on_exit).unwrap()
}

/// Returns a function that sends one job.
fn sender() -> impl Fn(&ExecutorHandle<Scripted>, Script) {
    let (budget, metrics) = (QueueBudget::new(1 << 30), Metrics::default().of_model("scripted"));
    move |handle, script| {
        handle.submit(budget.admit(0).unwrap(), metrics.wait(), |replier| (script, replier)).unwrap();
    }
}

fn expect(events: &mpsc::Receiver<&'static str>, expected: &[&str]) {
    let heard: Vec<_> =
        expected.iter().map(|_| events.recv_timeout(Duration::from_secs(60)).unwrap()).collect();
    assert_eq!(heard, expected);
}

#[test]
fn a_poisoned_device_or_a_panic_fails_every_caller_and_stops_the_worker() {
    let endings: [Ending; 2] = [|| Err(Fatal("poisoned".into())), || panic!("a bug")];
    for (ending, cause) in endings.into_iter().zip(["poisoned", "panicked"]) {
        let ((events, heard), (go, launches), (exited, exit)) =
            (mpsc::channel(), mpsc::channel(), mpsc::channel());
        let worker = spawn(move |outcome| exited.send(outcome).unwrap());
        let handle = worker.install(Scripted {
            events: Some(events),
            launches: Some(launches),
            ..Scripted::default()
        });
        let (budget, metrics) = (QueueBudget::new(1 << 20), Metrics::default().of_model("doomed"));
        let submit =
            || handle.submit(budget.admit(0).unwrap(), metrics.wait(), |replier| (Script::Step(1), replier));

        let running = submit().unwrap();
        expect(&heard, &["submitted", "launched"]);
        let in_inbox = submit().unwrap();
        assert!(worker.is_running());
        go.send(ending).unwrap();

        assert!(exit.recv().unwrap().unwrap_err().to_string().contains(cause));
        assert!(!worker.is_running());
        for mut answers in [running, in_inbox] {
            let event = answers.poll_next(&mut std::task::Context::from_waker(Waker::noop()));
            assert!(matches!(event, Poll::Ready(Err(Error::Internal(_)))));
        }
        assert!(matches!(submit(), Err(Error::Stopping { committed: false, .. })));
        assert_eq!((budget.held_bytes(), metrics.requests_waiting.get()), (0, 0));
    }
}

#[test]
fn idle_models_are_not_polled_beside_a_busy_one_until_their_deadline() {
    let (worker, send, (events, heard)) = (spawn(drop), sender(), mpsc::channel());
    let polls = Arc::new(AtomicUsize::new(0));
    let install = |_| worker.install(Scripted { polls: polls.clone(), ..Scripted::default() });
    let idle: Vec<_> = (0..1000).map(install).collect();
    idle.iter().step_by(2).for_each(|handle| send(handle, Script::Idle(Duration::from_secs(3600))));
    let busy = worker.install(Scripted { events: Some(events), ..Scripted::default() });
    send(&busy, Script::Step(1));
    expect(&heard, &["submitted", "finished"]);

    let before = polls.load(Ordering::Relaxed);
    send(&busy, Script::Step(500));
    expect(&heard, &["submitted", "finished"]);
    send(&busy, Script::Idle(Duration::from_millis(5)));
    expect(&heard, &["submitted", "expired"]);
    assert_eq!(polls.load(Ordering::Relaxed), before);
    assert!(worker.holds_work(), "idle sequences hold up a drain");
}

#[test]
fn a_step_in_flight_lets_requests_in_and_makes_a_trim_wait() {
    let (worker, send, (events, heard), (go, launches)) =
        (spawn(drop), sender(), mpsc::channel(), mpsc::channel::<Ending>());
    let handle =
        worker.install(Scripted { events: Some(events), launches: Some(launches), ..Scripted::default() });
    send(&handle, Script::Step(1));
    expect(&heard, &["submitted", "launched"]);
    worker.trim(|_| {});
    send(&handle, Script::Step(0));
    go.send(|| Ok(Launch::InFlight)).unwrap();
    expect(&heard, &["submitted", "completed", "released"]);
}

//! The worker's promises to callers, with an executor that misbehaves on demand.

use std::sync::mpsc;
use std::task::{Poll, Waker};

use super::reply::{Answers, Replier};
use super::*;
use crate::api::Error;
use crate::schedule::RequestKey;
use crate::telemetry::Metrics;
use crate::torch::Device;

/// Holds its jobs, and fails its first step once told how.
struct Doomed {
    held: Vec<Replier>,
    stepping: mpsc::Sender<()>,
    panics: mpsc::Receiver<bool>,
}

impl Executor for Doomed {
    type Job = Replier;

    fn submit(&mut self, job: Replier, _: &mut Context) {
        self.held.push(job);
    }

    fn poll(&mut self, context: &mut Context) -> Outlook {
        let empty = self.held.is_empty();
        Outlook {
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
        let settings = Settings { low_memory: false, crowded: false };
        let worker =
            Worker::spawn(Device::PLAIN_CPU, settings, move |outcome| exited.send(outcome).unwrap()).unwrap();
        let port = worker.install(Doomed { held: Vec::new(), stepping, panics: failing });
        let (intake, metrics) = (Intake::new(1 << 20), Metrics::new(Device::PLAIN_CPU).of_model("doomed"));
        let submit = || port.submit(intake.admit(0).unwrap(), metrics.wait(), |replier| replier);

        let running = submit().unwrap();
        in_step.recv().unwrap();
        let in_inbox = submit().unwrap();
        assert!(worker.is_running());
        fail.send(panics).unwrap();

        assert!(exit.recv().unwrap().unwrap_err().to_string().contains(cause));
        assert!(!worker.is_running());
        for mut answers in Vec::<Answers>::from([running, in_inbox]) {
            let event = answers.poll_next(&mut std::task::Context::from_waker(Waker::noop()));
            assert!(matches!(event, Poll::Ready(Err(Error::Internal(_)))));
        }
        assert!(matches!(submit(), Err(Error::Unavailable(_))));
        assert_eq!((intake.held_bytes(), metrics.requests_waiting.get()), (0, 0));
    }
}

//! A server's life: listen, load, serve, drain, stop.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::CommandError;
use super::engine::WorkerExit;
use crate::grpc;
use crate::http::{self, Guard};
use crate::net::{self, Address, Frontend, Listener, Phase, Transports};
use crate::registry::{Registry, ServerState, Watcher};
use crate::service::Service;
use crate::sys::{StopSignal, StopSignals};

/// The end of a drain that is kept for failing what is left, so that clients hear why.
const FAILURE_GRACE: Duration = Duration::from_millis(250);
/// After a drain that emptied the server, how long clients get to take what is in transit.
const DELIVERY_GRACE: Duration = Duration::from_secs(3);
/// How long the connections that are cut off get to log what they lose.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// How long the last snapshots of durable sequences get, once the workers have been told to stop.
const STORE_GRACE: Duration = Duration::from_secs(3);

const REFRESH_CREDENTIALS: Duration = Duration::from_secs(1);
const LEAST_STUCK_CHECK: Duration = Duration::from_millis(50);

pub struct Lifecycle {
    pub registry: Arc<Registry>,
    pub service: Arc<Service>,
    pub frontend: Arc<Frontend>,
    pub guard: Guard,
    pub listen: Vec<Address>,
    pub metrics: Address,
    pub socket_mode: u32,
    pub drain_timeout: Duration,
    /// How often to look at the model folders, if at all.
    pub watch: Option<Duration>,
}

impl Lifecycle {
    pub async fn run(self, mut worker_exit: WorkerExit) -> Result<(), CommandError> {
        let phase = watch::Sender::new(Phase::Serving);
        // Before the models load, so that liveness probes pass during a long warm-up.
        for address in &self.listen {
            let listener = self.bind(address, "--listen", "listening").await?;
            let (service, frontend) = (self.service.clone(), self.frontend.clone());
            let transports = Transports {
                grpc: grpc::Router::new(service.clone(), frontend.clone()),
                http: http::Router {
                    service,
                    frontend: frontend.clone(),
                    guard: self.guard.clone(),
                    reach: listener.reach(),
                },
            };
            let phase = phase.subscribe();
            tokio::spawn(async move { frontend.serve(listener, transports, phase).await });
        }
        let listener = self.bind(&self.metrics, "--metrics", "serving metrics").await?;
        tokio::spawn(net::serve_metrics(listener, self.registry.clone()));
        tokio::spawn(report_stuck(self.registry.clone()));

        if !self.frontend.credentials.is_open() {
            let credentials = self.frontend.credentials.clone();
            tokio::spawn(repeat(REFRESH_CREDENTIALS, move || credentials.refresh()));
        }

        let outcome = self.supervise(&mut worker_exit, &phase).await;
        let (grace, cause) = *outcome.as_ref().unwrap_or(&(FAILURE_GRACE, "the server failed"));
        let leave_by = Instant::now() + grace;
        self.registry.set_state(ServerState::Draining);
        self.service.log.begin_stop(cause);
        self.registry.workers.stop("the server is shutting down");
        phase.send_replace(Phase::Closing);
        _ = timeout_at(leave_by, phase.closed()).await;
        phase.send_replace(Phase::Closed);
        _ = timeout(CLOSE_TIMEOUT, phase.closed()).await;
        self.service.log.end_stop().await;
        let store = self.registry.store();
        let leave_by = if store.is_some() { Instant::now() + STORE_GRACE } else { leave_by };
        if !worker_exit.is_terminated() {
            _ = timeout_at(leave_by, worker_exit).await;
        }
        while store.is_some_and(|store| !store.is_idle()) && Instant::now() < leave_by {
            sleep(Duration::from_millis(5)).await;
        }
        if let Some(sequences @ 1..) = store.map(|store| store.claims()) {
            tracing::warn!(
                sequences,
                "stopping before durable sequences are stored; they keep their last checkpoints"
            );
        }
        self.registry.clear();
        for address in self.listen.iter().chain([&self.metrics]) {
            if let Address::Unix(path) = address {
                _ = std::fs::remove_file(path);
            }
        }
        outcome.map(|_| tracing::info!("stopped"))
    }

    async fn bind(
        &self,
        address: &Address,
        flag: &str,
        announcement: &str,
    ) -> Result<Listener, CommandError> {
        let refused = |error| {
            CommandError::Input(format!(
                "cannot listen on {address}: {error}; choose another address with {flag}"
            ))
        };
        let (listener, bound) = Listener::bind(address, self.socket_mode).await.map_err(refused)?;
        tracing::info!(address = %bound, "{announcement}");
        Ok(listener)
    }

    /// Returns when it is time to stop, with how long the stop may take, and why any work that is left will be lost.
    async fn supervise(
        &self,
        worker_exit: &mut WorkerExit,
        phase: &watch::Sender<Phase>,
    ) -> Result<(Duration, &'static str), CommandError> {
        let mut signals = StopSignals::listen().map_err(|error| CommandError::Job(error.to_string()))?;
        let mut watcher = self.watch.map(|_| Watcher::new(&self.registry)).transpose()?;
        let registry = self.registry.clone();
        let load = if watcher.is_some() { Registry::load_all_that_load } else { Registry::load_all };
        let mut loading = pin!(spawn_blocking(move || load(&registry)));
        let mut drain_by = None;
        loop {
            let state = self.registry.state();
            tokio::select! {
                loaded = &mut loading, if state == ServerState::Loading => {
                    match loaded.map_err(|error| CommandError::Job(error.to_string()))? {
                        // The device is to blame, and not the model.
                        Err(error) if self.registry.workers.has_failed() => return Err(CommandError::Job(error.to_string())),
                        loaded => loaded?,
                    }
                    self.registry.set_state(ServerState::Ready);
                    tracing::info!("ready");
                    if let Some((interval, watcher)) = self.watch.zip(watcher.take()) {
                        self.follow(watcher, interval);
                    }
                }
                exit = &mut *worker_exit => {
                    let cause = exit.ok().and_then(Result::err).map_or("it stopped unasked".into(), |fatal| fatal.to_string());
                    return Err(CommandError::Job(format!("the worker has died: {cause}")));
                }
                signal = signals.next() => match signal {
                    StopSignal::Interrupt => return Ok((FAILURE_GRACE, "the server was interrupted")),
                    StopSignal::Terminate if drain_by.is_some() => {}
                    StopSignal::Terminate => {
                        drain_by = Some(Instant::now() + self.drain_timeout);
                        self.registry.set_state(ServerState::Draining);
                        self.registry.workers.iter().for_each(|worker| worker.drain());
                        phase.send_replace(Phase::Draining);
                        tracing::info!(timeout = ?self.drain_timeout, "draining");
                    }
                },
                () = sleep(Duration::from_millis(10)), if drain_by.is_some() => {}
            }
            if let Some(left) = drain_by.map(|drain_by| drain_by.saturating_duration_since(Instant::now())) {
                let empty = !self.registry.workers.holds_work()
                    && self.registry.queue_budget.held_bytes() == 0
                    && !self.frontend.messages.is_sending();
                if empty || left <= FAILURE_GRACE {
                    return Ok((left.clamp(FAILURE_GRACE / 2, DELIVERY_GRACE), "the drain ran out of time"));
                }
            }
        }
    }

    fn follow(&self, mut watcher: Watcher, interval: Duration) {
        let registry = self.registry.clone();
        tokio::spawn(repeat(interval, move || {
            if registry.state() == ServerState::Ready {
                watcher.poll(&registry);
            }
        }));
    }
}

/// Logs each step that passes `--stuck-after`. A load reports itself.
async fn report_stuck(registry: Arc<Registry>) {
    loop {
        sleep(registry.stuck_after.saturating_sub(registry.workers.step_age()).max(LEAST_STUCK_CHECK)).await;
        registry.workers.iter().for_each(|worker| worker.activity().report_if_stuck(registry.stuck_after));
    }
}

/// Runs a job that blocks, again and again, with a pause before each run.
async fn repeat(pause: Duration, mut job: impl FnMut() + Send + 'static) {
    loop {
        sleep(pause).await;
        let run = spawn_blocking(move || {
            job();
            job
        });
        let Ok(returned) = run.await else { return };
        job = returned;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;
    use crate::client::{Access, Client};
    use crate::llm::{BackendChoice, TextSettings};
    use crate::net::{ConnectionLimit, MessageBudget};
    use crate::program::RunSettings;
    use crate::registry::ModelPaths;
    use crate::torch::Device;
    use crate::worker::{Fatal, QueueBudget, WorkerSettings, Workers};

    #[tokio::test]
    async fn a_worker_that_dies_turns_health_off_and_fails_the_server() {
        let (folder, device) = (tempfile::tempdir().unwrap(), Device::PLAIN_CPU);
        let (max_message_bytes, long) = (1 << 20, Duration::from_secs(600));
        let (stopped, has_stopped) = oneshot::channel();
        let settings = WorkerSettings::default();
        let worker = Workers::spawn(&[device], settings, move |_| _ = stopped.send(())).unwrap();
        let text = TextSettings {
            backend: BackendChoice::Auto,
            quantization: None,
            step_tokens: None,
            kv_tokens: None,
            speculate: false,
            cuda_graphs: false,
            stall_timeout: long,
            max_message_bytes,
        };
        let paths = ModelPaths::new(vec![folder.path().into()], None).may_be_empty(true);
        let (run_settings, queue_budget) = (
            RunSettings { device, max_message_bytes, cuda_graphs: false },
            QueueBudget::new(max_message_bytes),
        );
        let registry = Arc::new(
            Registry::new(paths, run_settings, text, worker.clone(), queue_budget.clone(), long).unwrap(),
        );
        let sockets = tempfile::tempdir().unwrap();
        let address = Address::Unix(sockets.path().join("grpc"));
        let lifecycle = Lifecycle {
            registry: registry.clone(),
            service: Service::new(registry.clone(), Default::default()),
            frontend: Arc::new(Frontend {
                credentials: Arc::default(),
                connections: ConnectionLimit::new(1),
                messages: MessageBudget::new(&queue_budget, max_message_bytes, long),
            }),
            guard: Guard::default(),
            listen: vec![address.clone()],
            metrics: Address::Unix(sockets.path().join("metrics")),
            socket_mode: 0o600,
            drain_timeout: long,
            watch: None,
        };
        let (exited, worker_exit) = oneshot::channel();
        let probe = async {
            while registry.state() != ServerState::Ready {
                sleep(Duration::from_millis(1)).await;
            }
            let client = Client::connect(&address, &Access::default()).await.unwrap();
            let health =
                async || [client.is_healthy(true).await.unwrap(), client.is_healthy(false).await.unwrap()];
            assert_eq!(health().await, [true, true]);
            worker.stop("poisoned");
            has_stopped.await.unwrap();
            assert_eq!(health().await, [false, false]);
            exited.send(Err(Fatal("poisoned".into()))).unwrap();
        };
        let (outcome, ()) = tokio::join!(lifecycle.run(worker_exit), probe);
        assert!(matches!(outcome, Err(CommandError::Job(cause)) if cause.contains("poisoned")));
    }
}

//! Outlives a destructor that throws because the GPU is poisoned, for long enough to tell the callers.
//!
//! Some releases of libtorch ask the driver something as they free a tensor. That can happen deep inside a step,
//! before anyone has seen the device's first error, and C++ answers it with `std::terminate`.

use std::sync::OnceLock;
use std::time::Duration;

use super::{Device, Fault};
use crate::sys;

/// The server should have left by then. It may not, if it needs a lock that the stopped thread holds.
const PATIENCE: Duration = Duration::from_secs(3);

type Handler = extern "C" fn();

struct Watch {
    gpu: Device,
    report: Box<dyn Fn(Fault) + Send + Sync>,
    previous: Option<Handler>,
}

static WATCH: OnceLock<Watch> = OnceLock::new();

unsafe extern "C" {
    #[link_name = "_ZSt13set_terminatePFvvE"]
    safe fn set_terminate(handler: Handler) -> Option<Handler>;
}

/// From now on, a thread that would abort the process while `gpu` is poisoned calls `report` and stops instead.
pub fn survive_poisoned_frees(gpu: Device, report: impl Fn(Fault) + Send + Sync + 'static) {
    WATCH.get_or_init(|| Watch { gpu, report: Box::new(report), previous: set_terminate(on_terminate) });
}

extern "C" fn on_terminate() {
    let Watch { gpu, report, previous } = WATCH.wait();
    if let Err(fault) = gpu.select().and_then(|()| gpu.synchronize()) {
        report(fault);
        std::thread::sleep(PATIENCE);
        sys::exit(1);
    }
    if let Some(previous) = previous {
        previous();
    }
    std::process::abort();
}

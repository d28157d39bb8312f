//! Keeps the process alive when freeing a tensor on a poisoned GPU throws, for long enough to tell the callers.
//!
//! Some releases of libtorch call the driver as they free a tensor. That can happen deep inside a step, before anyone
//! has seen the device's first error. The destructor then throws, and C++ calls `std::terminate`.

use std::sync::OnceLock;
use std::time::Duration;

use super::{Device, Fault};
use crate::sys;

/// How long the server has to exit by itself. It cannot if it needs a lock that the stopped thread holds.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

type Handler = extern "C" fn();

struct TerminateHook {
    gpu: Device,
    report: Box<dyn Fn(Fault) + Send + Sync>,
    previous: Option<Handler>,
}

static HOOK: OnceLock<TerminateHook> = OnceLock::new();

unsafe extern "C" {
    #[link_name = "_ZSt13set_terminatePFvvE"]
    safe fn set_terminate(handler: Handler) -> Option<Handler>;
}

/// From now on, a thread that would abort the process while `gpu` is poisoned calls `report` and stops instead.
pub fn survive_poisoned_frees(gpu: Device, report: impl Fn(Fault) + Send + Sync + 'static) {
    HOOK.get_or_init(|| TerminateHook {
        gpu,
        report: Box::new(report),
        previous: set_terminate(on_terminate),
    });
}

extern "C" fn on_terminate() {
    let TerminateHook { gpu, report, previous } = HOOK.wait();
    if let Err(fault) = gpu.select().and_then(|()| gpu.synchronize()) {
        report(fault);
        std::thread::sleep(SHUTDOWN_TIMEOUT);
        sys::exit(1);
    }
    if let Some(previous) = previous {
        previous();
    }
    std::process::abort();
}

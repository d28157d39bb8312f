//! The signals that the process handles. Both need a tokio runtime.

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::api::{Error, Result};

pub enum StopSignal {
    Interrupt,
    Terminate,
}

/// While it exists, and afterwards, these signals do not kill the process.
pub struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
}

impl StopSignals {
    pub fn listen() -> Result<Self> {
        let listen =
            |kind| signal(kind).map_err(|error| Error::Internal(format!("cannot handle signals: {error}")));
        Ok(Self { interrupt: listen(SignalKind::interrupt())?, terminate: listen(SignalKind::terminate())? })
    }

    pub async fn next(&mut self) -> StopSignal {
        tokio::select! {
            _ = self.interrupt.recv() => StopSignal::Interrupt,
            _ = self.terminate.recv() => StopSignal::Terminate,
        }
    }
}

/// Makes a limit on the size of files fail the write that passes it, rather than kill the process.
pub fn survive_file_size_limit() {
    _ = signal(SignalKind::from_raw(libc::SIGXFSZ));
}

//! `stepserve health`.

use std::time::Duration;

use clap::Args;

use super::target::Endpoint;
use super::{CommandError, print};
use crate::api::units::parse_duration;

/// Exit with 0 if a server is ready and 1 if not, as an exec probe needs
#[derive(Args)]
pub struct Health {
    #[command(flatten)]
    endpoint: Endpoint,
    /// Check liveness instead, which also holds while the server loads or drains
    #[arg(long)]
    live: bool,
    /// How long to wait for the answer
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    timeout: Duration,
}

impl Health {
    pub async fn run(self) -> Result<(), CommandError> {
        let (address, state) = (&self.endpoint.target, if self.live { "live" } else { "ready" });
        let check = async { Ok(self.endpoint.connect().await?.is_healthy(self.live).await?) };
        match tokio::time::timeout(self.timeout, check).await {
            Ok(Ok(true)) => print(format!("{state}\n").as_bytes()).map(drop),
            Ok(Ok(false)) => Err(CommandError::Job(format!("the server at {address} is not {state}"))),
            Ok(Err(failure)) => Err(failure),
            Err(_) => Err(CommandError::Job(format!(
                "the server at {address} did not answer within {:?}",
                self.timeout
            ))),
        }
    }
}

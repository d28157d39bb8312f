//! The flags with which every client reaches its server, and the wait for one that is starting.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Args;
use tokio::time::sleep;

use super::CommandError;
use crate::api::units::parse_duration;
use crate::client::{self, Access, Client, ClientTls};
use crate::net::Address;
use crate::wire::status::Status;

const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A server that may still be starting.
#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    pub endpoint: Endpoint,
    /// How long to wait for a server that is not listening yet. With 0s, one that is loading is not waited for either
    #[arg(long, value_name = "DURATION", default_value = "5s", env = "STEPSERVE_WAIT", value_parser = parse_duration)]
    wait: Duration,
}

impl Target {
    /// Waits only until the server listens.
    pub async fn connect(&self) -> Result<Client, CommandError> {
        let (began, mut has_told) = (Instant::now(), false);
        loop {
            match self.endpoint.connect().await {
                Err(failure) if client::is_not_listening(&failure) && began.elapsed() < self.wait => {}
                outcome => return Ok(outcome?),
            }
            if !std::mem::replace(&mut has_told, true) {
                let (wait, address) = (humantime::format_duration(self.wait), &self.endpoint.target);
                eprintln!("waiting up to {wait} for a server to listen at {address} (--wait)");
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Also waits until the server has loaded `model`, or all its models. A download may take hours, so for as long
    /// as the server says that it is loading, there is no limit.
    pub async fn connect_when_loaded(&self, model: Option<&str>) -> Result<Client, CommandError> {
        let (client, address) = (self.connect().await?, &self.endpoint.target);
        if self.wait.is_zero() || !client.is_loading(model).await.unwrap_or(false) {
            // Another kind of server may not say, and a refusal is better explained by the call that follows.
            return Ok(client);
        }
        eprintln!("waiting for the server at {address} to load its models");
        loop {
            sleep(POLL_INTERVAL).await;
            match client.is_loading(model).await {
                Ok(true) => {}
                Err(failure) if client.is_unreachable(&failure).await => {
                    let message =
                        format!("the server at {address} stopped while it was loading; see its log");
                    return Err(CommandError::Job(message));
                }
                _ => return Ok(client),
            }
        }
    }
}

#[derive(Args)]
pub struct Endpoint {
    /// The server's address: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001", env = "STEPSERVE_TARGET")]
    pub target: Address,
    // These have no variables: a probe in the server's container would pick up the server's own.
    /// Use TLS, trusting the system's authorities. The other TLS flags imply it
    #[arg(long, help_heading = SECURITY)]
    tls: bool,
    /// Trust this authority instead, in PEM
    #[arg(long, value_name = "FILE", help_heading = SECURITY)]
    tls_ca: Option<PathBuf>,
    /// The name on the server's certificate [default: the host of --target]
    #[arg(long, value_name = "NAME", help_heading = SECURITY)]
    tls_name: Option<String>,
    /// The client's certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key", help_heading = SECURITY)]
    tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert", help_heading = SECURITY)]
    tls_key: Option<PathBuf>,
    /// Send this file's first line as a bearer token
    #[arg(long, value_name = "FILE", env = "STEPSERVE_TOKEN_FILE", help_heading = SECURITY)]
    token_file: Option<PathBuf>,
}

pub const SECURITY: &str = "Security";

impl Endpoint {
    pub async fn connect(&self) -> Result<Client, Status> {
        let tls = ClientTls {
            authority: self.tls_ca.clone(),
            identity: self.tls_cert.clone().zip(self.tls_key.clone()),
            name: self.tls_name.clone(),
        };
        let wanted = self.tls || tls.authority.is_some() || tls.identity.is_some() || tls.name.is_some();
        let access = Access { tls: wanted.then_some(tls), token_file: self.token_file.clone() };
        Client::connect(&self.target, &access).await
    }
}

//! The flags with which every client reaches its server.

use std::path::PathBuf;

use clap::Args;

use super::CommandError;
use crate::client::{Access, Client, ClientTls};
use crate::net::Address;

#[derive(Args)]
pub struct Target {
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

impl Target {
    pub async fn connect(&self) -> Result<Client, CommandError> {
        let tls = ClientTls {
            authority: self.tls_ca.clone(),
            identity: self.tls_cert.clone().zip(self.tls_key.clone()),
            name: self.tls_name.clone(),
        };
        let wanted = self.tls || tls.authority.is_some() || tls.identity.is_some() || tls.name.is_some();
        let access = Access { tls: wanted.then_some(tls), token_file: self.token_file.clone() };
        Ok(Client::connect(&self.target, &access).await?)
    }
}

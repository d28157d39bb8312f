//! The flags with which every client reaches its server.

use clap::Args;

use super::Failure;
use crate::grpc::Address;
use crate::grpc::client::Client;

#[derive(Args)]
pub struct Target {
    /// The server's address: HOST:PORT or unix:PATH
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001", env = "STEPSERVE_TARGET")]
    pub target: Address,
}

impl Target {
    pub async fn connect(&self) -> Result<Client, Failure> {
        Ok(Client::connect(&self.target).await?)
    }
}

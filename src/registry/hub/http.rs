//! What every request to the hub shares: TLS, the proxy and time limits.

use std::time::Duration;

use ureq::Agent;
use ureq::http::{Request, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{AsSendBody, Body};

use super::proxy::Proxies;
use crate::api::{Error, Result};

#[derive(Clone, Copy)]
pub enum Timeout {
    /// For the whole exchange.
    Total(Duration),
    /// For each wait, so a large file may take as long as it needs.
    Silence(Duration),
}

pub struct Http<'a> {
    agent: Agent,
    proxies: &'a Proxies,
}

impl<'a> Http<'a> {
    pub fn new(proxies: &'a Proxies) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("stepserve/", env!("CARGO_PKG_VERSION")))
            // Sizes and ranges must count the file's own bytes.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(None);
        Self { agent: config.build().new_agent(), proxies }
    }

    /// Follows no redirect. A failure of the network is [`Error::Unavailable`].
    pub fn send(&self, request: Request<impl AsSendBody>, timeout: Timeout) -> Result<Response<Body>> {
        let proxy = self.proxies.for_url(request.uri())?;
        let route =
            proxy.as_ref().map(|proxy| format!(" (through the proxy {}:{})", proxy.host(), proxy.port()));
        let config = self.agent.configure_request(request).proxy(proxy);
        let config = match timeout {
            Timeout::Total(limit) => config.timeout_global(Some(limit)),
            Timeout::Silence(limit) => {
                config.timeout_resolve(Some(limit)).timeout_connect(Some(limit)).timeout_per_read(Some(limit))
            }
        };
        let response = self.agent.run(config.build());
        response.map_err(|error| Error::Unavailable(format!("{error}{}", route.unwrap_or_default())))
    }
}

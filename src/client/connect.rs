//! Opens a client's connection, with its TLS and token.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};
use tonic::{Request, Status};

use crate::api::{Result, invalid};
use crate::net::{Address, CredentialFile};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) type Channel = InterceptedService<tonic::transport::Channel, Bearer>;

/// The default is plain text with no token.
#[derive(Default)]
pub struct Access {
    pub tls: Option<ClientTls>,
    pub token_file: Option<PathBuf>,
}

pub struct ClientTls {
    /// Without it, the system's authorities are trusted.
    pub authority: Option<PathBuf>,
    /// A certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// The name that the server's certificate must bear, if not its address's.
    pub name: Option<String>,
}

#[derive(Clone)]
pub(super) struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

pub(super) async fn connect(address: &Address, access: &Access) -> Result<Channel, Status> {
    let bearer = Bearer(access.authorization()?);
    let uri = match (address, &access.tls) {
        (Address::Tcp(address), None) => format!("http://{address}"),
        (Address::Tcp(address), Some(_)) => format!("https://{address}"),
        (Address::Unix(_), None) => address.to_string(),
        (Address::Unix(_), Some(_)) => return Err(invalid!("TLS needs a --target of HOST:PORT").into()),
    };
    let unreachable = |error: tonic::transport::Error| {
        let flags = if access.tls.is_some() { "--target and the TLS flags" } else { "--target" };
        let cause = root_cause(&error);
        let mut status =
            Status::unavailable(format!("cannot reach a server at {address}: {cause}; check {flags}"));
        status.set_source(Arc::new(error));
        status
    };
    let mut endpoint = Endpoint::from_shared(uri).map_err(unreachable)?.connect_timeout(CONNECT_TIMEOUT);
    if let Some(tls) = &access.tls {
        endpoint = endpoint.tls_config(tls.config()?).map_err(unreachable)?;
    }
    Ok(InterceptedService::new(endpoint.connect().await.map_err(unreachable)?, bearer))
}

/// Whether a connection failed only because nothing listens at the address, which a moment may cure.
pub fn is_not_listening(failure: &Status) -> bool {
    let kind = root_cause(failure).downcast_ref().map(io::Error::kind);
    // A Unix socket does not exist until its server makes it.
    matches!(kind, Some(ErrorKind::ConnectionRefused | ErrorKind::NotFound))
}

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    error.source().map_or(error, root_cause)
}

impl Access {
    fn authorization(&self) -> Result<Option<AsciiMetadataValue>> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let header = format!("Bearer {}", CredentialFile::read("--token-file", path)?.tokens()?[0]);
        Ok(Some(header.parse().expect("a token is visible ASCII")))
    }
}

impl ClientTls {
    /// Each file is parsed here too, since tonic's errors do not say which one is wrong.
    fn config(&self) -> Result<ClientTlsConfig> {
        let mut config = ClientTlsConfig::new().timeout(CONNECT_TIMEOUT);
        config = match &self.authority {
            None => config.with_native_roots(),
            Some(path) => {
                let authority = CredentialFile::read("--tls-ca", path)?;
                authority.certificates()?;
                config.ca_certificate(Certificate::from_pem(authority.bytes))
            }
        };
        if let Some((chain, key)) = &self.identity {
            let (chain, key) =
                (CredentialFile::read("--tls-cert", chain)?, CredentialFile::read("--tls-key", key)?);
            chain.certificates()?;
            key.private_key()?;
            config = config.identity(Identity::from_pem(chain.bytes, key.bytes));
        }
        Ok(self.name.iter().fold(config, ClientTlsConfig::domain_name))
    }
}

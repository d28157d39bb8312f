//! What a server shows and demands: its certificate, its clients' authority, and tokens. All are files
//! that may be replaced while it runs.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use ring::digest::{SHA256, digest};
use rustls::crypto::CryptoProvider;
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};

use super::connection::Peer;
use super::credential_file::CredentialFile;
use crate::api::{Error, Result};

#[derive(Default)]
pub struct CredentialFiles {
    /// A certificate chain and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
    pub client_authority: Option<PathBuf>,
    pub tokens: Option<PathBuf>,
}

/// The default demands nothing.
#[derive(Default)]
pub struct Credentials {
    tls: Option<Reloading<TlsFiles, ServerConfig>>,
    tokens: Option<Reloading<CredentialFile, Vec<Vec<u8>>>>,
    files: CredentialFiles,
}

impl Credentials {
    pub fn load(files: CredentialFiles) -> Result<Self> {
        Ok(Self {
            tls: files.read_tls().map(|read| Reloading::new(read, TlsFiles::config)).transpose()?,
            tokens: files.read_tokens().map(|read| Reloading::new(read, token_digests)).transpose()?,
            files,
        })
    }

    pub fn is_open(&self) -> bool {
        self.tls.is_none() && self.tokens.is_none()
    }

    /// Whether a caller must show a token or a certificate.
    pub fn are_demanded(&self) -> bool {
        self.tokens.is_some() || self.files.client_authority.is_some()
    }

    /// Blocks while it reads the files again.
    pub fn refresh(&self) {
        if let Some((tls, read)) = self.tls.as_ref().zip(self.files.read_tls()) {
            tls.update(read, "certificates");
        }
        if let Some((tokens, read)) = self.tokens.as_ref().zip(self.files.read_tokens()) {
            tokens.update(read, "tokens");
        }
    }

    pub(super) fn tls(&self) -> Option<Arc<ServerConfig>> {
        self.tls.as_ref().map(Reloading::current)
    }

    /// Refuses a caller that lacks what the server demands. `authorization` is its header of that name.
    pub(super) fn check(&self, peer: Peer, authorization: Option<&str>) -> Result<()> {
        let token = authorization
            .and_then(|value| value.split_once(' '))
            .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token.trim()));
        let refusal = if self.files.client_authority.is_some() && !peer.certified {
            "the server needs TLS with a client certificate"
        } else if self.tls.is_some() && !peer.private {
            "the server needs TLS, and this connection is plain text"
        } else if self.accepts(token) {
            return Ok(());
        } else if token.is_some() {
            "the bearer token is wrong"
        } else {
            "the server needs a token, in the header `authorization: Bearer TOKEN`"
        };
        Err(Error::Unauthenticated(refusal.into()))
    }

    /// Digests are compared, so the time taken says nothing about a token.
    fn accepts(&self, token: Option<&str>) -> bool {
        self.tokens
            .as_ref()
            .is_none_or(|digests| token.is_some_and(|token| digests.current().contains(&token_digest(token))))
    }
}

impl CredentialFiles {
    fn read_tls(&self) -> Option<Result<TlsFiles>> {
        self.identity.as_ref().map(|(chain, key)| {
            let authority =
                self.client_authority.as_ref().map(|path| CredentialFile::read("--tls-client-ca", path));
            Ok(TlsFiles {
                chain: CredentialFile::read("--tls-cert", chain)?,
                key: CredentialFile::read("--tls-key", key)?,
                authority: authority.transpose()?,
            })
        })
    }

    fn read_tokens(&self) -> Option<Result<CredentialFile>> {
        self.tokens.as_ref().map(|path| CredentialFile::read("--token-file", path))
    }
}

/// A value made from files, which keeps its last good form while they are broken or half replaced.
struct Reloading<Source, T> {
    last_read: Mutex<Result<Source>>,
    value: RwLock<Arc<T>>,
    make: fn(&Source) -> Result<T>,
}

impl<Source: PartialEq, T> Reloading<Source, T> {
    fn new(read: Result<Source>, make: fn(&Source) -> Result<T>) -> Result<Self> {
        let source = read?;
        Ok(Self { value: RwLock::new(Arc::new(make(&source)?)), last_read: Mutex::new(Ok(source)), make })
    }

    fn current(&self) -> Arc<T> {
        self.value.read().clone()
    }

    fn update(&self, read: Result<Source>, what: &str) {
        let mut last_read = self.last_read.lock();
        if *last_read == read {
            return;
        }
        match read.as_ref().map_err(Error::clone).and_then(self.make) {
            Ok(value) => {
                *self.value.write() = Arc::new(value);
                tracing::info!("reloaded the {what}");
            }
            Err(error) => tracing::warn!(%error, "keeping the old {what}"),
        }
        *last_read = read;
    }
}

#[derive(PartialEq)]
struct TlsFiles {
    chain: CredentialFile,
    key: CredentialFile,
    authority: Option<CredentialFile>,
}

impl TlsFiles {
    fn config(&self) -> Result<ServerConfig> {
        let provider = CryptoProvider::get_default().expect("`main` installs it");
        let verifier = match &self.authority {
            None => WebPkiClientVerifier::no_client_auth(),
            Some(file) => {
                let mut roots = RootCertStore::empty();
                for certificate in file.certificates()? {
                    roots.add(certificate).map_err(|error| file.refuse(error))?;
                }
                // A client without a certificate may still ask for health. `check` refuses it the rest.
                let verifier = WebPkiClientVerifier::builder_with_provider(Arc::new(roots), provider.clone())
                    .allow_unauthenticated();
                verifier.build().map_err(|error| file.refuse(error))?
            }
        };
        let mut config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .expect("ring supports them")
            .with_client_cert_verifier(verifier)
            .with_single_cert(self.chain.certificates()?, self.key.private_key()?)
            .map_err(|error| {
                self.key.refuse(format!("{error}; expected the key of --tls-cert's first certificate"))
            })?;
        config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Ok(config)
    }
}

fn token_digests(file: &CredentialFile) -> Result<Vec<Vec<u8>>> {
    Ok(file.tokens()?.into_iter().map(token_digest).collect())
}

fn token_digest(token: &str) -> Vec<u8> {
    digest(&SHA256, token.as_bytes()).as_ref().to_vec()
}

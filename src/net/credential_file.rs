//! A file of certificates, a key or tokens, which a flag names.

use std::path::Path;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::api::{Error, Result, invalid};

#[derive(PartialEq)]
pub struct CredentialFile {
    /// The flag and the path.
    name: String,
    pub bytes: Vec<u8>,
}

impl CredentialFile {
    pub fn read(flag: &str, path: &Path) -> Result<Self> {
        let name = format!("{flag} {}", path.display());
        let mut bytes = std::fs::read(path)
            .map_err(|error| invalid!("{name}: {error}; check the path, and that this user may read it"))?;
        if bytes.starts_with("\u{feff}".as_bytes()) {
            bytes.drain(..3);
        }
        Ok(Self { name, bytes })
    }

    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>> {
        let found: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&self.bytes).collect();
        found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
            self.refuse("found no certificate; expected PEM, with the line -----BEGIN CERTIFICATE-----")
        })
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>> {
        PrivateKeyDer::from_pem_slice(&self.bytes)
            .map_err(|_| self.refuse("found no private key; expected PEM, without a passphrase"))
    }

    /// One a line, so that an old and a new one can overlap. Never empty.
    pub fn tokens(&self) -> Result<Vec<&str>> {
        let lines = self.bytes.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let mut tokens = Vec::new();
        for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.is_empty()) {
            let token = str::from_utf8(line).ok().filter(|_| line.iter().all(u8::is_ascii_graphic));
            tokens.push(token.ok_or_else(|| {
                self.refuse(format!("line {number}: expected one token of ASCII characters, without spaces"))
            })?);
        }
        if tokens.is_empty() {
            return Err(self.refuse("the file is empty; write a token into it"));
        }
        Ok(tokens)
    }

    pub(super) fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        invalid!("{}: {cause}", self.name)
    }
}

//! The hub's HTTP interface: `HEAD` and `GET` on `REPO/resolve/REVISION/FILE`. Mirrors serve these too.

use ureq::http::{Method, Request, Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::name::{is_commit, is_plain_path};
use super::settings::HubSettings;
use crate::api::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 4;

pub struct FileInfo {
    pub commit: String,
    /// The blob's name: the SHA-256 of a large file, or Git's id of a small one.
    pub etag: String,
    pub size_bytes: Option<u64>,
}

pub enum Lookup {
    Found(FileInfo),
    /// Permanent only with the hub's own error code. A mirror's bare 404 may mean that it has no copy yet.
    Absent {
        is_permanent: bool,
    },
}

/// A failure that is worth retrying is [`Error::Unavailable`].
pub struct HubClient<'a> {
    agent: Agent,
    settings: &'a HubSettings,
    repo: &'a str,
}

impl<'a> HubClient<'a> {
    pub fn new(settings: &'a HubSettings, repo: &'a str) -> Self {
        let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("stepserve/", env!("CARGO_PKG_VERSION")))
            // Sizes and ranges must count the file's own bytes.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0);
        #[cfg(test)]
        let config = config.proxy(None);
        Self { agent: config.build().new_agent(), settings, repo }
    }

    pub fn describe(&self, revision: &str, file: &str) -> Result<Lookup> {
        let response = self.request(Method::HEAD, revision, file, 0)?;
        let status = response.status();
        match (status, header(&response, "x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => {
                return Ok(Lookup::Absent { is_permanent: true });
            }
            (StatusCode::NOT_FOUND, None) => return Ok(Lookup::Absent { is_permanent: false }),
            _ if status.is_success() || status.is_redirection() => {}
            _ => return Err(self.status_error(&response)),
        }
        let commit = header(&response, "x-repo-commit").filter(|commit| is_commit(commit));
        let etag = header(&response, "x-linked-etag")
            .or_else(|| header(&response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| is_plain_path(etag) && !etag.contains('/'));
        // A redirect's own length is not the file's.
        let length = header(&response, "content-length").filter(|_| status.is_success());
        let size_bytes = header(&response, "x-linked-size").or(length).and_then(|size| size.parse().ok());
        match commit.zip(etag) {
            Some((commit, etag)) => {
                Ok(Lookup::Found(FileInfo { commit: commit.into(), etag: etag.into(), size_bytes }))
            }
            None => Err(self.unavailable("its answer has no valid commit and ETag, so it may be no hub")),
        }
    }

    /// Asks for the file from `offset` on. Returns the body and its offset, which is 0 if the server ignores ranges.
    pub fn open(&self, commit: &str, file: &str, offset: u64) -> Result<(u64, Body)> {
        let response = self.request(Method::GET, commit, file, offset)?;
        match response.status() {
            StatusCode::OK => Ok((0, response.into_body())),
            StatusCode::PARTIAL_CONTENT => Ok((offset, response.into_body())),
            _ => Err(self.status_error(&response)),
        }
    }

    pub fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        for retry in 0..MAX_RETRIES {
            match attempt() {
                Err(Error::Unavailable(cause)) => tracing::warn!("{cause}; trying again"),
                result => return result,
            }
            std::thread::sleep(self.settings.retry_pause * (1 << retry));
        }
        attempt()
    }

    /// Follows redirects itself, since ureq would follow the one that describes a large file.
    fn request(&self, method: Method, revision: &str, file: &str, offset: u64) -> Result<Response<Body>> {
        let endpoint = &self.settings.endpoint;
        let mut url = format!("{endpoint}/{}/resolve/{}/{file}", self.repo, revision.replace('/', "%2F"));
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&method, &url, offset).map_err(|error| self.unavailable(error))?;
            // For a large file, the redirect carries the size and hash. The storage server's ETag is unrelated.
            let describes_file = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            url = match header(&response, "location") {
                Some(location) if response.status().is_redirection() && !describes_file => {
                    resolve(&url, location)
                }
                _ => return Ok(response),
            };
            if endpoint.starts_with("https://") && !url.starts_with("https://") {
                return Err(Error::Forbidden(format!("{} redirects to an address without TLS", self.host())));
            }
        }
        Err(self.unavailable("too many redirects"))
    }

    fn send(&self, method: &Method, url: &str, offset: u64) -> Result<Response<Body>, ureq::Error> {
        let HubSettings { endpoint, token, etag_timeout, download_timeout, .. } = self.settings;
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = token.as_ref().filter(|_| origin(url) == origin(endpoint)) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let config = self.agent.configure_request(request.body(())?);
        let config = if method == Method::HEAD {
            config.timeout_global(Some(*etag_timeout))
        } else {
            let silence = Some(*download_timeout);
            config.timeout_resolve(silence).timeout_connect(silence).timeout_per_read(silence)
        };
        self.agent.run(config.build())
    }

    fn status_error(&self, response: &Response<Body>) -> Error {
        let (host, status) = (self.host(), response.status());
        let token = match self.settings.token {
            Some(_) => "check that HF_TOKEN, or the saved token, may read it",
            None => "set HF_TOKEN to a token that may read it",
        };
        match (header(response, "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                Error::Forbidden(format!("the model is gated: accept its terms on {host}, then {token}"))
            }
            (Some("RevisionNotFound"), _) => {
                Error::NotFound("the model has no such branch, tag or commit".into())
            }
            (Some("RepoNotFound"), _) | (None, 401 | 403) => Error::NotFound(format!(
                "{host} shows no such model ({status}): check the name, or if it is private, {token}"
            )),
            (_, 408 | 429 | 500..) => self.unavailable(status),
            _ => Error::Forbidden(format!("{host} answered {status}")),
        }
    }

    pub fn unavailable(&self, cause: impl std::fmt::Display) -> Error {
        Error::Unavailable(format!("cannot download from {}: {cause}", self.host()))
    }

    /// The endpoint without a user and password, for messages.
    fn host(&self) -> &str {
        let origin = origin(&self.settings.endpoint);
        origin.rsplit_once('@').map_or(origin, |(_, host)| host)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// The scheme, host and port.
fn origin(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(index, _)| &url[..index])
}

fn resolve(base: &str, location: &str) -> String {
    let before = if location.starts_with("https://") || location.starts_with("http://") {
        ""
    } else if location.starts_with("//") {
        base.split_once("//").map_or("", |(scheme, _)| scheme)
    } else if location.starts_with('/') {
        origin(base)
    } else {
        base.trim_end_matches(|character| character != '/')
    };
    format!("{before}{location}")
}

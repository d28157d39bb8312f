//! The hub's HTTP interface: `HEAD` and `GET` on `REPO/resolve/REVISION/FILE`. Mirrors serve these too.

use std::time::Duration;

use ureq::Body;
use ureq::http::{Method, Request, Response, StatusCode, Uri};

use super::http::{Http, Timeout};
use super::login::Login;
use super::name::{is_commit, is_plain_path};
use super::proxy::port_of;
use super::retry::{Backoff, Failure, retry_after};
use super::settings::{HubSettings, Token};
use crate::api::{Error, Result, invalid};

const MAX_REDIRECTS: usize = 10;
/// Once there is no quick way out, a slow hub gets at least this long to describe a file.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// A mirror may redirect to these, which need the token too.
const HUB_ORIGINS: [&str; 2] = ["https://huggingface.co", "https://hf.co"];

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

pub struct HubClient<'a> {
    http: Http<'a>,
    settings: &'a HubSettings,
    repo: &'a str,
}

impl<'a> HubClient<'a> {
    pub fn new(settings: &'a HubSettings, repo: &'a str) -> Self {
        Self { http: Http::new(&settings.proxies), settings, repo }
    }

    /// After a failure that may pass, `retries` says whether to try again.
    pub fn describe(&self, revision: &str, file: &str, retries: impl Fn() -> bool) -> Result<Lookup> {
        let (mut backoff, mut timeout) =
            (Backoff::new(self.settings.retry_pause), self.settings.etag_timeout);
        loop {
            match self.describe_once(revision, file, timeout) {
                Ok(lookup) => return Ok(lookup),
                Err(failure) if retries() => backoff.wait(failure, false)?,
                Err(failure) => return Err(failure.error),
            }
            timeout = timeout.max(RETRY_TIMEOUT);
        }
    }

    fn describe_once(&self, revision: &str, file: &str, timeout: Duration) -> Result<Lookup, Failure> {
        let response = self.request(Method::HEAD, revision, file, 0, Timeout::Total(timeout))?;
        let status = response.status();
        match (status, header(&response, "x-error-code")) {
            (StatusCode::NOT_FOUND, Some("EntryNotFound")) => {
                return Ok(Lookup::Absent { is_permanent: true });
            }
            (StatusCode::NOT_FOUND, None) => return Ok(Lookup::Absent { is_permanent: false }),
            _ if status.is_success() || status.is_redirection() => {}
            _ => return Err(self.refusal(&response)),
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
            None => {
                Err(self.unavailable("its answer has no valid commit and ETag, so it may be no hub").into())
            }
        }
    }

    /// Asks for the file from `offset` on. Returns the body and its offset, which is 0 if the server ignores ranges.
    pub fn open(&self, commit: &str, file: &str, offset: u64) -> Result<(u64, Body), Failure> {
        let timeout = Timeout::Silence(self.settings.download_timeout);
        let response = self.request(Method::GET, commit, file, offset, timeout)?;
        match response.status() {
            StatusCode::OK => Ok((0, response.into_body())),
            StatusCode::PARTIAL_CONTENT => Ok((offset, response.into_body())),
            StatusCode::RANGE_NOT_SATISFIABLE if offset > 0 => self.open(commit, file, 0),
            _ => Err(self.refusal(&response)),
        }
    }

    /// Follows redirects itself, since ureq would follow the one that describes a large file.
    fn request(
        &self,
        method: Method,
        revision: &str,
        file: &str,
        offset: u64,
        timeout: Timeout,
    ) -> Result<Response<Body>> {
        let endpoint = &self.settings.endpoint;
        let mut url = format!("{endpoint}/{}/resolve/{}/{file}", self.repo, revision.replace('/', "%2F"));
        for _ in 0..MAX_REDIRECTS {
            let response = self.send(&method, &url, offset, timeout)?;
            url = match header(&response, "location") {
                Some(location) if response.status().is_redirection() => resolve(&url, location),
                _ => return Ok(response),
            };
            // For a large file, the redirect carries the size and hash. The storage server's ETag is unrelated.
            let describes_file = header(&response, "x-linked-size").is_some()
                || (header(&response, "x-linked-etag").is_some() && !is_hub(&url, endpoint));
            if method == Method::HEAD && describes_file {
                return Ok(response);
            }
            if endpoint.starts_with("https://") && !url.starts_with("https://") {
                return Err(Error::Forbidden(format!("{} redirects to an address without TLS", self.host())));
            }
        }
        Err(self.unavailable("too many redirects"))
    }

    fn send(&self, method: &Method, url: &str, offset: u64, timeout: Timeout) -> Result<Response<Body>> {
        let mut request = Request::builder().method(method).uri(url);
        if let Some(token) = is_hub(url, &self.settings.endpoint).then(|| self.token()).flatten() {
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(invalid!("HF_TOKEN, or the saved token, has a character that no token has"));
            }
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if offset > 0 {
            request = request.header("range", format!("bytes={offset}-"));
        }
        let request = request.body(()).map_err(|error| self.unavailable(error))?;
        self.http.send(request, timeout).map_err(|error| error.about(self.cannot_download()))
    }

    /// Asked for each request, since a download can outlast a token.
    fn token(&self) -> Option<String> {
        match self.settings.token.as_ref()? {
            Token::Given(token) => Some(token.clone()),
            Token::Saved(token_file) => {
                Login { token_file, settings: self.settings, http: &self.http }.token()
            }
        }
    }

    fn refusal(&self, response: &Response<Body>) -> Failure {
        let retry_after = retry_after(response.status(), response.headers());
        Failure { error: self.status_error(response), retry_after }
    }

    fn status_error(&self, response: &Response<Body>) -> Error {
        let (host, status) = (self.host(), response.status());
        let token = match self.token() {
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
        Error::Unavailable(cause.to_string()).about(self.cannot_download())
    }

    fn cannot_download(&self) -> String {
        format!("cannot download from {}", self.host())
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

/// Whether the token may go to this URL.
pub fn is_hub(url: &str, endpoint: &str) -> bool {
    let place = |url: &str| {
        let url: Uri = url.parse().ok()?;
        Some((url.scheme()?.clone(), url.host()?.to_lowercase(), port_of(&url)))
    };
    place(url).is_some() && [endpoint].iter().chain(&HUB_ORIGINS).any(|hub| place(hub) == place(url))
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

//! The token that `hf auth login` saved. One from a browser login expires, and is renewed here.
//!
//! ```text
//! token                the token in use
//! stored_tokens        INI: a section for each token, with hf_token, and perhaps refresh_token and expires_at
//! stored_tokens.lock   held during a renewal, since a refresh token may work only once
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use configparser::ini::Ini;
use parking_lot::Mutex;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use ureq::http::Request;

use super::http::{Http, Timeout};
use super::settings::{HubSettings, clean_token};
use crate::api::quoted;

const RENEW_BEFORE_SECONDS: i64 = 24 * 3600;
const RECHECK_INTERVAL: Duration = Duration::from_secs(300);
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
const LOCK_POLL: Duration = Duration::from_millis(50);

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Shared by all downloads, so that they neither repeat a renewal that failed nor outdate each other's token.
static LAST_CHECK: Mutex<Option<Check>> = Mutex::new(None);

struct Check {
    at: Instant,
    saved: Option<String>,
    usable: Option<String>,
}

#[derive(Deserialize)]
struct Grant {
    access_token: Option<String>,
    refresh_token: Option<String>,
    expires_in: Option<i64>,
    error: Option<String>,
}

pub struct Login<'a> {
    pub token_file: &'a Path,
    pub settings: &'a HubSettings,
    pub http: &'a Http<'a>,
}

impl Login<'_> {
    /// If a renewal fails, the old token is returned, since it may have time left.
    pub fn token(&self) -> Option<String> {
        let mut last = LAST_CHECK.lock();
        let saved = self.saved();
        let token = saved.as_ref().ok().cloned().flatten();
        let is_current = |check: &&Check| {
            check.at.elapsed() < RECHECK_INTERVAL
                && (check.saved == token || (token.is_some() && check.usable == token))
        };
        if let Some(check) = last.as_ref().filter(is_current) {
            return check.usable.clone();
        }
        if let Err(error) = saved {
            tracing::warn!("cannot read the token in {}: {error}", self.token_file.display());
        }
        let renewed = token.as_ref().and_then(|token| {
            let warn =
                |error| tracing::warn!("cannot renew the token in {}: {error}", self.token_file.display());
            self.renew_if_due(token).map_err(warn).ok().flatten()
        });
        let usable = renewed.or(token.clone());
        last.insert(Check { at: Instant::now(), saved: token, usable }).usable.clone()
    }

    fn saved(&self) -> io::Result<Option<String>> {
        Ok(clean_token(read_if_present(self.token_file)?))
    }

    fn store_file(&self) -> PathBuf {
        self.token_file.with_file_name("stored_tokens")
    }

    fn read_store(&self) -> Outcome<Ini> {
        let mut store = Ini::new_cs();
        // A token's name may hold `#` or `;`, or be "default".
        store.set_inline_comment_symbols(Some(&[]));
        store.set_default_section("");
        store.read(read_if_present(&self.store_file())?)?;
        Ok(store)
    }

    /// Returns the token to use instead, if there is one.
    fn renew_if_due(&self, token: &str) -> Outcome<Option<String>> {
        let holds_token = |store: &Ini, name: &str| store.get(name, "hf_token").as_deref() == Some(token);
        let now = jiff::Timestamp::now().as_second();
        let store = self.read_store()?;
        let Some(name) = store.sections().into_iter().find(|name| holds_token(&store, name)) else {
            // Another process may have just renewed it.
            return Ok(self.saved()?);
        };
        let expires_at = store.getint(&name, "expires_at").ok().flatten();
        let is_due = expires_at.is_some_and(|time| time <= now + RENEW_BEFORE_SECONDS);
        let Some(refresh_token) = store.get(&name, "refresh_token").filter(|_| is_due) else {
            return Ok(None);
        };

        let _lock = self.lock()?;
        let mut store = self.read_store()?;
        if !holds_token(&store, &name) {
            return Ok(store.get(&name, "hf_token"));
        }
        // Opened first, so that the refresh token is not spent unless its successor can be kept.
        let store_file = open_secret(&self.store_file())?;
        let (new_token, grant) = self.exchange(&refresh_token)?;
        store.setstr(&name, "hf_token", Some(&new_token));
        store.set(&name, "refresh_token", grant.refresh_token.and_then(clean_token).or(Some(refresh_token)));
        match grant.expires_in {
            Some(seconds) => {
                _ = store.set(&name, "expires_at", Some(now.saturating_add(seconds).to_string()))
            }
            None => _ = store.remove_key(&name, "expires_at"),
        }
        let save = || {
            overwrite(store_file, &store.writes())?;
            // The user may have switched to another token meanwhile.
            if self.saved()?.as_deref() == Some(token) {
                overwrite(open_secret(self.token_file)?, &new_token)?;
            }
            io::Result::Ok(())
        };
        match save() {
            Ok(()) => tracing::info!("renewed the token in {}", self.token_file.display()),
            Err(error) => {
                tracing::warn!("cannot save the renewed token in {}: {error}", self.token_file.display())
            }
        }
        Ok(Some(new_token))
    }

    /// Dropping the file releases the lock.
    fn lock(&self) -> Outcome<File> {
        let path = self.token_file.with_file_name("stored_tokens.lock");
        let file = File::options().create(true).append(true).open(&path)?;
        let began = Instant::now();
        // Any other error means a file system without locks.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if began.elapsed() > LOCK_TIMEOUT {
                return Err(format!("another process holds {}", path.display()).into());
            }
            std::thread::sleep(LOCK_POLL);
        }
        Ok(file)
    }

    fn exchange(&self, refresh_token: &str) -> Outcome<(String, Grant)> {
        let HubSettings { endpoint, oauth_client_id, download_timeout, .. } = self.settings;
        let form = format!(
            "grant_type=refresh_token&refresh_token={}&client_id={}",
            utf8_percent_encode(refresh_token, NON_ALPHANUMERIC),
            utf8_percent_encode(oauth_client_id, NON_ALPHANUMERIC)
        );
        let request = Request::post(format!("{endpoint}/oauth/token"))
            .header("content-type", "application/x-www-form-urlencoded")
            .body(form)?;
        let mut response = self.http.send(request, Timeout::Total(*download_timeout))?;
        let status = response.status();
        // The parser's error could quote a token.
        let mut grant: Grant = serde_json::from_slice(&response.body_mut().read_to_vec()?)
            .map_err(|_| format!("the hub answered {status}, with no token"))?;
        match (grant.access_token.take().and_then(clean_token), grant.error.as_deref()) {
            (Some(token), _) => Ok((token, grant)),
            (None, Some("invalid_grant")) => {
                Err("the login has expired or was revoked; run `hf auth login`".into())
            }
            (None, error) => {
                Err(format!("the hub answered {status}, {}", quoted(error.unwrap_or_default())).into())
            }
        }
    }
}

fn read_if_present(path: &Path) -> io::Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(String::new()),
        text => text,
    }
}

fn open_secret(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

/// In place, since the file may be mounted by itself or belong to another user. It is never left empty.
fn overwrite(mut file: File, text: &str) -> io::Result<()> {
    file.write_all(text.as_bytes())?;
    file.set_len(text.len() as u64)?;
    file.sync_all()
}

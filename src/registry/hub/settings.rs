//! Hugging Face's environment variables, with `huggingface_hub`'s meanings and defaults.

use std::path::PathBuf;
use std::time::Duration;

use super::proxy::Proxies;
use crate::api::{Result, invalid, quoted};

/// The public id of `hf auth login`. Only the client that was given a refresh token may use it.
const OAUTH_CLIENT_ID: &str = "26be6b09-91c5-47da-9861-d2d2bb7a7e36";

pub enum Token {
    Given(String),
    /// The file, which need not exist.
    Saved(PathBuf),
}

/// Not `Debug`, so that the token stays out of logs.
pub struct HubSettings {
    pub cache: PathBuf,
    /// With no slash at its end.
    pub endpoint: String,
    pub token: Option<Token>,
    pub oauth_client_id: String,
    pub proxies: Proxies,
    pub offline: bool,
    pub show_bar: bool,
    /// The limit for a whole `HEAD` request.
    pub etag_timeout: Duration,
    /// How long a download may go without data.
    pub download_timeout: Duration,
    /// The wait before the first retry. Later waits are multiples of it.
    pub retry_pause: Duration,
}

impl HubSettings {
    pub fn read(variable: impl Fn(&str) -> Option<String>, user_home: Option<PathBuf>) -> Result<Self> {
        let text = |name: &str| variable(name).and_then(trimmed);
        let flag = |name| {
            text(name).is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
        };
        let path = |name| {
            let path = PathBuf::from(text(name)?);
            Some(match (path.strip_prefix("~"), &user_home) {
                (Ok(rest), Some(home)) => home.join(rest),
                _ => path,
            })
        };
        let timeout = |name| match text(name).map(|value| (value.parse::<u32>(), value)) {
            None => Ok(Duration::from_secs(10)),
            Some((Ok(seconds @ 1..), _)) => Ok(Duration::from_secs(seconds.into())),
            Some((_, value)) => {
                Err(invalid!("{name}: expected whole seconds above 0, got {}", quoted(&value)))
            }
        };

        let caches = path("XDG_CACHE_HOME").or_else(|| Some(user_home.as_ref()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches?.join("huggingface")));
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .ok_or_else(|| invalid!("there is no home folder to keep downloads in: set HF_HOME"))?;
        let given = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")).and_then(clean_token);
        let saved = path("HF_TOKEN_PATH").or_else(|| Some(home?.join("token")));
        let token = given.map(Token::Given).or(saved.map(Token::Saved));
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        if !endpoint.starts_with("https://") && !endpoint.starts_with("http://") {
            return Err(invalid!("HF_ENDPOINT: expected an http or https URL, got {}", quoted(&endpoint)));
        }
        Ok(Self {
            cache,
            endpoint: endpoint.trim_end_matches('/').into(),
            token: token.filter(|_| !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            oauth_client_id: text("HF_DEVICE_CODE_OAUTH_CLIENT_ID").unwrap_or_else(|| OAUTH_CLIENT_ID.into()),
            proxies: Proxies::read(&variable),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            show_bar: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            etag_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
            retry_pause: Duration::from_secs(1),
        })
    }
}

pub fn clean_token(text: String) -> Option<String> {
    trimmed(text.replace(['\r', '\n'], ""))
}

fn trimmed(text: String) -> Option<String> {
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<HubSettings> {
        let variable =
            |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        HubSettings::read(variable, Some("/nobody".into()))
    }

    #[test]
    fn most_specific_variable_places_the_cache() {
        let variables = [("HF_HUB_CACHE", "/nobody/a"), ("HF_HOME", "~/b"), ("XDG_CACHE_HOME", "/nobody/c")];
        let expected = ["a", "b/hub", "c/huggingface/hub", ".cache/huggingface/hub"];
        for (first, expected) in expected.into_iter().enumerate() {
            assert_eq!(read(&variables[first..]).unwrap().cache, PathBuf::from("/nobody").join(expected));
        }
    }

    #[test]
    fn token_comes_from_the_variable_or_else_the_file() {
        let token = |set| read(&[("HF_HOME", "/home"), ("HF_TOKEN", set)]).unwrap().token.unwrap();
        assert!(matches!(token("set\n"), Token::Given(token) if token == "set"));
        assert!(matches!(token(""), Token::Saved(file) if file.as_os_str() == "/home/token"));
    }

    #[test]
    fn bad_values_are_refused_by_name() {
        for name in ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_ENDPOINT"] {
            assert!(read(&[(name, "soon")]).err().unwrap().to_string().contains(name));
        }
    }
}

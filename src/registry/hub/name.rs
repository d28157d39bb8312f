//! `hf:ORG/NAME[@REVISION]`, or `huggingface_hub`'s `hf://[models/]ORG/NAME[@REVISION]`.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::api::{Result, invalid, quoted};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HubModel {
    /// `ORG/NAME`, or `NAME` alone for the hub's oldest models.
    pub(super) repo: String,
    /// A branch, tag or commit.
    pub(super) revision: String,
}

impl HubModel {
    /// `None` when `text` doesn't start with `hf:`.
    pub fn parse(text: &str) -> Option<Result<Self>> {
        let rest = text.strip_prefix("hf:")?;
        let parts = match rest.strip_prefix("//") {
            Some(location) => split_uri(location),
            None => {
                let (repo, revision) = rest.split_once('@').unwrap_or((rest, "main"));
                Some((repo, revision.into()))
            }
        };
        // In the cache `--` stands for the slash.
        let is_repo =
            |repo: &str| is_plain_path(repo) && repo.matches('/').count() <= 1 && !repo.contains("--");
        Some(match parts {
            Some((repo, revision)) if is_repo(repo) && is_plain_path(&revision) => {
                Ok(Self { repo: repo.into(), revision })
            }
            _ if rest.starts_with("//") => Err(invalid!(
                "expected a whole model, as `hf://ORG/NAME` or `hf://ORG/NAME@REVISION` with `%2F` for a slash \
                 in the revision, got {}",
                quoted(text)
            )),
            _ => Err(invalid!("expected `hf:ORG/NAME` or `hf:ORG/NAME@REVISION`, got {}", quoted(text))),
        })
    }

    /// `NAME`: the name that the model is served under.
    pub fn name(&self) -> &str {
        self.repo.split_once('/').map_or(&self.repo, |(_, name)| name)
    }
}

impl fmt::Display for HubModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            "main" => write!(f, "hf:{}", self.repo),
            revision => write!(f, "hf:{}@{revision}", self.repo),
        }
    }
}

/// The repository and revision. `None` for anything but a model, and for a path inside one.
fn split_uri(location: &str) -> Option<(&str, String)> {
    const OTHER_KINDS: [&str; 9] =
        ["datasets", "spaces", "kernels", "buckets", "model", "dataset", "space", "kernel", "bucket"];
    let location = match location.split_once('/')? {
        ("models", rest) => rest,
        (kind, _) if OTHER_KINDS.contains(&kind) => return None,
        _ => location,
    };
    let location = location.trim_matches('/');
    let (repo, revision) = location.split_once('@').unwrap_or((location, "main"));
    // Any other slash begins a path.
    let name = ["refs/pr/", "refs/convert/"].iter().find_map(|prefix| revision.strip_prefix(prefix));
    let is_whole_model = repo.contains('/') && !name.unwrap_or(revision).contains('/');
    is_whole_model.then(|| (repo, percent_decode_str(revision).decode_utf8_lossy().into_owned()))
}

/// True for a relative path that stays inside its folder and needs no escaping in a URL.
pub fn is_plain_path(path: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.+".contains(&byte);
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && part.bytes().all(is_plain))
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_round_trip_and_bad_ones_are_refused() {
        for text in ["hf:org/tiny-1.5", "hf:org/tiny-1.5@refs/pr/3", "hf:tiny-1.5"] {
            let model = HubModel::parse(text).unwrap().unwrap();
            assert_eq!((model.name(), model.to_string().as_str()), ("tiny-1.5", text));
        }
        for text in ["hf:", "hf:a/", "hf:a/b/c", "hf:../b", "hf:a/b@", "hf:a/b@../c", "hf:a/b?c", "hf:a--b"] {
            assert!(HubModel::parse(text).unwrap().is_err(), "{text}");
        }
        assert_eq!(HubModel::parse("models/tiny"), None);
    }
}

//! `hf:ORG/NAME[@REVISION][:FILE.gguf]`, or `huggingface_hub`'s `hf://[models/]ORG/NAME[@REVISION][/FILE.gguf]`.

use std::fmt;
use std::path::Path;

use percent_encoding::percent_decode_str;

use crate::api::{Result, invalid, quoted};
use crate::llm::has_gguf_extension;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HubModel {
    /// `ORG/NAME`, or `NAME` alone for the hub's oldest models.
    pub(super) repo: String,
    /// A branch, tag or commit.
    pub(super) revision: String,
    /// The one file to serve, as a path in the repository.
    pub(super) gguf: Option<String>,
}

impl HubModel {
    /// `None` when `text` doesn't start with `hf:`.
    pub fn parse(text: &str) -> Option<Result<Self>> {
        let rest = text.strip_prefix("hf:")?;
        let parts = match rest.strip_prefix("//") {
            Some(location) => split_uri(location),
            None => {
                let (rest, file) =
                    rest.split_once(':').map_or((rest, None), |(rest, file)| (rest, Some(file)));
                let (repo, revision) = rest.split_once('@').unwrap_or((rest, "main"));
                Some((repo, revision.into(), file))
            }
        };
        // In the cache `--` stands for the slash.
        let is_repo =
            |repo: &str| is_plain_path(repo) && repo.matches('/').count() <= 1 && !repo.contains("--");
        let is_gguf = |file: &str| is_plain_path(file) && has_gguf_extension(Path::new(file));
        Some(match parts {
            Some((repo, revision, file))
                if is_repo(repo) && is_plain_path(&revision) && file.is_none_or(is_gguf) =>
            {
                Ok(Self { repo: repo.into(), revision, gguf: file.map(Into::into) })
            }
            _ if rest.starts_with("//") => Err(invalid!(
                "expected a whole model, as `hf://ORG/NAME` or `hf://ORG/NAME@REVISION` with `%2F` for a slash \
                 in the revision, or else its `/FILE.gguf`, got {}",
                quoted(text)
            )),
            _ => Err(invalid!(
                "expected `hf:ORG/NAME` or `hf:ORG/NAME@REVISION`, and after it `:FILE.gguf` for one file, got {}",
                quoted(text)
            )),
        })
    }

    /// `NAME`, or the file's stem: the name that the model is served under.
    pub fn name(&self) -> &str {
        let stem = self.gguf.as_ref().and_then(|file| Path::new(file).file_stem()?.to_str());
        stem.unwrap_or(self.repo.split_once('/').map_or(&self.repo, |(_, name)| name))
    }
}

impl fmt::Display for HubModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision.as_str() {
            "main" => write!(f, "hf:{}", self.repo)?,
            revision => write!(f, "hf:{}@{revision}", self.repo)?,
        }
        self.gguf.iter().try_for_each(|file| write!(f, ":{file}"))
    }
}

/// The repository, the revision and any path inside them. `None` for anything but a model.
fn split_uri(location: &str) -> Option<(&str, String, Option<&str>)> {
    const OTHER_KINDS: [&str; 9] =
        ["datasets", "spaces", "kernels", "buckets", "model", "dataset", "space", "kernel", "bucket"];
    let location = match location.split_once('/')? {
        ("models", rest) => rest,
        (kind, _) if OTHER_KINDS.contains(&kind) => return None,
        _ => location,
    };
    let location = location.trim_matches('/');
    let (repo, (revision, path)) = match location.split_once('@') {
        Some((repo, rest)) => {
            let is_special = ["refs/pr/", "refs/convert/"].iter().any(|prefix| rest.starts_with(prefix));
            (repo, split_path(rest, if is_special { 3 } else { 1 }))
        }
        None => {
            let (repo, path) = split_path(location, 2);
            (repo, ("main", path))
        }
    };
    repo.contains('/').then(|| (repo, percent_decode_str(revision).decode_utf8_lossy().into_owned(), path))
}

/// The first `parts` of a path, and the rest if there is any.
fn split_path(path: &str, parts: usize) -> (&str, Option<&str>) {
    path.match_indices('/')
        .nth(parts - 1)
        .map_or((path, None), |(at, _)| (&path[..at], Some(&path[at + 1..])))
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
        let files = ["hf:org/x:tiny-1.5.gguf", "hf:org/x@refs/pr/3:q4/tiny-1.5.gguf"];
        for text in ["hf:org/tiny-1.5", "hf:org/tiny-1.5@refs/pr/3", "hf:tiny-1.5"].into_iter().chain(files) {
            let model = HubModel::parse(text).unwrap().unwrap();
            assert_eq!((model.name(), model.to_string().as_str()), ("tiny-1.5", text));
        }
        for text in ["hf:", "hf:a/", "hf:a/b/c", "hf:../b", "hf:a/b@", "hf:a/b@../c", "hf:a/b?c", "hf:a--b"] {
            assert!(HubModel::parse(text).unwrap().is_err(), "{text}");
        }
        for text in ["hf:a/b:", "hf:a/b:Q4_K_M", "hf:a/b:../c.gguf", "hf:a/b:/c.gguf", "hf://a/b/config.json"]
        {
            assert!(HubModel::parse(text).unwrap().is_err(), "{text}");
        }
        for (uri, text) in
            ["hf://org/x/tiny-1.5.gguf", "hf://org/x@refs/pr/3/q4/tiny-1.5.gguf"].into_iter().zip(files)
        {
            assert_eq!(HubModel::parse(uri), HubModel::parse(text));
        }
        assert_eq!(HubModel::parse("models/tiny"), None);
    }
}

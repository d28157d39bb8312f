//! A manifest's text and location, from which every error gets its file and line.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use toml::Spanned;

use super::syntax::Key;
use crate::api::{Error, Result, invalid, quoted};
use crate::program::spec::FileRef;

/// Where a manifest lies, and what it is read for.
#[derive(Clone, Copy)]
pub struct ManifestSource<'a> {
    pub path: &'a Path,
    /// One version's. Files are looked for there, and then beside the manifest.
    pub folder: &'a Path,
    pub device_kind: &'a str,
    /// `--memory`.
    pub limit_bytes: usize,
}

pub(super) struct Reader<'a> {
    pub origin: ManifestSource<'a>,
    pub text: &'a str,
}

impl Reader<'_> {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(self.text).map_err(|error| {
            let span = error.span().unwrap_or_default();
            let source =
                self.text.lines().nth(self.line(&span) - 1).filter(|_| span.start > 0 || !span.is_empty());
            let context = source.map(|source| format!(", in {}", quoted(source.trim()))).unwrap_or_default();
            self.error_in(&span, format!("{}{context}", error.message().replace(" field ", " key ")))
        })
    }

    pub fn file<T>(&self, key: &Spanned<T>, name: &str) -> Result<FileRef> {
        let candidates: [PathBuf; 2] = [
            self.origin.folder.join(name),
            self.origin.path.parent().unwrap_or(self.origin.folder).join(name),
        ];
        let path = candidates.into_iter().find(|path| path.is_file()).ok_or_else(|| {
            self.error(
                key,
                format!(
                    "there is no file {} in {}; put it there, or correct the name",
                    quoted(name),
                    self.origin.folder.display()
                ),
            )
        })?;
        Ok(FileRef { path, line: self.line(&key.span()) })
    }

    /// Sorted. Empty only when the key is absent.
    pub fn sizes(&self, name: &str, key: &Key<Vec<u32>>) -> Result<Vec<usize>> {
        let Some(list) = key else { return Ok(Vec::new()) };
        let mut sizes: Vec<_> = list.get_ref().iter().map(|&size| size as usize).collect();
        sizes.sort_unstable();
        match sizes.first() {
            Some(1..) => Ok(sizes),
            _ => Err(self.error(list, format!("`{name}` must list sizes of 1 or more, such as [8, 32]"))),
        }
    }

    pub fn line(&self, span: &Range<usize>) -> usize {
        self.text.as_bytes()[..span.start.min(self.text.len())].split(|&byte| byte == b'\n').count()
    }

    pub fn error<T>(&self, key: &Spanned<T>, message: impl Display) -> Error {
        self.error_in(&key.span(), message)
    }

    pub fn error_in(&self, span: &Range<usize>, message: impl Display) -> Error {
        invalid!("{}:{}: {message}", self.origin.path.display(), self.line(span))
    }
}

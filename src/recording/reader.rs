//! A recording, read in order from one of its files through all that follow.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::names::Names;
use super::part::Part;
use super::{Item, Label};
use crate::api::Result;

/// A clone reads on from the same place, by itself.
#[derive(Clone)]
pub struct Reader {
    pub label: Label,
    /// With their sizes.
    files: Arc<[(PathBuf, u64)]>,
    index: usize,
    part: Part,
    /// What to say of the files beside it that do not carry on from it.
    beyond: Option<String>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let open = |path: &Path| Part::open(path).and_then(|part| Ok((part.label()?, part)));
        let (label, part) = open(path).map_err(|error| error.about(path.display()))?;
        let (mut files, mut beyond) = (vec![(path.to_owned(), part.file_bytes())], None);
        let names = Names::around(path, label.name_number);
        for number in
            names.numbers().into_iter().filter(|&number| number > label.name_number && !label.results)
        {
            let path = names.path(number);
            let Some((next, part)) = path.is_file().then(|| open(&path).ok()).flatten() else { continue };
            if next.recording != label.recording {
                let note = format!("{} holds another run of the server; replay it by itself", path.display());
                beyond.get_or_insert(note);
            } else if next.part.checked_sub(label.part) == Some(files.len() as u64) {
                files.push((path, part.file_bytes()));
            } else if next.part > label.part {
                beyond = Some(format!(
                    "the replay stops short of {}: a file before it is missing",
                    path.display()
                ));
                break;
            }
        }
        Ok(Self { label, files: files.into(), index: 0, part, beyond })
    }

    pub fn next(&mut self) -> Result<Option<Item>> {
        loop {
            let item = self.part.next().map_err(|error| error.about(self.path().display()))?;
            // What follows a cut would refer to messages that are gone.
            if item.is_some() || !self.part.is_whole || self.index + 1 == self.files.len() {
                return Ok(item);
            }
            self.index += 1;
            self.part = Part::open(self.path()).map_err(|error| error.about(self.path().display()))?;
        }
    }

    /// The file being read.
    pub fn path(&self) -> &Path {
        &self.files[self.index].0
    }

    /// From 0 to 1.
    pub fn share_read(&self) -> f64 {
        let bytes = |files: &[(PathBuf, u64)]| files.iter().map(|(_, bytes)| *bytes as f64).sum::<f64>();
        (bytes(&self.files[..self.index]) + self.part.offset as f64) / bytes(&self.files)
    }

    /// Once all is read: why that may be less than the user expects.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let cut = (!self.part.is_whole).then(|| {
            format!(
                "{} is cut short, by a crash, a full disk or a server still writing; it replays up to the cut",
                self.path().display()
            )
        });
        let goes_on = (self.part.is_whole && self.part.is_continued).then(|| {
            format!(
                "{} was continued in another file, which is missing, renamed or unreadable; the replay ends with it",
                self.path().display()
            )
        });
        cut.into_iter().chain(goes_on).chain(self.beyond.clone())
    }
}

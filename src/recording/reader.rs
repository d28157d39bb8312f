//! A recording, read in order from one of its files through all that follow.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file_reader::{FileReader, Item};
use super::label::FileLabel;
use super::names::FileNames;
use crate::api::Result;

/// A clone is an independent cursor at the same position.
#[derive(Clone)]
pub struct Reader {
    pub label: FileLabel,
    /// With their sizes.
    files: Arc<[(PathBuf, u64)]>,
    index: usize,
    current: FileReader,
    /// About later files that are not read, because they do not continue this recording.
    skipped_warning: Option<String>,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let open = |path: &Path| FileReader::open(path).and_then(|file| Ok((file.label()?, file)));
        let (label, current) = open(path).map_err(|error| error.about(path.display()))?;
        current.verify().map_err(|error| error.about(path.display()))?;
        let (mut files, mut skipped_warning) = (vec![(path.to_owned(), current.file_bytes)], None);
        let names = FileNames::from_file(path, label.name_number);
        for number in
            names.numbers().into_iter().filter(|&number| number > label.name_number && !label.results)
        {
            let path = names.path(number);
            let Some((next, file)) = path.is_file().then(|| open(&path).ok()).flatten() else { continue };
            if next.recording != label.recording {
                let note = format!("{} holds another run of the server; replay it by itself", path.display());
                skipped_warning.get_or_insert(note);
            } else if next.part.checked_sub(label.part) == Some(files.len() as u64) {
                files.push((path, file.file_bytes));
            } else if next.part > label.part {
                skipped_warning = Some(format!(
                    "the replay stops short of {}: a file before it is missing",
                    path.display()
                ));
                break;
            }
        }
        Ok(Self { label, files: files.into(), index: 0, current, skipped_warning })
    }

    pub fn next(&mut self) -> Result<Option<Item>> {
        loop {
            let item = self.current.next().map_err(|error| error.about(self.path().display()))?;
            // The files after a truncated one would refer to messages that are gone.
            if item.is_some() || !self.current.reached_end || self.index + 1 == self.files.len() {
                return Ok(item);
            }
            self.index += 1;
            let next = FileReader::open(self.path()).and_then(|file| file.verify().map(|()| file));
            self.current = next.map_err(|error| error.about(self.path().display()))?;
        }
    }

    /// The file being read.
    fn path(&self) -> &Path {
        &self.files[self.index].0
    }

    /// From 0 to 1.
    pub fn share_read(&self) -> f64 {
        let bytes = |files: &[(PathBuf, u64)]| files.iter().map(|(_, bytes)| *bytes as f64).sum::<f64>();
        (bytes(&self.files[..self.index]) + self.current.offset as f64) / bytes(&self.files)
    }

    /// Why the replay may be shorter than the user expects. Call it once everything has been read.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let cut = (!self.current.reached_end).then(|| {
            format!(
                "{} is cut short, by a crash, a full disk or a server still writing; it replays up to the cut",
                self.path().display()
            )
        });
        let goes_on = (self.current.reached_end && self.current.is_continued).then(|| {
            format!(
                "{} was continued in another file, which is missing, renamed or unreadable; the replay ends with it",
                self.path().display()
            )
        });
        cut.into_iter().chain(goes_on).chain(self.skipped_warning.clone())
    }
}

//! The file that a server is recording to, which is replaced by the next one when it is full.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};

use super::file_reader::FileReader;
use super::label::FileLabel;
use super::names::FileNames;
use super::writer::Writer;

/// Each flush adds to an index that stays in memory until its file ends.
const FLUSHES_PER_FILE: usize = 1 << 16;

pub struct RotatingFiles {
    /// `None` for a pipe or a device, which is never rotated.
    names: Option<FileNames>,
    pub path: PathBuf,
    label: FileLabel,
    writer: Option<Writer>,
    limit_bytes: usize,
    bytes: usize,
    flushes: usize,
}

impl RotatingFiles {
    pub fn open(path: &Path, limit_bytes: usize) -> (Self, io::Result<File>) {
        let mut files = Self {
            names: None,
            path: path.to_owned(),
            label: FileLabel::new(false),
            writer: None,
            limit_bytes,
            bytes: 0,
            flushes: 0,
        };
        let first = if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            // Opening a pipe only for writing would block until it had a reader.
            OpenOptions::new().read(true).write(true).open(path)
        } else {
            // Start after the highest number, so that names stay in order when old files have been removed.
            let names = files.names.insert(FileNames::from_file(path, 0));
            // Only numbers that a server gave count, and not a date that someone put in a name.
            let is_ours = |number: &u64| {
                FileReader::open(&names.path(*number))
                    .and_then(|file| file.label())
                    .is_ok_and(|label| label.name_number == *number)
            };
            let last =
                names.numbers().into_iter().filter(|&number| names.path(number).is_file()).rfind(is_ours);
            let number = last.map_or(0, |last| last.saturating_add(1));
            files.create(number)
        };
        (files, first)
    }

    fn create(&mut self, number: u64) -> io::Result<File> {
        let names = self.names.as_ref().expect("only plain files are created");
        let (file, number) = names.create(number)?;
        (self.path, self.label.name_number) = (names.path(number), number);
        Ok(file)
    }

    pub fn begin(&mut self, file: File) -> io::Result<()> {
        self.writer = Some(Writer::new(file, &self.label)?);
        (self.bytes, self.flushes) = (0, 0);
        Ok(())
    }

    pub fn writer_for(&mut self, bytes: usize) -> io::Result<&mut Writer> {
        let is_full = self.bytes + bytes > self.limit_bytes || self.flushes >= FLUSHES_PER_FILE;
        if is_full && self.bytes > 0 && self.rotates() {
            // Create the next file first. If that fails, this one gets no footer, so readers see the loss.
            let file = self.create(self.label.name_number + 1)?;
            self.writer.as_mut().map_or(Ok(()), Writer::mark_continued)?;
            self.end()?;
            self.label.part += 1;
            self.begin(file)?;
        }
        self.bytes += bytes;
        Ok(self.writer.as_mut().expect("a file is open"))
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.flushes += 1;
        self.writer.as_mut().map_or(Ok(()), Writer::flush)
    }

    pub fn rotates(&self) -> bool {
        self.names.is_some()
    }

    pub fn abandon(&mut self) {
        self.writer.take().into_iter().for_each(Writer::abandon);
    }

    pub fn end(&mut self) -> io::Result<()> {
        self.writer.take().map_or(Ok(()), Writer::finish)
    }
}

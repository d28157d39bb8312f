//! A file as numbered lines of bounded size, without the blank ones and the comments.

use std::io::{self, BufRead, Read};

use crate::api::encoding::{decoded, is_spreadsheet_error};
use crate::api::units::show_size;
use crate::api::{Result, invalid};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// Enough for a tensor of 64 MiB written out in digits.
const MAX_LINE_BYTES: usize = if cfg!(any(test, fuzzing)) { 1 << 20 } else { 512 << 20 };

pub struct LineReader {
    /// `None` after the end, or after a failure that leaves no next line to find.
    stream: Option<Box<dyn BufRead + Send>>,
    number: u64,
    /// The last line ended with CR, so an LF that follows belongs to it.
    after_cr: bool,
    unread: Option<(u64, Vec<u8>)>,
}

impl LineReader {
    pub fn new(file: impl Read + Send + 'static) -> Result<Self> {
        let stream = decoded(file).map_err(|error| invalid!("cannot read the file: {error}"))?;
        Ok(Self { stream: Some(stream), number: 0, after_cr: false, unread: None })
    }

    pub fn put_back(&mut self, number: u64, line: Vec<u8>) {
        self.unread = Some((number, line));
    }

    fn read_line(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(mut stream) = self.stream.take() else { return Ok(None) };
        self.number += 1;
        if self.after_cr && stream.fill_buf()?.starts_with(b"\n") {
            stream.consume(1);
        }
        let mut line = Vec::new();
        loop {
            let buffer = stream.fill_buf()?;
            if buffer.is_empty() {
                return Ok(Some(line));
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let taken = end.unwrap_or(buffer.len());
            if line.len() + taken > MAX_LINE_BYTES {
                return Err(io::Error::other(format!(
                    "the line is longer than {}",
                    show_size(MAX_LINE_BYTES)
                )));
            }
            line.extend_from_slice(&buffer[..taken]);
            if let Some(end) = end {
                self.after_cr = buffer[end] == b'\r';
                stream.consume(end + 1);
                self.stream = Some(stream);
                return Ok(Some(line));
            }
            stream.consume(taken);
        }
    }
}

impl Iterator for LineReader {
    type Item = Result<(u64, Vec<u8>)>;

    fn next(&mut self) -> Option<Self::Item> {
        if let Some(unread) = self.unread.take() {
            return Some(Ok(unread));
        }
        loop {
            let mut line = match self.read_line().transpose()? {
                Ok(line) => line,
                Err(error) => {
                    let cause = match error.kind() {
                        io::ErrorKind::UnexpectedEof => "the compressed file is cut short".to_owned(),
                        _ => error.to_string(),
                    };
                    return Some(Err(invalid!("line {}: cannot read on: {cause}", self.number)));
                }
            };
            // When files are concatenated, each keeps its byte-order mark.
            if line.starts_with(BYTE_ORDER_MARK) {
                line.drain(..BYTE_ORDER_MARK.len());
            }
            if !is_blank_or_comment(line.trim_ascii()) {
                return Some(Ok((self.number, line)));
            }
        }
    }
}

fn is_blank_or_comment(line: &[u8]) -> bool {
    match line {
        // Not comments: `#` as a column's title, and a spreadsheet's `#####`, `#N/A` or `#REF!` in a cell.
        [b'#', b'#', b'#', b'#', ..] | [b'#', b',' | b';' | b'\t' | b'|', ..] => false,
        [b'#', ..] if begins_with_error(line) => false,
        [b'#', b'A'..=b'Z', b'A'..=b'Z' | b'/', ..] => !line.iter().any(|byte| b",;\t|".contains(byte)),
        [] | [b'#', ..] | [b'/', b'/', ..] | [b'`', b'`', b'`', ..] => true,
        _ => false,
    }
}

fn begins_with_error(line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(line);
    line.split_once([',', ';', '\t', '|']).is_some_and(|(cell, _)| is_spreadsheet_error(cell.trim()))
}

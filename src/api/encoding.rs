//! Text as people save it, perhaps gzipped, in UTF-16 or in Python's JSON, in the form that parsers expect.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use flate2::read::MultiGzDecoder;

pub const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// Enough to hold a zero byte, in any format that is not text.
const SNIFFED_BYTES: u64 = 64;

type Stream = Box<dyn Read + Send>;

/// Tells the encoding from the content. Bytes that are not UTF-8 pass through, for the caller to judge.
pub fn decoded(file: impl Read + Send + 'static) -> io::Result<Box<dyn BufRead + Send>> {
    let (mut head, mut stream) = peek(Box::new(file))?;
    if head.starts_with(&[0x1F, 0x8B]) {
        (head, stream) = peek(Box::new(MultiGzDecoder::new(stream)))?;
    }
    let unit: Option<fn([u8; 2]) -> u16> = match head[..] {
        [0xFF, 0xFE, ..] | [1..=255, 0, 1..=255, 0, ..] => Some(u16::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, 1..=255, 0, 1..=255, ..] => Some(u16::from_be_bytes),
        _ => None,
    };
    if let Some(unit) = unit {
        (head, stream) = peek(Box::new(Utf16 { stream, unit, ready: Cursor::default() }))?;
    }
    if head.contains(&0) {
        return Err(io::Error::other("it is not text; unpack it, or save it as text in UTF-8"));
    }
    if head.starts_with(BYTE_ORDER_MARK) {
        stream.read_exact(&mut [0; BYTE_ORDER_MARK.len()])?;
    }
    Ok(Box::new(BufReader::with_capacity(1 << 16, stream)))
}

/// The first bytes, and a stream that still begins with them. A pipe cannot seek.
fn peek(mut stream: Stream) -> io::Result<(Vec<u8>, Stream)> {
    let mut head = Vec::new();
    stream.by_ref().take(SNIFFED_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

struct Utf16 {
    stream: Stream,
    unit: fn([u8; 2]) -> u16,
    ready: Cursor<Vec<u8>>,
}

impl Utf16 {
    fn refill(&mut self) -> io::Result<()> {
        /// Never part of UTF-8, so the damage is reported with the line that holds it.
        const BROKEN: u8 = 0xFF;
        let mut bytes = Vec::new();
        self.stream.by_ref().take(1 << 14).read_to_end(&mut bytes)?;
        let splits_pair =
            bytes.last_chunk().is_some_and(|&last| (0xD800..0xDC00).contains(&(self.unit)(last)));
        if splits_pair {
            self.stream.by_ref().take(2).read_to_end(&mut bytes)?;
        }
        let (units, odd_byte) = bytes.as_chunks();
        let mut text = Vec::with_capacity(bytes.len());
        for character in char::decode_utf16(units.iter().copied().map(self.unit)) {
            match character {
                Ok(character) => text.extend(character.encode_utf8(&mut [0; 4]).bytes()),
                Err(_) => text.push(BROKEN),
            }
        }
        text.extend(odd_byte.first().map(|_| BROKEN));
        self.ready = Cursor::new(text);
        Ok(())
    }
}

impl Read for Utf16 {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.ready.fill_buf()?.is_empty() {
            self.refill()?;
        }
        self.ready.read(buffer)
    }
}

/// Python's `json` writes NaN and Infinity, which JSON lacks.
pub fn without_python_numbers(line: &str) -> String {
    const WORDS: [(&str, &str); 3] = [("NaN", "null"), ("Infinity", "\"inf\""), ("-Infinity", "\"-inf\"")];
    let (mut mended, mut rest) = (String::with_capacity(line.len()), line);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(character) = rest.chars().next() {
        if !in_string && let Some((word, json)) = WORDS.iter().find(|(word, _)| rest.starts_with(word)) {
            mended += json;
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        mended.push(character);
        rest = &rest[character.len_utf8()..];
    }
    mended
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf16_survives_a_pair_at_any_offset_in_either_byte_order() {
        for lead in ["\u{feff}", "\u{feff}a", "ab"] {
            let text = format!("{lead}{}", "🦀".repeat(10_000));
            for bytes in [u16::to_le_bytes, u16::to_be_bytes] {
                let file: Vec<u8> = text.encode_utf16().flat_map(bytes).collect();
                let read = io::read_to_string(decoded(Cursor::new(file)).unwrap()).unwrap();
                assert_eq!(read, text.trim_start_matches('\u{feff}'));
            }
        }
    }
}

//! Turns text as people save it (gzipped, in UTF-16, or as Python's JSON) into what parsers expect.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// Binary formats have a zero byte within this many.
const HEAD_BYTES: u64 = 64;

type Stream = Box<dyn Read + Send>;

/// The file's text in UTF-8. Other 8-bit encodings pass through unchanged, for the caller to judge.
pub fn decoded(file: impl Read + Send + 'static) -> io::Result<Box<dyn BufRead + Send>> {
    let (mut head, mut stream) = peek(file)?;
    if head.starts_with(&[0x1F, 0x8B]) {
        (head, stream) = peek(MultiGzDecoder::new(stream))?;
    }
    // The library knows UTF-16 only by its byte-order mark, which docs/replay-files.md makes optional.
    let unmarked = match head[..] {
        [1..=255, 0, 1..=255, 0, ..] => Some(UTF_16LE),
        [0, 1..=255, 0, 1..=255, ..] => Some(UTF_16BE),
        _ => None,
    };
    let (head, text) = peek(
        DecodeReaderBytesBuilder::new().encoding(unmarked).utf8_passthru(true).strip_bom(true).build(stream),
    )?;
    if head.contains(&0) {
        return Err(io::Error::other("it is not text; unpack it, or save it as text in UTF-8"));
    }
    Ok(Box::new(BufReader::with_capacity(1 << 16, text)))
}

/// Returns the first bytes, and a stream that still begins with them, since a pipe cannot seek back.
fn peek(mut stream: impl Read + Send + 'static) -> io::Result<(Vec<u8>, Stream)> {
    let mut head = Vec::new();
    stream.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(stream))))
}

/// `#DIV/0!`, `#NAME?`, `#N/A` or `#####`, in any language, or LibreOffice's `Err:502`.
pub fn is_spreadsheet_error(cell: &str) -> bool {
    let Some(name) = cell.strip_prefix('#') else { return cell.starts_with("Err:5") };
    let is_capitals =
        name.contains(char::is_uppercase) && !name.contains(|c: char| c.is_lowercase() || c == ' ');
    let is_too_narrow = name.len() >= 3 && name.bytes().all(|byte| byte == b'#');
    is_too_narrow || is_capitals && (name.contains(['!', '?', '/']) || ["NV", "GETTING_DATA"].contains(&name))
}

/// Replaces `NaN` with `nan`, and quotes `Infinity`. Python's `json` writes both, although JSON does not allow them.
pub fn without_python_numbers(line: &str, nan: &str) -> String {
    let words = [("NaN", nan), ("Infinity", "\"inf\""), ("-Infinity", "\"-inf\"")];
    let (mut valid, mut rest) = (String::with_capacity(line.len()), line);
    let (mut in_string, mut escaped) = (false, false);
    while let Some(character) = rest.chars().next() {
        if !in_string && let Some((word, json)) = words.iter().find(|(word, _)| rest.starts_with(word)) {
            valid += json;
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= character == '"' && !escaped;
        escaped = character == '\\' && !escaped;
        valid.push(character);
        rest = &rest[character.len_utf8()..];
    }
    valid
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn utf16_is_read_in_either_byte_order_with_or_without_its_mark() {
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

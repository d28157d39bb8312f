//! The bytes that one token stands for.
//!
//! The tokenizers library only decodes whole lists to strings. To stream with it, we would have to decode a window
//! again at each token, and guess from U+FFFD where a character ends.

use tokenizers::{Decoder as _, DecoderWrapper};

use crate::api::{Result, invalid};

/// Stands before a token so that the decoder doesn't treat it as the start of a text.
const ANCHOR: &str = "a";

pub enum TokenBytes {
    /// Each character of a name stands for one byte, as in GPT-2.
    ByteLevel,
    /// A name is text that `decoder` tidies, as in SentencePiece. With `byte_fallback`, `<0xE4>` is a byte.
    Text { decoder: Box<DecoderWrapper>, byte_fallback: bool },
    /// Without a decoder, names are joined by spaces.
    Words,
}

impl TokenBytes {
    pub fn of(decoder: Option<&DecoderWrapper>) -> Result<Self> {
        let Some(decoder) = decoder else { return Ok(Self::Words) };
        let stages = stages(decoder);
        let mut byte_fallback = false;
        for stage in &stages {
            // What these make of a token depends on the tokens after it.
            let unsupported = match stage {
                DecoderWrapper::ByteLevel(_) if stages.len() == 1 => return Ok(Self::ByteLevel),
                DecoderWrapper::ByteLevel(_) => "`ByteLevel` together with others",
                DecoderWrapper::BPE(_) => "`BPEDecoder`",
                DecoderWrapper::CTC(_) => "`CTC`",
                DecoderWrapper::Strip(strip) if strip.stop > 0 => "`Strip` with a `stop`",
                _ => {
                    byte_fallback |= matches!(stage, DecoderWrapper::ByteFallback(_));
                    continue;
                }
            };
            return Err(invalid!("the decoder {unsupported} is not supported"));
        }
        Ok(Self::Text { decoder: Box::new(decoder.clone()), byte_fallback })
    }

    /// Appends the bytes of the token called `name`. One that opens the text may lose a leading space.
    pub fn append_bytes(&self, name: String, opens_text: bool, out: &mut Vec<u8>) {
        match self {
            // An added token may hold other characters, and then stands for itself.
            Self::ByteLevel if name.chars().any(|symbol| byte_of(symbol).is_none()) => {
                out.extend(name.bytes())
            }
            Self::ByteLevel => out.extend(name.chars().filter_map(byte_of)),
            Self::Text { decoder, byte_fallback } => match fallback_byte(&name) {
                Some(byte) if *byte_fallback && !byte.is_ascii() => out.push(byte),
                _ => {
                    let anchor = if opens_text { "" } else { ANCHOR };
                    let names = if opens_text { vec![name] } else { vec![anchor.to_owned(), name] };
                    // Only a regular expression that gives up can fail.
                    let text = decoder.decode(names).unwrap_or_else(|_| char::REPLACEMENT_CHARACTER.into());
                    out.extend(text.strip_prefix(anchor).unwrap_or(&text).bytes());
                }
            },
            Self::Words => out.extend((!opens_text).then_some(b' ').into_iter().chain(name.bytes())),
        }
    }
}

fn stages(decoder: &DecoderWrapper) -> Vec<&DecoderWrapper> {
    match decoder {
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().flat_map(stages).collect(),
        _ => vec![decoder],
    }
}

/// Printable Latin-1 characters stand for themselves, and the other bytes are numbered from U+0100.
fn byte_of(symbol: char) -> Option<u8> {
    let byte = match u32::from(symbol) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}

fn fallback_byte(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

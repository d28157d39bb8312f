//! Byte-level BPE, which files call `gpt2`. A file only names the way that text is cut into words.

use tokenizers::normalizers::NFC;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{PreTokenizerWrapper, Result, SplitDelimiterBehavior, Tokenizer};

use super::vocabulary::{Vocabulary, bpe};
use crate::api::quoted;
use crate::gguf::{Header, Strings};

const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";

#[derive(Clone, Copy)]
enum Words {
    Gpt2,
    /// As GPT-2's, after each digit is set apart.
    Gpt2WithSingleDigits,
    /// GPT-4's. A number is cut after this many digits.
    Gpt4 {
        digits: u8,
    },
    /// GPT-4o's, in which a capital begins a new word.
    Cased {
        digits: u8,
        contractions: bool,
    },
}

pub struct Scheme {
    names: &'static [&'static str],
    words: Words,
    /// A word that is a token stays whole, even if no merges lead to it.
    whole_words: bool,
    /// This and `adds_bos` hold where the file does not say.
    nfc: bool,
    pub adds_bos: bool,
}

const GPT2: Scheme = Scheme {
    names: &["gpt-2", "phi-2"],
    words: Words::Gpt2,
    whole_words: false,
    nfc: false,
    adds_bos: false,
};

const SCHEMES: [Scheme; 8] = [
    GPT2,
    Scheme { names: &["smollm", "starcoder", "refact"], words: Words::Gpt2WithSingleDigits, ..GPT2 },
    Scheme {
        names: &["llama-bpe", "llama3", "llama-v3", "falcon3"],
        words: Words::Gpt4 { digits: 3 },
        whole_words: true,
        adds_bos: true,
        ..GPT2
    },
    // Llama 3's vocabulary with no token before a prompt, as in SmolLM3.
    Scheme { names: &["smaug-bpe"], words: Words::Gpt4 { digits: 3 }, whole_words: true, ..GPT2 },
    Scheme { names: &["dbrx"], words: Words::Gpt4 { digits: 3 }, ..GPT2 },
    Scheme { names: &["qwen2", "deepseek-r1-qwen"], words: Words::Gpt4 { digits: 1 }, nfc: true, ..GPT2 },
    Scheme { names: &["gpt-4o"], words: Words::Cased { digits: 3, contractions: true }, ..GPT2 },
    Scheme {
        names: &["tekken", "pixtral"],
        words: Words::Cased { digits: 1, contractions: false },
        whole_words: true,
        adds_bos: true,
        ..GPT2
    },
];

impl Scheme {
    pub fn of(header: &Header) -> Result<&'static Self> {
        let name = header.get(PRE_TOKENIZER)?.ok_or_else(|| {
            format!("`{PRE_TOKENIZER}` is missing, so the file does not say how to split text; convert the model again")
        })?;
        SCHEMES.iter().find(|scheme| scheme.names.contains(&name)).ok_or_else(|| {
            let known = SCHEMES.map(|scheme| scheme.names).concat().join(", ");
            format!(
                "the pre-tokenizer {} is not supported; expected `{PRE_TOKENIZER}` to be one of {known}",
                quoted(name)
            )
            .into()
        })
    }

    pub fn build(&self, header: &Header, vocabulary: &Vocabulary) -> Result<Tokenizer> {
        let ids = vocabulary.ids_by_name()?;
        let mut merges = Vec::new();
        for merge in header.require::<&Strings>("tokenizer.ggml.merges")?.iter() {
            let (left, right) = merge.split_once(' ').ok_or_else(|| {
                format!(
                    "`tokenizer.ggml.merges`: expected two tokens with a space between, got {}",
                    quoted(merge)
                )
            })?;
            // The converter respells added tokens, which can leave a merge without its token.
            if [left, right, &[left, right].concat()].iter().all(|&name| ids.contains_key(name)) {
                merges.push((left, right));
            }
        }
        let mut tokenizer = Tokenizer::new(bpe(ids, merges)?.ignore_merges(self.whole_words).build()?);
        let nfc = header.get("tokenizer.ggml.normalizer.nfc")?.unwrap_or(self.nfc);
        tokenizer.with_normalizer(nfc.then_some(NFC))?;
        tokenizer
            .with_pre_tokenizer(Some(self.words.pre_tokenizer()?))
            .with_decoder(Some(ByteLevel::default()));
        tokenizer.add_tokens(vocabulary.added_tokens())?;
        Ok(tokenizer)
    }
}

impl Words {
    fn pre_tokenizer(self) -> Result<Sequence> {
        const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
        const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
        const PUNCTUATION: &str = r" ?[^\s\p{L}\p{N}]+";
        const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

        // The library has GPT-2's pattern built in.
        let bytes = |as_gpt2| PreTokenizerWrapper::from(ByteLevel::new(false, false, as_gpt2));
        let pattern = match self {
            Self::Gpt2 => return Ok(Sequence::new(vec![bytes(true)])),
            Self::Gpt2WithSingleDigits => {
                return Ok(Sequence::new(vec![Digits::new(true).into(), bytes(true)]));
            }
            Self::Gpt4 { digits } => {
                format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{PUNCTUATION}[\r\n]*|{SPACES}")
            }
            Self::Cased { digits, contractions } => {
                let end = if contractions { format!("{CONTRACTION}?") } else { String::new() };
                let word = format!("{LEAD}{UPPER}*{LOWER}+{end}|{LEAD}{UPPER}+{LOWER}*{end}");
                format!(r"{word}|\p{{N}}{{1,{digits}}}|{PUNCTUATION}[\r\n/]*|{SPACES}")
            }
        };
        let split = Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false)?;
        Ok(Sequence::new(vec![split.into(), bytes(false)]))
    }
}

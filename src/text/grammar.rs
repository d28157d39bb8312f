//! Which tokens may come next in a text that must follow a JSON Schema, a regular expression or a grammar.
//!
//! Nothing here is quick enough for the worker, apart from applying a [`TokenMask`].

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, TokenParser, panic_utils};
use serde_json::{Value, json};

use super::Tokenizer;
use crate::api::{Error, Result, invalid};

const MAX_CONSTRAINT_BYTES: usize = 512 << 10;
/// Each takes a kilobyte or two.
const MAX_LEXER_STATES: usize = 100_000;
const MAX_CAUSE_CHARACTERS: usize = 600;
/// Enough to indent JSON. Given the chance, a weak model writes whitespace for ever.
const JSON_WHITESPACE: &str = r"\x20|\n[\x20\t]{0,20}";

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Constraint {
    JsonSchema(String),
    Regex(String),
    Lark(String),
}

impl Constraint {
    pub fn source(&self) -> &str {
        let (Self::JsonSchema(source) | Self::Regex(source) | Self::Lark(source)) = self;
        source
    }

    pub fn bytes(&self) -> usize {
        self.source().len()
    }

    pub fn check_size(&self) -> Result<()> {
        match self.bytes() {
            ..=MAX_CONSTRAINT_BYTES => Ok(()),
            bytes => {
                Err(invalid!("expected at most {MAX_CONSTRAINT_BYTES} bytes, got {bytes}").about(self.name()))
            }
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::JsonSchema(_) => "the JSON Schema",
            Self::Regex(_) => "the regular expression",
            Self::Lark(_) => "the grammar",
        }
    }

    fn grammar(&self) -> Result<TopLevelGrammar> {
        Ok(match self {
            Self::JsonSchema(json) => {
                let schema =
                    serde_json::from_str(json).map_err(|error| invalid!("it is not JSON: {error}"))?;
                TopLevelGrammar::from_json_schema(with_bounded_whitespace(schema))
            }
            Self::Regex(regex) => TopLevelGrammar::from_regex(regex),
            Self::Lark(lark) => TopLevelGrammar::from_lark(lark.clone()),
        })
    }
}

/// A schema that allows only a little whitespace between two parts of its JSON, unless it has a rule of its own.
pub(super) fn with_bounded_whitespace(mut schema: Value) -> Value {
    if schema == true {
        schema = json!({});
    }
    let options = schema.as_object_mut().map(|schema| schema.entry("x-guidance").or_insert(json!({})));
    if let Some(Value::Object(options)) = options
        && !options.contains_key("whitespace_flexible")
    {
        options.entry("whitespace_pattern").or_insert(JSON_WHITESPACE.into());
    }
    schema
}

/// One model's vocabulary, as the trie that grammars are matched against.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// `vocab_size` is the model's, which may have more or fewer tokens than its tokenizer.
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize) -> Result<Self> {
        let ids = 0..vocab_size as u32;
        let eos_ids: Vec<_> = tokenizer.eos_ids().iter().copied().filter(|id| ids.contains(id)).collect();
        let Some(&eos) = eos_ids.first() else {
            return Err(invalid!("a constraint needs an end-of-sequence token, and this model has none"));
        };
        let words: Vec<_> = ids.map(|token| word(tokenizer, token)).collect();
        let mut factory = guarded(|| {
            let trie =
                TokTrie::from(&TokRxInfo::new(vocab_size as u32, eos), &words).with_eos_tokens(&eos_ids);
            // This kind forces no tokens, so the model chooses among all the ways to spell a text.
            let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
            ParserFactory::new_simple(&vocabulary).map_err(failure)
        })
        .map_err(|error| error.about("this model's vocabulary"))?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.verbose_errors) = (MAX_LEXER_STATES, false);
        Ok(Self(factory))
    }

    /// A matcher at the start of a text, and the tokens that may begin it. Rules that refer to each other are compiled
    /// by recursion, so this needs a very large stack.
    pub fn compile(&self, constraint: &Constraint) -> Result<(Matcher, TokenMask)> {
        guarded(|| {
            let mut matcher = Matcher(self.0.create_parser(constraint.grammar()?).map_err(failure)?);
            matcher.0.start_without_prompt();
            let mask = matcher.mask()?;
            Ok((matcher, mask))
        })
        .map_err(|error| error.about(constraint.name()))
    }
}

/// The bytes that a token adds to a text. A special token is marked, so that only a grammar that names it allows it.
fn word(tokenizer: &Tokenizer, token: u32) -> Vec<u8> {
    let Some(name) = tokenizer.token_name(token, false) else { return Vec::new() };
    if tokenizer.token_name(token, true).is_none() || tokenizer.eos_ids().contains(&token) {
        return [&[TokTrie::SPECIAL_TOKEN_MARKER], name.as_bytes()].concat();
    }
    let mut bytes = Vec::new();
    tokenizer.token_bytes.append_bytes(name, false, &mut bytes);
    bytes
}

/// How far one text has come through its grammar. Clones share what they have learned of it, and take turns to run.
#[derive(Clone)]
pub struct Matcher(TokenParser);

impl Matcher {
    /// Adds a token that the last mask allowed, and gives the next mask.
    pub fn advance(&mut self, token: u32) -> Result<TokenMask> {
        guarded(|| {
            self.0.consume_token(token).map_err(failure)?;
            self.0.check_stop().map_err(failure)?;
            self.mask()
        })
        .map_err(|error| error.about("the constraint cannot be followed further"))
    }

    fn mask(&mut self) -> Result<TokenMask> {
        let allowed = match self.0.stopped() {
            true => self.0.token_env.tok_trie().eos_token_set(),
            false => self.0.compute_mask().map_err(|error| match self.0.stop_reason().is_ok() {
                true => invalid!("no token of this model satisfies it"),
                false => failure(error),
            })?,
        };
        Ok(TokenMask { allowed, grammar_bytes: self.0.parser.lexer_stats().num_bytes })
    }
}

/// The tokens that may come next. There is at least one.
#[derive(Clone)]
pub struct TokenMask {
    allowed: SimpleVob,
    /// What the matcher and its clones held when this was made. It grows as they meet new parts of their grammar.
    pub grammar_bytes: usize,
}

impl TokenMask {
    /// Gives every other token a logit of minus infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        for (logits, &bits) in logits.chunks_mut(u32::BITS as usize).zip(self.allowed.as_slice()) {
            match bits {
                u32::MAX => {}
                0 => logits.fill(f32::NEG_INFINITY),
                _ => {
                    for (index, logit) in logits.iter_mut().enumerate() {
                        *logit = if bits & (1 << index) == 0 { f32::NEG_INFINITY } else { *logit };
                    }
                }
            }
        }
    }
}

/// The library reports some faults of a grammar by panicking.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic_utils::catch_unwind(AssertUnwindSafe(|| Ok(work()))).map_err(failure)?
}

/// The library's message on one line. It may quote much of the grammar, or end with a backtrace.
fn failure(error: impl std::fmt::Display) -> Error {
    let message = format!("{error:#}");
    let cause = message.split_once("<backtrace>").map_or(&*message, |(cause, _)| cause);
    let line = cause.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    Error::Invalid(line.collect::<Vec<_>>().join(" ").chars().take(MAX_CAUSE_CHARACTERS).collect())
}

//! Text on either side of a language model: the tokenizer, chat templates, grammars, streaming decode and stop strings.

mod chat;
mod config;
mod conversation;
mod detokenizer;
mod gguf;
mod grammar;
mod jinja;
mod json;
mod stop;
mod stream;
#[cfg(any(test, fuzzing))]
pub(crate) mod testing;
mod token_bytes;
mod tokenizer;
pub mod tools;

pub use chat::TOOL_TEMPLATE_FILE;
pub use conversation::{Chat, ChatMessage, ChatTools};
pub use grammar::{Constraint, GrammarCompiler, Matcher, TokenMask};
pub use stream::{TextOptions, TextStream};
pub use tokenizer::Tokenizer;

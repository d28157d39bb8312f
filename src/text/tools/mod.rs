//! Tool calls: the tools of a request, how a template writes calls, a grammar that forces them, and their parser.

mod definitions;
mod format;
mod grammar;
mod history;
mod nesting;
mod parser;
mod support;

pub use definitions::Definitions;
pub use format::{CallFormat, call_id};
pub use grammar::CallGrammar;
pub use parser::{CallParser, CallPart, CallSyntax};
pub(super) use support::TemplateSupport;

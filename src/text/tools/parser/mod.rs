//! Splits an answer into text and calls as it comes. It goes by characters, so the edges of tokens can't matter.
//!
//! What may begin a call is held back until a tool's name and the start of its arguments have come. From there on it
//! is a call. If anything else comes first, all that was held is text.

mod head;

use std::collections::HashSet;
use std::mem;
use std::sync::Arc;

use self::head::Verdict;
use crate::text::tools::definitions::MAX_NAME_BYTES;
use crate::text::tools::format::CallFormat;
use crate::text::tools::nesting::Nesting;

/// Only arguments that come before their tool's name get near this.
const MAX_HELD_BYTES: usize = 64 << 10;

/// What counts as a call in one request's answers.
#[derive(Debug)]
pub struct CallSyntax {
    pub format: CallFormat,
    pub names: HashSet<String>,
    /// Calls after the first are left out.
    pub single_call: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct CallPart {
    pub index: u32,
    /// In a call's first part alone.
    pub name: Option<String>,
    pub arguments: String,
}

#[derive(Debug, Default)]
pub struct Parsed {
    pub text: String,
    pub parts: Vec<CallPart>,
}

/// A `start` is a place in the held text.
#[derive(Clone, Copy)]
enum State {
    Text,
    Marker {
        start: usize,
    },
    /// After the marker that opens a call.
    Opened {
        in_list: bool,
    },
    /// Mistral's `name[ARGS]`.
    BareName {
        start: usize,
    },
    /// The object that holds a name and arguments. Unless it is `marked`, only its keys show it to be a call.
    Head {
        start: usize,
        nesting: Nesting,
        marked: bool,
    },
    Arguments {
        nesting: Nesting,
        in_object: bool,
    },
    /// The rest of the object, after its arguments.
    Tail(Nesting),
}

/// What was last given out.
#[derive(Clone, Copy, PartialEq)]
enum Last {
    Nothing,
    Call,
    Newline,
    OtherText,
}

pub struct CallParser {
    syntax: Arc<CallSyntax>,
    state: State,
    last: Last,
    held: String,
    calls: u32,
    has_broken_call: bool,
    out: Parsed,
}

impl CallParser {
    pub fn new(syntax: Arc<CallSyntax>) -> Self {
        let (state, last, held, out) = (State::Text, Last::Nothing, String::new(), Parsed::default());
        Self { syntax, state, last, held, calls: 0, has_broken_call: false, out }
    }

    /// What `text` makes certain. With `is_last`, nothing stays held.
    pub fn push(&mut self, text: &str, is_last: bool) -> Parsed {
        for next in text.chars() {
            if self.held.len() > MAX_HELD_BYTES || !self.take(next) {
                self.release();
                self.take(next);
            }
        }
        if is_last {
            self.finish();
        }
        mem::take(&mut self.out)
    }

    /// Whether there are calls, and their arguments have all been closed.
    pub fn has_whole_calls(&self) -> bool {
        self.calls > 0 && !self.has_broken_call
    }

    /// False if `next` shows that what is held is text. `State::Text` takes anything.
    fn take(&mut self, next: char) -> bool {
        let (format, here) = (self.syntax.format, self.held.len());
        self.state = match self.state {
            State::Text => return self.take_text(next),
            State::Marker { start } => return self.take_marker(start, next),
            State::Head { start, nesting, marked } => return self.take_head(start, nesting, marked, next),
            State::Arguments { nesting, in_object } => return self.take_argument(nesting, in_object, next),
            State::Tail(nesting) => return self.take_tail(nesting, next),
            State::Opened { in_list } => match next {
                '{' => State::Head { start: here, nesting: Nesting::IN_OBJECT, marked: true },
                _ if next.is_whitespace() => self.state,
                _ if in_list || !format.is_mistral() => return false,
                '[' => State::Opened { in_list: true },
                _ => State::BareName { start: here },
            },
            State::BareName { start } if next == '{' => return self.end_bare_name(start),
            State::BareName { start } if here - start > 2 * MAX_NAME_BYTES => return false,
            State::BareName { .. } => self.state,
        };
        self.held.push(next);
        true
    }

    fn take_text(&mut self, next: char) -> bool {
        let (start, follows_call) = (self.held.len(), self.last == Last::Call);
        let may_be_bare =
            follows_call || self.syntax.format == CallFormat::Llama && self.last != Last::OtherText;
        if self.markers().any(|marker| marker.starts_with(next)) {
            return self.take_marker(start, next);
        }
        self.held.push(next);
        let is_gap = match self.last {
            Last::Nothing => next.is_whitespace(),
            Last::Call => next.is_whitespace() || matches!(next, ',' | ';'),
            Last::Newline | Last::OtherText => false,
        };
        if next == '{' && may_be_bare {
            self.state = State::Head { start, nesting: Nesting::IN_OBJECT, marked: follows_call };
        } else if !is_gap {
            self.release();
        }
        true
    }

    fn markers(&self) -> impl Iterator<Item = &'static str> + use<> {
        let format = self.syntax.format;
        [format.opener()].into_iter().chain(format.closer().filter(|_| self.last == Last::Call))
    }

    fn take_marker(&mut self, start: usize, next: char) -> bool {
        let rest =
            self.markers().find_map(|marker| marker.strip_prefix(&self.held[start..])?.strip_prefix(next));
        let Some(rest) = rest else { return false };
        self.held.push(next);
        self.state = if !rest.is_empty() {
            State::Marker { start }
        } else if self.held.ends_with(self.syntax.format.opener()) {
            State::Opened { in_list: false }
        } else {
            self.held.clear();
            State::Text
        };
        true
    }

    fn end_bare_name(&mut self, start: usize) -> bool {
        let name = self.syntax.names.get(head::bare_name(&self.held[start..])).cloned();
        name.is_some_and(|name| self.begin_arguments(name, false))
    }

    fn take_head(&mut self, start: usize, mut nesting: Nesting, marked: bool, next: char) -> bool {
        let is_outermost = nesting.depth == 1;
        if nesting.push(next) && is_outermost && !next.is_whitespace() && next != ',' {
            match head::judge(&self.held[start..], next, marked, &self.syntax.names) {
                Verdict::Undecided => {}
                Verdict::Text => return false,
                Verdict::Begins(name) => return self.begin_arguments(name, true),
                Verdict::Whole { name, arguments } => {
                    self.begin_call(name, &arguments, State::Text);
                    return true;
                }
            }
        }
        self.held.push(next);
        self.state = State::Head { start, nesting, marked };
        true
    }

    fn take_argument(&mut self, mut nesting: Nesting, in_object: bool, next: char) -> bool {
        // A marker has come with brackets still open.
        if nesting.push(next) && next == '<' {
            self.has_broken_call |= self.is_wanted();
            return false;
        }
        self.add_part(None, next.encode_utf8(&mut [0; 4]));
        self.state = match (nesting.depth, in_object) {
            (0, true) => State::Tail(Nesting::IN_OBJECT),
            (0, false) => State::Text,
            _ => State::Arguments { nesting, in_object },
        };
        true
    }

    fn take_tail(&mut self, mut nesting: Nesting, next: char) -> bool {
        if !nesting.push(next) || next.is_whitespace() || matches!(next, ',' | ':') {
            self.held.push(next);
            self.state = State::Tail(nesting);
            return true;
        }
        if next == '}' || self.held.trim().is_empty() {
            self.held.clear();
            self.state = State::Text;
        }
        next == '}'
    }

    /// Takes their opening brace.
    fn begin_arguments(&mut self, name: String, in_object: bool) -> bool {
        self.begin_call(name, "{", State::Arguments { nesting: Nesting::IN_OBJECT, in_object });
        true
    }

    fn begin_call(&mut self, name: String, arguments: &str, state: State) {
        self.held.clear();
        (self.state, self.last) = (state, Last::Call);
        self.calls += 1;
        self.add_part(Some(name), arguments);
    }

    fn is_wanted(&self) -> bool {
        self.calls == 1 || !self.syntax.single_call
    }

    fn add_part(&mut self, name: Option<String>, arguments: &str) {
        if !self.is_wanted() {
            return;
        }
        match self.out.parts.last_mut() {
            Some(part) if name.is_none() => part.arguments += arguments,
            _ => self.out.parts.push(CallPart { index: self.calls - 1, name, arguments: arguments.into() }),
        }
    }

    fn release(&mut self) {
        if let Some(last) = self.held.chars().next_back() {
            self.last = if last == '\n' { Last::Newline } else { Last::OtherText };
        }
        self.out.text.push_str(self.held.drain(..).as_str());
        self.state = State::Text;
    }

    fn finish(&mut self) {
        let closes_call = match self.state {
            State::Text | State::Tail(_) => self.last == Last::Call,
            State::Marker { start } => {
                self.markers().skip(1).any(|closer| closer.starts_with(&self.held[start..]))
            }
            _ => false,
        };
        self.has_broken_call |= matches!(self.state, State::Arguments { .. }) && self.is_wanted();
        if !closes_call {
            self.release();
        }
    }
}

#[cfg(test)]
mod tests;

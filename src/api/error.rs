//! The one error type. Code tells errors apart by variant and [`Reason`], never by their words.

use std::fmt::Display;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The request or file is wrong, and will be wrong again.
    #[error("{0}")]
    Invalid(String),
    /// A prompt and its answer do not fit the model's context. Its status is that of `Invalid`.
    #[error("{0}")]
    ContextOverflow(String),
    /// No live sequence has the request's id.
    #[error("{0}")]
    UnknownSequence(String),
    #[error("{0}")]
    NotFound(String),
    /// The sequence is not as the request needs it to be, such as at `expect_position`.
    #[error("{0}")]
    Precondition(String),
    /// State was asked for while only some rows are done. Earlier steps of the request may have committed.
    #[error("{0}")]
    PartlyDone(String),
    /// A step made NaN or infinity in an output that must be finite.
    #[error("{0}")]
    NotFinite(String),
    /// It can never fit a limit.
    #[error("{0}")]
    TooLarge(String),
    /// No room now. Clients resend on this unasked, so it promises that no step was committed.
    #[error("{0}")]
    Unavailable(String),
    /// Cut short after a committed step.
    #[error("{0}")]
    Aborted(String),
    /// The server is draining or shutting down. It counts as `Aborted` after a committed step, or else `Unavailable`.
    #[error("{message}")]
    Stopping { committed: bool, message: String },
    #[error("{0}")]
    Unauthenticated(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Unsupported(String),
    /// The program raised, or the server failed.
    #[error("{0}")]
    Internal(String),
    #[error("{0}")]
    Cancelled(String),
}

/// A cause that shares its status code with others, and that a client may need to tell from them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    Stopping,
    UnknownSequence,
    PartlyDone,
}

impl Reason {
    /// On the wire and in recordings, so it never changes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stopping => "stopping",
            Self::UnknownSequence => "unknown_sequence",
            Self::PartlyDone => "partly_done",
        }
    }
}

impl Error {
    /// A request that is turned away for now: safe to resend only if it has changed nothing.
    pub fn interrupted(committed: bool, message: String) -> Self {
        if committed { Self::Aborted(message) } else { Self::Unavailable(message) }
    }

    pub fn timed_out() -> Self {
        Self::Unavailable("its `timeout` passed while it waited in the queue".into())
    }

    pub fn draining() -> Self {
        Self::stopping(false, "the server is draining, and takes no new sequence")
    }

    pub fn shutting_down() -> Self {
        Self::stopping(false, "the server is shutting down")
    }

    pub fn stopping(committed: bool, message: &str) -> Self {
        Self::Stopping { committed, message: message.to_owned() }
    }

    pub fn reason(&self) -> Option<Reason> {
        match self {
            Self::Stopping { .. } => Some(Reason::Stopping),
            Self::UnknownSequence(_) => Some(Reason::UnknownSequence),
            Self::PartlyDone(_) => Some(Reason::PartlyDone),
            _ => None,
        }
    }

    /// Its name in metrics: the gRPC code, in lower case.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Invalid(_) | Self::ContextOverflow(_) | Self::UnknownSequence(_) => "invalid_argument",
            Self::NotFound(_) => "not_found",
            Self::Precondition(_) | Self::PartlyDone(_) => "failed_precondition",
            Self::NotFinite(_) => "out_of_range",
            Self::TooLarge(_) => "resource_exhausted",
            Self::Unavailable(_) | Self::Stopping { committed: false, .. } => "unavailable",
            Self::Aborted(_) | Self::Stopping { committed: true, .. } => "aborted",
            Self::Unauthenticated(_) => "unauthenticated",
            Self::Forbidden(_) => "permission_denied",
            Self::Unsupported(_) => "unimplemented",
            Self::Internal(_) => "internal",
            Self::Cancelled(_) => "cancelled",
        }
    }

    /// Puts the name of the thing at fault in front of the message.
    pub fn about(mut self, subject: impl Display) -> Self {
        let (Self::Invalid(message)
        | Self::ContextOverflow(message)
        | Self::UnknownSequence(message)
        | Self::NotFound(message)
        | Self::Precondition(message)
        | Self::PartlyDone(message)
        | Self::NotFinite(message)
        | Self::TooLarge(message)
        | Self::Unavailable(message)
        | Self::Aborted(message)
        | Self::Stopping { message, .. }
        | Self::Unauthenticated(message)
        | Self::Forbidden(message)
        | Self::Unsupported(message)
        | Self::Internal(message)
        | Self::Cancelled(message)) = &mut self;
        *message = format!("{subject}: {message}");
        self
    }

    pub fn about_any(self, subject: Option<impl Display>) -> Self {
        subject.into_iter().fold(self, Self::about)
    }
}

/// Builds an [`Error::Invalid`] from a format string.
macro_rules! invalid {
    ($($format:tt)*) => { $crate::api::Error::Invalid(format!($($format)*)) };
}
pub(crate) use invalid;

/// A client's text, fit for a message: a status travels in a header, and a log line must stay one line.
pub fn quoted(text: &str) -> String {
    const LONGEST: usize = 100;
    let mut shown = String::from("`");
    for character in text.chars().take(LONGEST) {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    if text.chars().nth(LONGEST).is_some() {
        shown.push('…');
    }
    shown + "`"
}

/// Says that there is no `kind` of this name, and what there is.
pub fn unknown_name<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const LISTED: usize = 30;
    let known: Vec<_> = known.into_iter().take(LISTED + 1).map(quoted).collect();
    let choices = match known.len() {
        0 => "there are none".to_owned(),
        1..=LISTED => format!("expected one of {}", known.join(", ")),
        _ => format!("expected one of {}, …", known[..LISTED].join(", ")),
    };
    format!("unknown {kind} {}: {choices}", quoted(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quoted_text_is_short_and_on_one_line() {
        assert_eq!(quoted("a\nb"), "`a\\nb`");
        assert_eq!(quoted(&"é".repeat(5000)), format!("`{}…`", "é".repeat(100)));
    }
}

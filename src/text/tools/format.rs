//! The ways in which families of models write a call.

pub const HERMES_OPEN: &str = "<tool_call>";
pub const HERMES_CLOSE: &str = "</tool_call>";
pub const LLAMA_OPEN: &str = "<|python_tag|>";
pub const MISTRAL_OPEN: &str = "[TOOL_CALLS]";
pub const MISTRAL_ID: &str = "[CALL_ID]";
pub const MISTRAL_ARGUMENTS: &str = "[ARGS]";

/// Mistral's templates refuse any other length.
pub const ID_LENGTH: usize = 9;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CallFormat {
    /// `<tool_call>{"name": "f", "arguments": {}}</tool_call>`, which Qwen writes too.
    Hermes,
    /// The same, from a model that knows it only from the description in its prompt.
    Described,
    /// `{"name": "f", "parameters": {}}`, at the start of a line or after `<|python_tag|>`.
    Llama,
    /// `[TOOL_CALLS][{"name": "f", "arguments": {}}]`
    MistralList,
    /// `[TOOL_CALLS]f[ARGS]{}`, in some versions with `[CALL_ID]` and an id after the name.
    MistralNamed { with_id: bool },
}

impl CallFormat {
    /// What a vocabulary may hold as special tokens.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Described => &[HERMES_OPEN, HERMES_CLOSE],
            Self::Llama => &[LLAMA_OPEN],
            Self::MistralList | Self::MistralNamed { .. } => &[MISTRAL_OPEN, MISTRAL_ID, MISTRAL_ARGUMENTS],
        }
    }

    /// Llama's templates refuse a turn with several calls, so a client could not send such an answer back.
    pub fn has_parallel_calls(self) -> bool {
        self != Self::Llama
    }

    pub(super) fn opener(self) -> &'static str {
        self.markers()[0]
    }

    pub(super) fn closer(self) -> Option<&'static str> {
        match self {
            Self::Hermes | Self::Described => Some(HERMES_CLOSE),
            Self::Llama => None,
            Self::MistralList | Self::MistralNamed { .. } => Some("]"),
        }
    }

    pub(super) fn is_mistral(self) -> bool {
        self.opener() == MISTRAL_OPEN
    }
}

/// An id that every format's templates accept, and that depends on `source` alone.
pub fn call_id(source: &[u8]) -> String {
    const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    let hash = xxhash_rust::xxh3::xxh3_64(source);
    (0..ID_LENGTH as u32).map(|place| char::from(DIGITS[(hash / 62u64.pow(place) % 62) as usize])).collect()
}

//! The names of a request's parameters, and what a name that is none of them may have been meant as.

/// Every parameter of a request for a step program.
pub const PARAMETERS: [&str; 16] = [
    "steps",
    "chunk",
    "every",
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "position",
    "expect_position",
    "return_state",
    "seed",
    "members",
    "from_sequence",
    "durable",
    "checkpoint",
    "priority",
    "timeout",
];

/// Other servers' words for what changes a text, with ours where there is one.
const FOREIGN: [(&str, Option<&str>); 9] = [
    ("max_new_tokens", Some("max_tokens")),
    ("max_completion_tokens", Some("max_tokens")),
    ("max_output_tokens", Some("max_tokens")),
    ("max_length", Some("max_tokens")),
    ("stop_sequences", Some("stop")),
    ("do_sample", Some("temperature")),
    ("best_of", None),
    ("num_beams", None),
    ("response_format", None),
];

/// What is left of a name without its letter case, spaces and punctuation.
pub fn letters(name: &str) -> impl Iterator<Item = char> {
    name.chars().filter(|character| character.is_alphanumeric()).map(|letter| letter.to_ascii_lowercase())
}

pub fn same_name(left: &str, right: &str) -> bool {
    letters(left).eq(letters(right))
}

/// `Some` if another server has a sampling key of this name. It holds our key for the same thing, if there is one.
pub fn foreign_key(name: &str) -> Option<Option<&'static str>> {
    FOREIGN.iter().find(|(theirs, _)| same_name(name, theirs)).map(|&(_, ours)| ours)
}

/// How many letters are wrong, missing, extra or swapped with the next, if that is at most `most`.
pub fn typos(name: &str, known: &str, most: usize) -> Option<usize> {
    let known: String = letters(known).collect();
    // A longer name is too far off already.
    let name: String = letters(name).take(known.len() + most + 1).collect();
    Some(strsim::osa_distance(&name, &known)).filter(|&typos| typos <= most)
}

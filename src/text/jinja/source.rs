//! Rewrites a template's source where MiniJinja would read it differently from Jinja2.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// A comment, a raw block or, as the group, a tag. A tag does not end inside one of its strings.
static PARTS: LazyLock<Regex> = LazyLock::new(|| {
    let (raw, string) = (r"\{%[-+ ]*raw[-+ ]*%\}.*?endraw", r#"'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*""#);
    Regex::new(&format!(r"(?s)\{{#.*?#\}}|{raw}|(\{{[{{%](?:{string}|.)*?[%}}]\}})")).expect("it is valid")
});
static ESCAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s)\\(?:U([0-9a-fA-F]{8})|.)").expect("it is valid"));

pub fn for_minijinja(source: &str) -> String {
    // Jinja2 reads every line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewrite =
        |part: &Captures| part.get(1).map_or_else(|| part[0].to_owned(), |found| tag(found.as_str()));
    PARTS.replace_all(&source, rewrite).into_owned()
}

fn tag(source: &str) -> String {
    let statement = source.strip_prefix("{%").and_then(|inside| inside.strip_suffix("%}"));
    match statement.map(|inside| inside.trim_matches(['-', '+']).trim()) {
        // transformers marks the assistant's text with it, for training. A `with` block leaves the same text, trims
        // the same white space, and also keeps its variables to itself.
        Some("generation" | "endgeneration") => source.replacen("generation", "with", 1),
        _ => ESCAPE.replace_all(source, escape).into_owned(),
    }
}

/// MiniJinja's strings have JSON's escapes, and Jinja2's have Python's.
fn escape(found: &Captures) -> String {
    let code = found.get(1).and_then(|digits| char::from_u32(u32::from_str_radix(digits.as_str(), 16).ok()?));
    match (code, &found[0]) {
        (Some(character), _) if character.is_ascii() => format!(r"\x{:02x}", u32::from(character)),
        (Some(character), _) => character.into(),
        (_, r"\a") => r"\x07".into(),
        (_, r"\v") => r"\x0b".into(),
        (_, r"\/") => r"\\/".into(),
        (_, "\\\n") => String::new(),
        (_, same) => same.into(),
    }
}

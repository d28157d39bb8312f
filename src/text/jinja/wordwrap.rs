//! The `wordwrap` filter, which breaks lines where Python's `textwrap` does.

use minijinja::{Error, Value};

use super::arguments::invalid;
use super::characters::{is_decimal, is_space, is_word};
use super::strings;

pub fn wordwrap(
    text: &str,
    width: Option<usize>,
    break_long_words: Option<Value>,
    newline: Option<&str>,
    break_on_hyphens: Option<Value>,
) -> Result<String, Error> {
    let [long_words, hyphens] =
        [break_long_words, break_on_hyphens].map(|flag| flag.is_none_or(|flag| flag.is_true()));
    let (width, newline) = (width.unwrap_or(79), newline.unwrap_or("\n"));
    if width == 0 {
        return Err(invalid("expected a width of at least 1, got 0"));
    }
    let paragraphs = strings::lines(text, false).into_iter().map(|paragraph| {
        wrap(&paragraph.chars().collect::<Vec<_>>(), width, long_words, hyphens).join(newline)
    });
    Ok(paragraphs.collect::<Vec<_>>().join(newline))
}

/// Fills each line with as many pieces as fit. A piece is a run of spaces, a word, or a word's part up to a hyphen.
fn wrap(text: &[char], width: usize, long_words: bool, hyphens: bool) -> Vec<String> {
    let edges: Vec<_> = (0..=text.len()).filter(|&at| is_edge(text, at, hyphens)).collect();
    let edge_after = |at: usize| edges[edges.partition_point(|&edge| edge <= at).min(edges.len() - 1)];
    let edge_up_to = |at: usize| edges[edges.partition_point(|&edge| edge <= at) - 1];
    let is_blank = |piece: &[char]| piece.iter().all(|&character| is_space(character));
    let (mut lines, mut start) = (Vec::new(), 0);
    while start < text.len() {
        if !lines.is_empty() && is_blank(&text[start..edge_after(start)]) {
            start = edge_after(start);
        }
        let full = start.saturating_add(width);
        let mut end = edge_up_to(full).max(start);
        let mut last_piece = edge_up_to(end.saturating_sub(1)).max(start);
        if edge_after(end) - end > width && long_words {
            let fits = &text[end..full];
            let hyphen = fits.iter().rposition(|&character| character == '-');
            let hyphen = hyphen.filter(|&at| hyphens && fits[..at].iter().any(|&character| character != '-'));
            (last_piece, end) = (end, hyphen.map_or(full, |at| end + at + 1));
        } else if end == start {
            end = edge_after(start);
        }
        let kept = if is_blank(&text[last_piece..end]) { last_piece } else { end };
        if kept > start {
            lines.push(text[start..kept].iter().collect());
        }
        start = end;
    }
    lines
}

/// Whether a piece ends in front of `text[at]`.
fn is_edge(text: &[char], at: usize, hyphens: bool) -> bool {
    if at == 0 || at == text.len() {
        return true;
    }
    let is_gap = |character| matches!(character, ' ' | '\t');
    let is_letter = |character| is_word(character) && !is_decimal(character);
    let ends_clause = |character| is_word(character) || "!\"'&.,?".contains(character);
    let (before, after) = text.split_at(at);
    let ends_hyphenated_part = || {
        let is_behind = match *before {
            [.., a, '-', b, '-'] => is_letter(a) && is_letter(b),
            [.., a, b, '-'] => is_letter(a) && is_letter(b),
            _ => false,
        };
        is_behind && matches!(*after, [a, '-', b, ..] | [a, b, ..] if is_letter(a) && is_letter(b))
    };
    // Two or more hyphens between words are a dash, which is a piece of its own.
    let borders_dash = || {
        let start = before.iter().rposition(|&character| character != '-').map_or(0, |at| at + 1);
        let end = at + after.iter().take_while(|&&character| character == '-').count();
        let is_between =
            start > 0 && ends_clause(text[start - 1]) && text.get(end).is_some_and(|&next| is_word(next));
        end - start >= 2 && is_between
    };
    let (left, right) = (text[at - 1], text[at]);
    is_gap(left) != is_gap(right)
        || (hyphens && (left == '-') != (right == '-') && (ends_hyphenated_part() || borders_dash()))
}

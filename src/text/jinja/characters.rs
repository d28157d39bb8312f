//! Python's classes of characters, and its changes of case.

use minijinja::value::StringInput;
use minijinja::{Error, State, Value};
use unicode_general_category::GeneralCategory::{self, *};
use unicode_general_category::get_general_category;

/// The Han characters that Unicode gives a numeric value.
const HAN_NUMERALS: &str = "㐅㒃㠪㭍一七万三九二五亖亿什仟仨伍佰億兆兩八六十千卄卅卌叁参參叄四壱壹幺廾廿弌弍弎弐拾捌柒漆玖百肆萬貮貳贰阡陆陌陸零\
    \u{f96b}\u{f973}\u{f978}\u{f9b2}\u{f9d1}\u{f9d3}\u{f9fd}𠀁𠁤𠃢𠄡𠤪𠦃𠦌𠦜𠫪𠫽𠬙𢎐𢦘𣬛𦉭\u{2f890}";

fn is_in(character: char, categories: &[GeneralCategory]) -> bool {
    categories.contains(&get_general_category(character))
}

pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

pub fn is_line_break(character: char) -> bool {
    matches!(character, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

pub fn is_alpha(character: char) -> bool {
    is_in(character, &[UppercaseLetter, LowercaseLetter, TitlecaseLetter, ModifierLetter, OtherLetter])
}

pub fn is_decimal(character: char) -> bool {
    is_in(character, &[DecimalNumber])
}

/// Also raised, lowered and circled digits: Unicode's numeric type `Digit`.
pub fn is_digit(character: char) -> bool {
    is_decimal(character)
        || matches!(u32::from(character),
            0xb2 | 0xb3 | 0xb9 | 0x1369..=0x1371 | 0x19da | 0x2070 | 0x2074..=0x2079 | 0x2080..=0x2089
            | 0x2460..=0x2468 | 0x2474..=0x247c | 0x2488..=0x2490 | 0x24ea | 0x24f5..=0x24fd | 0x24ff
            | 0x2776..=0x277e | 0x2780..=0x2788 | 0x278a..=0x2792 | 0x10a40..=0x10a43 | 0x10e60..=0x10e68
            | 0x11052..=0x1105a | 0x1f100..=0x1f10a)
}

pub fn is_numeric(character: char) -> bool {
    character.is_numeric() || HAN_NUMERALS.contains(character)
}

pub fn is_alphanumeric(character: char) -> bool {
    is_alpha(character) || character.is_numeric()
}

/// `\w` in a regular expression.
pub fn is_word(character: char) -> bool {
    is_alphanumeric(character) || character == '_'
}

pub fn is_printable(character: char) -> bool {
    character == ' '
        || !(character.is_whitespace() || is_in(character, &[Control, Format, PrivateUse, Unassigned]))
}

pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|first| first == '_' || unicode_ident::is_xid_start(first))
        && text.chars().all(unicode_ident::is_xid_continue)
}

fn is_cased(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase() || is_in(character, &[TitlecaseLetter])
}

/// Whether `text` has letters with case, and all of them pass `test`.
pub fn all_cased(text: &str, test: fn(char) -> bool) -> bool {
    text.contains(is_cased) && text.chars().filter(|&character| is_cased(character)).all(test)
}

pub fn is_title(text: &str) -> bool {
    let mut words = text.split(|character| !is_cased(character));
    let is_capitalized =
        |word: &str| word.char_indices().all(|(at, letter)| letter.is_lowercase() == (at > 0));
    text.contains(is_cased) && words.all(is_capitalized)
}

/// Each character with its lower case, which for a sigma depends on its neighbours.
fn with_lower_case(text: &str) -> impl Iterator<Item = (char, String)> {
    let mut lowered = text.to_lowercase().chars().collect::<Vec<_>>().into_iter();
    text.chars()
        .map(move |character| (character, lowered.by_ref().take(character.to_lowercase().len()).collect()))
}

pub fn swap_case(text: &str) -> String {
    let swap = |(character, lower): (char, String)| match character {
        _ if character.is_uppercase() => lower,
        _ if character.is_lowercase() => character.to_uppercase().collect(),
        _ => character.into(),
    };
    with_lower_case(text).map(swap).collect()
}

pub fn capitalize(state: &State, text: Value) -> Result<Value, Error> {
    Ok(minijinja::filters::capitalize(StringInput::new(state, &text)?))
}

pub fn title(state: &State, text: &str) -> Result<String, Error> {
    let (mut titled, mut in_word) = (String::new(), false);
    for (character, lower) in with_lower_case(text) {
        titled += &if in_word { lower } else { capitalize(state, character.into())?.to_string() };
        in_word = is_cased(character);
    }
    Ok(titled)
}

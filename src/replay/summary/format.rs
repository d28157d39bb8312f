//! Formats figures, and text that came from elsewhere, for display.

use indicatif::HumanCount;

/// `12,345`.
pub fn count(count: u64) -> String {
    HumanCount(count).to_string()
}

/// Three significant digits, or all the whole ones.
pub fn figure(value: f64) -> String {
    if value >= 99.95 || value <= 0.0 {
        return count(value.round() as u64);
    }
    let decimals = (2.0 - (value * 1.0005).log10().floor()).min(6.0) as usize;
    format!("{value:.decimals$}")
}

pub fn seconds(seconds: f64) -> String {
    let (size, unit) = time_unit(seconds);
    format!("{} {unit}", figure(seconds / size))
}

/// The unit that suits a duration, and the seconds in it.
pub fn time_unit(seconds: f64) -> (f64, &'static str) {
    match seconds {
        36_000.0.. => (3600.0, "h"),
        600.0.. => (60.0, "min"),
        0.9995.. => (1.0, "s"),
        0.000_999_5.. => (1e-3, "ms"),
        _ => (1e-6, "µs"),
    }
}

/// A server's message must not break a table's lines or send escape codes to a terminal.
pub fn one_line(text: &str, most_chars: usize) -> String {
    let mut characters =
        text.trim().chars().map(|character| if character.is_control() { ' ' } else { character });
    let line: String = characters.by_ref().take(most_chars).collect();
    if characters.next().is_some() { line + "…" } else { line }
}

pub fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

//! A report as people read it.

use super::report::{ModeFigures, Report, Severity};
use crate::api::units::show_size;

const WIDTH: usize = 100;

impl Report {
    pub fn to_text(&self) -> String {
        let parts = [self.title(), self.mode_table(), self.batch_table(), self.check_list(), self.verdict()];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
    }

    fn title(&self) -> String {
        let (name, setup) = (self.model.escape_debug(), &self.setup);
        let format = match setup.format.as_str() {
            "aoti" => "AOTInductor",
            "torchscript" => "TorchScript",
            _ => return format!("{name}, version {}\n", self.version),
        };
        let threads =
            if setup.threads == 1 { "1 thread".into() } else { format!("{} threads", setup.threads) };
        format!(
            "{name}, version {}: {format} on {}, PyTorch {}, {threads}\n",
            self.version, setup.device, setup.torch
        )
    }

    fn mode_table(&self) -> String {
        let titles =
            ["MODE", "LOAD", "FIRST STEP", "STEADY STEP", "PEAK", "RESIDENT", "GAIN A STEP", "RESULTS"];
        let reference = self.first_working();
        let cells = |figures: &ModeFigures, is_reference: bool| {
            let times = [figures.load_seconds, figures.first_step_seconds, figures.step_seconds];
            let sizes = [figures.peak_bytes, figures.resident_bytes, figures.growth_bytes];
            let results = match figures.agrees {
                _ if is_reference => "reference",
                Some(true) => "same",
                Some(false) => "differ",
                None => "unknown",
            };
            times.map(show_seconds).into_iter().chain(sizes.map(show_size)).chain([results.into()]).collect()
        };
        let modes = self.modes.iter().map(|(mode, outcome)| match outcome {
            Ok(figures) => (mode.to_string(), Ok(cells(figures, reference == Some(*mode)))),
            Err(error) => (mode.to_string(), Err(format!("fails: {error}"))),
        });
        let naive = self.naive_growth_bytes.map(|bytes| {
            ("naive loop".into(), Ok(vec![String::new(); 5].into_iter().chain([show_size(bytes)]).collect()))
        });
        table(&titles, modes.chain(naive).collect())
    }

    fn batch_table(&self) -> String {
        let rows = self.batches.iter().map(|batch| {
            let rate =
                format!("{:.*}", usize::from(batch.rows_per_second() < 100.0), batch.rows_per_second());
            let mut cells = vec![show_seconds(batch.step_seconds), rate, show_size(batch.peak_bytes)];
            cells.extend((self.suggested_max_batch == Some(batch.rows)).then(|| "suggested".into()));
            (batch.rows.to_string(), Ok(cells))
        });
        let titles = ["BATCH", "STEP", "ROWS A SECOND", "PEAK", ""];
        if self.batches.is_empty() { String::new() } else { table(&titles, rows.collect()) }
    }

    /// The gravest come last, next to the verdict.
    fn check_list(&self) -> String {
        let mut checks: Vec<_> = self.checks.iter().collect();
        checks.sort_by_key(|check| check.status);
        let lines = checks.into_iter().map(|check| {
            let status = format!("{:?}", check.status);
            let status =
                if check.status < Severity::Warning { status.to_lowercase() } else { status.to_uppercase() };
            wrapped(&format!("{status:8}  {:10}  ", check.name), &check.message)
        });
        lines.collect()
    }

    fn verdict(&self) -> String {
        let (errors, warnings) = (self.errors(), self.names_with(Severity::Warning));
        let verdict = match self.setup.configured_mode.or(self.first_working()) {
            Some(mode) if errors.is_empty() && warnings.is_empty() => format!("fit to serve, under {mode}."),
            Some(mode) if errors.is_empty() => {
                format!("it would be served under {mode}, but see the warnings: {}.", warnings.join(", "))
            }
            _ => format!("not fit to serve. See the errors: {}.", errors.join(", ")),
        };
        wrapped("Verdict: ", &verdict)
    }
}

/// Each row has a label, and either figures, which are set to the right, or a sentence in their place.
fn table(titles: &[&str], mut rows: Vec<(String, Result<Vec<String>, String>)>) -> String {
    rows.insert(0, (titles[0].into(), Ok(titles[1..].iter().map(|&title| title.into()).collect())));
    let label_width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or_default();
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|(_, cells)| cells.as_ref().ok()?.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or_default()
    };
    let lines = rows.iter().map(|(label, cells)| {
        let label = format!("{label:label_width$}  ");
        match cells {
            Ok(cells) => {
                let cells =
                    cells.iter().enumerate().map(|(column, cell)| format!("{cell:>0$}", width(column)));
                format!("{label}{}\n", cells.collect::<Vec<_>>().join("  ").trim_end())
            }
            Err(sentence) => wrapped(&label, sentence),
        }
    });
    lines.collect()
}

/// Later lines hang under the first. A program's own text must not reach the terminal as control codes.
fn wrapped(label: &str, text: &str) -> String {
    let mut lines = vec![String::new()];
    for word in text.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty()) {
        let line = lines.last_mut().expect("it begins with a line");
        if line.is_empty() {
            line.push_str(word);
        } else if label.len() + line.chars().count() + word.chars().count() < WIDTH {
            line.extend([" ", word]);
        } else {
            lines.push(word.into());
        }
    }
    format!("{label}{}\n", lines.join(&format!("\n{}", " ".repeat(label.len()))))
}

fn show_seconds(seconds: f64) -> String {
    match seconds {
        ..1e-3 => format!("{:.0} µs", seconds * 1e6),
        ..1.0 => format!("{:.1} ms", seconds * 1e3),
        _ => format!("{seconds:.2} s"),
    }
}

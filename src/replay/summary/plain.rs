//! The summary for a terminal, and for a script.

use serde_json::{Map, Value, json};

use super::distribution::FIGURE_NAMES;
use super::format::{count, figure, seconds};
use super::measurements::Mismatch;
use super::results::Summary;
use super::tally::Tally;
use crate::api::units::show_size;

impl Summary {
    /// Whole lines, each with its line end.
    pub fn text(&self) -> String {
        let Self { measured, run, .. } = self;
        let mut requests = format!(
            "{} in {}, {} failed",
            count(measured.total.requests),
            seconds(run.elapsed.as_secs_f64()),
            count(measured.total.failed)
        );
        if run.verified {
            requests += &format!(", {} mismatched", count(measured.total.mismatched));
        }
        let rates: Vec<_> = self.rates().map(|(rate, unit)| format!("{} {unit}", figure(rate))).collect();
        let mut lines = vec![format!("requests    {requests}"), format!("throughput  {}", rates.join(", "))];
        if self.has_tokens() {
            lines.push(format!(
                "tokens      {} in, {} out",
                count(measured.total.input_tokens),
                count(measured.total.output_tokens)
            ));
        }
        if let Some(server) = measured.timeline.server_total() {
            let batch = server.batch_size().map(|rows| format!("{} rows a batch on average, ", figure(rows)));
            let peak = show_size(server.active_bytes as usize);
            lines
                .push(format!("server      {}at most {peak} active when sampled", batch.unwrap_or_default()));
        }

        let row = |title: &str, cells: [String; 5]| {
            format!("{title:<18}{}", cells.map(|cell| format!("{cell:>10}")).concat())
        };
        let rows = self
            .measured
            .total
            .distributions()
            .map(|(_, title, times)| Some(row(title, times.figures()?.map(seconds))));
        if rows.iter().any(Option::is_some) {
            lines.extend([String::new(), row("", FIGURE_NAMES.map(String::from))]);
            lines.extend(rows.into_iter().flatten());
        }
        if let Some((titles, mut rows)) = self.model_table() {
            rows.insert(0, titles.into_iter().map(String::from).collect());
            let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
            let cell = |(column, cell): (usize, &String)| match column {
                0 => format!("{cell:<0$}", width(0)),
                _ => format!("  {cell:>0$}", width(column)),
            };
            lines.push(String::new());
            lines.extend(rows.iter().map(|row| row.iter().enumerate().map(cell).collect()));
        }
        let errors = measured.total.errors();
        if !errors.is_empty() {
            lines.extend([String::new(), "errors by cause".into()]);
            lines.extend(errors.iter().map(|(cause, requests)| format!("{:>8}  {cause}", count(*requests))));
        }
        lines.extend(run.notices.iter().flat_map(|notice| [String::new(), notice.clone()]));
        lines.join("\n") + "\n"
    }

    pub fn json(&self) -> Value {
        let Self { measured, run, .. } = self;
        let models = measured.models().into_iter().map(|(name, model)| {
            let mut figures = self.figures(&model.tally);
            figures["differences"] = model.worst.iter().map(Mismatch::notice).collect();
            (name.to_owned(), figures)
        });
        let mut summary = self.figures(&measured.total);
        summary["earlier_faults"] = run.earlier_faults.into();
        summary["seconds"] = run.elapsed.as_secs_f64().into();
        summary["stopped"] = json!(run.stopped);
        summary["kept_pace"] = self.kept_pace.into();
        summary["notices"] = json!(run.notices);
        summary["models"] = models.collect();
        summary
    }

    fn figures(&self, tally: &Tally) -> Value {
        let errors =
            tally.errors().into_iter().map(|(cause, requests)| json!({"cause": cause, "requests": requests}));
        let mut summary = json!({
            "requests": tally.requests,
            "failed": tally.failed,
            "mismatched": tally.mismatched,
            "steps": tally.steps,
            "input_tokens": tally.input_tokens,
            "output_tokens": tally.output_tokens,
            "requests_per_second": self.per_second(tally.requests - tally.failed),
            "steps_per_second": self.per_second(tally.steps),
            "output_tokens_per_second": self.per_second(tally.output_tokens),
            "errors": errors.collect::<Value>(),
        });
        for (key, _, times) in tally.distributions() {
            let named = |figures: [f64; 5]| {
                let figures = FIGURE_NAMES.map(String::from).into_iter().zip(figures.map(Value::from));
                figures.chain([("count".into(), times.count().into())]).collect::<Map<_, _>>()
            };
            summary[key] = times.figures().map(named).into();
        }
        summary
    }
}

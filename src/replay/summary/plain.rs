//! The summary for a terminal, and for a script.

use serde_json::{Map, Value, json};

use super::distribution::FIGURE_NAMES;
use super::format::{count, figure, seconds};
use super::results::Summary;
use crate::api::units::show_size;

impl Summary {
    /// Whole lines, each with its line end.
    pub fn text(&self) -> String {
        let Self { measured, run, .. } = self;
        let mut requests = format!(
            "{} in {}, {} failed",
            count(measured.requests),
            seconds(run.elapsed.as_secs_f64()),
            count(measured.failed)
        );
        if run.verified {
            requests += &format!(", {} mismatched", count(measured.mismatched));
        }
        let rates: Vec<_> = self.rates().map(|(rate, unit)| format!("{} {unit}", figure(rate))).collect();
        let mut lines = vec![format!("requests    {requests}"), format!("throughput  {}", rates.join(", "))];
        if self.has_tokens() {
            lines.push(format!(
                "tokens      {} in, {} out",
                count(measured.input_tokens),
                count(measured.output_tokens)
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
        let rows =
            self.distributions().map(|(_, title, times)| Some(row(title, times.figures()?.map(seconds))));
        if rows.iter().any(Option::is_some) {
            lines.extend([String::new(), row("", FIGURE_NAMES.map(String::from))]);
            lines.extend(rows.into_iter().flatten());
        }
        let errors = measured.errors();
        if !errors.is_empty() {
            lines.extend([String::new(), "errors by cause".into()]);
            lines.extend(errors.iter().map(|(cause, requests)| format!("{:>8}  {cause}", count(*requests))));
        }
        lines.extend(run.notices.iter().flat_map(|notice| [String::new(), notice.clone()]));
        lines.join("\n") + "\n"
    }

    pub fn json(&self) -> Value {
        let Self { measured, run, .. } = self;
        let errors = measured
            .errors()
            .into_iter()
            .map(|(cause, requests)| json!({"cause": cause, "requests": requests}));
        let mut summary = json!({
            "requests": measured.requests,
            "failed": measured.failed,
            "mismatched": measured.mismatched,
            "earlier_faults": run.earlier_faults,
            "steps": measured.steps,
            "input_tokens": measured.input_tokens,
            "output_tokens": measured.output_tokens,
            "seconds": run.elapsed.as_secs_f64(),
            "requests_per_second": self.requests_per_second(),
            "steps_per_second": self.per_second(measured.steps),
            "output_tokens_per_second": self.per_second(measured.output_tokens),
            "stopped": run.stopped,
            "kept_pace": self.kept_pace,
            "errors": errors.collect::<Value>(),
            "notices": run.notices,
        });
        for (key, _, times) in self.distributions() {
            let named = |figures: [f64; 5]| {
                let figures = FIGURE_NAMES.map(String::from).into_iter().zip(figures.map(Value::from));
                figures.chain([("count".into(), times.count().into())]).collect::<Map<_, _>>()
            };
            summary[key] = times.figures().map(named).into();
        }
        summary
    }
}

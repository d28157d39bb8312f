//! The summary for a terminal, and for a script.

use serde_json::{Map, Value, json};

use super::distribution::FIGURE_NAMES;
use super::format::{count, figure, seconds};
use super::results::Summary;

impl Summary {
    /// Whole lines, each with its line end.
    pub fn text(&self) -> String {
        let Self { tally, run, .. } = self;
        let mut requests = format!(
            "{} in {}, {} failed",
            count(tally.requests),
            seconds(run.elapsed.as_secs_f64()),
            count(tally.failed)
        );
        if run.verified {
            requests += &format!(", {} mismatched", count(tally.mismatched));
        }
        let rates: Vec<_> = self.rates().map(|(rate, unit)| format!("{} {unit}", figure(rate))).collect();
        let mut lines = vec![format!("requests    {requests}"), format!("throughput  {}", rates.join(", "))];
        if self.has_tokens() {
            lines.push(format!(
                "tokens      {} in, {} out",
                count(tally.input_tokens),
                count(tally.output_tokens)
            ));
        }
        if let Some((batch, server)) = self.server() {
            let batch = batch.map(|rows| format!("{} rows a batch on average, ", figure(rows)));
            let peak = crate::api::units::show_size(server.active_bytes as usize);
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
        if !self.errors.is_empty() {
            lines.extend([String::new(), "errors by cause".into()]);
            lines.extend(
                self.errors.iter().map(|(cause, requests)| format!("{:>8}  {cause}", count(*requests))),
            );
        }
        lines.extend(run.notices.iter().flat_map(|notice| [String::new(), notice.clone()]));
        lines.join("\n") + "\n"
    }

    pub fn json(&self) -> Value {
        let Self { tally, run, .. } = self;
        let errors =
            self.errors.iter().map(|(cause, requests)| json!({"cause": cause, "requests": requests}));
        let mut summary = json!({
            "requests": tally.requests,
            "failed": tally.failed,
            "mismatched": tally.mismatched,
            "earlier_faults": run.earlier_faults,
            "steps": tally.steps,
            "input_tokens": tally.input_tokens,
            "output_tokens": tally.output_tokens,
            "seconds": run.elapsed.as_secs_f64(),
            "requests_per_second": self.requests_per_second(),
            "steps_per_second": self.per_second(tally.steps),
            "output_tokens_per_second": self.per_second(tally.output_tokens),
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

//! The report: one page with no script, and nothing to fetch.

use super::distribution::FIGURE_NAMES;
use super::format::{count, escaped, figure, one_line, seconds};
use super::results::{MAX_NAME_CHARS, Summary};
use super::tally::Tally;

const STYLE: &str = include_str!("page.css");

impl Summary {
    pub fn html(&self) -> String {
        let file_name = self.run.source.rsplit('/').next().unwrap_or_default();
        let (source, target) = (escaped(file_name), escaped(&self.run.target));
        let pace = match self.run.speed {
            Some(1.0) => "scheduled at the recorded pace".into(),
            Some(speed) => format!("scheduled at {speed}× the recorded pace"),
            None => "as fast as the concurrency allowed".into(),
        };
        let stopped = self.run.stopped.as_ref().map(|cause| format!("The replay stopped early: {cause}"));
        let notices = (stopped.iter().chain(&self.run.notices))
            .map(|notice| format!("<p class=\"notice\">{}</p>\n", escaped(notice)));
        format!(
            r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Replay of {source}</title>
<style>
{STYLE}</style>
</head>
<body>
<header class="top"><div><h1>Replay of {source}</h1><p>against <b>{target}</b>, {pace}</p></div>{verdict}</header>
{notices}<dl class="tiles">{tiles}</dl>
<main>
{models}{errors}{percentiles}{plots}</main>
<footer>stepserve {version} · {now}</footer>
</body>
</html>
"#,
            verdict = self.verdict(),
            notices = notices.collect::<String>(),
            tiles = self.tiles(),
            models = self.models(),
            errors = self.error_table(),
            percentiles = self.percentile_table(),
            plots = self.plots(),
            version = env!("CARGO_PKG_VERSION"),
            now = jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M UTC"),
        )
    }

    fn verdict(&self) -> String {
        let faults = [(self.measured.total.failed, "failed"), (self.measured.total.mismatched, "mismatched")];
        let faults = faults
            .iter()
            .filter(|fault| fault.0 > 0)
            .map(|(requests, how)| format!("{} {how}", count(*requests)));
        let (class, verdict) = match (self.passed(), self.run.verified) {
            (false, _) => ("bad", faults.collect::<Vec<_>>().join(", ")),
            _ if self.run.stopped.is_some() => ("bad", "Stopped early".into()),
            _ if self.measured.total.requests == 0 => ("muted", "No requests".into()),
            (true, true) => ("good", "Matches the recording".into()),
            (true, false) => ("good", "No request failed".into()),
        };
        format!("<p class=\"verdict {class}\">{verdict}</p>")
    }

    fn tiles(&self) -> String {
        let Self { measured, run, .. } = self;
        let mut tiles = vec![
            (count(measured.total.requests), "requests"),
            (seconds(run.elapsed.as_secs_f64()), "from start to end"),
        ];
        tiles.extend(self.rates().map(|(rate, unit)| (figure(rate), unit)));
        if self.has_tokens() {
            tiles.extend([
                (count(measured.total.input_tokens), "input tokens"),
                (count(measured.total.output_tokens), "output tokens"),
            ]);
        }
        let tile = |(value, title)| format!("<div class=\"card\"><dt>{title}</dt><dd>{value}</dd></div>");
        tiles.into_iter().map(tile).collect()
    }

    fn models(&self) -> String {
        let Some((titles, rows)) = self.model_table() else { return String::new() };
        let row = |cells: &Vec<String>| {
            format!(
                "<tr>{}</tr>",
                cells.iter().map(|cell| format!("<td>{}</td>", escaped(cell))).collect::<String>()
            )
        };
        let titles: String = titles[1..].iter().map(|title| format!("<th>{title}</th>")).collect();
        let note = "The worst come first. The plots below cover all models together.";
        table(
            "",
            &format!("<th><h2>By model</h2></th>{titles}"),
            &rows.iter().map(row).collect::<String>(),
            note,
        )
    }

    /// If there are several models, each one's tally, with the words that begin its rows.
    fn by_model(&self) -> Vec<(String, &Tally)> {
        let models = Some(self.measured.models()).filter(|models| models.len() > 1).unwrap_or_default();
        let label = |name| format!("<b>{}</b>: ", escaped(&one_line(name, MAX_NAME_CHARS)));
        models.into_iter().map(|(name, model)| (label(name), &model.tally)).collect()
    }

    fn percentile_table(&self) -> String {
        let mut rows = String::new();
        for (model, tally) in [(String::new(), &self.measured.total)].into_iter().chain(self.by_model()) {
            rows.extend(tally.distributions().into_iter().filter_map(|(_, title, times)| {
                let cells = times.figures()?.map(|figure| format!("<td>{}</td>", seconds(figure))).concat();
                Some(format!("<tr><th>{model}{title}</th>{cells}<td>{}</td></tr>", count(times.count())))
            }));
        }
        let titles = FIGURE_NAMES.map(|title| format!("<th>{title}</th>")).concat();
        let note = "Latency and time to first step count from when a request was due, so they include any wait to \
                    be sent. Failed requests are left out of latency. An answer that is not streamed brings \
                    its first step with its last.";
        table("times", &format!("<th><h2>Percentiles</h2></th>{titles}<th>samples</th>"), &rows, note)
    }

    fn error_table(&self) -> String {
        let models = Some(self.by_model()).filter(|models| !models.is_empty());
        let mut rows = String::new();
        for (model, tally) in models.unwrap_or_else(|| vec![(String::new(), &self.measured.total)]) {
            rows.extend(tally.errors().iter().map(|(cause, requests)| {
                format!("<tr><td>{model}{}</td><td>{}</td></tr>", escaped(cause), count(*requests))
            }));
        }
        let note =
            "Messages that differ only in their numbers are counted together, under the first of them.";
        table("errors", "<th><h2>Errors by cause</h2></th><th>requests</th>", &rows, note)
    }
}

fn table(class: &str, head: &str, rows: &str, note: &str) -> String {
    if rows.is_empty() {
        return String::new();
    }
    format!(
        "<figure class=\"card wide {class}\"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table>\
         <figcaption>{note}</figcaption></figure>\n"
    )
}

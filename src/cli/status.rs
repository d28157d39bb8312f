//! `stepserve status`.

use std::time::Duration;

use clap::Args;

use super::{CommandError, Target, print};
use crate::api::quoted;
use crate::api::units::show_size;
use crate::wire::proto::v1::{Problem, StatusResponse};

/// Show a running server's models, queues, memory and problems
#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
}

impl Status {
    pub async fn run(self) -> Result<(), CommandError> {
        let status = self.target.connect().await?.status().await?;
        let text = if self.json { format!("{:#}\n", serde_json::json!(status)) } else { report(&status) };
        print(text.as_bytes()).map(drop)
    }
}

fn report(status: &StatusResponse) -> String {
    let size = |bytes: u64| show_size(bytes as usize);
    let devices = status.devices.iter().map(|device| {
        let [active, peak, reserved, limit] =
            [device.active_bytes, device.peak_bytes, device.reserved_bytes, device.limit_bytes].map(size);
        [device.name.clone(), device.threads.to_string(), active, peak, reserved, limit]
    });
    let models = status.models.iter().map(|model| {
        [
            model.name.escape_debug().to_string(),
            model.versions.iter().map(u64::to_string).collect::<Vec<_>>().join(","),
            model.sequences_active.to_string(),
            model.requests_waiting.to_string(),
            model.steps.to_string(),
            format!("{:.1}", model.rows as f64 / model.steps.max(1) as f64),
            model.device.clone(),
        ]
    });
    let versions = status.versions.iter().map(|version| {
        let failures = version.requests.iter().filter(|(outcome, _)| *outcome != "ok");
        let failures: Vec<_> = failures.map(|(outcome, count)| format!("{count} {outcome}")).collect();
        let time = |seconds| format!("{:.1?}", Duration::try_from_secs_f64(seconds).unwrap_or_default());
        [
            version.model.escape_debug().to_string(),
            format!("{}{}", version.version, if version.served { "" } else { " (retired)" }),
            size(version.memory_bytes.values().sum()),
            time(version.mean_queue_seconds),
            time(version.mean_request_seconds),
            version.requests.get("ok").unwrap_or(&0).to_string(),
            if failures.is_empty() { "0".into() } else { failures.join(", ") },
        ]
    });
    format!(
        "stepserve {} is {}, and has been up {}. Its queue holds {} of {}, and the process {}.\n{}\n{}\n{}\n{}",
        status.version,
        status.state,
        humantime::format_duration(Duration::from_secs(status.uptime_seconds as u64)),
        size(status.queue_bytes),
        size(status.queue_limit_bytes),
        size(status.resident_bytes),
        status.problems.iter().map(describe).collect::<String>(),
        table(["DEVICE", "THREADS", "ACTIVE", "PEAK", "RESERVED", "LIMIT"], devices),
        table(["MODEL", "VERSIONS", "SEQUENCES", "WAITING", "STEPS", "MEAN BATCH", "DEVICE"], models),
        table(["MODEL", "VERSION", "MEMORY", "MEAN QUEUE", "MEAN TIME", "OK", "FAILED"], versions),
    )
}

fn describe(Problem { model, version, kind, message }: &Problem) -> String {
    let version = version.map(|number| format!(" version {number}")).unwrap_or_default();
    let state = if kind == "stuck" { "is stuck" } else { "did not load" };
    format!("Model {}{version} {state}: {}\n", quoted(model), message.replace(char::is_control, " "))
}

fn table<const N: usize>(titles: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [titles.map(String::from)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or_default();
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

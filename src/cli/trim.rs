//! `stepserve trim`.

use clap::Args;

use super::{CommandError, Target, print};
use crate::api::units::show_size;

/// Make a running server give its cached memory back to the system. It must have --admin
#[derive(Args)]
pub struct Trim {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
}

impl Trim {
    pub async fn run(self) -> Result<(), CommandError> {
        let trimmed = self.target.connect_when_loaded(None).await?.trim().await?;
        let sizes = [
            ("reserved_bytes_before", trimmed.reserved_bytes_before),
            ("reserved_bytes_after", trimmed.reserved_bytes_after),
            ("resident_bytes_before", trimmed.resident_bytes_before),
            ("resident_bytes_after", trimmed.resident_bytes_after),
        ];
        let text = if self.json {
            let mut object = serde_json::Value::from_iter(sizes);
            object["pause_seconds"] = trimmed.pause_seconds.into();
            format!("{object:#}\n")
        } else {
            let [reserved, reserved_now, resident, resident_now] =
                sizes.map(|(_, bytes)| show_size(bytes as usize));
            format!(
                "Reserved memory went from {reserved} to {reserved_now}, and resident memory from {resident} to \
                 {resident_now}. Steps paused for {:.1} ms.\n",
                trimmed.pause_seconds * 1e3
            )
        };
        print(text.as_bytes()).map(drop)
    }
}

//! The fingerprint of what decides a step model's answers: its manifest, programs, operators and initial values.

use std::fs;

use super::spec::{Init, Manifest};
use crate::api::{Fingerprint, Result, invalid};
use crate::torch::Program;

/// Keys that say how to serve the model, or only where a file lies.
const IGNORED_KEYS: [&str; 8] = [
    "max_batch",
    "max_wait",
    "max_sequences",
    "idle_timeout",
    "stall_timeout",
    "advertise",
    "program",
    "ops",
];

impl Manifest {
    pub(super) fn fingerprint<'a>(&self, programs: impl Iterator<Item = &'a Program>) -> Result<String> {
        let table = fs::read_to_string(&self.path)
            .ok()
            .and_then(|text| text.trim_start_matches('\u{feff}').parse::<toml::Table>().ok());
        let mut table =
            table.ok_or_else(|| invalid!("{}: changed while it was read", self.path.display()))?;
        table.retain(|key, _| !IGNORED_KEYS.contains(&key));
        // Comments, layout and the order of keys do not count.
        let mut keys = serde_json::json!(table);
        keys.sort_all_objects();

        let mut fingerprint = Fingerprint::default();
        fingerprint.add(keys.to_string().as_bytes());
        programs.for_each(|program| fingerprint.add(program.fingerprint.as_bytes()));
        self.operators.iter().try_for_each(|file| fingerprint.add_file(&file.path))?;
        for input in self.inputs() {
            if let Some(Init::Value(value)) = &input.init {
                fingerprint.add(value.data());
            }
        }
        Ok(fingerprint.finish())
    }
}

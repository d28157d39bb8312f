//! What an audit found. Its JSON is `check --json`, so keys may be added but never changed.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::torch::Mode;

/// Where the audit ran, and what the manifest asks for.
#[derive(Default, Serialize, Deserialize)]
pub struct Setup {
    pub format: String,
    pub torch: String,
    pub device: String,
    pub threads: usize,
    pub memory_bytes: usize,
    /// `None` is `auto`.
    pub configured_mode: Option<Mode>,
    pub max_batch: usize,
}

/// What a batch of one row costs in one mode.
#[derive(Default, Serialize, Deserialize)]
pub struct ModeFigures {
    pub load_seconds: f64,
    pub first_step_seconds: f64,
    pub cold_start_seconds: f64,
    pub step_seconds: f64,
    pub peak_bytes: usize,
    pub resident_bytes: usize,
    pub growth_bytes: usize,
    /// Whether its results equal those of the first mode that works. `None` where they ran on different samples.
    pub agrees: Option<bool>,
}

#[derive(Serialize, Deserialize)]
pub struct BatchFigures {
    pub rows: usize,
    pub step_seconds: f64,
    pub peak_bytes: usize,
}

impl BatchFigures {
    pub fn rows_per_second(&self) -> f64 {
        self.rows as f64 / self.step_seconds
    }
}

/// From the mildest to the gravest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Ok,
    Note,
    Untested,
    Warning,
    Error,
}

#[derive(Serialize, Deserialize)]
pub struct Finding {
    pub name: String,
    pub status: Severity,
    pub message: String,
}

#[derive(Default)]
pub struct Report {
    pub(super) model: String,
    pub(super) version: u64,
    pub(super) setup: Setup,
    /// In the order that `auto` tries them.
    pub(super) modes: Vec<(Mode, Result<ModeFigures, String>)>,
    pub(super) batch_safe: Option<bool>,
    pub(super) naive_growth_bytes: Option<usize>,
    pub(super) batches: Vec<BatchFigures>,
    pub(super) suggested_max_batch: Option<usize>,
    pub(super) checks: Vec<Finding>,
}

impl Report {
    /// The names of the checks that rule serving out.
    pub fn errors(&self) -> Vec<&str> {
        self.names_with(Severity::Error)
    }

    pub(super) fn names_with(&self, status: Severity) -> Vec<&str> {
        self.checks.iter().filter(|check| check.status == status).map(|check| check.name.as_str()).collect()
    }

    pub(super) fn first_working(&self) -> Option<Mode> {
        self.modes.iter().find(|(_, outcome)| outcome.is_ok()).map(|&(mode, _)| mode)
    }

    pub fn to_json(&self) -> Value {
        let modes = self.modes.iter().map(|(mode, outcome)| {
            let head = json!({ "ok": outcome.is_ok(), "error": outcome.as_ref().err() });
            // A mode that fails has the same keys, all null.
            let figures = members(json!(outcome.as_ref().unwrap_or(&ModeFigures::default())))
                .map(|(key, value)| (key, if outcome.is_ok() { value } else { Value::Null }));
            (mode.name(), Value::from_iter(members(head).chain(figures)))
        });
        let checks = self.checks.iter().map(|Finding { name, status, message }| {
            (name.as_str(), json!({ "status": status, "message": message }))
        });
        let head = json!({ "model": self.model, "version": self.version, "ok": self.errors().is_empty() });
        let findings = json!({
            "mode": self.first_working(),
            "modes": Value::from_iter(modes),
            "naive_growth_bytes": self.naive_growth_bytes,
            "batch_safe": self.batch_safe,
            "batches": self.batches,
            "suggested_max_batch": self.suggested_max_batch,
            "checks": Value::from_iter(checks),
        });
        [head, json!(self.setup), findings].into_iter().flat_map(members).collect()
    }
}

fn members(object: Value) -> impl Iterator<Item = (String, Value)> {
    if let Value::Object(members) = object { members } else { Map::new() }.into_iter()
}

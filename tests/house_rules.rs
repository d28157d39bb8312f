//! The structure that ARCHITECTURE.md describes, held in place.

use std::fs;
use std::path::{Path, PathBuf};

/// A module may import only from earlier lines.
const LAYERS: &[&[&str]] = &[
    &["api"],
    &["sys"],
    &["memory"],
    &["schedule"],
    &["torch"],
    &["kernels"],
    &["text"],
    &["telemetry"],
    &["worker"],
    &["program", "llm"],
    &["registry"],
    &["recording"],
    &["wire"],
    &["service"],
    &["net"],
    &["grpc", "client"],
    &["replay", "audit"],
    &["cli"],
    &["fuzzing"],
];

/// A word, and the only modules that may use it.
const CONFINED: &[(&str, &[&str])] = &[
    ("unsafe ", &["sys", "torch", "kernels"]),
    ("unsafe_code", &["sys", "torch", "kernels"]),
    ("torch_sys::", &["torch"]),
    ("tch::", &["torch", "program", "llm", "audit"]),
    ("std::arch::", &["kernels"]),
    ("tokenizers::", &["text"]),
    ("minijinja::", &["text"]),
    ("ureq::", &["telemetry", "registry"]),
    ("crossbeam_channel::", &["worker"]),
    ("prometheus_client::", &["telemetry"]),
    ("opentelemetry::", &["telemetry"]),
    ("tonic::", &["grpc", "fuzzing"]),
    ("mcap::", &["recording", "fuzzing"]),
    ("tokio::", &["sys", "telemetry", "grpc", "replay", "cli"]),
    ("clap::", &["cli"]),
];

/// Each line of code under `src/`, as (module, `file:line`, text).
fn lines() -> Vec<(String, String, String)> {
    fn files(folder: &Path) -> Vec<PathBuf> {
        let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
    }
    let mut lines = Vec::new();
    for path in files(Path::new("src")).iter().filter(|path| path.iter().count() > 2) {
        let module = path.iter().nth(1).unwrap().to_string_lossy();
        for (index, line) in fs::read_to_string(path).unwrap().lines().enumerate() {
            let code = line.split("//").next().unwrap().to_owned();
            lines.push((module.to_string(), format!("{}:{}", path.display(), index + 1), code));
        }
    }
    assert!(!lines.is_empty());
    lines
}

#[test]
fn modules_import_only_from_above() {
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    for (module, place, code) in lines() {
        let own = layer(&module).unwrap_or_else(|| panic!("{place}: add `{module}` to LAYERS"));
        for import in code.split("crate::").skip(1) {
            let target: String = import.chars().take_while(char::is_ascii_lowercase).collect();
            let allowed = target == module || layer(&target).is_some_and(|theirs| theirs < own);
            assert!(allowed, "{place}: `{module}` may not import `crate::{import}`; move the shared part up");
        }
    }
}

#[test]
fn each_dependency_stays_with_its_owner() {
    for (module, place, code) in lines() {
        let starts_word = |(at, _): (usize, &str)| !code[..at].ends_with(|last: char| last.is_alphanumeric());
        for (word, owners) in CONFINED.iter().filter(|(word, _)| code.match_indices(word).any(starts_word)) {
            assert!(
                owners.contains(&module.as_str()),
                "{place}: `{word}` belongs in {owners:?}; go through it"
            );
        }
    }
}

#[test]
fn the_scheduler_reads_no_clock() {
    let is_test = |place: &str| place.contains("tests.rs") || place.contains("simulator.rs");
    for (_, place, code) in
        lines().iter().filter(|(module, place, _)| module == "schedule" && !is_test(place))
    {
        assert!(
            !code.contains("::now(") && !code.contains(".elapsed("),
            "{place}: take the time as an argument"
        );
    }
}

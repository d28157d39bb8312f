//! The structure that ARCHITECTURE.md describes, held in place.

use std::collections::{BTreeMap, BTreeSet};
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
    &["gguf"],
    &["text"],
    &["telemetry"],
    &["store"],
    &["worker"],
    &["program", "llm"],
    &["registry"],
    &["recording"],
    &["wire"],
    &["service"],
    &["net"],
    &["grpc", "http", "client"],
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
    ("std::arch::", &["sys", "kernels"]),
    ("tokenizers::", &["text"]),
    ("llguidance::", &["text"]),
    ("minijinja::", &["text"]),
    ("ureq::", &["telemetry", "registry"]),
    ("crossbeam_channel::", &["worker"]),
    ("prometheus_client::", &["telemetry"]),
    ("opentelemetry::", &["telemetry"]),
    ("prost::", &["recording", "wire", "service", "grpc", "replay", "fuzzing"]),
    ("tonic::", &["wire", "grpc", "client"]),
    ("axum::", &["net", "grpc", "http"]),
    ("hyper::", &["net", "grpc", "http"]),
    ("rustls::", &["net", "cli"]),
    ("object_store::", &["store"]),
    ("libc::", &["sys", "torch", "kernels"]),
    ("\"/proc/", &["sys"]),
    ("mcap::", &["recording", "fuzzing"]),
    ("tokio::", &["sys", "telemetry", "store", "service", "net", "grpc", "http", "replay", "cli"]),
    ("tokio::net", &["net"]),
    ("tokio::signal", &["sys"]),
    ("clap::", &["cli"]),
];

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path())
}

fn files(path: &Path) -> Vec<PathBuf> {
    if path.is_dir() { entries(path).flat_map(|entry| files(&entry)).collect() } else { vec![path.into()] }
}

/// Each line of code under `src/`, as (module, `file:line`, text).
fn lines() -> Vec<(String, String, String)> {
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
    let is_test = |place: &str| place.contains("tests.rs");
    for (_, place, code) in
        lines().iter().filter(|(module, place, _)| module == "schedule" && !is_test(place))
    {
        assert!(
            !code.contains("::now(") && !code.contains(".elapsed("),
            "{place}: take the time as an argument"
        );
    }
}

fn words(code: &str) -> impl Iterator<Item = &str> {
    code.split(|letter: char| !letter.is_alphanumeric() && letter != '_').filter(|word| !word.is_empty())
}

/// A file's Rust without its comments and tests.
fn product_code(path: &Path) -> String {
    let is_test = |part| ["tests", "testing", "simulation"].map(Path::new).contains(&Path::new(part));
    if path.extension().unwrap() != "rs" || path.with_extension("").iter().any(is_test) {
        return String::new();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().take_while(|line| !line.ends_with("mod tests {"));
    lines.flat_map(|line| [line.split("//").next().unwrap(), "\n"]).collect()
}

/// The first name of each path in `a::b` or `{a::b, c::{d, e}}`.
fn first_names(paths: &str) -> Vec<&str> {
    let mut depth = 0;
    let mut names = Vec::new();
    for (at, letter) in paths.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        if at == 0 || (letter == ',' && depth == 1 && !paths[at + 1..].trim_start().starts_with('}')) {
            names.extend(words(&paths[at..]).next());
        }
        if depth == 0 {
            break;
        }
    }
    names
}

/// Which of a folder's files and subfolders each one imports. A name that `mod.rs` passes on counts as its owner's.
fn imports_within(folder: &Path) -> BTreeMap<String, BTreeSet<String>> {
    let stem = |path: &Path| path.file_stem().unwrap().to_string_lossy().into_owned();
    let mut imports: BTreeMap<_, _> = entries(folder).map(|path| (stem(&path), BTreeSet::new())).collect();
    let mut owners: BTreeMap<_, _> = imports.keys().map(|name| (name.clone(), name.clone())).collect();
    for statement in product_code(&folder.join("mod.rs")).split(';') {
        let mut names =
            words(statement).skip_while(|&word| word != "use").skip(1).filter(|&word| word != "self");
        if let Some(child) = names.next().filter(|&child| imports.contains_key(child)) {
            owners.extend(names.map(|name| (name.to_owned(), child.to_owned())));
        }
    }
    let absolute = format!("{}::", folder.display()).replacen("src", "crate", 1).replace('/', "::");
    for entry in entries(folder) {
        for file in files(&entry) {
            let depth = file.iter().count() - folder.iter().count() - usize::from(stem(&file) == "mod");
            let code = product_code(&file);
            for prefix in [&absolute, &"super::".repeat(depth)].into_iter().filter(|_| depth > 0) {
                let starts = code.match_indices(prefix).filter(|&(at, _)| !code[..at].ends_with("::"));
                let names = starts.flat_map(|(at, _)| first_names(&code[at + prefix.len()..]));
                imports
                    .get_mut(&stem(&entry))
                    .unwrap()
                    .extend(names.filter_map(|name| owners.get(name)).cloned());
            }
        }
    }
    imports.iter_mut().for_each(|(name, targets)| _ = targets.remove(name));
    imports
}

#[test]
fn no_sibling_files_import_each_other_in_a_circle() {
    let roots = files(Path::new("src")).into_iter().filter(|path| path.ends_with("mod.rs"));
    let circles: Vec<_> = roots
        .filter_map(|root| {
            let mut imports = imports_within(root.parent().unwrap());
            // What imports nothing that is left, or is imported by nothing, is in no circle.
            for _ in 0..imports.len() {
                let left = imports.clone();
                imports.retain(|name, targets| {
                    targets.retain(|target| left.contains_key(target));
                    !targets.is_empty() && left.values().any(|targets| targets.contains(name))
                });
            }
            (!imports.is_empty()).then(|| format!("{}: {imports:?}", root.display()))
        })
        .collect();
    assert!(circles.is_empty(), "move what these share into a file of its own:\n{}", circles.join("\n"));
}

//! Chooses the device of one version of a model, when `--device auto` has found a GPU.

use std::fs;

use toml::{Table, Value};

use super::discover::VersionFolder;
use crate::api::{Error, Result};
use crate::llm::BackendChoice;
use crate::torch::{self, Device};

/// With the reason, for the log. If the step and start programs disagree, the earlier variant wins.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Placement {
    Cpu(&'static str),
    /// A TorchScript file does not say where it can run.
    GpuIfItWarmsUp,
    Gpu(&'static str),
}

/// Loads the version on the one of `devices` that suits it. With two, the GPU comes first.
///
/// `load` gives `Unavailable` for a temporary lack of memory, and `Internal` if the device has failed.
/// Neither is a reason to move a model to the CPU.
pub fn place<T>(
    name: &str,
    found: &VersionFolder,
    devices: &[Device],
    backend: BackendChoice,
    mut load: impl FnMut(Device) -> Result<T>,
) -> Result<T> {
    let &[gpu, cpu] = devices else { return load(devices[0]) };
    let announce = |device: Device, reason: &str| {
        tracing::info!(model = name, version = found.number, %device, reason, "placed");
    };
    let (device, reason) = match choose(found, backend) {
        Placement::Cpu(reason) => (cpu, reason.to_owned()),
        Placement::Gpu(reason) => (gpu, reason.to_owned()),
        Placement::GpuIfItWarmsUp => match load(gpu) {
            Err(error @ (Error::Unavailable(_) | Error::Internal(_))) => return Err(error),
            Err(error) => (cpu, format!("it does not warm up on the GPU: {error}")),
            loaded => return loaded.inspect(|_| announce(gpu, "its TorchScript warms up on the GPU")),
        },
    };
    announce(device, &reason);
    load(device)
}

fn choose(found: &VersionFolder, backend: BackendChoice) -> Placement {
    if found.is_language_model() {
        return match backend {
            BackendChoice::Tuned => Placement::Cpu("--backend tuned runs only on the CPU"),
            _ => Placement::Gpu("it is a language model"),
        };
    }
    // Whatever is wrong with the manifest, the load will say.
    let text = fs::read_to_string(&found.manifest).unwrap_or_default();
    let manifest: Table = toml::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    let programs = [manifest.get("program"), manifest.get("start").and_then(|start| start.get("program"))];
    let placements = programs.into_iter().flatten().map(|program| of_program(program, found));
    placements.min().unwrap_or(Placement::Cpu("its manifest cannot be read, or names no program"))
}

fn of_program(program: &Value, found: &VersionFolder) -> Placement {
    let Some(name) = program.as_str() else {
        return match program.get("cuda") {
            Some(_) => Placement::Gpu("its manifest has a program for cuda"),
            None => Placement::Cpu("its manifest has no program for cuda"),
        };
    };
    let folders = [Some(found.folder.as_path()), found.manifest.parent()];
    let path = folders.into_iter().flatten().map(|folder| folder.join(name)).find(|path| path.is_file());
    match path.and_then(|path| torch::compiled_for(&path)).as_deref() {
        Some("cuda") => Placement::Gpu("its package was compiled for cuda"),
        Some(_) => Placement::Cpu("its package was not compiled for cuda"),
        None => Placement::GpuIfItWarmsUp,
    }
}

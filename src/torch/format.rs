//! Identifies a program file before libtorch opens it, since libtorch's own errors are cryptic.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::Device;
use super::archive::Archive;
use super::target::Target;

const EXPORT: &str = "export the model with stepserve.export";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    AotInductor,
    TorchScript,
}

/// The error says what the file is instead, and how to get one that loads.
pub fn identify(path: &Path, device: Device) -> Result<(Format, Archive), String> {
    let mut archive = open(path)?;
    if let Some(target) = Target::read(&mut archive)? {
        target.check(device)?;
        return Ok((Format::AotInductor, archive));
    }
    let holds = |part, suffix| archive.find(part, suffix).is_some();
    if holds("", "/constants.pkl") {
        Ok((Format::TorchScript, archive))
    } else if holds("models/", ".json") || holds("serialized_exported_program", "") {
        Err(format!(
            "is a torch.export program that was never compiled; pass it to \
             torch._inductor.aoti_compile_and_package, or {EXPORT}"
        ))
    } else if holds("", "/data.pkl") {
        Err(format!("is a state_dict or pickled module from torch.save, and no program; {EXPORT}"))
    } else {
        Err(format!("is a zip archive, but neither an AOTInductor package nor TorchScript; {EXPORT}"))
    }
}

/// The kind of device that a package records, such as `cuda`. `None` for any other file.
pub fn compiled_for(path: &Path) -> Option<String> {
    Target::read(&mut open(path).ok()?).ok()??.device_kind().map(str::to_owned)
}

fn open(path: &Path) -> Result<Archive, String> {
    let unreadable = |error| format!("cannot be read: {error}");
    let mut head = Vec::new();
    let file = File::open(path).map_err(unreadable)?;
    (&file).take(64).read_to_end(&mut head).map_err(unreadable)?;
    if !head.starts_with(b"PK") {
        return Err(match head.as_slice() {
            [] => "is empty; copy or export it again".into(),
            head if head.starts_with(b"version https://git-lfs") => {
                "is a Git LFS pointer, not the file itself; run `git lfs pull`".into()
            }
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
                format!("holds safetensors weights and no program; {EXPORT}")
            }
            [0x80, ..] => format!("is a Python pickle, such as a state_dict, and no program; {EXPORT}"),
            _ => format!("is neither an AOTInductor package nor TorchScript; {EXPORT}"),
        });
    }
    Archive::new(file)
}

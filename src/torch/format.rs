//! Identifies a program file before libtorch opens it. libtorch's own errors are cryptic, and a package
//! compiled for another processor would end the process.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use zip::ZipArchive;

use super::Device;
use crate::sys;

const EXPORT: &str = "export the model with stepserve.export";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    AotInductor,
    TorchScript,
}

/// What Inductor records about the machine that a package was compiled on.
type Metadata = HashMap<String, String>;

/// The error says what the file is instead, and how to get one that loads.
pub fn identify(path: &Path, device: Device) -> Result<Format, String> {
    let Some(metadata) = read_metadata(path)? else { return Ok(Format::TorchScript) };
    check_target(&metadata, device.kind(), sys::cpu_flags().as_deref())?;
    device.capability().map_or(Ok(()), |capability| check_capability(&metadata, capability))?;
    Ok(Format::AotInductor)
}

/// The kind of device that a package records, such as `cuda`. `None` for any other file.
pub fn compiled_for(path: &Path) -> Option<String> {
    read_metadata(path).ok()??.remove("AOTI_DEVICE_KEY")
}

/// `None` for TorchScript.
fn read_metadata(path: &Path) -> Result<Option<Metadata>, String> {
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
    let damaged = |error| format!("is truncated or damaged ({error}); copy or export it again");
    let mut archive = ZipArchive::new(file).map_err(damaged)?;
    let names: Vec<String> = archive.file_names().filter_map(Result::ok).map(String::from).collect();
    let find =
        |part: &str, suffix: &str| names.iter().find(|name| name.contains(part) && name.ends_with(suffix));

    if let Some(name) = find("data/aotinductor/", "metadata.json") {
        serde_json::from_reader(archive.by_name(name).map_err(damaged)?)
            .map(Some)
            .map_err(|error| format!("has damaged metadata ({error}); export it again"))
    } else if find("", "/constants.pkl").is_some() {
        Ok(None)
    } else if find("models/", ".json").or(find("serialized_exported_program", "")).is_some() {
        Err(format!(
            "is a torch.export program that was never compiled; pass it to \
             torch._inductor.aoti_compile_and_package, or {EXPORT}"
        ))
    } else if find("", "/data.pkl").is_some() {
        Err(format!("is a state_dict or pickled module from torch.save, and no program; {EXPORT}"))
    } else {
        Err(format!("is a zip archive, but neither an AOTInductor package nor TorchScript; {EXPORT}"))
    }
}

/// Inductor writes 8.6 as `86`. A package without that record is left for the driver to judge.
fn check_capability(metadata: &Metadata, (major, minor): (u8, u8)) -> Result<(), String> {
    let recorded = metadata.get("AOTI_COMPUTE_CAPABILITY").and_then(|digits| digits.parse::<u32>().ok());
    match recorded.map(|number| (number / 10, number % 10)) {
        Some(there) if there != (major.into(), minor.into()) => Err(format!(
            "was compiled for compute capability {}.{} (sm_{0}{1}), but this GPU has {major}.{minor} \
             (sm_{major}{minor}); export it on a GPU like this one",
            there.0, there.1
        )),
        _ => Ok(()),
    }
}

fn check_target(metadata: &Metadata, device_kind: &str, cpu_flags: Option<&str>) -> Result<(), String> {
    let differs = |key: &str, here: &str| metadata.get(key).filter(|&value| value != here);
    if let Some(device) = differs("AOTI_DEVICE_KEY", device_kind) {
        return Err(format!(
            "was compiled for the device {device}, but the server runs on {device_kind}; \
             export it for {device_kind}, or serve with --device {device}"
        ));
    }
    let here = [("AOTI_PLATFORM", std::env::consts::OS), ("AOTI_MACHINE", std::env::consts::ARCH)];
    if let Some((there, here)) = here.iter().find_map(|&(key, here)| Some((differs(key, here)?, here))) {
        return Err(format!(
            "was compiled for {there}, but this machine is {here}; export it on a machine like this one"
        ));
    }
    let Some(flags) = cpu_flags else { return Ok(()) };
    let needed = metadata.get("AOTI_CPU_ISA").filter(|_| device_kind == "cpu").map_or("", String::as_str);
    let has = |set: &str| {
        let flag = if set == "AVX512" { "avx512f".to_owned() } else { set.to_lowercase() };
        flags.split_whitespace().any(|present| present == flag)
    };
    match needed
        .split_whitespace()
        .find(|set| (set.starts_with("AVX") || set.starts_with("AMX")) && !has(set))
    {
        Some(set) => Err(format!(
            "was compiled for a CPU with {set}, which this one lacks; export it on a CPU like this one"
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(key: &str, value: &str) -> Result<(), String> {
        check_target(&HashMap::from([(key.into(), value.into())]), "cpu", Some("sse2 avx2 avx512f"))
    }

    #[test]
    fn package_must_suit_the_device_and_every_instruction_set() {
        assert_eq!(check("AOTI_CPU_ISA", "AVX512"), Ok(()));
        assert!(check("AOTI_CPU_ISA", "AVX512 AMX_TILE").unwrap_err().contains("AMX_TILE"));
        assert!(check("AOTI_DEVICE_KEY", "cuda").unwrap_err().contains("--device cuda"));
        assert!(check("AOTI_MACHINE", "s390x").unwrap_err().contains("s390x"));
    }

    #[test]
    fn package_must_have_the_gpus_compute_capability_if_it_records_one() {
        let check = |recorded: &str| {
            check_capability(&HashMap::from([("AOTI_COMPUTE_CAPABILITY".into(), recorded.into())]), (9, 0))
        };
        assert_eq!(
            [check("90"), check(""), check_capability(&HashMap::new(), (9, 0))],
            [Ok(()), Ok(()), Ok(())]
        );
        assert!(check("120").unwrap_err().contains("capability 12.0 (sm_120), but this GPU has 9.0 (sm_90)"));
    }
}

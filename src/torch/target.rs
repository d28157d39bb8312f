//! What a package was compiled for, and whether that is here. One for another processor would end the process.

use std::collections::HashMap;

use serde::Deserialize;

use super::archive::Archive;
use super::{Device, shim};
use crate::sys;

const RECORD_VERSION: u64 = 1;

/// What Inductor records about the machine that a package was compiled on.
type Metadata = HashMap<String, String>;

/// What `stepserve.export` adds. docs/manifest.md describes it.
#[derive(Deserialize)]
struct Record {
    torch: String,
    cpu_features: Vec<String>,
}

pub struct Target {
    metadata: Metadata,
    record: Option<Record>,
}

impl Target {
    /// `None` if the archive is no AOTInductor package.
    pub fn read(archive: &mut Archive) -> Result<Option<Self>, String> {
        let Some(metadata) = archive.find("data/aotinductor/", "metadata.json") else { return Ok(None) };
        let record = archive.find("", "extra/stepserve.json").map(|index| read_record(archive, index));
        Ok(Some(Self { record: record.transpose()?, metadata: archive.read_json(metadata)? }))
    }

    /// Such as `cuda`.
    pub fn device_kind(&self) -> Option<&str> {
        self.metadata.get("AOTI_DEVICE_KEY").map(String::as_str)
    }

    pub fn check(&self, device: Device) -> Result<(), String> {
        check_machine(&self.metadata, device.kind())?;
        if let Some(record) = &self.record {
            check_release(&record.torch, shim::torch_version())?;
        }
        let missing: Vec<_> =
            self.cpu_features().into_iter().filter(|&name| !has_cpu_feature(name)).collect();
        if !missing.is_empty() {
            return Err(format!(
                "was compiled for a CPU with {}, which this one lacks; export it on a CPU like this one, or \
                 for a portable target such as cpu_target=\"x86-64-v3\"",
                missing.join(", ")
            ));
        }
        device.capability().map_or(Ok(()), |capability| check_capability(&self.metadata, capability))
    }

    /// Without the exporter's record, only the vector sets that Inductor chose for a CPU are known.
    fn cpu_features(&self) -> Vec<&str> {
        if let Some(record) = &self.record {
            return record.cpu_features.iter().map(String::as_str).collect();
        }
        let sets = self.metadata.get("AOTI_CPU_ISA").filter(|_| self.device_kind() != Some("cuda"));
        let sets = sets.map_or("", String::as_str).split_whitespace();
        sets.filter(|set| set.starts_with("AVX") || set.starts_with("AMX")).collect()
    }
}

/// Inductor's names are those of Linux in capitals, except for one.
fn has_cpu_feature(name: &str) -> bool {
    sys::has_cpu_feature(&if name == "AVX512" { "avx512f".to_owned() } else { name.to_lowercase() })
}

fn read_record(archive: &mut Archive, index: usize) -> Result<Record, String> {
    let record: serde_json::Value = archive.read_json(index)?;
    if record["version"] != RECORD_VERSION {
        return Err(format!(
            "has an exporter's record of version {}, but this server reads version {RECORD_VERSION}; serve it \
             with a newer stepserve, or export it again with this one",
            record["version"]
        ));
    }
    Record::deserialize(record).map_err(|error| format!("has damaged metadata ({error}); export it again"))
}

/// Patch releases, and builds such as `+cpu`, share their interface.
fn check_release(there: &str, here: &str) -> Result<(), String> {
    let release = |version: &str| version.split('.').take(2).collect::<Vec<_>>().join(".");
    let (theirs, ours) = (release(there), release(here));
    if theirs == ours {
        return Ok(());
    }
    Err(format!(
        "was exported with PyTorch {there}, but this server has PyTorch {here}; export it again with \
         PyTorch {ours}, or use a server built for PyTorch {theirs}"
    ))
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

fn check_machine(metadata: &Metadata, device_kind: &str) -> Result<(), String> {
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
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn package_must_suit_the_device_and_the_architecture() {
        let check =
            |key: &str, value: &str| check_machine(&HashMap::from([(key.into(), value.into())]), "cpu");
        assert_eq!(check("AOTI_DEVICE_KEY", "cpu"), Ok(()));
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

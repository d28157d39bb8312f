//! Libraries of custom operators.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use elf::ElfStream;
use elf::endian::AnyEndian;

use super::shim;
use crate::sys;

/// Loads a library for good: libtorch keeps pointers into it.
pub fn load_operators(path: &Path) -> Result<(), String> {
    check_length(path)?;
    // SAFETY: a model is code that its owner chose to run, and that includes its operators.
    unsafe { sys::load_library(path) }.map_err(|cause| {
        format!("does not load: {cause}; build it against PyTorch {}", shim::torch_version())
    })
}

/// ELF has no checksum, but its headers give its length. The dynamic linker does not look, and so a truncated
/// library would end the process with SIGBUS.
fn check_length(path: &Path) -> Result<(), String> {
    let unreadable = |error| format!("cannot be read: {error}");
    let file = File::open(path).map_err(unreadable)?;
    let (bytes, mut magic) = (file.metadata().map_err(unreadable)?.len(), Vec::new());
    (&file).take(4).read_to_end(&mut magic).map_err(unreadable)?;
    if magic != elf::abi::ELFMAGIC {
        return Err("is not a shared library; copy or build it again".into());
    }
    let damaged = |cause: String| format!("is truncated or damaged ({cause}); copy or build it again");
    let headers = ElfStream::<AnyEndian, _>::open_stream(file).map_err(|error| damaged(error.to_string()))?;
    match headers.segments().iter().map(|segment| segment.p_offset.saturating_add(segment.p_filesz)).max() {
        Some(end) if end > bytes => Err(damaged(format!("expected at least {end} bytes, got {bytes}"))),
        _ => Ok(()),
    }
}

//! Unpacks an AOTInductor package, and checks its checksums in the same pass.
//!
//! libtorch can unpack one too, but it checks nothing, its folder outlives a process that is killed, and its
//! errors leave out what was wrong with that folder.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::archive::Archive;
use crate::api::units::show_size;
use crate::sys::TemporaryFolder;

/// What a package needs at run time. It expects to find all of it in one folder.
const NEEDED: [&str; 2] = ["data/aotinductor/model/", "data/constants/"];

pub struct UnpackedPackage {
    /// It must outlive the program, which reads a GPU's kernels when it first launches them.
    pub folder: TemporaryFolder,
    pub library: PathBuf,
    /// The weights, unless they are in the library.
    pub weights: Option<PathBuf>,
}

/// `None` for a package with no library, such as one that holds only source. Its checksums are still checked.
pub fn unpack(archive: &mut Archive) -> Result<Option<UnpackedPackage>, String> {
    let find = |suffix| archive.find(NEEDED[0], suffix);
    let Some(library) = find("wrapper.so").or(find(".so")) else { return archive.verify().map(|()| None) };
    let weights = NEEDED.iter().find_map(|part| archive.find(part, ".blob"));

    let size = show_size(archive.unpacked_bytes().unwrap_or_default());
    let refuse = |cause: &dyn std::fmt::Display| {
        format!("cannot be unpacked ({size}), because {}", TemporaryFolder::explain(cause))
    };
    let folder = TemporaryFolder::new().map_err(|error| refuse(&error))?;
    if folder.is_noexec() {
        return Err(refuse(&"it is mounted noexec"));
    }
    let place = |name: &str| folder.path().join(Path::new(name).file_name().unwrap_or_default());
    for index in 0..archive.names().len() {
        let name = &archive.names()[index];
        if NEEDED.iter().any(|part| name.contains(part)) && !name.ends_with('/') {
            let mut file = File::create(place(name)).map_err(|error| refuse(&error))?;
            archive.read(index, |piece| file.write_all(piece).map_err(|error| refuse(&error)))?;
        } else {
            archive.read(index, |_| Ok(()))?;
        }
    }
    let path = |index: usize| place(&archive.names()[index]);
    Ok(Some(UnpackedPackage { library: path(library), weights: weights.map(path), folder }))
}

//! Finds layers that were saved in training mode, which `eval()` can no longer change.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use zip::ZipArchive;

use super::shim::{self, TrainingLayers};

impl TrainingLayers {
    /// Observes the operators that `run` calls on this thread. Those that a package has fused are not seen.
    pub fn during(run: impl FnOnce()) -> Self {
        let observer = shim::stepserve_observe_training();
        run();
        shim::stepserve_stop_observing(observer)
    }

    /// Adds what an AOTInductor package shows: its source names the operators that each kernel fused.
    pub fn or_in_package(mut self, path: &Path) -> Self {
        let Some(mut archive) = File::open(path).ok().and_then(|file| ZipArchive::new(file).ok()) else {
            return self;
        };
        let names = archive.file_names().filter_map(Result::ok).map(String::from);
        for name in names.filter(|name| name.ends_with(".cpp")).collect::<Vec<_>>() {
            let mut source = String::new();
            if archive.by_name(&name).is_ok_and(|mut file| file.read_to_string(&mut source).is_ok()) {
                self.dropout |= source.contains("native_dropout");
                self.batch_norm |= source.contains("batch_norm_legit_functional");
            }
        }
        self
    }
}

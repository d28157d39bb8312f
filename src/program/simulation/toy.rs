//! A step program that does what each row's `script` says: it adds, raises, ends the row or takes memory.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::program::{MANIFEST_FILE, RunSettings, Version};
use crate::torch::Device;

pub const MAX_SEQUENCES: usize = 6;
pub const IDLE_TIMEOUT: Duration = Duration::from_millis(40);
/// Elements in a row of `state`. The first model takes only `WIDTHS[1]`.
pub const WIDTHS: [usize; 3] = [256, 4096, 12288];

/// It raises only after `ADD`, which may have written into its input. A batch above `max_batch` raises too.
const SOURCE: &str = "
class Step(Module):
  __parameters__ = []
  __buffers__ = []
  training : bool
  def forward(self: __torch__.Step, state: Tensor, script: Tensor, position: Tensor) -> Tuple[Tensor, Tensor]:
    addend, raise_at, done_at, scratch_bytes = torch.unbind(script, 1)
    step = position + 1
    result = torch.ADD(state, torch.unsqueeze(addend * step, 1))
    scratch = torch.zeros([int(torch.sum(scratch_bytes)) + 1], dtype=0)
    if bool(torch.any(step == raise_at)) or len(state) > 4:
      ops.prim.RaiseException('as scripted')
    return (result, step + scratch[0] == done_at)
";

/// A pickled `Step` with `training = False`.
const MODULE: &[u8] = b"\x80\x02c__torch__\nStep\n)\x81}X\x08\0\0\0training\x89sb.";
/// A pickled empty tuple.
const CONSTANTS: &[u8] = b"\x80\x02).";

/// The first has rows of one width, and writes into its state. The second has rows of any width, and has its
/// batches waited for and padded.
pub fn load_models(device: Device) -> [Version; 2] {
    [
        load(device, "fixed", "add_", WIDTHS[1] as i64, ""),
        load(device, "free", "add", -1, "batch_sizes = [1, 3, 4]\nmax_wait = '1ms'"),
    ]
}

fn load(device: Device, name: &str, add: &str, width: i64, settings: &str) -> Version {
    let folder = tempfile::tempdir().unwrap();
    let mut archive = ZipWriter::new(File::create(folder.path().join("step.pt")).unwrap());
    for (file, bytes) in [
        ("version", &b"3\n"[..]),
        ("code/__torch__.py", SOURCE.trim_start().replace("ADD", add).as_bytes()),
        ("data.pkl", MODULE),
        ("constants.pkl", CONSTANTS),
    ] {
        archive.start_file(format!("step/{file}"), SimpleFileOptions::default()).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap();

    let max_width = if width < 0 { WIDTHS[2] } else { WIDTHS[1] };
    let manifest = format!(
        "program = 'step.pt'
        max_batch = 4
        max_sequences = {MAX_SEQUENCES}
        idle_timeout = '{IDLE_TIMEOUT:?}'
        stall_timeout = '10ms'
        {settings}
        input = [
            {{ name = 'state', dtype = 'int64', shape = [{width}], max_shape = [{max_width}], feed = 'next' }},
            {{ name = 'script', dtype = 'int64', shape = [4] }},
            {{ name = 'position', dtype = 'int64', shape = [], fill = 'step' }},
        ]
        output = [
            {{ name = 'next', dtype = 'int64', shape = [{width}] }},
            {{ name = 'done', dtype = 'bool', shape = [], done = true, send = false }},
        ]"
    );
    let path = folder.path().join(MANIFEST_FILE);
    fs::write(&path, manifest).unwrap();
    let run_settings = RunSettings { device, max_message_bytes: 4 << 20, cuda_graphs: false };
    Version::load(name, 1, &path, folder.path(), run_settings).unwrap()
}

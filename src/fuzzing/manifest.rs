//! `model.toml`, beside the few files of `fuzz/seeds/manifest`.

use std::path::Path;

use fastrand::Rng;

use super::{Target, assert_whole, pick};
use crate::api::{DType, Error, Result, invalid};
use crate::program::manifest::{ManifestSource, parse};
use crate::program::{Init, Manifest};

pub const MANIFEST: Target = Target { check, sample };

pub const ROLLOUT: &[u8] = include_bytes!("../../fuzz/seeds/manifest/rollout.toml");
const RECURRENT: &[u8] = include_bytes!("../../fuzz/seeds/manifest/recurrent.toml");

const MEMORY_BYTES: usize = 64 << 10;
const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fuzz/seeds/manifest/model.toml");

pub fn read(text: &[u8]) -> Result<Manifest> {
    let path = Path::new(PATH);
    let folder = path.parent().expect("it is a file's path");
    parse(text, ManifestSource { path, folder, device_kind: "cpu", limit_bytes: MEMORY_BYTES })
}

fn check(text: &[u8]) -> Result<()> {
    if text.iter().any(|byte| b"/\\".contains(byte)) {
        return Err(invalid!("it could name a file outside the folder"));
    }
    let lines = 1..=text.split(|&byte| byte == b'\n').count();
    let names_its_line = |error: &Error| {
        let message = error.to_string();
        let line = || message.strip_prefix(PATH)?.strip_prefix(':')?.split_once(": ")?.0.parse().ok();
        assert!(line().is_some_and(|line| lines.contains(&line)), "{message}");
    };
    let manifest = read(text).inspect_err(names_its_line)?;

    let outputs = &manifest.step.outputs;
    assert!(manifest.max_batch > 0 && manifest.max_steps > 0 && !outputs.is_empty());
    assert!(manifest.batch_sizes.last().is_none_or(|&largest| largest >= manifest.max_batch));
    assert!(manifest.done.is_none_or(|done| outputs[done].signature.dtype == DType::Bool));
    for input in manifest.inputs() {
        let signature = &input.signature;
        assert!(lines.contains(&signature.line) && signature.batch_axis <= signature.dims.len());
        assert!(signature.bytes_of(&signature.shape_near(1)) <= MEMORY_BYTES);
        assert_eq!(manifest.inputs().filter(|other| other.signature.name == signature.name).count(), 1);
        if let Some(feed) = input.feed {
            assert_eq!(outputs[feed.output].signature.dtype, signature.dtype);
            assert!(feed.window.is_none_or(|axis| axis < signature.dims.len()));
        }
        let first = match &input.init {
            Some(Init::Value(row)) => Some(row),
            Some(Init::Start(output)) => {
                let start = manifest.start.as_ref().expect("`init` names its output");
                assert_eq!(start.outputs[*output].signature.dtype, signature.dtype);
                None
            }
            None => None,
        };
        for row in first.into_iter().chain(&input.example) {
            assert_whole(row);
            assert!(row.dtype() == signature.dtype && signature.accepts(row.shape()));
            assert_eq!(input.first_out_of_range(row.data()), None);
        }
    }
    Ok(())
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    pick(rng, &[ROLLOUT, RECURRENT]).into()
}

#[test]
fn a_row_is_measured_with_its_padding_before_it_is_made() {
    for keys in [
        r#"shape = [100000, 100000], init = "zeros""#,
        r#"shape = [10000000000], pad = 0, example = "row.npy""#,
        r#"shape = [-1], pad = 0, pad_to = [4000000000]"#,
        r#"shape = [-1], pad = 0, pad_to = [2, 4000000000], init = "row.npy""#,
    ] {
        let text = format!(
            r#"program = "empty.pt"
            input = [{{ name = "x", dtype = "float32", {keys} }}]
            output = [{{ name = "y", dtype = "float32", shape = [] }}]"#
        );
        let error = read(text.as_bytes()).err().expect(keys).to_string();
        assert!(error.contains(":2: one row of `x` takes") && error.contains("--memory"), "{error}");
    }
}

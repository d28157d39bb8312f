//! Models in llama.cpp's GGUF files.
//!
//! What its converter did is undone, so that the `families` and the back ends see the model that transformers would:
//! `architectures` and `rope` turn the `metadata` into a configuration, and `tensors` reads weights by their old `names`.

mod architectures;
mod metadata;
mod names;
mod rope;
mod tensors;

use std::fs::File;
use std::path::Path;

use super::ModelError;
use super::families::{self, ModelSpec};
use crate::api::quoted;
use crate::gguf::Header;
use architectures::GgufArchitecture;
use metadata::Metadata;
use tensors::GgufTensors;

/// Checks the file without reading its weights. The header is returned for its tokenizer.
pub fn open(path: &Path) -> Result<(ModelSpec, GgufTensors, Header), ModelError> {
    let refuse = |cause: String| ModelError::file(path, cause);
    let (file, header) = read_header(path).map_err(refuse)?;
    check_kind(&header).map_err(refuse)?;
    let kind = GgufArchitecture::of(&header).map_err(refuse)?;
    let mut tensors = GgufTensors::new(path, file, &header)?;

    let mut metadata = Metadata::new(&header, kind.name);
    kind.translate(&mut metadata).map_err(refuse)?;
    let unread_keys = metadata.unread_keys();
    let (mut architecture, mut layout) = families::describe_config(&metadata.into_config(path))?;
    if kind.interleaves_heads {
        tensors.interleaved_head_dim = Some(architecture.head_dim);
    }
    // The converter has added it to the weights.
    architecture.norm_offset = 0.0;
    let factors = rope::apply_factors(&mut architecture, &tensors)?;
    names::adapt(&mut layout);
    tensors.check(layout.tensors().chain(&factors))?;
    if !unread_keys.is_empty() {
        tracing::warn!("{}: ignoring the unknown settings {}", path.display(), unread_keys.join(", "));
    }
    Ok(((architecture, layout), tensors, header))
}

fn read_header(path: &Path) -> Result<(File, Header), String> {
    // Opening a pipe would wait for ever.
    if !path.metadata().map_err(|error| error.to_string())?.is_file() {
        return Err("expected a regular file".into());
    }
    let file = File::open(path).map_err(|error| error.to_string())?;
    let file_bytes = file.metadata().map_err(|error| error.to_string())?.len();
    let header = Header::read(&file, file_bytes)?;
    // The format has no checksum, so bytes that were inserted show only as a file that is too long.
    let alignment = header.alignment()?;
    let end = header.tensors.values().map(|tensor| tensor.offset + tensor.bytes).max();
    match end.map(|end| end.next_multiple_of(alignment)) {
        Some(end) if end < file_bytes => {
            Err(format!("damaged: expected {end} bytes, got {file_bytes}; fetch it again"))
        }
        _ => Ok((file, header)),
    }
}

/// The format holds other things than whole models too.
fn check_kind(header: &Header) -> Result<(), String> {
    if let Some(parts @ 2..) = header.get::<usize>("split.count")? {
        return Err(format!(
            "`split.count`: a model that is split into {parts} files is not supported; join them with \
             `llama-gguf-split --merge`"
        ));
    }
    // The weights of such a file are rotated, under the usual names and shapes.
    if header.metadata.contains_key("prism.hadamard.version") {
        return Err("`prism.hadamard.version`: weights with a Hadamard transform are not supported".into());
    }
    let is_clip = header.get("general.architecture")? == Some("clip");
    let found = match header.get::<&str>("general.type")? {
        Some("adapter") => "a LoRA adapter; merge it into its model with `llama-export-lora`".into(),
        kind if is_clip || kind == Some("mmproj") => "a projector for images or sound (mmproj)".into(),
        None | Some("model") => return Ok(()),
        Some(other) => format!("a file whose `general.type` is {}", quoted(other)),
    };
    Err(format!("expected a language model, got {found}"))
}

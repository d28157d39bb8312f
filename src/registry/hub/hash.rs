//! The hub names a blob by its hash: the SHA-256 of a large file, or Git's id of a small one.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY as SHA1, SHA256};

use super::name::is_hex;

use crate::telemetry::note_progress;

const BUFFER_BYTES: usize = 256 << 10;

/// A mirror's ETag need not be one.
pub fn is_hash(etag: &str) -> bool {
    is_hex(etag, 64) || is_hex(etag, 40)
}

/// Says how the file differs from the one that `etag` names, if it does. Reads it once.
pub fn mismatch(path: &Path, etag: &str) -> io::Result<Option<String>> {
    if !is_hash(etag) {
        return Ok(None);
    }
    let mut file = File::open(path)?;
    let (kind, mut contexts) = match etag.len() {
        64 => ("SHA-256", vec![Context::new(&SHA256)]),
        // A mirror's ETag may be the plain SHA-1, which looks the same and proves as much.
        _ => ("Git id", vec![git_blob(file.metadata()?.len()), Context::new(&SHA1)]),
    };
    let mut buffer = vec![0; BUFFER_BYTES];
    while let bytes @ 1.. = file.read(&mut buffer)? {
        note_progress();
        contexts.iter_mut().for_each(|context| context.update(&buffer[..bytes]));
    }
    let got: Vec<_> = contexts.into_iter().map(hex).collect();
    let matches = got.iter().any(|got| got.eq_ignore_ascii_case(etag));
    Ok((!matches).then(|| format!("expected {kind} {etag}, got {}", got[0])))
}

pub fn git_blob(size_bytes: u64) -> Context {
    let mut context = Context::new(&SHA1);
    context.update(format!("blob {size_bytes}\0").as_bytes());
    context
}

pub fn hex(context: Context) -> String {
    context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

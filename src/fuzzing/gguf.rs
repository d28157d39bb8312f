//! A GGUF file's header, and the tokenizer that it holds.

use std::path::Path;

use fastrand::Rng;

use super::{Target, assert_one_line, edgy, pick};
use crate::api::{Error, Result};
use crate::gguf::testing::{entry, file, tensor};
use crate::gguf::{Header, Strings, Value};
use crate::text::Tokenizer;

pub const GGUF: Target = Target { check, sample };

fn check(file: &[u8]) -> Result<()> {
    let header =
        Header::read(file, file.len() as u64).map_err(Error::Invalid).inspect_err(assert_one_line)?;
    let mut is_taken = vec![false; file.len()];
    for tensor in header.tensors.values() {
        for byte in &mut is_taken[tensor.offset as usize..][..tensor.bytes as usize] {
            assert!(!std::mem::replace(byte, true), "{tensor:?}");
        }
    }
    let tokenizer = Tokenizer::from_gguf(&header, Path::new("model.gguf")).inspect_err(assert_one_line)?;
    let names: &Strings = header.require("tokenizer.ggml.tokens").expect("the tokenizer has tokens");
    let text = names.iter().collect::<String>() + " é\n";
    // The library keeps each tokenizer's cache for as long as the thread that encoded lives.
    let tokens = std::thread::scope(|scope| scope.spawn(|| tokenizer.encode(&text, true)).join());
    for &token in tokens.expect("encoding panicked")?.iter().chain(tokenizer.eos_ids()) {
        assert_eq!(tokenizer.token_name(token, false).as_deref(), Some(names.get(token as usize).unwrap()));
        assert!(tokenizer.decode(&[token], false).len() <= tokenizer.longest_token_bytes());
    }
    Ok(())
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let mut names = [
        "<s>",
        "</s>",
        "<|im_end|>",
        "a",
        "b",
        "ab",
        "aab",
        "aa",
        "▁",
        "▁a",
        "Ġ",
        "Ġa",
        "é",
        "<0x0A>",
        "  ",
        "",
    ];
    rng.shuffle(&mut names);
    let names = &names[..rng.usize(6..=names.len())];
    let merges = (0..rng.u8(..8)).map(|_| format!("{} {}", pick(rng, names), pick(rng, names))).collect();
    // The others take long to set up.
    let pre = if rng.u8(..50) > 0 { ["gpt-2", "smollm"] } else { ["qwen2", "tekken"] };
    let mut entries = vec![
        entry("tokenizer.ggml.model", &Value::String(pick(rng, &["gpt2", "llama"]).into())),
        entry("tokenizer.ggml.pre", &Value::String(pick(rng, &pre).into())),
        entry("tokenizer.ggml.tokens", &Value::Strings(names.iter().collect())),
        entry("tokenizer.ggml.merges", &Value::Strings(merges)),
    ];
    let types = names.iter().map(|_| if rng.bool() { 1 } else { rng.i64(0..8) }).collect();
    let scores = names.iter().map(|_| pick(rng, &[0.0, -1.0, -2.0, -1e9, f64::NAN])).collect();
    let optional = [
        ("tokenizer.ggml.token_type", Value::Integers(types)),
        ("tokenizer.ggml.scores", Value::Floats(scores)),
        ("tokenizer.ggml.bos_token_id", Value::Integer(edgy(rng).into())),
        ("tokenizer.ggml.eos_token_id", Value::Integer(edgy(rng).into())),
        ("tokenizer.ggml.unknown_token_id", Value::Integer(edgy(rng).into())),
        ("tokenizer.ggml.add_bos_token", Value::Bool(rng.bool())),
        ("tokenizer.ggml.add_space_prefix", Value::Bool(rng.bool())),
        ("tokenizer.chat_template", Value::String("{{ bos_token + messages[0].content }}".into())),
        ("general.architecture", Value::String(pick(rng, &["llama", "phi3"]).into())),
        ("general.sampling.temp", Value::Float(rng.f64())),
        ("flags", Value::Bools(vec![true, false])),
    ];
    entries.extend(optional.iter().filter(|_| rng.u8(..4) > 0).map(|(key, value)| entry(key, value)));
    rng.shuffle(&mut entries);
    let tensors: Vec<_> = (0..rng.u64(..3))
        .map(|index| tensor(&format!("blk.{index}"), &[edgy(rng), 32], pick(rng, &[1, 2, 8]), index * 256))
        .collect();
    file(&entries, &tensors, 256 * tensors.len())
}

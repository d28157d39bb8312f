//! Tiny models with random weights, for tests here and in the modules above.

use half::{bf16, f16};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use super::families;
use crate::kernels::WeightType;

pub const VOCAB_SIZE: usize = 131;
pub const CONTEXT_TOKENS: usize = 128;

/// A configuration whose sizes fill no vector, with the keys of `options` added or replaced.
pub fn config(model_type: &str, options: Value) -> Value {
    let mut config = match model_type {
        "gpt2" => json!({"n_embd": 36, "n_head": 3, "n_layer": 2, "n_positions": CONTEXT_TOKENS}),
        _ => json!({
            "hidden_size": 40, "intermediate_size": 75, "num_hidden_layers": 3, "num_attention_heads": 4,
            "num_key_value_heads": 2, "max_position_embeddings": CONTEXT_TOKENS,
        }),
    };
    config["model_type"] = model_type.into();
    config["vocab_size"] = VOCAB_SIZE.into();
    for (key, value) in options.as_object().unwrap() {
        config[key] = value.clone();
    }
    config
}

/// Writes a model folder. Its weights are the same every time, however many files hold them.
pub fn folder(config: &Value, dtype: WeightType, shards: usize) -> TempDir {
    let folder = TempDir::new().unwrap();
    let write = |name: &str, bytes: &[u8]| std::fs::write(folder.path().join(name), bytes).unwrap();
    write("config.json", config.to_string().as_bytes());
    let (architecture, layout) = families::describe(folder.path()).unwrap();

    let file_name =
        |shard| if shards == 1 { "model.safetensors".into() } else { format!("{shard}.safetensors") };
    let mut rng = fastrand::Rng::with_seed(7);
    let mut files = vec![(Map::new(), Vec::new()); shards];
    let mut weight_map = Map::new();
    for (index, spec) in layout.tensors().enumerate() {
        // Two linear layers may share a stored matrix.
        if weight_map.contains_key(&spec.name) {
            continue;
        }
        let (header, data) = &mut files[index % shards];
        let start = data.len();
        let mean = if spec.shape.len() == 1 && spec.name.ends_with("weight") {
            1.0 - architecture.norm_offset
        } else {
            0.0
        };
        for value in (0..spec.elements()).map(|_| mean + (rng.f32() - 0.5) / 2.0) {
            match dtype {
                WeightType::F32 => data.extend(value.to_le_bytes()),
                WeightType::F16 => data.extend(f16::from_f32(value).to_le_bytes()),
                _ => data.extend(bf16::from_f32(value).to_le_bytes()),
            }
        }
        let dtype = format!("{dtype:?}").to_uppercase();
        let entry = json!({"dtype": dtype, "shape": spec.shape, "data_offsets": [start, data.len()]});
        header.insert(spec.name.clone(), entry);
        weight_map.insert(spec.name.clone(), file_name(index % shards).into());
    }
    for (shard, (header, data)) in files.into_iter().enumerate() {
        let header = Value::from(header).to_string();
        write(&file_name(shard), &[&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat());
    }
    if shards > 1 {
        write("model.safetensors.index.json", json!({"weight_map": weight_map}).to_string().as_bytes());
    }
    folder
}

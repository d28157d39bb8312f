use std::fs;

use serde_json::{Value, json};
use tch::Device;

use super::portable::Portable;
use super::testing::{CONTEXT_TOKENS, VOCAB_SIZE, config, folder};
use super::tuned::Tuned;
use super::*;
use crate::kernels::WeightType;

const CAPACITY: Capacity = Capacity { pages: 24, step: StepLimits { tokens: 256, logit_rows: 4 } };
const LENGTHS: [usize; 4] = [1, 16, 37, 90];

fn llama3_rope() -> Value {
    json!({
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    })
}

fn every_family() -> impl Iterator<Item = (Value, Checkpoint)> {
    let sliding = json!({"use_sliding_window": true, "sliding_window": 9, "max_window_layers": 1});
    let gemma2 = json!({
        "head_dim": 12, "sliding_window": 19, "query_pre_attn_scalar": 9, "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 2.5,
    });
    let gemma3 = json!({"head_dim": 12, "sliding_window": 9, "sliding_window_pattern": 2});
    let granite = json!({"attention_multiplier": 0.2, "residual_multiplier": 0.3, "logits_scaling": 2});
    let cases = [
        (config("gpt2", json!({})), WeightType::F32),
        (config("gpt2", json!({"tie_word_embeddings": false})), WeightType::F16),
        (
            config("llama", json!({"tie_word_embeddings": true, "rope_scaling": llama3_rope()})),
            WeightType::Bf16,
        ),
        (config("llama", json!({"attention_bias": true, "mlp_bias": true})), WeightType::F32),
        (config("mistral", json!({"sliding_window": 19})), WeightType::F16),
        (config("qwen2", sliding), WeightType::Bf16),
        (config("qwen3", json!({"head_dim": 24})), WeightType::Bf16),
        (config("gemma2", gemma2), WeightType::Bf16),
        (config("gemma3_text", gemma3), WeightType::F32),
        (config("granite", granite), WeightType::F16),
        (config("phi3", json!({"partial_rotary_factor": 0.6, "sliding_window": 19})), WeightType::Bf16),
        (config("smollm3", json!({"no_rope_layer_interval": 2})), WeightType::Bf16),
    ];
    cases.into_iter().map(|(config, dtype)| {
        let model = Checkpoint::open(folder(&config, dtype, 2).path()).unwrap();
        (config, model)
    })
}

/// The logits after each of four fixed sequences. Without a seed each runs alone and whole; with one they run
/// in random batches and chunks, on random pages.
fn final_logits(backend: &mut dyn Backend, seed: Option<u64>) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(1);
    let sequences = LENGTHS.map(|len| (0..len).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect::<Vec<_>>());
    let mut pool: Vec<u32> = (0..CAPACITY.pages as u32).collect();
    if let Some(seed) = seed {
        rng.seed(seed);
        rng.shuffle(&mut pool);
    }
    let pages: Vec<_> = pool.chunks(CAPACITY.pages / LENGTHS.len()).collect();
    let (mut done, mut logits) = ([0; LENGTHS.len()], vec![Vec::new(); LENGTHS.len()]);
    while done != LENGTHS {
        let mut batch: Vec<_> = (0..LENGTHS.len()).filter(|&i| done[i] < LENGTHS[i]).collect();
        rng.shuffle(&mut batch);
        batch.truncate(if seed.is_some() { rng.usize(1..=4) } else { 1 });
        let mut segments = Vec::new();
        for &i in &batch {
            let most = if seed.is_some() { [1, 1, 5, 23][rng.usize(..4)] } else { LENGTHS[i] };
            let (start, end) = (done[i], LENGTHS[i].min(done[i] + most));
            let logit_rows = usize::from(end == LENGTHS[i] || rng.bool());
            segments.push(Segment { tokens: &sequences[i][start..end], start, pages: pages[i], logit_rows });
            done[i] = end;
        }
        let wanted = batch.iter().zip(&segments).filter(|(_, segment)| segment.logit_rows > 0);
        for ((&i, _), row) in wanted.zip(backend.forward(&segments).unwrap().chunks(VOCAB_SIZE)) {
            logits[i] = row.to_vec();
        }
    }
    logits.concat()
}

fn within(got: &[f32], expected: &[f32], tolerance: f32) -> bool {
    got.len() == expected.len() && got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance)
}

fn refusal(folder: &Path) -> String {
    Checkpoint::open(folder).err().expect("the folder should be refused").to_string()
}

#[test]
fn tuned_logits_keep_their_bits_in_any_batch_chunks_pages_and_threads_among_nan() {
    let bits = |logits: Vec<f32>| logits.into_iter().map(f32::to_bits).collect::<Vec<_>>();
    for (config, model) in every_family() {
        let alone = bits(final_logits(&mut Tuned::load(&model, 1, CAPACITY).unwrap(), None));
        for seed in 0..4 {
            let mut tuned = Tuned::load(&model, 1 + seed as usize, CAPACITY).unwrap();
            tuned.fill_cache_with_nan();
            assert!(bits(final_logits(&mut tuned, Some(seed))) == alone, "seed {seed}: {config}");
        }
    }
}

#[test]
fn portable_agrees_with_tuned_and_with_itself_in_batches_among_nan() {
    for (config, model) in every_family() {
        let mut portable = Portable::load(&model, Device::Cpu, CAPACITY).unwrap();
        let alone = final_logits(&mut portable, None);
        let tuned = final_logits(&mut Tuned::load(&model, 2, CAPACITY).unwrap(), None);
        assert!(within(&tuned, &alone, 5e-3), "{config}");
        portable.fill_cache_with_nan();
        assert!(within(&final_logits(&mut portable, Some(1)), &alone, 1e-4), "{config}");
    }
}

#[test]
fn a_cache_that_grows_and_shrinks_keeps_the_pages_that_remain() {
    let (_, model) = every_family().next().unwrap();
    let tokens = [7; PAGE_TOKENS + 2];
    for kind in [BackendKind::Tuned { threads: 1 }, BackendKind::Portable(Device::Cpu)] {
        let mut backend = model.load(kind, Capacity { pages: 2, ..CAPACITY }).unwrap();
        let whole = Segment { tokens: &tokens, start: 0, pages: &[1, 0], logit_rows: 1 };
        let expected = backend.forward(&[whole]).unwrap().to_vec();
        for pages in [3000, 3] {
            backend.resize_cache(pages as usize).unwrap();
            let rest = Segment { tokens: &tokens[PAGE_TOKENS..], start: PAGE_TOKENS, ..whole };
            assert!(within(
                backend.forward(&[Segment { pages: &[1, pages - 1], ..rest }]).unwrap(),
                &expected,
                1e-4
            ));
            assert!(backend.forward(&[Segment { pages: &[1, pages], ..rest }]).is_err());
        }
    }
}

#[test]
fn both_spellings_of_rope_mean_the_same() {
    let frequencies = |options| {
        let model = Checkpoint::open(folder(&config("llama", options), WeightType::F16, 1).path()).unwrap();
        model.architecture.ropes[0].frequencies.clone()
    };
    let mut parameters = llama3_rope();
    parameters["rope_theta"] = 500.into();
    let old = frequencies(json!({"rope_theta": 500, "rope_scaling": llama3_rope()}));
    assert_eq!(old, frequencies(json!({"rope_parameters": parameters})));
    assert_ne!(old, frequencies(json!({"rope_theta": 500})));
}

#[test]
fn yarn_lengthens_the_context_by_its_factor() {
    let options = json!({"rope_scaling": {"type": "yarn", "factor": 4.0}});
    let model = Checkpoint::open(folder(&config("qwen2", options), WeightType::F16, 1).path()).unwrap();
    assert_eq!(model.context_tokens(), 4 * CONTEXT_TOKENS);
}

#[test]
fn longrope_ends_the_context_at_its_original_length() {
    let rope = json!({"type": "su", "short_factor": [1, 1, 1, 2, 2]});
    let options = json!({"rope_scaling": rope, "original_max_position_embeddings": 32});
    let model = Checkpoint::open(folder(&config("phi3", options), WeightType::F16, 1).path()).unwrap();
    assert_eq!(model.context_tokens(), 32);
}

#[test]
fn unsupported_options_are_refused_by_name() {
    for (model_type, options, expected) in [
        ("mamba", json!({}), "`model_type`: mamba is not supported"),
        ("llama", json!({"architectures": ["LlamaForTokenClassification"]}), "LlamaForTokenClassification"),
        ("llama", json!({"quantization_config": {"bits": 4}}), "`quantization_config`"),
        ("llama", json!({"rope_scaling": {"type": "dynamic"}}), "`rope_scaling.type`: dynamic"),
        ("qwen3", json!({"rope_parameters": {"rope_type": "yarn"}}), "`rope_parameters.factor`: missing"),
        (
            "qwen3",
            json!({"rope_scaling": {"type": "yarn", "factor": 1e30}}),
            "`rope_scaling.factor`: expected",
        ),
        ("llama", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`: 0.5"),
        ("llama", json!({"hidden_act": "relu"}), "`hidden_act`: relu"),
        ("llama", json!({"num_key_value_heads": 3}), "`num_key_value_heads`"),
        ("llama", json!({"num_attention_heads": 0}), "`num_attention_heads`: expected 1 to"),
        ("llama", json!({"hidden_size": null}), "`hidden_size`: missing"),
        ("gemma2", json!({"hidden_activation": "relu"}), "`hidden_activation`: relu"),
        ("gemma2", json!({"attn_logit_softcapping": 0}), "`attn_logit_softcapping`: expected a positive"),
        ("gemma2", json!({"layer_types": ["full_attention"]}), "`layer_types`: expected 3 entries, got 1"),
        ("gemma3_text", json!({"use_bidirectional_attention": true}), "`use_bidirectional_attention`"),
        ("gemma3_text", json!({"attn_logit_softcapping": 50}), "`attn_logit_softcapping`: 50"),
        ("gemma3_text", json!({"sliding_window_pattern": 0}), "`sliding_window_pattern`: expected 1 to"),
        ("gemma3_text", json!({"rope_parameters": {"rope_theta": 5}}), "`rope_parameters`: rope_theta"),
        (
            "gemma3_text",
            json!({"rope_parameters": {"sliding_attention": {"rope_type": "dynamic"}}}),
            "`rope_parameters.sliding_attention.rope_type`: dynamic",
        ),
        ("granite", json!({"logits_scaling": 0}), "`logits_scaling`: expected a positive"),
        ("phi3", json!({"lm_head_bias": true}), "`lm_head_bias`: true"),
        ("phi3", json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor`: expected"),
        ("phi3", json!({"partial_rotary_factor": 2}), "`partial_rotary_factor`: expected"),
        (
            "phi3",
            json!({"rope_scaling": {"type": "longrope", "short_factor": [1]}}),
            "`rope_scaling.short_factor`: expected 5 factors, got 1",
        ),
        (
            "phi3",
            json!({"rope_scaling": {"type": "longrope", "short_factor": [1, 1, 0, 1, 1]}}),
            "`rope_scaling.short_factor`: expected positive factors, got 0",
        ),
        ("smollm3", json!({"no_rope_layers": [1]}), "`no_rope_layers`: expected 3 entries, got 1"),
        ("gpt2", json!({"scale_attn_by_inverse_layer_idx": true}), "`scale_attn_by_inverse_layer_idx`"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("config.json"), config(model_type, options).to_string()).unwrap();
        let message = refusal(folder.path());
        assert!(message.contains("config.json") && message.contains(expected), "{message}");
    }
}

#[test]
fn damaged_checkpoints_are_refused_with_file_and_cause() {
    let llama = |options| config("llama", options).to_string().into_bytes();
    let intact = || folder(&config("llama", json!({})), WeightType::Bf16, 1);
    let weights = fs::read(intact().path().join("model.safetensors")).unwrap();
    for (file, bytes, expected) in [
        ("model.safetensors", weights[..weights.len() - 1].to_vec(), "truncated"),
        ("model.safetensors", weights[..100].to_vec(), "truncated"),
        ("model.safetensors", Vec::new(), "truncated"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n".to_vec(), "Git LFS pointer"),
        ("model.safetensors", b"<!DOCTYPE html>".to_vec(), "not a safetensors file"),
        ("config.json", llama(json!({"mlp_bias": true})), "`model.layers.0.mlp.gate_proj.bias` is missing"),
        ("config.json", llama(json!({"intermediate_size": 80})), "[80, 40], got [75, 40]"),
    ] {
        let folder = intact();
        fs::write(folder.path().join(file), bytes).unwrap();
        let message = refusal(folder.path());
        assert!(message.contains("model.safetensors") && message.contains(expected), "{message}");
    }
}

#[test]
fn invalid_steps_are_errors_and_empty_ones_are_not() {
    let (_, model) = every_family().next().unwrap();
    let valid = Segment { tokens: &[1], start: 0, pages: &[0], logit_rows: 0 };
    for kind in [BackendKind::Tuned { threads: 1 }, BackendKind::Portable(Device::Cpu)] {
        let mut backend = model.load(kind, CAPACITY).unwrap();
        for segments in [
            &[Segment { tokens: &[], ..valid }][..],
            &[Segment { tokens: &[VOCAB_SIZE as u32], ..valid }],
            &[Segment { start: PAGE_TOKENS, ..valid }],
            &[Segment { start: CONTEXT_TOKENS, pages: &[0; 9], ..valid }],
            &[Segment { pages: &[CAPACITY.pages as u32], ..valid }],
            &[Segment { logit_rows: 1, ..valid }; 5],
        ] {
            assert!(matches!(backend.forward(segments), Err(ModelError::Step(_))), "{segments:?}");
        }
        assert!(backend.forward(&[]).unwrap().is_empty());
        assert!(backend.forward(&[valid]).unwrap().is_empty());
    }
}

use serde_json::json;

use super::batch::AttentionGroup;
use super::*;
use crate::kernels::WeightType;
use crate::llm::model::testing::{VOCAB_SIZE, config, folder};

fn model(model_type: &str, options: serde_json::Value) -> Checkpoint {
    Checkpoint::open(folder(&config(model_type, options), WeightType::F32, 1).path()).unwrap()
}

#[test]
fn decoding_rows_attend_in_as_few_calls_as_their_own_lengths_allow() {
    let model = model("llama", json!({"max_position_embeddings": 40_000}));
    let pages = vec![0; 40_000 / PAGE_TOKENS];
    let calls = |starts: &[usize]| {
        let segments: Vec<_> = starts
            .iter()
            .map(|&start| Segment { tokens: &[1], start, pages: &pages, logit_rows: 1 })
            .collect();
        Batch::new(&segments, &model.architecture, Device::Cpu).unwrap().groups.len()
    };
    assert_eq!(calls(&[&[100; 63][..], &[39_999]].concat()), 1);
    assert_eq!(calls(&[1000; 64]), 1);
    // These would copy more than the bound on one call.
    assert_eq!(calls(&[&[100; 62][..], &[39_999; 2]].concat()), 2);
    assert_eq!(calls(&[2000; 64]), 2);
}

#[test]
fn long_row_among_short_ones_gets_the_logits_that_each_gets_alone_beside_a_row_of_nan() {
    let options = json!({
        "max_position_embeddings": 1024, "use_sliding_window": true, "sliding_window": 70, "max_window_layers": 1,
    });
    check_ragged_decoding(&model("qwen2", options));
    let options = json!({
        "max_position_embeddings": 1024, "sliding_window": 70, "head_dim": 12, "query_pre_attn_scalar": 5,
        "attn_logit_softcapping": 1.5,
    });
    check_ragged_decoding(&model("gemma2", options));
}

fn check_ragged_decoding(model: &Checkpoint) {
    const PAGES_EACH: usize = 48;
    let starts = [63, 0, 700, 64, 5, 1, 17, 30, 2, 9];
    let step = StepLimits { tokens: 1024, logit_rows: 16 };
    let mut portable = Portable::load(model, Device::Cpu, Capacity { pages: 11 * PAGES_EACH, step }).unwrap();
    portable.fill_cache_with_nan();

    let mut rng = fastrand::Rng::with_seed(1);
    let tokens: Vec<_> = (0..1024).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect();
    let pool: Vec<u32> = (0..).take(11 * PAGES_EACH).collect();
    let mut pages = pool.chunks(PAGES_EACH);
    // Its past was never written.
    let mut decoding = vec![Segment { tokens: &[1], start: 20, pages: pages.next().unwrap(), logit_rows: 0 }];
    let mut alone = Vec::new();
    for (row, (start, pages)) in starts.into_iter().zip(pages).enumerate() {
        let whole = Segment { tokens: &tokens[row..][..=start], start: 0, pages, logit_rows: 1 };
        alone.extend_from_slice(portable.forward(&[whole]).unwrap());
        decoding.push(Segment { tokens: &whole.tokens[start..], start, ..whole });
    }

    let batch = Batch::new(&decoding, &model.architecture, Device::Cpu).unwrap();
    assert!(matches!(batch.groups[..], [AttentionGroup::Ragged(_)]));
    let together = portable.forward(&decoding).unwrap();
    assert_eq!(together.len(), alone.len());
    assert!(together.iter().zip(alone).all(|(together, alone)| (together - alone).abs() <= 1e-4));
}

use serde_json::json;

use super::plan::GroupShape;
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
        Plan::new(&segments, &model.architecture).shape.groups.len()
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

    assert!(matches!(
        Plan::new(&decoding, &model.architecture).shape.groups[..],
        [GroupShape::Ragged { .. }]
    ));
    let together = portable.forward(&decoding).unwrap();
    assert_eq!(together.len(), alone.len());
    assert!(together.iter().zip(alone).all(|(together, alone)| (together - alone).abs() <= 1e-4));
}

#[test]
fn a_bucket_is_one_call_within_its_bound() {
    let pages = vec![0; 40_000 / PAGE_TOKENS];
    let groups = |starts: &[usize], most_tokens| {
        let segment = |&start| Segment { tokens: &[1], start, pages: &pages, logit_rows: 1 };
        Plan::bucketed(&Vec::from_iter(starts.iter().map(segment)), 1, most_tokens)
            .map(|plan| plan.shape.groups)
    };
    let fused = |sequences, keys| Some(vec![GroupShape::Padded { sequences, tokens_each: 1, keys }]);
    assert_eq!(groups(&[0, 255, 3], 1 << 20), fused(4, 256));
    assert_eq!(groups(&[0, 256, 3], 1 << 20), fused(4, 384));
    assert_eq!(groups(&[2000; 60], 1 << 20), fused(64, 2048));
    let uneven = [&[100; 62][..], &[39_999; 2]].concat();
    assert_eq!(groups(&uneven, 1 << 20), Some(vec![GroupShape::Ragged { rows: 64, blocks: 1536 }]));
    assert_eq!(groups(&uneven, 1 << 16), None);
}

#[test]
fn padding_up_to_a_bucket_changes_no_logit_and_writes_only_to_the_spare_page() {
    const PAGES_EACH: usize = 48;
    const SPARE_PAGE: usize = 12 * PAGES_EACH;
    let options = json!({
        "max_position_embeddings": 1024, "use_sliding_window": true, "sliding_window": 70, "max_window_layers": 1,
    });
    let (model, step) = (model("qwen2", options), StepLimits { tokens: 1024, logit_rows: 16 });
    let mut portable = Portable::load(&model, Device::Cpu, Capacity { pages: SPARE_PAGE + 1, step }).unwrap();
    let mut rng = fastrand::Rng::with_seed(2);
    let tokens: Vec<_> = (0..1024).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect();
    let mut pool: Vec<u32> = (0..SPARE_PAGE as u32).collect();
    rng.shuffle(&mut pool);

    let uneven = [63, 0, 700, 64, 5, 1, 17, 30, 2, 9, 16, 130];
    for (starts, is_ragged) in [(&[40, 0, 255][..], false), (&uneven[..10], true), (&uneven, true)] {
        portable.fill_cache_with_nan();
        let (mut decoding, mut alone) = (Vec::new(), Vec::new());
        for (row, (&start, pages)) in starts.iter().zip(pool.chunks(PAGES_EACH)).enumerate() {
            let whole = Segment { tokens: &tokens[row..][..=start], start: 0, pages, logit_rows: 1 };
            alone.extend_from_slice(portable.forward(&[whole]).unwrap());
            decoding.push(Segment { tokens: &whole.tokens[start..], start, ..whole });
        }
        let live_slots =
            |portable: &Portable| portable.cache[0].narrow(0, 0, (SPARE_PAGE * PAGE_TOKENS) as i64).copy();
        let before = live_slots(&portable);

        let Plan { shape, indices } = Plan::bucketed(&decoding, SPARE_PAGE as u32, usize::MAX).unwrap();
        assert_eq!(matches!(shape.groups[..], [GroupShape::Ragged { .. }]), is_ragged);
        let logits = portable.compute(&shape, &Tensor::from_slice(&indices)).unwrap();
        let logits = logits.narrow(0, 0, starts.len() as i64).view([-1]);
        assert!(logits.allclose(&Tensor::from_slice(&alone), 0.0, 1e-4, false), "{starts:?}");
        assert!(live_slots(&portable).allclose(&before, 0.0, 1e-4, true), "{starts:?}");
    }
}

#[test]
fn a_gpu_computes_in_the_stored_type_unless_it_would_overflow() {
    for (model_type, kind) in [("llama", Kind::Half), ("gemma2", Kind::BFloat16)] {
        let folder = folder(&config(model_type, json!({"head_dim": 8})), WeightType::F16, 1);
        assert_eq!(compute_kind(&Checkpoint::open(folder.path()).unwrap(), Device::Cuda(0)).unwrap(), kind);
    }
}

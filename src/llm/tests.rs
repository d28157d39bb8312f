//! The scheduler and the tuned back end together.

use fastrand::Rng;
use serde_json::json;

use super::executor::segments;
use super::model::testing::{VOCAB_SIZE, config, folder};
use super::model::{BackendKind, Capacity, Checkpoint, PAGE_TOKENS, StepLimits};
use crate::kernels::{WeightType, logits};
use crate::schedule::{TokenLimits, TokenScheduler};

const NEW_TOKENS: usize = 24;

/// The bits of every logit that a request saw.
type Bits = Vec<u32>;

/// How often each thing happened that must change no logit.
#[derive(Debug, Default)]
struct Events {
    batches: u64,
    split_prompts: u64,
    prefix_hit_tokens: u64,
    preemptions: u64,
}

/// Generates greedily from prompts that arrive at random steps.
fn generate(
    model: &Checkpoint,
    prompts: &[Vec<u32>],
    step_tokens: usize,
    pages: usize,
    rng: &mut Rng,
) -> (Vec<Bits>, Events) {
    let step = StepLimits { tokens: step_tokens, logit_rows: step_tokens };
    let limits = TokenLimits {
        step_tokens,
        step_rows: step_tokens,
        page_tokens: PAGE_TOKENS,
        pages,
        idle_pages: pages,
    };
    let mut backend =
        model.load(BackendKind::Tuned { threads: rng.usize(1..=2) }, Capacity { pages, step }).unwrap();
    let mut scheduler = TokenScheduler::new(limits);
    let (mut seen, mut events) = (vec![Bits::new(); prompts.len()], Events::default());
    let mut arrivals = prompts.iter().enumerate().peekable();
    while arrivals.peek().is_some() || !scheduler.is_empty() {
        if let Some((index, prompt)) = arrivals.next_if(|_| rng.bool()) {
            scheduler.submit(prompt.clone(), None.into(), None, index);
        }
        let chunks = scheduler.plan();
        events.batches += u64::from(chunks.len() > 1);
        let mut rows = backend.forward(&segments(&scheduler, &chunks)).unwrap().chunks(VOCAB_SIZE);
        for chunk in &chunks {
            scheduler.commit(chunk);
            if !chunk.samples {
                events.split_prompts += 1;
                continue;
            }
            let (row, seen) = (rows.next().unwrap(), &mut seen[*scheduler.get_mut(chunk.key).unwrap()]);
            seen.extend(row.iter().map(|logit| logit.to_bits()));
            if seen.len() == NEW_TOKENS * VOCAB_SIZE {
                scheduler.finish(chunk.key);
            } else {
                scheduler.push(chunk.key, logits::argmax(row).unwrap() as u32);
            }
        }
    }
    let counts = scheduler.take_counts();
    (seen, Events { prefix_hit_tokens: counts.prefix_hit_tokens, preemptions: counts.preemptions, ..events })
}

/// Twelve prompts, each beginning with some of one of two stems.
fn related_prompts(rng: &mut Rng) -> Vec<Vec<u32>> {
    let tokens = |rng: &mut Rng, count| (0..count).map(|_| rng.u32(..VOCAB_SIZE as u32)).collect::<Vec<_>>();
    let stems = [tokens(rng, 50), tokens(rng, 50)];
    let prompt = |index: usize| {
        let (shared, own) = (rng.usize(20..=50), rng.usize(..20));
        [&stems[index % 2][..shared], &tokens(rng, own)].concat()
    };
    (0..12).map(prompt).collect()
}

#[test]
fn logits_keep_their_bits_across_batching_chunking_prefix_hits_and_preemption() {
    let configs = [
        config("gpt2", json!({})),
        config("llama", json!({})),
        config("mistral", json!({"sliding_window": 19})),
        config("qwen3", json!({"head_dim": 24})),
    ];
    for (seed, config) in (0..12).zip(configs.iter().cycle()) {
        let (mut rng, folder) = (Rng::with_seed(seed), folder(config, WeightType::Bf16, 1));
        let model = Checkpoint::open(folder.path()).unwrap();
        let prompts = related_prompts(&mut rng);
        let (step_tokens, pages) = (rng.usize(5..20), rng.usize(9..12));
        let (crowded, events) = generate(&model, &prompts, step_tokens, pages, &mut rng);
        let Events { batches, split_prompts, prefix_hit_tokens, preemptions } = events;
        assert!(
            ![batches, split_prompts, prefix_hit_tokens, preemptions].contains(&0),
            "seed {seed}: {events:?}"
        );
        for (prompt, crowded) in prompts.chunks(1).zip(crowded) {
            assert!(generate(&model, prompt, 128, 8, &mut rng).0 == [crowded], "seed {seed}: {config}");
        }
    }
}

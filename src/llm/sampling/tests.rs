use serde_json::{Value, json};

use super::*;

const EOS: u32 = 0;

fn sampler(params: &Value, seed: u64, prompt: &[u32]) -> Sampler {
    Sampler::new(&SamplingParams::from_json(params.as_object().unwrap(), 1000).unwrap(), seed, prompt, &[EOS])
}

fn run(sampler: &mut Sampler, logits: &[f32], count: usize) -> Vec<Sample> {
    let mut scratch = Scratch::default();
    (0..count).map(|_| sampler.sample(&mut logits.to_vec(), &mut scratch).unwrap()).collect()
}

fn tokens(samples: &[Sample]) -> Vec<u32> {
    samples.iter().map(|sample| sample.token).collect()
}

/// Each token's probability, by sorting and the definitions.
fn reference(logits: &[f32], params: &SamplingParams) -> Vec<f64> {
    let mut order: Vec<_> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if params.top_k > 0 {
        order.truncate(params.top_k);
    }
    let weight =
        |token: usize| (f64::from(logits[token] - logits[order[0]]) / f64::from(params.temperature)).exp();
    let mass = f64::from(params.top_p) * order.iter().map(|&token| weight(token)).sum::<f64>();
    let (mut weights, mut sum) = (vec![0.0; logits.len()], 0.0);
    for &token in &order {
        if sum < mass && weight(token) >= f64::from(params.min_p) {
            weights[token] = weight(token);
            sum += weight(token);
        }
    }
    weights.iter().map(|weight| weight / sum).collect()
}

#[test]
fn frequencies_match_the_distribution_along_a_sequence_and_across_seeds() {
    const DRAWS: usize = 4000;
    let logits = [0.5, 2.0, -1.0, 1.0, 1.5, 0.0, f32::NEG_INFINITY, -0.5];
    for params in
        [json!({}), json!({"temperature": 2, "top_k": 4}), json!({"top_p": 0.8}), json!({"min_p": 0.2})]
    {
        let expected =
            reference(&logits, &SamplingParams::from_json(params.as_object().unwrap(), 8).unwrap());
        let along = run(&mut sampler(&params, 1, &[]), &logits, DRAWS);
        let across =
            (0..DRAWS as u64).flat_map(|seed| run(&mut sampler(&params, seed, &[]), &logits, 1)).collect();
        for samples in [along, across] {
            for (token, p) in (0..).zip(&expected) {
                let share =
                    samples.iter().filter(|sample| sample.token == token).count() as f64 / DRAWS as f64;
                let deviation = (p * (1.0 - p) / DRAWS as f64).sqrt();
                assert!((share - p).abs() <= 4.0 * deviation, "{params}, token {token}: {share}, not {p}");
            }
        }
    }
}

#[test]
fn random_filters_choose_the_token_that_sorting_does() {
    let mut scratch = Scratch::default();
    for seed in 0..500 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Few distinct values, so that cuts fall among ties.
        let mut logits: Vec<_> = (0..rng.usize(1..700)).map(|_| rng.i32(-40..40) as f32 / 4.0).collect();
        let params = SamplingParams {
            temperature: 0.2 + 4.0 * rng.f32(),
            top_k: if rng.bool() { rng.usize(1..100) } else { 0 },
            top_p: if rng.bool() { 1.0 - rng.f32() } else { 1.0 },
            min_p: if rng.bool() { rng.f32().powi(3) } else { 0.0 },
            ..SamplingParams::default()
        };
        let mut point = draw::uniform(seed, 0);
        let expected = reference(&logits, &params).iter().position(|p| {
            point -= p;
            point < 0.0
        });
        let sample = Sampler::new(&params, seed, &[], &[]).sample(&mut logits, &mut scratch).unwrap();
        assert_eq!(Some(sample.token as usize), expected, "seed {seed}");
    }
}

#[test]
fn draw_depends_only_on_the_seed_and_the_index() {
    let (params, logits) = (json!({}), [0.0; 1000]);
    let whole = tokens(&run(&mut sampler(&params, 7, &[]), &logits, 8));
    let mut resumed = sampler(&params, 7, &[1, 2, 3]);
    resumed.accept(5);
    assert_eq!(tokens(&run(&mut resumed, &logits, 7)), whole[1..]);
    assert_ne!(tokens(&run(&mut sampler(&params, 8, &[]), &logits, 8)), whole);
}

#[test]
fn only_the_repetition_penalty_counts_the_prompt() {
    let greedy = |key: &str, penalty: f32, logits: [f32; 3]| {
        tokens(&run(&mut sampler(&json!({"temperature": 0, key: penalty}), 0, &[1]), &logits, 4))
    };
    assert_eq!(greedy("repetition_penalty", 2.0, [0.0, 3.0, 2.0]), [2, 1, 1, 1]);
    assert_eq!(greedy("repetition_penalty", 2.0, [-9.0, -2.0, -3.0]), [2, 1, 1, 1]);
    assert_eq!(greedy("presence_penalty", 1.5, [0.0, 3.0, 2.0]), [1, 2, 1, 1]);
    assert_eq!(greedy("frequency_penalty", 0.6, [0.0, 3.0, 2.0]), [1, 1, 2, 1]);
}

#[test]
fn stop_ids_wait_for_min_tokens_and_outrank_the_length() {
    let ends = |params: Value| {
        let samples = run(&mut sampler(&params, 0, &[]), &[3.0, 2.0, 1.0], 2);
        samples.iter().map(|sample| (sample.token, sample.finish)).collect::<Vec<_>>()
    };
    let held = json!({"temperature": 0, "min_tokens": 1, "max_tokens": 2, "stop_token_ids": [1]});
    assert_eq!(ends(held), [(2, None), (EOS, Some(Finish::Stop))]);
    let ignored = json!({"temperature": 0, "max_tokens": 2, "ignore_eos": true});
    assert_eq!(ends(ignored), [(EOS, None), (EOS, Some(Finish::Length))]);
}

#[test]
fn logprobs_describe_the_raw_logits() {
    let logits = [0.4f32, 0.1, 0.3, 0.2].map(f32::ln);
    let params = json!({"temperature": 0, "logprobs": 2, "min_tokens": 1, "stop_token_ids": [2]});
    let mut sampler = sampler(&params, 0, &[]);
    let reports = run(&mut sampler, &logits, 2).into_iter().map(|sample| {
        let rounded = |entry: &Logprob| (entry.token, entry.rank, (entry.logprob.exp() * 1e4).round() as u32);
        sample.logprobs.iter().map(rounded).collect::<Vec<_>>()
    });
    let expected = [vec![(3, 3, 2000), (0, 1, 4000), (2, 2, 3000)], vec![(0, 1, 4000), (2, 2, 3000)]];
    assert_eq!(reports.collect::<Vec<_>>(), expected);
    assert!((sampler.cumulative_logprob().unwrap() - 0.08f32.ln()).abs() < 1e-5);
}

#[test]
fn wild_logits_give_a_possible_token_or_an_error() {
    const WILD: [f32; 7] = [f32::NAN, f32::NEG_INFINITY, f32::INFINITY, f32::MAX, f32::MIN, 0.0, -0.0];
    for seed in 0..3000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let kinds = rng.usize(1..=WILD.len());
        let logits: Vec<_> = (0..rng.usize(0..40)).map(|_| WILD[rng.usize(..kinds)]).collect();
        let params = SamplingParams {
            temperature: [0.0, 1e-45, 1.0, f32::MAX][rng.usize(..4)],
            top_k: rng.usize(..5),
            top_p: [1e-45, 0.5, 1.0][rng.usize(..3)],
            min_p: [0.0, 1.0][rng.usize(..2)],
            repetition_penalty: [1e-45, 1.0][rng.usize(..2)],
            logprobs: Some(3),
            ..SamplingParams::default()
        };
        let is_possible = |logit: &f32| *logit > f32::NEG_INFINITY;
        match Sampler::new(&params, seed, &[0, 99], &[]).sample(&mut logits.clone(), &mut Scratch::default())
        {
            Ok(sample) => {
                assert!(is_possible(&logits[sample.token as usize]), "seed {seed}");
                assert!(sample.logprobs.iter().all(|entry| entry.logprob.is_finite()), "seed {seed}");
            }
            Err(_) => assert!(!logits.iter().any(is_possible), "seed {seed}"),
        }
    }
}

//! Each target, on its samples with a few random changes.

use std::panic::catch_unwind;

use super::*;

const SEEDS: u64 = 3000;

fn exercise(target: &Target, dictionary: &str) {
    let words: Vec<_> =
        dictionary.lines().map(|line| line[1..line.len() - 1].replace("\\\"", "\"")).collect();
    let mut taken = 0;
    for seed in 0..SEEDS {
        let (mut input, mut rng) = (target.sample(seed), Rng::with_seed(!seed));
        for _ in 0..rng.u8(..4) {
            change(&mut input, &words, &mut rng);
        }
        let outcome = catch_unwind(|| target.run(&input));
        taken += u64::from(outcome.unwrap_or_else(|_| panic!("seed {seed}: {}", input.escape_ascii())));
    }
    // Otherwise the checks on one side would go untried.
    assert!((SEEDS / 10..SEEDS * 9 / 10).contains(&taken), "{taken} of {SEEDS} inputs were taken");
}

fn change(input: &mut Vec<u8>, words: &[String], rng: &mut Rng) {
    let start = rng.usize(..=input.len());
    let up_to = |bytes: usize| start..input.len().min(start + bytes);
    let (range, new): (_, Vec<u8>) = match rng.u8(..8) {
        0 => (up_to(1), vec![rng.u8(..)]),
        1 => (up_to(4), (edgy(rng) as u32).wrapping_neg().to_le_bytes().into()),
        2 => (up_to(rng.usize(..20)), Vec::new()),
        3 => (up_to(0), input[up_to(rng.usize(..20))].repeat(rng.usize(1..30))),
        4 => (up_to(0), pick(rng, words).into()),
        5 => (start..input.len(), Vec::new()),
        _ => {
            let digit = input[start..]
                .iter()
                .position(u8::is_ascii_digit)
                .map_or(start..start, |at| start + at..start + at + 1);
            (digit, (1u128 << rng.u8(..66)).to_string().into())
        }
    };
    input.splice(range, new);
}

#[test]
fn any_request_is_refused_in_one_line_or_fits_its_model() {
    exercise(&REQUEST, include_str!("../../fuzz/dictionaries/request.dict"));
}

#[test]
fn any_manifest_is_refused_at_a_line_or_agrees_with_itself() {
    exercise(&MANIFEST, include_str!("../../fuzz/dictionaries/manifest.dict"));
}

#[test]
fn any_sampling_parameters_are_refused_by_name_or_give_tokens() {
    exercise(&SAMPLING, include_str!("../../fuzz/dictionaries/sampling.dict"));
}

#[test]
fn any_expression_is_refused_in_one_line_or_stays_inside_its_row() {
    exercise(&EXPRESSION, include_str!("../../fuzz/dictionaries/expression.dict"));
}

#[test]
fn any_npy_file_is_refused_in_one_line_or_survives_a_round_trip() {
    exercise(&NPY, include_str!("../../fuzz/dictionaries/npy.dict"));
}

#[test]
fn any_replay_file_is_refused_in_one_line_or_read_in_order() {
    exercise(&REPLAY, include_str!("../../fuzz/dictionaries/replay.dict"));
}

#[test]
fn any_rest_body_is_refused_in_one_line_or_fits_its_model() {
    exercise(&REST, include_str!("../../fuzz/dictionaries/rest.dict"));
}

#[test]
fn any_openai_body_is_refused_in_one_line_or_answered_in_json() {
    exercise(&OPENAI, include_str!("../../fuzz/dictionaries/openai.dict"));
}

#[test]
fn any_answer_has_the_same_tool_calls_however_it_is_split() {
    exercise(&TOOL_CALLS, include_str!("../../fuzz/dictionaries/tool_calls.dict"));
}

#[test]
fn any_gguf_header_is_refused_in_one_line_or_gives_a_tokenizer() {
    exercise(&GGUF, include_str!("../../fuzz/dictionaries/gguf.dict"));
}

#[test]
fn any_gguf_model_is_refused_in_one_line_or_runs_a_step() {
    exercise(&GGUF_MODEL, include_str!("../../fuzz/dictionaries/gguf_model.dict"));
}

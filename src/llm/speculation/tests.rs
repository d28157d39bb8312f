use fastrand::Rng;

use super::guesser::Guess;
use super::repeats::{MAX_MATCH, Match, RepeatIndex};
use super::*;

fn random_tokens(rng: &mut Rng, count: usize, below: u32) -> Vec<u32> {
    (0..count).map(|_| rng.u32(..below)).collect()
}

/// How many guesses each step runs for a lone sequence that gives `answer`.
fn guesses_by_step(prompt: &[u32], answer: &[u32]) -> Vec<usize> {
    let (all, mut guesser) = ([prompt, answer].concat(), Guesser::new(prompt.len(), answer.len()));
    let (mut known, mut steps) = (prompt.len() + 1, Vec::new());
    while known < all.len() {
        let offers = [guesser.guess(&all[..known], MAX_GUESSES)];
        let run = &offers[0][..choose(&offers, 1, room_beside(1))[0]];
        assert!(known + run.len() < all.len(), "it guessed the last token");
        known +=
            1 + run.iter().zip(&all[known..]).take_while(|&(guess, &token)| guess.token == token).count();
        steps.push(run.len());
    }
    steps
}

#[test]
fn the_index_finds_what_a_search_of_every_position_finds() {
    let mut rng = Rng::with_seed(0);
    let stem = random_tokens(&mut rng, 40, 9);
    let tokens = [&stem, &random_tokens(&mut rng, 200, 9), &stem[10..], &stem[..]].concat();
    let (mut index, mut end) = (RepeatIndex::new(tokens.len()), 1);
    while end <= tokens.len() {
        let known = &tokens[..end];
        let matches =
            (2..=MAX_MATCH).flat_map(|length| (length..end).map(move |next| Match { next, length }));
        let mut matches =
            matches.filter(|found| known.ends_with(&known[found.next - found.length..found.next]));
        assert_eq!(index.find(known), matches.next_back(), "after {end} tokens");
        end += rng.usize(1..4);
    }
}

#[test]
fn a_loop_is_guessed_past_the_end_of_the_sequence() {
    let guesses = Guesser::new(5, 100).guess(&[9, 1, 2, 1, 2], 5);
    assert_eq!(guesses.iter().map(|guess| guess.token).collect::<Vec<_>>(), [1, 2, 1, 2, 1]);
}

#[test]
fn a_copy_soon_fills_whole_steps() {
    let prompt = random_tokens(&mut Rng::with_seed(0), 200, 50_000);
    let steps = guesses_by_step(&prompt, &prompt);
    assert!(steps.len() <= 20 && steps.contains(&MAX_GUESSES), "{steps:?}");
}

#[test]
fn guessing_stops_while_matches_mislead_and_starts_again_when_they_hold() {
    let mut rng = Rng::with_seed(0);
    let prompt = random_tokens(&mut rng, 200, 50_000);
    // The same pair comes up again and again, and something new follows it each time.
    let misleading: Vec<_> = (0..100).flat_map(|index| [1, 2, 60_000 + index]).collect();
    let wasted = guesses_by_step(&prompt, &misleading);
    assert!((1..10).contains(&wasted.iter().sum::<usize>()), "{wasted:?}");
    let pairs_hold: Vec<_> = prompt.chunks(3).rev().flatten().copied().collect();
    let steps = guesses_by_step(&prompt, &[misleading, pairs_hold].concat());
    assert!(steps.len() < wasted.len() + 150, "{steps:?}");
}

#[test]
fn a_fuller_step_takes_only_likelier_guesses() {
    let offer =
        |chances: &[f32]| chances.iter().map(|&chance| Guess { token: 0, chance }).collect::<Vec<_>>();
    let offers = [offer(&[0.6, 0.1]), offer(&[0.99, 0.98, 0.97])];
    let counts = |known_tokens| choose(&offers, known_tokens, room_beside(known_tokens));
    assert_eq!([2, 10, 14, 16].map(counts), [[1, 3], [0, 3], [0, 2], [0, 0]]);
}

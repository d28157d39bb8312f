use std::num::NonZeroU64;
use std::ops::Range;
use std::time::Duration;

use super::*;

fn scheduler(step_tokens: usize, pages: usize) -> TokenScheduler<()> {
    let step_rows = step_tokens.min(4);
    TokenScheduler::new(TokenLimits { step_tokens, step_rows, page_tokens: 4, pages, idle_pages: pages })
}

/// A priority of 0 is none.
fn submit(scheduler: &mut TokenScheduler<()>, prompt: Range<u32>, priority: u64) -> AnswerKey {
    scheduler.submit(prompt.collect(), NonZeroU64::new(priority).into(), None, ())
}

fn step(scheduler: &mut TokenScheduler<()>) -> Vec<(AnswerKey, Range<usize>)> {
    let chunks = scheduler.plan();
    for chunk in &chunks {
        scheduler.commit(chunk);
        if chunk.samples {
            scheduler.push(chunk.key, 999);
        }
    }
    chunks.into_iter().map(|chunk| (chunk.key, chunk.positions)).collect()
}

#[test]
fn a_stream_decodes_in_every_step_of_a_long_and_urgent_prompt() {
    let mut scheduler = scheduler(8, 100);
    let stream = submit(&mut scheduler, 0..2, 0);
    step(&mut scheduler);
    let long = submit(&mut scheduler, 100..116, 1);
    assert_eq!(step(&mut scheduler), [(stream, 2..3), (long, 0..7)]);
    assert_eq!(step(&mut scheduler), [(stream, 3..4), (long, 7..14)]);
    assert_eq!(step(&mut scheduler), [(stream, 4..5), (long, 14..16)]);
}

#[test]
fn prompts_that_arrive_together_share_their_prefix() {
    let mut scheduler = scheduler(8, 100);
    let [first, second] = [0..8, 0..10].map(|prompt| submit(&mut scheduler, prompt, 0));
    assert_eq!(step(&mut scheduler), [(first, 0..8)]);
    assert_eq!(step(&mut scheduler), [(first, 8..9), (second, 8..10)]);
    assert_eq!(
        scheduler.take_counts(),
        TokenCounts { prompt_tokens: 18, prefix_hit_tokens: 8, preemptions: 0 }
    );
}

#[test]
fn a_prompt_that_is_all_cached_still_computes_its_last_page() {
    let mut scheduler = scheduler(8, 100);
    let first = submit(&mut scheduler, 0..8, 0);
    step(&mut scheduler);
    scheduler.finish(first);
    let again = submit(&mut scheduler, 0..8, 0);
    assert_eq!(step(&mut scheduler), [(again, 4..8)]);
    assert_eq!(scheduler.usage(), CacheUsage { sequences: 1, held_pages: 2, idle_pages: 0 });
}

#[test]
fn the_newest_sequence_gives_up_its_pages_and_recomputes_what_was_reused() {
    let mut scheduler = scheduler(16, 3);
    let [old, new] = [0..4, 10..18].map(|prompt| submit(&mut scheduler, prompt, 0));
    step(&mut scheduler);
    assert_eq!(step(&mut scheduler), [(old, 4..5)]);
    scheduler.finish(old);
    assert_eq!(step(&mut scheduler), [(new, 4..9)]);
    assert_eq!(scheduler.take_counts().preemptions, 1);
}

#[test]
fn an_urgent_request_takes_the_pages_or_the_row_of_a_lesser_one() {
    let mut few_pages = scheduler(16, 2);
    submit(&mut few_pages, 0..6, 2);
    step(&mut few_pages);
    let urgent = submit(&mut few_pages, 10..16, 1);
    assert_eq!(step(&mut few_pages), [(urgent, 0..6)]);

    let mut one_row = scheduler(1, 100);
    submit(&mut one_row, 0..1, 0);
    step(&mut one_row);
    let urgent = submit(&mut one_row, 10..11, 7);
    assert_eq!(step(&mut one_row), [(urgent, 0..1)]);
}

#[test]
fn many_choices_fill_a_step_but_make_room_for_a_later_request() {
    let mut scheduler = scheduler(8, 100);
    let first = submit(&mut scheduler, 0..4, 0);
    scheduler.plan().iter().for_each(|chunk| scheduler.commit(chunk));
    let forks = [(); 5].map(|()| scheduler.fork(first, ()));
    forks.iter().chain([&first]).for_each(|&key| scheduler.push(key, 999));
    assert_eq!(step(&mut scheduler).len(), 4);
    let later = submit(&mut scheduler, 10..17, 0);
    assert_eq!(step(&mut scheduler), [(first, 5..6), (later, 0..7)]);
    assert_eq!(step(&mut scheduler), [(first, 6..7), (later, 7..8), (forks[0], 5..6), (forks[1], 5..6)]);
}

#[test]
fn a_slow_reader_keeps_nobody_waiting_and_loses_nothing() {
    let mut scheduler = scheduler(16, 2);
    let slow = submit(&mut scheduler, 0..6, 1);
    step(&mut scheduler);
    scheduler.pause(slow, Instant::now());
    assert!(!scheduler.can_step());
    let other = submit(&mut scheduler, 10..16, 0);
    assert_eq!(step(&mut scheduler), [(other, 0..6)]);
    scheduler.finish(other);
    scheduler.resume(slow);
    assert_eq!(step(&mut scheduler), [(slow, 0..7)]);
}

#[test]
fn a_sequence_that_awaits_its_token_sits_steps_out_and_keeps_its_pages() {
    let mut scheduler = scheduler(16, 3);
    let late = submit(&mut scheduler, 0..6, 0);
    scheduler.plan().iter().for_each(|chunk| scheduler.commit(chunk));
    let short = submit(&mut scheduler, 10..12, 0);
    assert_eq!(step(&mut scheduler), [(short, 0..2)]);
    scheduler.finish(short);
    submit(&mut scheduler, 20..26, 0);
    assert!(step(&mut scheduler).is_empty() && !scheduler.can_step());
    scheduler.push(late, 999);
    assert_eq!(step(&mut scheduler), [(late, 6..7)]);
}

#[test]
fn a_scored_prompt_skips_the_cache_and_gets_the_rows_of_logits_that_decoding_leaves() {
    let mut scheduler = scheduler(16, 100);
    let stream = submit(&mut scheduler, 0..6, 0);
    step(&mut scheduler);
    let scored = submit(&mut scheduler, 0..6, 0);
    scheduler.score_prompt(scored);
    assert_eq!(step(&mut scheduler), [(stream, 6..7), (scored, 0..3)]);
    assert_eq!(
        scheduler.plan()[1],
        Chunk { key: scored, positions: 3..6, scores: 3..5, samples: true, draft: Vec::new() }
    );
}

#[test]
fn a_page_of_guesses_is_shared_only_if_all_of_them_were_right() {
    for (last, next_step, shared) in [(3, 4..5, 4), (77, 3..4, 0)] {
        let mut scheduler = scheduler(8, 100);
        let key = submit(&mut scheduler, 0..1, 0);
        step(&mut scheduler);
        let mut chunk = scheduler.plan().remove(0);
        scheduler.guess(&mut chunk, [2, 3]);
        assert_eq!((scheduler.tokens_of(&chunk), chunk.logit_rows()), (&[999, 2, 3][..], 3));
        scheduler.commit(&chunk);
        for token in [2, last] {
            assert!(!scheduler.can_step());
            scheduler.push(key, token);
        }
        if last == 3 {
            scheduler.push(key, 4);
        }
        let other = scheduler.submit(vec![0, 999, 2, 3, 4, 5], None.into(), None, ());
        assert_eq!(step(&mut scheduler), [(key, next_step), (other, shared..6)]);
    }
}

#[test]
fn guesses_get_only_the_rest_of_their_page_and_of_the_step() {
    let mut scheduler = scheduler(8, 100);
    let room = |scheduler: &mut TokenScheduler<()>| {
        let chunks = scheduler.plan();
        let slots: Vec<_> = chunks.iter().map(|chunk| scheduler.spare_slots(chunk)).collect();
        let tokens = scheduler.spare_tokens(&chunks);
        step(scheduler);
        (slots, tokens)
    };
    submit(&mut scheduler, 0..2, 0);
    assert_eq!(room(&mut scheduler), (vec![0], 3));
    assert_eq!(room(&mut scheduler), (vec![1], 3));
    assert_eq!(room(&mut scheduler), (vec![0], 3));
    submit(&mut scheduler, 10..23, 0);
    assert_eq!(room(&mut scheduler), (vec![3, 0], 0));
    assert_eq!(room(&mut scheduler), (vec![2, 0], 1));
}

#[test]
fn deadlines_fire_on_the_tick_and_only_while_they_apply() {
    let (mut scheduler, due) = (scheduler(2, 100), Instant::now() + Duration::from_secs(1));
    let key = scheduler.submit(vec![1, 2], None.into(), Some(due), ());
    assert_eq!(scheduler.overdue(due - Duration::from_nanos(1)), None);
    assert_eq!(scheduler.overdue(due), Some((key, Overdue::Start)));
    step(&mut scheduler);
    assert_eq!(scheduler.next_deadline(), None);
    scheduler.pause(key, due);
    assert_eq!(scheduler.overdue(due), Some((key, Overdue::Reader)));
    scheduler.resume(key);
    assert_eq!(scheduler.overdue(due), None);
}

//! Random traffic through a cramped scheduler, with a pretend cache that notes where each slot came from.

use std::collections::HashMap;
use std::num::NonZeroU64;
use std::time::Duration;

use fastrand::Rng;

use super::*;

struct Simulation {
    rng: Rng,
    now: Instant,
    limits: TokenLimits,
    /// A task is the number of tokens that it has yet to generate.
    scheduler: TokenScheduler<usize>,
    /// For each page and slot, the tokens up to and including the one that it holds.
    cache: HashMap<(u32, usize), Vec<u32>>,
}

impl Simulation {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let step_tokens = rng.usize(1..12);
        let limits = TokenLimits {
            step_tokens,
            step_rows: rng.usize(1..=step_tokens),
            page_tokens: rng.usize(1..=4),
            pages: rng.usize(2..14),
            idle_pages: rng.usize(..14),
        };
        Self {
            rng,
            now: Instant::now(),
            limits,
            scheduler: TokenScheduler::new(limits),
            cache: HashMap::new(),
        }
    }

    fn soon(&mut self) -> Instant {
        self.now + Duration::from_millis(self.rng.u64(..30))
    }

    fn submit(&mut self) {
        let most = self.limits.cache_tokens();
        // With two tokens, shared prefixes are common.
        let prompt: Vec<_> =
            (0..self.rng.usize(1..=most)).map(|_| u32::from(self.rng.u8(..4) == 0)).collect();
        let to_generate = self.rng.usize(1..=most - prompt.len() + 1);
        let start_by = (self.rng.u8(..4) == 0).then(|| self.soon());
        self.scheduler.submit(prompt, NonZeroU64::new(self.rng.u64(..3)).into(), start_by, to_generate);
    }

    fn any_key(&mut self) -> Option<RequestKey> {
        self.rng.choice(self.scheduler.keys().collect::<Vec<_>>())
    }

    fn disturb(&mut self) {
        self.now += Duration::from_millis(1);
        match (self.rng.u8(..12), self.any_key()) {
            (0..3, _) if self.scheduler.keys().count() < 8 => self.submit(),
            (3, Some(key)) => _ = self.scheduler.finish(key),
            (4..8, Some(key)) => self.scheduler.resume(key),
            // Requests are sized for the smallest cache.
            (8, _) if self.rng.u8(..8) == 0 => {
                let pages = self.limits.pages + self.rng.usize(..6);
                self.scheduler.resize(pages);
                self.cache.retain(|&(page, _), _| (page as usize) < pages);
            }
            _ => {}
        }
        while let Some((key, _)) = self.scheduler.overdue(self.now) {
            self.scheduler.finish(key);
        }
    }

    fn step(&mut self, with_faults: bool) {
        let could_step = self.scheduler.can_step();
        let chunks = self.scheduler.plan();
        assert_eq!(could_step, !chunks.is_empty());
        assert!(chunks.len() <= self.limits.step_rows);
        assert!(chunks.iter().map(|chunk| chunk.positions.len()).sum::<usize>() <= self.limits.step_tokens);
        self.audit();
        self.compute(&chunks);
        for chunk in &chunks {
            match if with_faults { self.rng.u8(..30) } else { u8::MAX } {
                0 => _ = self.scheduler.finish(chunk.key),
                // Planned and computed, but never committed.
                1 => {}
                luck => self.commit(chunk, luck < 6),
            }
        }
        self.audit();
    }

    /// Writes every chunk, and then checks that each reads its own history and nobody else's.
    fn compute(&mut self, chunks: &[Chunk]) {
        let (scheduler, size) = (&self.scheduler, self.limits.page_tokens);
        let slot = |key, position: usize| (scheduler.pages(key)[position / size], position % size);
        for &Chunk { key, ref positions, samples } in chunks {
            assert_eq!(samples, positions.end == scheduler.tokens(key).len());
            assert!(!scheduler.sequences[key].paused);
            for position in positions.clone() {
                self.cache.insert(slot(key, position), scheduler.tokens(key)[..=position].to_vec());
            }
        }
        for &Chunk { key, ref positions, .. } in chunks {
            for position in 0..positions.end {
                assert_eq!(self.cache[&slot(key, position)], scheduler.tokens(key)[..=position]);
            }
        }
    }

    fn commit(&mut self, chunk: &Chunk, pause: bool) {
        self.scheduler.commit(chunk);
        if !chunk.samples {
            return;
        }
        let left = self.scheduler.get_mut(chunk.key).unwrap();
        *left -= 1;
        if *left == 0 {
            self.scheduler.finish(chunk.key);
            return;
        }
        self.scheduler.push(chunk.key, self.rng.u32(..2));
        if pause {
            let give_up = self.soon();
            self.scheduler.pause(chunk.key, give_up);
        }
    }

    fn audit(&self) {
        let TokenScheduler { sequences, running, waiting, deadlines, pool, .. } = &self.scheduler;
        pool.audit(sequences.values().flat_map(|sequence| sequence.pages.iter().copied()));
        assert!(running.values().chain(waiting.values()).all(|&key| sequences.contains_key(key)));
        assert_eq!(
            deadlines.len(),
            sequences.values().filter(|sequence| sequence.deadline.is_some()).count()
        );
        for sequence in sequences.values() {
            assert_eq!(running.contains_key(&sequence.order), !sequence.pages.is_empty());
            assert_eq!(waiting.contains_key(&sequence.order), sequence.pages.is_empty() && !sequence.paused);
            assert!(
                sequence.uncomputed_tokens() > 0
                    && sequence.computed <= sequence.pages.len() * self.limits.page_tokens
            );
        }
    }

    /// Left alone, every sequence finishes and every page comes back.
    fn drain(&mut self) {
        self.scheduler.keys().collect::<Vec<_>>().into_iter().for_each(|key| self.scheduler.resume(key));
        for _ in 0..2000 {
            if self.scheduler.is_empty() {
                return assert_eq!(self.scheduler.usage().held_pages, 0);
            }
            self.step(false);
        }
        panic!("sequences are stuck");
    }
}

#[test]
fn page_books_balance_and_no_sequence_reads_anothers_tokens() {
    let (mut prefix_hit_tokens, mut preemptions) = (0, 0);
    for seed in 0..400 {
        let run = || {
            let mut simulation = Simulation::new(seed);
            for _ in 0..300 {
                simulation.disturb();
                simulation.step(true);
            }
            simulation.drain();
            simulation.scheduler.take_counts()
        };
        let counts = std::panic::catch_unwind(run).unwrap_or_else(|_| panic!("seed {seed} failed"));
        prefix_hit_tokens += counts.prefix_hit_tokens;
        preemptions += counts.preemptions;
    }
    assert!(
        prefix_hit_tokens > 1000 && preemptions > 1000,
        "{prefix_hit_tokens} hits, {preemptions} preemptions"
    );
}

//! Causal attention over the paged cache.
//!
//! A tile of queries that share a key head takes three passes: scores, softmax, and the weighted sum of
//! values. A query's scores are all kept, so nothing is rescaled along the way, and its result doesn't depend
//! on where tiles or prompt chunks begin.

use std::cell::RefCell;
use std::hint::black_box;
use std::ops::Range;

use super::cache::{HeadCache, KvCache, PAGE_TOKENS};
use super::rows::{Rows, RowsMut};
use super::simd::{LANES, Simd, Tiled, Vector, dispatch};
use super::tile::{Prefetch, accumulate, array, even_runs};
use super::{Cpu, math};

/// A task's tokens: a multiple of the tile's rows, so that tiles are full for any number of heads.
const TASK_TOKENS: usize = 12;

/// How many pages ahead of the arithmetic the cache is fetched.
const PAGES_AHEAD: usize = 2;

thread_local! {
    /// A tile's scores. It grows to the longest context that this thread has met.
    static SCORES: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Consecutive rows that are consecutive tokens of one sequence, whose keys and values are in the cache.
#[derive(Clone, Debug)]
pub struct Queries<'a> {
    pub positions: Range<usize>,
    pub pages: &'a [u32],
}

/// How a query's products with the keys become the scores that softmax takes.
#[derive(Clone, Copy, Debug)]
pub struct Scoring {
    /// A token sees the last `window` tokens, itself included.
    pub window: Option<usize>,
    /// Positive.
    pub scale: f32,
    /// Turns a scaled score `x` into `cap * tanh(x / cap)`.
    pub cap: Option<f32>,
}

impl Cpu {
    /// An upper bound on what attention allocates for each thread.
    pub fn attention_scratch_bytes(context_tokens: usize) -> usize {
        TASK_TOKENS * context_tokens.next_multiple_of(PAGE_TOKENS) * size_of::<f32>()
    }

    /// Attends from each row of `input`, which starts with its query heads, into the same row of `out`.
    /// `sequences` describes the rows in order.
    pub fn attend(
        &mut self,
        cache: &KvCache,
        layer: usize,
        Scoring { window, scale, cap }: Scoring,
        sequences: &[Queries],
        input: Rows,
        out: RowsMut,
    ) {
        let (isa, shape) = (self.isa, cache.shape);
        let group = out.width / (shape.kv_heads * shape.head_dim);
        let window = window.unwrap_or(usize::MAX);
        assert!(out.width == group * shape.kv_heads * shape.head_dim && window > 0);

        let mut spans = Vec::with_capacity(sequences.len());
        let mut first_row = 0;
        for Queries { positions, pages } in sequences {
            for first in positions.clone().step_by(TASK_TOKENS) {
                let positions = first..positions.end.min(first + TASK_TOKENS);
                let tokens = positions.len();
                spans.push((first_row, Queries { positions, pages }));
                first_row += tokens;
            }
        }
        assert!(first_row == input.count && first_row == out.count);

        // Head by head, so that a thread's next task reads the keys and values that its last one did.
        self.pool.run(shape.kv_heads * spans.len(), |task| {
            let (kv_head, (first_row, queries)) = (task / spans.len(), &spans[task % spans.len()]);
            let cache = cache.head(layer, kv_head);
            let heads = kv_head * group..(kv_head + 1) * group;
            let task =
                Task { cache, window, scale, cap, heads, queries, first_row: *first_row, input, out: &out };
            SCORES.with_borrow_mut(|scores| dispatch!(isa, |simd| task.run(simd, scores)));
        });
    }
}

/// A few tokens' queries to one key head, numbered token by token and then head by head.
struct Task<'a> {
    cache: HeadCache<'a>,
    window: usize,
    scale: f32,
    cap: Option<f32>,
    heads: Range<usize>,
    queries: &'a Queries<'a>,
    first_row: usize,
    input: Rows<'a>,
    out: &'a RowsMut<'a>,
}

#[derive(Clone, Copy)]
struct Query {
    row: usize,
    first_column: usize,
    /// It sees the positions `from..to`.
    from: usize,
    to: usize,
}

impl Task<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, scores: &mut Vec<f32>) {
        for queries in even_runs(self.queries.positions.len() * self.heads.len(), S::TILE_ROWS) {
            simd.tile(queries.len(), Tile { task: self, first_query: queries.start, scores });
        }
    }

    #[inline(always)]
    fn query(&self, index: usize) -> Query {
        let (token, head) = (index / self.heads.len(), self.heads.start + index % self.heads.len());
        let to = self.queries.positions.start + token + 1;
        let from = to.saturating_sub(self.window);
        Query { row: self.first_row + token, first_column: head * self.cache.head_dim, from, to }
    }
}

struct Tile<'a> {
    task: &'a Task<'a>,
    first_query: usize,
    scores: &'a mut Vec<f32>,
}

impl Tiled for Tile<'_> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const PANELS: usize>(self, simd: S) {
        let Self { task, first_query, scores } = self;
        let queries: [Query; ROWS] = array(|r| task.query(first_query + r));
        let head_dim = task.cache.head_dim;

        // Scores start on a page boundary, so a position's lane is the same in any tile.
        let (from, to) = (queries[0].from, queries[ROWS - 1].to);
        let pages = &task.queries.pages[from / PAGE_TOKENS..to.div_ceil(PAGE_TOKENS)];
        let (origin, width) = (from - from % PAGE_TOKENS, pages.len() * PAGE_TOKENS);
        if scores.len() < ROWS * width {
            scores.resize(ROWS * width, 0.0);
        }

        // Made opaque below, or the compiler derives each row's address from the last inside the inner loop.
        let rows = array(|r| &task.input.row(queries[r].row)[queries[r].first_column..][..head_dim]);
        score::<S, ROWS, PANELS>(simd, task.cache, pages, black_box(rows), scores, first_query == 0);

        let mut totals = [0.0; ROWS];
        for ((scores, query), total) in scores.chunks_exact_mut(width).zip(&queries).zip(&mut totals) {
            let mut scale = task.scale;
            if let Some(cap) = task.cap {
                math::soft_cap_in_place(simd, scores, scale, cap);
                scale = 1.0;
            }
            // Overwritten and not multiplied, since the slots past a sequence's end may hold NaN.
            scores[..query.from - origin].fill(f32::NEG_INFINITY);
            scores[query.to - origin..].fill(f32::NEG_INFINITY);
            let largest = math::max(simd, scores);
            *total = math::exp_in_place(simd, scores, largest, scale);
        }

        let weights = array(|r| &scores[r * width..][..to - origin]);
        let panels = head_dim.div_ceil(LANES);
        for first in (0..panels).step_by(PANELS) {
            let sums = weighted_sum::<S, ROWS, PANELS>(
                simd,
                task.cache,
                pages,
                weights,
                array(|p| (first + p).min(panels - 1)),
            );
            for ((sums, query), total) in sums.iter().zip(&queries).zip(totals) {
                // SAFETY: a token's query head belongs to one task.
                let out =
                    unsafe { task.out.part(query.row, query.first_column..query.first_column + head_dim) };
                for (&sum, out) in sums.iter().zip(out.chunks_mut(LANES).skip(first)) {
                    (sum / simd.splat(total)).store(out);
                }
            }
        }
    }
}

/// Writes each query's products with all the keys in `pages` as a row of `scores`. If the pages may
/// be `cold`, it also fetches their values, which `weighted_sum` reads in strips too short to stream from memory.
#[inline(always)]
fn score<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    cache: HeadCache,
    pages: &[u32],
    queries: [&[f32]; ROWS],
    scores: &mut [f32],
    cold: bool,
) {
    let scores = scores.as_chunks_mut().0;
    let keys = |index: usize| cache.keys(pages[index.min(pages.len() - 1)]);
    for first in (0..pages.len()).step_by(PANELS) {
        if cold {
            for &page in pages[first..].iter().take(PANELS) {
                cache.prefetch_values(simd, page);
            }
        }
        let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
        let prefetch = Prefetch::whole(array(|p| keys(first + p + PANELS.max(PAGES_AHEAD))));
        accumulate(simd, &mut sums, queries, array(|p| keys(first + p)), prefetch);
        for (row, sums) in sums.iter().enumerate() {
            for (index, sum) in (first..pages.len()).zip(sums) {
                scores[row * pages.len() + index] = sum.to_array();
            }
        }
    }
}

/// Sums the given panels of the values in `pages`, by each row of `weights`. Reads no value past their end.
#[inline(always)]
fn weighted_sum<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    cache: HeadCache,
    pages: &[u32],
    weights: [&[f32]; ROWS],
    panels: [usize; PANELS],
) -> [[S::Vector; PANELS]; ROWS] {
    let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
    let whole_pages = weights[0].len() / PAGE_TOKENS;
    let by_page: [_; ROWS] = array(|r| &weights[r].as_chunks::<PAGE_TOKENS>().0[..whole_pages]);
    let prefetch = |index: usize| {
        let later = pages[(index + PAGES_AHEAD).min(pages.len() - 1)];
        Prefetch::whole(array(|p| cache.values(later, panels[p])))
    };
    for (index, &page) in pages[..whole_pages].iter().enumerate() {
        let values = array(|p| cache.values(page, panels[p]));
        accumulate(simd, &mut sums, array(|r| &by_page[r][index][..]), values, prefetch(index));
    }
    if let Some(&page) = pages.get(whole_pages) {
        let rest: [_; ROWS] = array(|r| &weights[r][whole_pages * PAGE_TOKENS..]);
        let values = array(|p| &cache.values(page, panels[p])[..rest[0].len()]);
        accumulate(simd, &mut sums, rest, values, prefetch(whole_pages));
    }
    sums
}

#[cfg(test)]
mod tests {
    use half::f16;

    use super::*;
    use crate::kernels::testing::{assert_close, cpus, random};
    use crate::kernels::{CacheShape, Slot};

    /// Attention by its definition, over rows of queries, keys and values.
    fn reference(rows: &[&[f32]], heads: usize, shape: CacheShape, scoring: Scoring) -> Vec<f32> {
        let window = scoring.window.unwrap_or(usize::MAX);
        let capped = |score: f32| scoring.cap.map_or(score, |cap| cap * (score / cap).tanh());
        let CacheShape { kv_heads, head_dim, .. } = shape;
        let stored = |row: &[f32], head: usize, i: usize| f16::from_f32(row[head * head_dim + i]).to_f32();
        let mut out = Vec::new();
        for (position, row) in rows.iter().enumerate() {
            let seen = &rows[(position + 1).saturating_sub(window)..=position];
            for head in 0..heads {
                let key = heads + head / (heads / kv_heads);
                let dot = |other| {
                    (0..head_dim).map(|i| row[head * head_dim + i] * stored(other, key, i)).sum::<f32>()
                };
                let weights: Vec<_> =
                    seen.iter().map(|other| capped(dot(other) * scoring.scale).exp()).collect();
                out.extend((0..head_dim).map(|i| {
                    let terms = seen
                        .iter()
                        .zip(&weights)
                        .map(|(other, weight)| weight * stored(other, key + kv_heads, i));
                    terms.sum::<f32>() / weights.iter().sum::<f32>()
                }));
            }
        }
        out
    }

    #[test]
    fn attention_matches_its_definition_with_the_same_bits_in_any_chunks() {
        const TOKENS: usize = 75;
        let mut rng = fastrand::Rng::with_seed(1);
        for (heads, kv_heads, head_dim, window, cap) in [
            (2, 2, 64, None, None),
            (4, 2, 6, None, None),
            (3, 1, 40, Some(19), None),
            (7, 1, 17, None, None),
            (1, 1, 80, Some(1), None),
            (4, 2, 24, Some(19), Some(0.5)),
        ] {
            let scoring = Scoring { window, scale: 0.2, cap };
            let shape = CacheShape { layers: 2, kv_heads, head_dim };
            let (width, out_width) = ((heads + 2 * kv_heads) * head_dim, heads * head_dim);
            let input = random(&mut rng, TOKENS * width);
            let chunks = [TOKENS, 1, 29, 5].into_iter().cycle();
            let results = cpus().into_iter().zip(chunks).map(|(mut cpu, chunk)| {
                let mut pages = [0, 1, 2, 3, 4, 5];
                rng.shuffle(&mut pages);
                let mut cache = KvCache::new(shape, pages.len()).unwrap();
                cache.fill_with_nan();
                let mut out = vec![f32::NAN; TOKENS * out_width];
                for (index, out) in out.chunks_mut(chunk * out_width).enumerate() {
                    let positions = index * chunk..TOKENS.min((index + 1) * chunk);
                    let rows = Rows::new(&input[positions.start * width..positions.end * width], width);
                    let slot = |at: usize| Slot { page: pages[at / PAGE_TOKENS], token: at % PAGE_TOKENS };
                    cpu.store_kv(&mut cache, 1, rows, &positions.clone().map(slot).collect::<Vec<_>>());
                    let queries = [Queries { positions, pages: &pages }];
                    cpu.attend(&cache, 1, scoring, &queries, rows, RowsMut::new(out, out_width));
                }
                out
            });
            let results: Vec<_> = results.collect();
            let rows: Vec<_> = input.chunks(width).collect();
            assert_close(&results[0], &reference(&rows, heads, shape, scoring), 1e-5);
            assert!(results.iter().all(|result| *result == results[0]), "{shape:?}");
        }
    }
}

//! The host's sampler as libtorch's operations, for many rows at once.
//!
//! Weights are summed as integers. A GPU adds floats in no fixed order, so their running sum could rise at a token that
//! a filter has dropped, and the draw could land there.

use tch::{Kind, TchError, Tensor};

use crate::llm::sampling::Draw;
use crate::torch::scalar;

type Result<T> = std::result::Result<T, TchError>;

/// How many numbers [`encode`] makes of a draw.
pub const DRAW_WIDTH: usize = 5;
/// What a row gets when all its logits are NaN or minus infinity.
const NO_TOKEN: i64 = -1;
/// The likeliest token's weight. The sum over millions of tokens still fits 63 bits.
const UNIT_WEIGHT: f64 = (1u64 << 40) as f64;
/// Sorting takes many times the memory of the logits, so only this many rows are sampled at a time.
const PASS_ROWS: usize = 32;
const PASS_BYTES_PER_LOGIT: usize = 64;

pub fn scratch_bytes(rows: usize, vocab_size: usize) -> usize {
    rows.min(PASS_ROWS) * vocab_size * PASS_BYTES_PER_LOGIT
}

/// How much work a step's draws need. Each method also serves the draws of those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Method {
    Greedy,
    /// With a temperature, and perhaps min-p.
    Weighted,
    /// With top-k or top-p too.
    Sorted,
}

impl Method {
    pub fn of(draw: Draw) -> Self {
        match draw {
            Draw::Greedy => Self::Greedy,
            Draw::Random { top_k: 0, top_p: 1.0, .. } => Self::Weighted,
            Draw::Random { .. } => Self::Sorted,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Greedy => "greedy",
            Self::Weighted => "weighted",
            Self::Sorted => "sorted",
        }
    }
}

/// The bits of doubles, so that they can go up among a step's indices. A greedy draw is all zeros.
pub fn encode(draw: Draw) -> [i64; DRAW_WIDTH] {
    let Draw::Random { temperature, top_k, top_p, min_p, fraction } = draw else { return [0; DRAW_WIDTH] };
    let scale = temperature.recip().min(f32::MAX);
    let top_k = if top_k == 0 { f64::INFINITY } else { top_k as f64 };
    [scale.into(), top_k, top_p.into(), min_p.into(), fraction].map(|number| number.to_bits() as i64)
}

pub fn decode(token: i64) -> Option<u32> {
    u32::try_from(token).ok()
}

/// From `[rows, vocabulary]` logits and `[rows, DRAW_WIDTH]` encoded draws, gives each row's token for [`decode`].
pub fn sample(logits: &Tensor, draws: &Tensor, method: Method) -> Result<Tensor> {
    let passes = logits.f_split(PASS_ROWS as i64, 0)?.into_iter().zip(draws.f_split(PASS_ROWS as i64, 0)?);
    let tokens = passes.map(|(logits, draws)| sample_pass(&logits, &draws, method));
    Tensor::f_cat(&tokens.collect::<Result<Vec<_>>>()?, 0)?.f_view([-1])
}

fn sample_pass(logits: &Tensor, draws: &Tensor, method: Method) -> Result<Tensor> {
    let logits = logits.f_nan_to_num(f64::NEG_INFINITY, f64::from(f32::MAX), f64::NEG_INFINITY)?;
    let (largest, mut tokens) = logits.f_max_dim(1, true)?;
    if method != Method::Greedy {
        let columns = draws.f_view_dtype(Kind::Double)?.f_split(1, 1)?;
        let [scale, top_k, top_p, min_p, fraction] = &columns[..] else {
            unreachable!("a draw has five numbers")
        };
        let weigh = |logits: &Tensor| -> Result<[Tensor; 2]> {
            let mut weights = logits.f_sub(&largest)?.f_mul_(&scale.f_to_kind(Kind::Float)?)?.f_exp_()?;
            let is_likely = weights.f_ge_tensor(&min_p.f_to_kind(Kind::Float)?)?;
            Ok([weights.f_mul_(&scalar(UNIT_WEIGHT)?)?.f_to_kind(Kind::Int64)?, is_likely])
        };
        let weights = if method == Method::Sorted {
            // Among equals the lowest id comes first, as on the host.
            let (sorted, ids) = logits.f_sort_stable(true, 1, true)?;
            let [weights, is_likely] = weigh(&sorted)?;
            let kept = keep_top(weights, top_k, top_p)?.f_mul_(&is_likely)?;
            kept.f_empty_like()?.f_scatter_(1, &ids, &kept)?
        } else {
            let [mut weights, is_likely] = weigh(&logits)?;
            weights.f_mul_(&is_likely)?
        };
        tokens = pick(&weights, fraction)?.f_where_self(&scale.f_gt_tensor(&scalar(0.0)?)?, &tokens)?;
    }
    tokens.f_masked_fill_tensor_(&largest.f_isneginf()?, &scalar(NO_TOKEN)?)
}

/// Keeps the first `top_k` of each row's falling weights, and of those the fewest that hold `top_p` of their sum.
fn keep_top(mut weights: Tensor, top_k: &Tensor, top_p: &Tensor) -> Result<Tensor> {
    let ranks = Tensor::f_internal_dim_arange(&weights, 1)?;
    let mut weights = weights.f_mul_(&ranks.f_lt_tensor(top_k)?)?;
    let mut sums = weights.f_cumsum(1, Kind::Int64)?;
    let mass = sums.f_narrow(1, -1, 1)?.f_mul(top_p)?.f_ceil()?.f_to_kind(Kind::Int64)?;
    let is_needed = sums.f_sub_(&weights)?.f_lt_tensor(&mass)?;
    weights.f_mul_(&is_needed)
}

/// The token at `fraction` of the way through each row's weights.
fn pick(weights: &Tensor, fraction: &Tensor) -> Result<Tensor> {
    let sums = weights.f_cumsum(1, Kind::Int64)?;
    let total = sums.f_narrow(1, -1, 1)?;
    // The product is rounded, and must not reach the total.
    let point = total.f_mul(fraction)?.f_to_kind(Kind::Int64)?.f_minimum(&total.f_sub(&scalar(1i64)?)?)?;
    point.f_searchsorted(&sums, false, true, "right", None::<Tensor>)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::llm::sampling::{Sampler, SamplingParams, Scratch};

    const VOCAB_SIZE: usize = 700;

    fn on_device(logits: &[f32], draws: &[Draw], method: Method) -> Vec<Option<u32>> {
        let rows = draws.len() as i64;
        let draws: Vec<_> = draws.iter().copied().flat_map(encode).collect();
        let (logits, draws) = (Tensor::from_slice(logits), Tensor::from_slice(&draws));
        let tokens = sample(&logits.view([rows, -1]), &draws.view([rows, -1]), method).unwrap();
        Vec::try_from(tokens).unwrap().into_iter().map(decode).collect()
    }

    /// With many ties, as 16-bit logits have, and sometimes with values that are no numbers.
    fn some_logits(rng: &mut fastrand::Rng) -> Vec<f32> {
        let mut logits: Vec<_> = (0..VOCAB_SIZE).map(|_| (rng.f32().powi(3) * 64.0).round() / 8.0).collect();
        match rng.u8(..12) {
            0 => logits.fill(f32::NAN),
            1 => logits.fill(f32::NEG_INFINITY),
            2 => logits[rng.usize(..VOCAB_SIZE)] = f32::INFINITY,
            3..6 => logits.iter_mut().step_by(3).for_each(|logit| *logit = f32::NAN),
            _ => {}
        }
        logits
    }

    #[test]
    fn each_method_picks_the_hosts_token_for_every_draw_that_it_serves() {
        let mut rng = fastrand::Rng::with_seed(3);
        for method in [Method::Greedy, Method::Weighted, Method::Sorted] {
            let (mut logits, mut draws, mut expected) = (Vec::new(), Vec::new(), Vec::new());
            while draws.len() < 10 * PASS_ROWS + 3 {
                let params = SamplingParams {
                    temperature: rng.choice([0.0, 1e-42, 0.3, 1.0, 1.0, 2.5, 100.0]).unwrap(),
                    top_k: rng.choice([0, 0, 0, 1, 2, 40, VOCAB_SIZE, usize::MAX]).unwrap(),
                    top_p: rng.choice([1.0, 1.0, 1e-30, 0.3137, 0.9013]).unwrap(),
                    min_p: rng.choice([0.0, 0.0, 0.05, 1.0]).unwrap(),
                    ..SamplingParams::default()
                };
                let mut sampler = Sampler::new(&params, rng.u64(..), &[], &[]);
                let Some(draw) = sampler.draw().filter(|&draw| Method::of(draw) <= method) else { continue };
                let mut row = some_logits(&mut rng);
                logits.extend(&row);
                draws.push(draw);
                expected
                    .push(sampler.sample(&mut row, &mut Scratch::default()).ok().map(|sample| sample.token));
            }
            for (row, token) in on_device(&logits, &draws, method).into_iter().enumerate() {
                assert_eq!(token, expected[row], "{method:?}, row {row}: {:?}", draws[row]);
            }
        }
    }

    #[test]
    fn both_ends_land_on_a_token_with_weight() {
        let mut logits = [f32::NEG_INFINITY; VOCAB_SIZE];
        (logits[300], logits[500]) = (0.1, 0.7);
        for (fraction, token) in [(0.0, 300), (1.0, 500)] {
            let draw = Draw::Random { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, fraction };
            assert_eq!(on_device(&logits, &[draw], Method::Weighted), [Some(token)]);
        }
    }
}

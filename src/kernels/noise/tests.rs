use super::*;
use crate::api::Number;

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

/// The formula of docs/manifest.md, one element at a time.
fn formula(distribution: Distribution, dtype: DType, keys: &[u64], width: usize) -> Vec<u8> {
    let bits = [11, 8, 24, 53][FLOATS.iter().position(|&float| float == dtype).unwrap()];
    let mut data = Vec::new();
    for (key, element) in keys.iter().flat_map(|key| (0..width as u64).map(move |element| (key, element))) {
        let u = |index: u64, bits: u32| {
            (mix(key.wrapping_add((index + 1).wrapping_mul(GAMMA))) >> (64 - bits)) as f64
                / (1u64 << bits) as f64
        };
        let value = match distribution {
            Distribution::Uniform => u(element, bits),
            Distribution::Normal => {
                let radius = (-2.0 * libm::log(1.0 - u(element & !1, 53))).sqrt();
                let (sine, cosine) = libm::sincos(TAU * u(element | 1, 53));
                radius * if element % 2 == 0 { cosine } else { sine }
            }
        };
        dtype.write(Number::Float(value), &mut data).unwrap();
    }
    data
}

#[track_caller]
fn assert_follows_the_formula(distribution: Distribution, dtype: DType, keys: &[u64], width: usize) {
    let expected = formula(distribution, dtype, keys, width);
    for isa in Isa::available() {
        let mut out = vec![0xAA; expected.len()];
        Noise { distribution, dtype, isa }.fill(keys, &mut out);
        let differs = out.iter().zip(&expected).position(|(got, expected)| got != expected);
        assert_eq!(differs, None, "{distribution:?} {dtype} by {isa:?}, {} rows of {width}", keys.len());
    }
}

/// The key whose word for `element` is `word`.
fn key_giving(element: usize, mut word: u64) -> u64 {
    let unshift = |word: u64, by: u32| word ^ word >> by ^ word >> (2 * by);
    word = unshift(word, 31).wrapping_mul(0x3196_42B2_D24D_8EC3);
    word = unshift(word, 27).wrapping_mul(0x96DE_1B17_3F11_9089);
    unshift(word, 30).wrapping_sub(counter(0, element))
}

/// Words on both sides of every place where the vector path changes its case, and of its ends.
fn edges() -> Vec<u64> {
    let eighths = (0..8).map(|eighth| eighth << 61);
    let splits = (0..53).flat_map(|k| [1.0, FRAC_1_SQRT_2].map(|m| 1.0 - m / (1u64 << k) as f64));
    let centres =
        eighths.chain(splits.map(|u| (u * 2f64.powi(64)) as u64)).chain((11..64).map(|bit| 1 << bit));
    centres.flat_map(|centre: u64| (-2..=2).map(move |step| centre.wrapping_add_signed(step << 11))).collect()
}

#[test]
fn every_path_gives_the_formulas_bits_however_rows_and_tasks_fall() {
    assert!(openmp::is_present());
    let mut rng = fastrand::Rng::with_seed(1);
    let shapes = [(0, 0), (2, 0), (1, 1), (5, 3), (3, BLOCK + 1), (300, 111), (3, 2 * TASK + 1)];
    for (rows, width) in shapes {
        let keys: Vec<_> = (0..rows).map(|_| rng.u64(..)).collect();
        for dtype in FLOATS {
            assert_follows_the_formula(Distribution::Normal, dtype, &keys, width);
            assert_follows_the_formula(Distribution::Uniform, dtype, &keys, width);
        }
    }
}

#[test]
fn the_extremes_of_the_radius_and_the_axes_of_the_angle_give_the_formulas_bits() {
    assert_eq!(words(key_giving(1, 77), 0)[1], 77);
    let keys: Vec<_> = edges().into_iter().flat_map(|word| [0, 1].map(|at| key_giving(at, word))).collect();
    for dtype in FLOATS {
        assert_follows_the_formula(Distribution::Normal, dtype, &keys, 2);
    }
}

#[test]
fn estimates_keep_within_half_of_their_bound_and_few_are_in_doubt() {
    let (mut rng, edges) = (fastrand::Rng::with_seed(2), edges());
    let mut cases: Vec<_> = (0..200_000).map(|_| [rng.u64(..), rng.u64(..)]).collect();
    let narrowing = Narrowing::of(DType::F32);
    let in_doubt = cases.iter().filter(|words| estimate(radius(words[0]), words[1], narrowing).1).count();
    assert!((1..200).contains(&in_doubt), "{in_doubt} were in doubt");
    cases.extend(edges.iter().flat_map(|&word| edges[..40].iter().map(move |&angle| [word, angle])));
    for words in cases {
        let radius = radius(words[0]);
        for (estimate, exact) in direction(words[1]).into_iter().zip(exact(words)) {
            assert!((radius * estimate - exact).abs() <= radius * TOLERANCE / 2.0, "{words:x?}");
        }
    }
}

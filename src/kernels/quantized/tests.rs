use half::f16;

use super::formats::{Format, with_format};
use super::lanes::GROUP;
use crate::kernels::testing::{assert_close, cpus, random};
use crate::kernels::{Arena, Cpu, Epilogue, Matrix, WeightType};

const TYPES: [WeightType; 8] = {
    use WeightType::*;
    [Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q4K, Q5K, Q6K]
};

/// A matrix whose blocks are made of `byte`, but for their scales, and each output's weights.
fn matrix(
    weight_type: WeightType,
    (outputs, inputs): (usize, usize),
    mut byte: impl FnMut() -> u8,
) -> (Matrix, Vec<Vec<f32>>) {
    let (halves, are_last) = with_format!(weight_type, |F| (F::HALVES, F::HALVES_LAST));
    let block_bytes = weight_type.bytes(weight_type.block_len());
    let mut arena = Arena::new(Matrix::bytes(weight_type, outputs, inputs)).unwrap();
    let mut matrix = Matrix::zeroed(&mut arena, weight_type, outputs, inputs);
    let rows = (0..outputs).map(|output| {
        let mut bytes: Vec<u8> = (0..weight_type.bytes(inputs)).map(|_| byte()).collect();
        for block in bytes.chunks_exact_mut(block_bytes) {
            let at = if are_last { block_bytes - 2 * halves } else { 0 };
            for half in block[at..][..2 * halves].as_chunks_mut().0 {
                *half = f16::from_f32((f32::from(half[0]) - 100.5) / 1e5).to_le_bytes();
            }
        }
        matrix.set_row(output, &bytes);
        weight_type.decode(&bytes)
    });
    let rows = rows.collect();
    (matrix, rows)
}

fn multiply(cpu: &mut Cpu, input: &[f32], matrix: &Matrix) -> Vec<f32> {
    let mut out = vec![f32::NAN; input.len() / matrix.inputs * matrix.outputs];
    cpu.product(input, std::slice::from_ref(matrix), None, Epilogue::Store, &mut out);
    out
}

/// Checks against the decoded weights times the rounded inputs, in f64.
#[track_caller]
fn assert_product(got: &[f32], input: &[f32], weights: &[Vec<f32>]) {
    let round = |group: &[f32]| {
        let largest = group.iter().fold(1e-30, |most, value| value.abs().max(most));
        let codes = group.iter().map(|value| (value * (127.0 / largest)).round_ties_even());
        codes.map(|code| f64::from(code) * f64::from(largest) / 127.0).collect::<Vec<_>>()
    };
    let rounded: Vec<f64> = input.chunks(GROUP).flat_map(round).collect();
    let dot = |x: &[f64], w: &[f32]| x.iter().zip(w).map(|(x, &w)| x * f64::from(w)).sum::<f64>() as f32;
    let expected: Vec<_> =
        rounded.chunks(weights[0].len()).flat_map(|x| weights.iter().map(|w| dot(x, w))).collect();
    assert_close(got, &expected, 1e-5 * expected.iter().fold(1.0, |most, value| value.abs().max(most)));
}

#[test]
fn a_row_has_the_same_right_bits_alone_and_in_any_batch_on_every_cpu() {
    let (mut rng, mut cpus) = (fastrand::Rng::with_seed(1), cpus());
    for weight_type in TYPES {
        for rows in [0, 2, 3, 7, 37] {
            let (outputs, inputs) =
                (rng.usize(1..if rows < 7 { 90 } else { 20 }), weight_type.block_len() * rng.usize(1..4));
            let (matrix, weights) = matrix(weight_type, (outputs, inputs), || rng.u8(..));
            let input = random(&mut rng, rows * inputs);
            let best = cpus.last_mut().unwrap();
            let alone: Vec<_> = input.chunks(inputs).flat_map(|row| multiply(best, row, &matrix)).collect();
            assert_product(&alone, &input, &weights);
            for cpu in &mut cpus {
                assert_eq!(
                    multiply(cpu, &input, &matrix),
                    alone,
                    "{weight_type}, {rows} x {inputs} x {outputs}"
                );
            }
        }
    }
}

#[test]
fn the_largest_codes_do_not_overflow() {
    let input = [[1.0; 256], [-1.0; 256], [0.0; 256]].concat();
    for mut cpu in cpus() {
        for (weight_type, byte) in TYPES.into_iter().flat_map(|t| [0, 0x7f, 0x80, 0xff].map(|byte| (t, byte)))
        {
            let (matrix, weights) = matrix(weight_type, (1, 256), || byte);
            assert_product(&multiply(&mut cpu, &input, &matrix), &input, &weights);
        }
    }
}

#[test]
fn an_input_that_is_not_finite_spoils_its_own_row_and_no_other() {
    let mut rng = fastrand::Rng::with_seed(2);
    for (weight_type, bad) in TYPES.into_iter().flat_map(|t| [f32::NAN, f32::INFINITY].map(|bad| (t, bad))) {
        let (matrix, weights) = matrix(weight_type, (3, 256), || rng.u8(..));
        let mut input = random(&mut rng, 2 * 256);
        input[41] = bad;
        for mut cpu in cpus() {
            let out = multiply(&mut cpu, &input, &matrix);
            assert!(out[..3].iter().all(|value| !value.is_finite()), "{weight_type}: {out:?}");
            assert_product(&out[3..], &input[256..], &weights);
        }
    }
}

#[test]
fn lookup_returns_the_row_that_was_set() {
    let mut rng = fastrand::Rng::with_seed(3);
    for weight_type in TYPES {
        let (matrix, weights) = matrix(weight_type, (19, 512), || rng.u8(..));
        for (output, expected) in weights.iter().enumerate() {
            let mut row = vec![0.0; 512];
            matrix.add_row_to(output, &mut row);
            assert_eq!(&row, expected);
        }
    }
}

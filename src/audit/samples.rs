//! The rows that an audit gives a model. They must differ, or a program that mixes rows would not show it.

use fastrand::Rng;

use crate::api::{DType, Number, Result, Tensor, TensorInfo, invalid, quoted, unknown_name};
use crate::program::{self, Init, Input, Manifest, NamedTensors};

/// Larger batches repeat these rows.
pub const DISTINCT_ROWS: usize = 8;

/// Reads the user's samples, given what the model takes.
pub type SampleReader<'a> = &'a dyn Fn(&[TensorInfo]) -> Result<NamedTensors>;

pub struct Samples(NamedTensors);

impl Samples {
    /// The user's samples, or else several guesses to try in turn.
    pub fn candidates(manifest: &Manifest, read: SampleReader<'_>) -> Result<Vec<Self>> {
        let (real, made_up) = (read_real(manifest, read)?, program::made_up_rows(manifest));
        let varied = made_up.iter().map(|row| Self::varied(manifest, row, &real));
        if !real.is_empty() {
            return varied.take(1).collect();
        }
        // The warm-up's own rows come last, so that whatever the server would accept passes here too.
        varied.chain(made_up.iter().cloned().map(|row| Ok(Self(row)))).collect()
    }

    pub fn batch(&self, rows: &[usize]) -> NamedTensors {
        let pick = |tensor: &Tensor| {
            let data: Vec<_> = rows.iter().map(|&row| row_of(tensor, row % tensor.shape()[0])).collect();
            with_rows(tensor, rows.len(), data.concat())
        };
        self.0.iter().map(|(name, tensor)| (name.clone(), pick(tensor))).collect()
    }

    pub fn rows_differ(&self) -> bool {
        let differs =
            |tensor: &Tensor| (1..tensor.shape()[0]).any(|row| row_of(tensor, row) != row_of(tensor, 0));
        self.0.iter().any(|(_, tensor)| differs(tensor))
    }

    /// The shapes of the inputs that have free dimensions, such as "`x` [8, 3]".
    pub fn free_shapes(&self, manifest: &Manifest) -> Vec<String> {
        let free = self.0.iter().filter(|(name, _)| !input_named(manifest, name).signature.is_fixed());
        free.map(|(name, tensor)| format!("{} {:?}", quoted(name), &tensor.shape()[1..])).collect()
    }

    fn varied(manifest: &Manifest, made_up: &NamedTensors, real: &NamedTensors) -> Result<Self> {
        let mut rng = Rng::with_seed(0);
        let mut samples = Self(Vec::new());
        for (name, tensor) in real.iter().chain(made_up.iter().filter(|(name, _)| !has(real, name))) {
            let input = input_named(manifest, name);
            let known = input.example.is_some() || has(real, name);
            samples.0.push((name.clone(), vary(input, tensor, known, &mut rng)?));
        }
        if samples.rows_differ() {
            return Ok(samples);
        }
        // Nothing that a client must send tells rows apart, so begin them from different states.
        for input in &manifest.step.inputs {
            let name = &input.signature.name;
            let Some(Init::Value(value)) = &input.init else { continue };
            if value.dtype().is_float() && !has(&samples.0, name) {
                let row = value.clone().reshaped([&[1], value.shape()].concat().into())?;
                samples.0.push((name.clone(), vary(input, &row, true, &mut rng)?));
            }
        }
        Ok(samples)
    }
}

fn read_real(manifest: &Manifest, read: SampleReader<'_>) -> Result<NamedTensors> {
    let sendable = || manifest.inputs().filter(|input| input.fill.is_none());
    let infos = |all: bool| -> Vec<_> {
        sendable().filter(|input| all || input.lacks_default()).map(|input| input.signature.info()).collect()
    };
    // A value with no name is for the only input that is required.
    let real = read(&infos(true)).or_else(|error| read(&infos(false)).map_err(|_| error))?;
    for (name, tensor) in &real {
        let Some(input) = sendable().find(|input| input.signature.name == *name) else {
            let known = sendable().map(|input| input.signature.name.as_str());
            return Err(invalid!("--inputs: {}", unknown_name("input", name, known)));
        };
        let accepted = match input.accept(tensor, &["rows"], usize::MAX) {
            Ok(_) if tensor.shape()[0] == 0 => Err(invalid!("expected at least one row, got none")),
            accepted => accepted,
        };
        accepted.map_err(|error| error.about(format_args!("--inputs: input {}", quoted(name))))?;
    }
    Ok(real)
}

/// Keeps the rows of a `known` value, and adds slightly changed copies of them. Other values are invented.
fn vary(input: &Input, value: &Tensor, known: bool, rng: &mut Rng) -> Result<Tensor> {
    let (dtype, given) = (value.dtype(), value.shape()[0]);
    let mut data = Vec::new();
    for row in 0..DISTINCT_ROWS {
        let model = row_of(value, row % given);
        if known && row < given {
            data.extend_from_slice(model);
            continue;
        }
        let mut numbers: Vec<_> = dtype.read(model).collect();
        let blank = numbers.iter().all(|number| number.to_f64() == 0.0);
        let uniform = numbers.iter().all(|&number| number == numbers[0]);
        if !known || blank || uniform && dtype.is_integer() && input.range.is_some() {
            numbers.fill_with(|| invent(input, rng));
        } else if dtype.is_float() {
            // Scaling keeps signs, zeros and NaN, which may all mean something.
            for number in &mut numbers {
                *number = within(input, Number::Float(number.to_f64() * (0.5 + rng.f64() / 2.0)));
            }
        } else {
            let shift = row % numbers.len();
            numbers.rotate_left(shift);
        }
        data.extend_from_slice(Tensor::from_numbers(dtype, value.shape()[1..].into(), numbers)?.data());
    }
    Ok(with_rows(value, DISTINCT_ROWS, data))
}

/// A number near zero, which most programs accept. A large integer could be a huge size or an index out of range.
fn invent(input: &Input, rng: &mut Rng) -> Number {
    let base = within(input, Number::Int(0));
    let sign = if input.range.is_some_and(|(_, high)| high <= base) { -1 } else { 1 };
    let number = match input.signature.dtype {
        DType::Bool => Number::Int((rng.u8(..4) > 0).into()),
        dtype if dtype.is_float() => {
            let width = input.range.map_or(1.0, |(low, high)| (high.to_f64() - low.to_f64()).min(1.0));
            Number::Float(base.to_f64() + f64::from(sign) * width * rng.f64())
        }
        _ => {
            let choices =
                input.range.map_or(2.0, |(low, high)| (high.to_f64() - low.to_f64() + 1.0).min(8.0));
            Number::Int(base.to_f64().ceil() as i128 + i128::from(sign) * (choices * rng.f64()) as i128)
        }
    };
    within(input, number)
}

fn within(input: &Input, number: Number) -> Number {
    match input.range {
        Some((low, _)) if number < low => low,
        Some((_, high)) if number > high => high,
        _ => number,
    }
}

pub fn row_of(tensor: &Tensor, row: usize) -> &[u8] {
    let row_bytes = tensor.data().len() / tensor.shape()[0];
    &tensor.data()[row * row_bytes..][..row_bytes]
}

pub fn with_rows(like: &Tensor, rows: usize, data: Vec<u8>) -> Tensor {
    Tensor::new(like.dtype(), [&[rows], &like.shape()[1..]].concat().into(), data.into())
        .expect("the data is whole rows of the same tensor")
}

fn has(values: &NamedTensors, name: &str) -> bool {
    values.iter().any(|(other, _)| other == name)
}

fn input_named<'a>(manifest: &'a Manifest, name: &str) -> &'a Input {
    manifest.inputs().find(|input| input.signature.name == name).expect("samples are of the model's inputs")
}

//! The `[[input]]` and `[[output]]` tables.

use std::fs;

use toml::{Spanned, Value};

use super::reader::Reader;
use super::syntax::{InputTable, OutputTable, Side, SignatureKeys};
use crate::api::units::show_size;
use crate::api::{DType, Error, Number, Result, Tensor, invalid, npy, quoted, unknown_name};
use crate::program::spec::{Dim, Feed, Fill, Function, Init, Input, Output, Padding, Signature};
use crate::torch;

/// Far above any real row, and low enough that no product of sizes overflows.
const LARGEST_ROW_BYTES: usize = 1 << 36;

fn number(value: &Value) -> Option<Number> {
    match value {
        Value::Integer(whole) => Some(Number::Int((*whole).into())),
        Value::Float(float) => Some(Number::Float(*float)),
        Value::Boolean(flag) => Some(Number::Int((*flag).into())),
        Value::String(text) if text.eq_ignore_ascii_case("nan") => Some(Number::Float(f64::NAN)),
        _ => None,
    }
}

impl Reader<'_> {
    pub(super) fn output(&self, table: &OutputTable) -> Result<Output> {
        Ok(Output {
            signature: self.signature(table.signature(), Some(usize::MAX))?,
            send: table.send.unwrap_or(true),
        })
    }

    pub(super) fn input(
        &self,
        table: &InputTable,
        outputs: &[Output],
        start: Option<&Function>,
    ) -> Result<Input> {
        let sizes = self.sizes("pad_to", &table.pad_to)?;
        let signature = self.signature(table.signature(), sizes.last().copied())?;
        let mut input = Input {
            range: table.range.as_ref().map(|range| self.range(range, signature.dtype)).transpose()?,
            per_step: table.per_step.as_ref().is_some_and(|flag| *flag.get_ref()),
            required: self.required(table)?,
            read_only: table.read_only,
            signature,
            padding: None,
            fill: None,
            init: None,
            feed: None,
            example: None,
        };
        input.padding = self.padding(table, &input, sizes)?;
        self.check_fits(&table.shape, &input, &input.signature.shape_near(1))?;
        input.fill = table.fill.as_ref().map(|fill| self.fill(fill, table, &input)).transpose()?;
        input.feed = self.feed(table, &input, outputs)?;
        input.init = table.init.as_ref().map(|init| self.init(init, &input, start)).transpose()?;
        input.example = table.example.as_ref().map(|name| self.row_file(name, &input)).transpose()?;
        Ok(input)
    }

    fn required(&self, table: &InputTable) -> Result<bool> {
        let Some(key) = table.required.as_ref().filter(|key| *key.get_ref()) else { return Ok(false) };
        if table.feed.is_some() || table.init.is_some() || table.fill.is_some() {
            let problem =
                "every request sends a `required` input, so it cannot have `feed`, `init` or `fill`";
            return Err(self.error(key, format!("{problem}; remove one")));
        }
        Ok(true)
    }

    pub(super) fn finite(&self, tables: &[Spanned<OutputTable>], outputs: &[Output]) -> Result<Vec<usize>> {
        let keys = tables.iter().map(|table| table.get_ref().finite.as_ref().filter(|key| *key.get_ref()));
        let marked = keys.enumerate().filter_map(|(index, key)| Some((index, key?)));
        let checked = marked.map(|(index, key)| match outputs[index].signature.dtype {
            dtype if dtype.is_float() => Ok(index),
            dtype => {
                Err(self.error(key, format!("{} is always finite; remove `finite`", dtype.torch_name())))
            }
        });
        checked.collect()
    }

    /// `init`, `example` and the warm-up make rows in host memory, which the allocator's limit does not cover.
    fn check_fits<T>(&self, key: &Spanned<T>, input: &Input, shape: &[usize]) -> Result<()> {
        let bytes = input.signature.bytes_of(input.padded_shape(shape).as_deref().unwrap_or(shape));
        if bytes <= self.origin.limit_bytes {
            return Ok(());
        }
        let (name, size, limit) =
            (&input.signature.name, show_size(bytes), show_size(self.origin.limit_bytes));
        let problem = format!(
            "one row of `{name}` takes {size}, and --memory is {limit}; check its `shape`, or raise the flag"
        );
        Err(Error::TooLarge(self.error(key, problem).to_string()))
    }

    /// Without `max_shape`, a free dimension is bounded by `default_max`, and refused if there is none.
    fn signature(&self, keys: SignatureKeys<'_>, default_max: Option<usize>) -> Result<Signature> {
        let known = || DType::all().filter(|&dtype| torch::supports(dtype));
        let dtype = known().find(|dtype| dtype.torch_name() == keys.dtype.get_ref()).ok_or_else(|| {
            self.error(
                keys.dtype,
                unknown_name("dtype", keys.dtype.get_ref(), known().map(DType::torch_name)),
            )
        })?;
        let rank = keys.shape.get_ref().len();
        if let Some(bounds) = keys.max_shape.as_ref().filter(|bounds| bounds.get_ref().len() != rank) {
            return Err(self
                .error(bounds, format!("`max_shape` must have as many sizes as `shape`, which has {rank}")));
        }
        let dims = (0..rank).map(|axis| self.dim(&keys, axis, default_max)).collect::<Result<_>>()?;
        let batch_axis = match keys.batch_axis {
            Some(axis) if *axis.get_ref() > rank => {
                return Err(self.error(
                    axis,
                    format!("`batch_axis` must be 0 to {rank} for this shape, not {}", axis.get_ref()),
                ));
            }
            axis => axis.as_ref().map_or(0, |axis| *axis.get_ref()),
        };
        let signature = Signature {
            name: keys.name.get_ref().clone(),
            dtype,
            dims,
            batch_axis,
            line: self.line(&keys.shape.span()),
        };
        if signature.least_bytes() > LARGEST_ROW_BYTES {
            return Err(
                self.error(keys.shape, "one row of this `shape` is larger than any memory; correct it")
            );
        }
        Ok(signature)
    }

    fn dim(&self, keys: &SignatureKeys<'_>, axis: usize, default_max: Option<usize>) -> Result<Dim> {
        let bound = keys.max_shape.as_ref().map(|bounds| (bounds, bounds.get_ref()[axis]));
        let name = match &keys.shape.get_ref()[axis] {
            &Value::Integer(size @ 1..) => {
                return match bound {
                    Some((bounds, max)) if max != size as usize => Err(self.error(
                        bounds,
                        format!("`max_shape` must repeat the fixed size {size} of axis {axis}, not {max}"),
                    )),
                    _ => Ok(Dim::Fixed(size as usize)),
                };
            }
            Value::Integer(-1) => None,
            Value::String(name) if name.starts_with(char::is_alphabetic) => Some(name.clone()),
            other => {
                let expected = "sizes of 1 or more, with -1 or a name for a free dimension";
                return Err(self.error(keys.shape, format!("`shape` must hold {expected}; got {other}")));
            }
        };
        match bound.map(|(_, max)| max).or(default_max) {
            Some(max @ 1..) => Ok(Dim::Free { max, name }),
            _ => Err(self.error(
                keys.shape,
                format!("the free axis {axis} needs a bound: give `max_shape`. If it is the batch axis, leave it out of `shape`"),
            )),
        }
    }

    fn range(&self, range: &Spanned<Vec<Value>>, dtype: DType) -> Result<(Number, Number)> {
        // Rounded as the values will be, so that a float32 0.1 lies within [0, 0.1].
        let bound = |value| {
            let exact = number(value)?;
            Some(dtype.encode(exact).and_then(|bytes| dtype.read(&bytes).next()).unwrap_or(exact))
        };
        match range.get_ref().iter().map(bound).collect::<Vec<_>>()[..] {
            [Some(low), Some(high)] if low <= high => Ok((low, high)),
            _ => Err(self.error(range, "`range` must be two numbers, the lower first, such as [0, 17]")),
        }
    }

    fn padding(&self, table: &InputTable, input: &Input, sizes: Vec<usize>) -> Result<Option<Padding>> {
        let Some(pad) = &table.pad else {
            return match table
                .pad_to
                .as_ref()
                .map(Spanned::span)
                .or(table.pad_side.as_ref().map(Spanned::span))
            {
                Some(span) => {
                    Err(self.error_in(&span, "`pad_to` and `pad_side` need a value to pad with; add `pad`"))
                }
                None => Ok(None),
            };
        };
        let dtype = input.signature.dtype;
        let Some((value, element)) =
            number(pad.get_ref()).and_then(|value| Some((value, dtype.encode(value)?)))
        else {
            return Err(self.error(
                pad,
                format!("`pad` must be a value of {}, not {}", dtype.torch_name(), pad.get_ref()),
            ));
        };
        if let Some(stray) = input.first_out_of_range(&element).filter(|stray| !stray.is_nan()) {
            return Err(
                self.error(pad, format!("`pad`: {}; widen `range` to hold it", input.out_of_range(stray)))
            );
        }
        if let Some(key) = &table.pad_to {
            let bounds = input
                .signature
                .dims
                .iter()
                .filter_map(|dim| if let Dim::Free { max, .. } = dim { Some(max) } else { None });
            match bounds.min() {
                None => {
                    return Err(
                        self.error(key, "`pad_to` needs a free dimension; remove it, or put -1 in `shape`")
                    );
                }
                Some(max) if sizes.last() > Some(max) => {
                    return Err(self.error(
                        key,
                        format!("`pad_to` goes past the {max} of `max_shape`; drop the larger sizes"),
                    ));
                }
                Some(_) => {}
            }
        }
        let at_start = table.pad_side.as_ref().is_some_and(|side| *side.get_ref() == Side::Start);
        Ok(Some(Padding { element, is_nan: value.is_nan(), at_start, sizes }))
    }

    fn fill(&self, fill: &Spanned<Fill>, table: &InputTable, input: &Input) -> Result<Fill> {
        let (kind, dtype) = (*fill.get_ref(), input.signature.dtype);
        let problem = if table.feed.is_some() || table.init.is_some() || input.per_step {
            "the server supplies an input with `fill`, so it cannot have `feed`, `init` or `per_step`; remove one"
        } else if !input.signature.is_fixed() {
            "an input with `fill` needs a fixed `shape`"
        } else if kind != Fill::Step && !dtype.is_float() {
            "`fill` with noise needs a float dtype, such as float32"
        } else if kind != Fill::Step && input.range.is_some() {
            "`range` is not checked for `fill` with noise; remove it"
        } else if dtype == DType::Bool {
            "`fill` with the position needs a numeric dtype, not bool"
        } else {
            return Ok(kind);
        };
        Err(self.error(fill, problem))
    }

    fn feed(&self, table: &InputTable, input: &Input, outputs: &[Output]) -> Result<Option<Feed>> {
        let Some(name) = &table.feed else {
            return table
                .window
                .as_ref()
                .map_or(Ok(None), |window| Err(self.error(window, "`window` needs `feed`; add it")));
        };
        let rank = input.signature.dims.len();
        if let Some(axis) = table.window.as_ref().filter(|axis| *axis.get_ref() >= rank) {
            return Err(self.error(
                axis,
                format!("`window` must be an axis of `shape`, below {rank}, not {}", axis.get_ref()),
            ));
        }
        let window = table.window.as_ref().map(|axis| *axis.get_ref());
        Ok(Some(Feed { output: self.source(name, name.get_ref(), outputs, input, window)?, window }))
    }

    fn init(&self, init: &Spanned<String>, input: &Input, start: Option<&Function>) -> Result<Init> {
        let (text, signature) = (init.get_ref(), &input.signature);
        if text.ends_with(".npy") {
            return self.row_file(init, input).map(Init::Value);
        }
        if let Some(name) = text.strip_prefix("start.") {
            let start = start.ok_or_else(|| {
                self.error(init, format!("{} needs a [start] program; add one", quoted(text)))
            })?;
            return self.source(init, name, &start.outputs, input, None).map(Init::Start);
        }
        if text != "zeros" {
            return Err(self.error(
                init,
                format!("`init` must be \"zeros\", a .npy file or \"start.NAME\", not {}", quoted(text)),
            ));
        }
        if !signature.is_fixed() {
            return Err(self.error(
                init,
                "`init = \"zeros\"` does not say how long a free dimension is; give a .npy file",
            ));
        }
        let shape = signature.shape_near(0);
        let zeros = Tensor::new(signature.dtype, shape.clone(), vec![0; signature.bytes_of(&shape)].into())?;
        let zeros = input.accept(&zeros, &[], usize::MAX);
        zeros
            .map(Init::Value)
            .map_err(|error| self.error(init, format!("`init`: {error}; give a .npy file, or widen `range`")))
    }

    fn row_file(&self, name: &Spanned<String>, input: &Input) -> Result<Tensor> {
        // NumPy has no bfloat16, and makes float64 unasked.
        let dtype = input.signature.dtype;
        let convert = |row: Tensor| {
            if row.dtype().is_float() && dtype.is_float() { row.converted(dtype) } else { Ok(row) }
        };
        let refuse = |error| {
            let fix = "save one row of the input, with no batch axis";
            self.error(name, format!("{}: {error}; {fix}", quoted(name.get_ref())))
        };
        let bytes = fs::read(self.file(name, name.get_ref())?.path).map_err(|error| invalid!("{error}"));
        let row = bytes.and_then(|bytes| convert(npy::read(&bytes)?)).map_err(refuse)?;
        self.check_fits(name, input, row.shape())?;
        input.accept(&row, &[], usize::MAX).map_err(refuse)
    }

    /// Finds the output that gives `input` its value, and checks that it can.
    fn source(
        &self,
        key: &Spanned<String>,
        name: &str,
        outputs: &[Output],
        input: &Input,
        window: Option<usize>,
    ) -> Result<usize> {
        let names = || outputs.iter().map(|output| output.signature.name.as_str());
        let index = names()
            .position(|known| known == name)
            .ok_or_else(|| self.error(key, unknown_name("output", name, names())))?;
        let (from, to) = (&outputs[index].signature, &input.signature);
        let (mut given, mut wanted) = (from.dims.clone(), to.dims.clone());
        if let Some(axis) = window {
            if given.len() == wanted.len() {
                given.remove(axis);
            }
            wanted.remove(axis);
        }
        // A free dimension is checked once its size is known.
        let fits = |(given, wanted): (&Dim, &Dim)| match (given, wanted) {
            (Dim::Fixed(given), Dim::Fixed(wanted)) => {
                given == wanted || given < wanted && input.padding.is_some() && window.is_none()
            }
            (Dim::Fixed(given), Dim::Free { max, .. }) => given <= max,
            (Dim::Free { .. }, _) => true,
        };
        if from.dtype == to.dtype && given.len() == wanted.len() && given.iter().zip(&wanted).all(fits) {
            return Ok(index);
        }
        let show = |signature: &Signature| {
            format!("`{}` is {} {}", signature.name, signature.dtype.torch_name(), signature.describe(&[]))
        };
        let fix = if window.is_some() {
            "make them agree apart from the `window` axis"
        } else {
            "make them agree, or add `window`"
        };
        Err(self.error(key, format!("the output {}, but the input {}; {fix}", show(from), show(to))))
    }
}

//! What may follow the name of a requested output: `[slices]`, `:over steps` and `:over members`.

use std::fmt;

use super::{DType, Result, Shape, invalid, quoted, unknown_name};

/// One axis of NumPy's basic indexing. A negative number counts from the end.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Index {
    At(i64),
    Slice {
        start: Option<i64>,
        stop: Option<i64>,
        stride: i64,
    },
    /// `...`, which stands for the axes that the others leave out.
    Ellipsis,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OverSteps {
    Sum,
    Mean,
    Min,
    Max,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum OverMembers {
    Mean,
    Std,
    Min,
    Max,
    Quantile(f64),
    Above(f64),
}

const OVER_STEPS: [(&str, OverSteps); 4] = [
    ("sum_steps", OverSteps::Sum),
    ("mean_steps", OverSteps::Mean),
    ("min_steps", OverSteps::Min),
    ("max_steps", OverSteps::Max),
];
const OVER_MEMBERS: [(&str, OverMembers); 4] = [
    ("mean", OverMembers::Mean),
    ("std", OverMembers::Std),
    ("min", OverMembers::Min),
    ("max", OverMembers::Max),
];
const WHOLE_AXIS: Index = Index::Slice { start: None, stop: None, stride: 1 };

/// The default is the tensor as it stands.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Expression {
    pub indexes: Vec<Index>,
    pub over_steps: Option<OverSteps>,
    pub over_members: Option<OverMembers>,
}

/// The elements that an [`Index`] takes from an axis of known size.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Selection {
    pub first: usize,
    /// `None` for an integer, whose axis goes.
    pub count: Option<usize>,
    pub stride: usize,
}

impl Expression {
    /// What is left of `text` after `name`, if `text` is that name or an expression on it.
    pub fn after_name<'a>(text: &'a str, name: &str) -> Option<&'a str> {
        text.strip_prefix(name).filter(|rest| rest.is_empty() || rest.trim_start().starts_with(['[', ':']))
    }

    /// `text` is what follows the name.
    pub fn parse(text: &str) -> Result<Self> {
        let (mut expression, mut rest) = (Self::default(), text.trim());
        if let Some(opened) = rest.strip_prefix('[') {
            let (inside, after) =
                opened.split_once(']').ok_or_else(|| invalid!("the `[` is never closed"))?;
            let inside = inside.trim_end();
            let items = inside.strip_suffix(',').unwrap_or(inside).split(',');
            (expression.indexes, rest) = (items.map(index).collect::<Result<_>>()?, after.trim_start());
        }
        if expression.indexes.iter().filter(|&&index| index == Index::Ellipsis).count() > 1 {
            return Err(invalid!("expected at most one `...`"));
        }
        let mut parts = rest.split(':');
        if parts.next().is_some_and(|before| !before.is_empty()) {
            return Err(invalid!("expected `:` and a reduction, got {}", quoted(rest)));
        }
        parts.try_for_each(|part| expression.add_reduction(part.trim()))?;
        Ok(expression)
    }

    fn add_reduction(&mut self, word: &str) -> Result<()> {
        let is_in_order = match OVER_STEPS.iter().find(|(name, _)| *name == word) {
            Some(&(_, reduction)) => {
                self.over_steps.replace(reduction).is_none() && self.over_members.is_none()
            }
            None => self.over_members.replace(over_members(word)?).is_none(),
        };
        if !is_in_order {
            return Err(invalid!(
                "{} is out of place: expected at most one reduction over steps, and then one over members",
                quoted(word)
            ));
        }
        Ok(())
    }

    pub fn is_plain(&self) -> bool {
        self.indexes.is_empty() && !self.reduces()
    }

    pub fn reduces(&self) -> bool {
        self.over_steps.is_some() || self.over_members.is_some()
    }

    /// Whether it can index a row of this shape.
    pub fn check(&self, shape: &[usize]) -> Result<()> {
        if self.indexed_axes() > shape.len() {
            return Err(invalid!(
                "it indexes {} axes, and one row has {}; leave out the axes for rows, members and steps",
                self.indexed_axes(),
                shape.len()
            ));
        }
        for (axis, (index, &size)) in self.by_axis(shape.len()).zip(shape).enumerate() {
            if let Index::At(at) = index
                && !(-(size as i128)..size as i128).contains(&at.into())
            {
                return Err(invalid!("the index {at} is outside axis {axis}, whose size is {size}"));
            }
        }
        Ok(())
    }

    /// One for each axis. Only those for a shape that has passed [`Self::check`] lie inside it.
    pub fn selections(&self, shape: &[usize]) -> impl Iterator<Item = Selection> {
        self.by_axis(shape.len()).zip(shape).map(|(index, &size)| {
            let place = |at: i64| match at.unsigned_abs() as usize {
                distance if at < 0 => size.saturating_sub(distance),
                distance => distance.min(size),
            };
            match index {
                Index::At(at) => Selection { first: place(at), count: None, stride: 1 },
                Index::Slice { start, stop, stride } => {
                    let (first, end) = (start.map_or(0, place), stop.map_or(size, place));
                    // A longer stride would take no other element, and could overflow.
                    let stride = (stride as usize).min(size.max(1));
                    Selection { first, count: Some(end.saturating_sub(first).div_ceil(stride)), stride }
                }
                Index::Ellipsis => unreachable!("it has been replaced"),
            }
        })
    }

    /// What it leaves of one row.
    pub fn shape(&self, shape: &[usize]) -> Shape {
        self.selections(shape).filter_map(|selection| selection.count).collect()
    }

    pub fn dtype(&self, dtype: DType) -> DType {
        let dtype = self.over_steps.map_or(dtype, |reduction| reduction.dtype(dtype));
        self.over_members.map_or(dtype, |reduction| reduction.dtype(dtype))
    }

    fn indexed_axes(&self) -> usize {
        self.indexes.iter().filter(|&&index| index != Index::Ellipsis).count()
    }

    fn by_axis(&self, rank: usize) -> impl Iterator<Item = Index> {
        let mut sides = self.indexes.split(|&index| index == Index::Ellipsis);
        let (before, after) = (sides.next().unwrap_or_default(), sides.next().unwrap_or_default());
        let between = std::iter::repeat_n(&WHOLE_AXIS, rank.saturating_sub(self.indexed_axes()));
        before.iter().chain(between).chain(after).copied()
    }
}

impl OverSteps {
    pub fn dtype(self, dtype: DType) -> DType {
        match self {
            Self::Min | Self::Max => dtype,
            Self::Sum if !dtype.is_float() => DType::I64,
            Self::Sum | Self::Mean => float_for(dtype),
        }
    }
}

impl OverMembers {
    pub fn dtype(self, dtype: DType) -> DType {
        if matches!(self, Self::Min | Self::Max) { dtype } else { float_for(dtype) }
    }
}

fn float_for(dtype: DType) -> DType {
    if dtype == DType::F64 { dtype } else { DType::F32 }
}

fn index(text: &str) -> Result<Index> {
    let expected =
        || invalid!("expected an integer or a slice such as `8:24:2`, got {}", quoted(text.trim()));
    let number = |part: &str| match part.trim() {
        "" => Ok(None),
        digits => digits.parse::<i64>().map(Some).map_err(|_| expected()),
    };
    if text.trim() == "..." {
        return Ok(Index::Ellipsis);
    }
    match text.splitn(4, ':').map(number).collect::<Result<Vec<_>>>()?[..] {
        [Some(at)] => Ok(Index::At(at)),
        [start, stop] | [start, stop, None] => Ok(Index::Slice { start, stop, stride: 1 }),
        [start, stop, Some(stride @ 1..)] => Ok(Index::Slice { start, stop, stride }),
        [_, _, Some(stride)] => Err(invalid!("expected a stride of 1 or more, got {stride}")),
        _ => Err(expected()),
    }
}

fn over_members(word: &str) -> Result<OverMembers> {
    let number = |text: &str| text.trim().parse::<f64>().ok().filter(|number| !number.is_nan());
    if let Some(&(_, reduction)) = OVER_MEMBERS.iter().find(|(name, _)| *name == word) {
        Ok(reduction)
    } else if let Some(level) = word.strip_prefix('q').and_then(number) {
        let is_valid = (0.0..=1.0).contains(&level);
        is_valid.then_some(OverMembers::Quantile(level)).ok_or_else(|| {
            invalid!("expected a quantile from `q0` to `q1`, such as `q0.9`, got {}", quoted(word))
        })
    } else if let Some(threshold) =
        word.strip_prefix("above(").and_then(|rest| rest.strip_suffix(')')).and_then(number)
    {
        Ok(OverMembers::Above(threshold))
    } else {
        let known = OVER_STEPS.map(|(name, _)| name).into_iter().chain(OVER_MEMBERS.map(|(name, _)| name));
        Err(invalid!("{}", unknown_name("reduction", word, known.chain(["q0.9", "above(2.5)"]))))
    }
}

impl fmt::Display for Expression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bound = |bound: Option<i64>| bound.map_or(String::new(), |bound| bound.to_string());
        let indexes = self.indexes.iter().map(|index| match *index {
            Index::At(at) => at.to_string(),
            Index::Slice { start, stop, stride: 1 } => format!("{}:{}", bound(start), bound(stop)),
            Index::Slice { start, stop, stride } => format!("{}:{}:{stride}", bound(start), bound(stop)),
            Index::Ellipsis => "...".into(),
        });
        if !self.indexes.is_empty() {
            write!(f, "[{}]", indexes.collect::<Vec<_>>().join(","))?;
        }
        let over_steps = OVER_STEPS.iter().filter(|(_, reduction)| self.over_steps == Some(*reduction));
        let over_members = OVER_MEMBERS.iter().filter(|(_, reduction)| self.over_members == Some(*reduction));
        let mut names = over_steps.map(|entry| entry.0).chain(over_members.map(|entry| entry.0));
        names.try_for_each(|name| write!(f, ":{name}"))?;
        match self.over_members {
            Some(OverMembers::Quantile(level)) => write!(f, ":q{level}"),
            Some(OverMembers::Above(threshold)) => write!(f, ":above({threshold})"),
            _ => Ok(()),
        }
    }
}

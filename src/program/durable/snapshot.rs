//! A sequence's rows as the tensors of a snapshot, and back. docs/durable.md lists them.

use std::sync::Arc;

use crate::api::{DType, Error, Result, Shape, Tensor, quoted};
use crate::program::extent::Extent;
use crate::program::sequence::{LiveSequence, SequenceView};
use crate::program::spec::{Dim, Init, Input};
use crate::program::state::{self, Place, RowProgress, StateValue};
use crate::program::version::Version;
use crate::store::Snapshot;

const SEEDS: &str = "seeds";
const DONE: &str = "done";
/// Before an input's name: it has a value for each member, or one that a row's members share.
const OWN: &str = "state.";
const SHARED: &str = "shared.";

/// The most that [`take`] allocates.
pub fn bytes(sequence: &SequenceView<'_>) -> usize {
    let live = sequence.rows.iter().find(|row| !row.done).map_or(0, |row| row.state.bytes(sequence.extent));
    (live + DType::U64.size() + DType::Bool.size()) * sequence.rows.len()
}

/// Copies the state to the host. Rows that are done get zeros.
pub fn take(sequence: &SequenceView<'_>, is_closed: bool) -> Result<Snapshot> {
    let SequenceView { version, extent, rows, position, seed } = *sequence;
    let mut tensors = vec![
        (SEEDS.to_owned(), state::numbers(DType::U64, extent, rows, |row| row.seed)?),
        (DONE.to_owned(), state::numbers(DType::Bool, extent, rows, |row| row.done.into())?),
    ];
    for (index, input) in
        version.manifest.step.inputs.iter().enumerate().filter(|(_, input)| input.is_state())
    {
        fn live(rows: &[RowProgress], index: usize) -> Option<&StateValue> {
            rows.iter().find(|row| !row.done)?.state.get(index)
        }
        let (Some(first), signature) = (live(rows, index), &input.signature) else { continue };
        let (prefix, axes) =
            if first.is_shared { (SHARED, Extent { members: None, ..extent }) } else { (OWN, extent) };
        let shape: Shape = axes.axes().chain(first.place.shape().iter().copied()).collect();
        let mut data = Vec::with_capacity(signature.bytes_of(&shape));
        for sharing in rows.chunks(rows.len() / axes.count()) {
            match live(sharing, index) {
                None => data.resize(data.len() + first.place.bytes(), 0),
                Some(value) if value.place.shape() != first.place.shape() => {
                    return Err(Error::Precondition(format!(
                        "the rows of `{}` differ in shape",
                        signature.name
                    )));
                }
                Some(value) => (value.place.source().append_to(&mut data, version.run_settings.device))
                    .map_err(|fault| {
                        Error::Unavailable(format!("cannot read `{}`: {fault}", signature.name))
                    })?,
            }
        }
        tensors
            .push((format!("{prefix}{}", signature.name), Tensor::new(signature.dtype, shape, data.into())?));
    }
    Ok(Snapshot { version: version.number, position, seed, is_closed, tensors })
}

/// Its values stay in the snapshot's memory until a step takes them. The error says how it does not fit the version.
pub fn restore(snapshot: &Snapshot, version: Arc<Version>) -> Result<LiveSequence, String> {
    let find =
        |name: &str| snapshot.tensors.iter().find(|(known, _)| known == name).map(|(_, tensor)| tensor);
    let (extent, mut rows) =
        read_rows(find(SEEDS), find(DONE)).ok_or("its `seeds` and `done` are missing or malformed")?;
    let inputs = &version.manifest.step.inputs;
    for (name, tensor) in snapshot.tensors.iter().filter(|(name, _)| name != SEEDS && name != DONE) {
        let (shared_name, own_name) = (name.strip_prefix(SHARED), name.strip_prefix(OWN));
        let fits = |input: &Input| {
            let name = Some(input.signature.name.as_str());
            input.is_state()
                && (own_name == name
                    || shared_name == name && input.feed.is_none() && extent.members.is_some())
        };
        let index = inputs
            .iter()
            .position(fits)
            .ok_or_else(|| format!("the model has no place for its tensor {}", quoted(name)))?;
        let axes = if shared_name.is_some() { Extent { members: None, ..extent } } else { extent };
        let values = split(tensor, axes, &inputs[index])?;
        for (sharing, value) in rows.chunks_mut(extent.count() / axes.count()).zip(values) {
            let stray = inputs[index].first_out_of_range(value.data());
            let value =
                StateValue { place: Place::Host(Arc::new(value)), stray, is_shared: shared_name.is_some() };
            for row in sharing.iter_mut().filter(|row| !row.done) {
                *row.state.slot(index) = Some(value.clone());
            }
        }
    }
    let first = rows.iter().find(|row| !row.done).ok_or("all of its rows are done")?;
    let lacks = |(index, input): &(usize, &Input)| {
        input.is_state() && !matches!(input.init, Some(Init::Value(_))) && first.state.get(*index).is_none()
    };
    if let Some((_, input)) = inputs.iter().enumerate().find(lacks) {
        return Err(format!("it has no value for the input `{}`", input.signature.name));
    }
    let (position, seed) = (snapshot.position, snapshot.seed);
    Ok(LiveSequence {
        version,
        extent,
        rows,
        granted_bytes: 0,
        position,
        seed,
        is_durable: true,
        _route: None,
    })
}

fn read_rows(seeds: Option<&Tensor>, done: Option<&Tensor>) -> Option<(Extent, Vec<RowProgress>)> {
    let (seeds, done) = (seeds?, done?);
    let extent = match *seeds.shape() {
        [rows] => Extent { rows, members: None },
        [rows, members] => Extent { rows, members: Some(members) },
        _ => return None,
    };
    if (seeds.dtype(), done.dtype(), done.shape()) != (DType::U64, DType::Bool, seeds.shape())
        || extent.check().is_err()
    {
        return None;
    }
    let row = |(&seed, &done): (&[u8; 8], &u8)| RowProgress {
        seed: u64::from_le_bytes(seed),
        done: done != 0,
        ..Default::default()
    };
    Some((extent, seeds.data().as_chunks().0.iter().zip(done.data()).map(row).collect()))
}

/// A value for each of `axes`. A free dimension is checked at each step, since a program may feed back any size.
fn split(tensor: &Tensor, axes: Extent, input: &Input) -> Result<impl Iterator<Item = Tensor>, String> {
    let (signature, leading) = (&input.signature, Vec::from_iter(axes.axes()));
    let fits = |(dim, size): (&Dim, &usize)| !matches!(dim, Dim::Fixed(fixed) if fixed != size);
    let shape = tensor.shape().strip_prefix(&leading[..]).filter(|shape| {
        tensor.dtype() == signature.dtype
            && shape.len() == signature.dims.len()
            && signature.dims.iter().zip(*shape).all(fits)
    });
    let shape = shape.ok_or_else(|| {
        format!(
            "the input `{}` is {} {} for each of {leading:?} rows, and the snapshot has {} {:?}",
            signature.name,
            signature.dtype,
            signature.describe(&[]),
            tensor.dtype(),
            tensor.shape()
        )
    })?;
    let (data, bytes) = (tensor.clone().into_data(), signature.bytes_of(shape));
    let value =
        move |row| Tensor::new(signature.dtype, shape.into(), data.slice(row * bytes..(row + 1) * bytes));
    Ok((0..axes.count()).map(move |row| value(row).expect("it is one row of a whole tensor")))
}

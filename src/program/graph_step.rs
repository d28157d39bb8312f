//! Runs a step on a GPU as a CUDA graph: captures it, or replays it.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::evaluate::{Evaluated, evaluate, range_samples};
use super::graph_buffers::{BufferSet, CapturedStep, Layout, Transfer};
use super::graph_cache::{BatchKey, Entry, Uncapturable};
use super::members::{BatchRows, Values};
use super::results::{StateUpdate, StepFailure, StepResults};
use super::spec::{Input, Stage};
use super::version::Version;
use crate::api::units::show_size;
use crate::memory::Account;
use crate::torch::{Device, Fault, Graph, MemoryMeter, RowGroup, Rows, bucket_size};

/// Past this size a spare row costs more than a graph of its own.
const LARGEST_PADDED_ROW_BYTES: usize = 256 << 10;
/// A graph copies its results into its buffers. Past this size, that may cost more than the launches that it saves.
const LARGEST_UNTIMED_COPY_BYTES: usize = 4 << 20;
/// cuBLAS and Inductor's kernels need no more than this.
const ALIGNMENT: usize = 256;

/// `None` when the step is to run uncaptured. `queued_steps` were launched since the last wait for the device.
pub fn launch(
    members: &BatchRows<'_>,
    values: &[Values<'_>],
    queued_steps: usize,
) -> Result<Option<StepResults>, StepFailure> {
    let (version, mut cache) = (members.version, members.version.graphs.lock());
    while !cache.skip_step() {
        let count = padded_rows(version, members.count(), values.iter().map(Values::row_bytes).sum());
        let inputs = version.manifest.step.inputs.iter().zip(values);
        let sent = inputs.map(|(input, values)| input.feed.is_some() && values.is_on_host()).collect();
        let key =
            BatchKey { count, sent, shapes: values.iter().map(|values| values.shape().into()).collect() };
        match cache.get_mut(&key) {
            Some(Entry::Captured(captured)) => {
                return Ok(Some(replay(captured, members, values, queued_steps)?));
            }
            Some(Entry::Uncaptured) => break,
            None => {
                cache.note_first_sight(key);
                break;
            }
            // The next round finds what this inserts.
            Some(Entry::SeenOnce) => {
                let captured = match cache.spare_bytes() {
                    Ok(spare_bytes) => {
                        capture(version, values, &key.sent, count, spare_bytes, &cache.account)?
                    }
                    Err(full) => Err(full),
                };
                cache.insert(key, captured);
            }
        }
    }
    Ok(None)
}

/// An output that is fed back as it stands is kept once, as that input.
fn fed_as_it_stands(inputs: &[Input], evaluated: &Evaluated, output: usize) -> Option<usize> {
    inputs.iter().zip(&evaluated.fed).position(|(input, fed)| {
        input.feed.is_some_and(|feed| feed.output == output && feed.window.is_none())
            && fed.as_ref().is_some_and(|fed| fed.shape() == evaluated.outputs[output].shape())
    })
}

/// Runs the program, and gives all that a graph keeps of it: fed-back values, their range samples and other outputs.
fn results(
    version: &Version,
    values: Vec<Rows>,
    sent: &[bool],
    count: usize,
) -> Result<(Vec<Rows>, Layout), StepFailure> {
    let inputs = &version.manifest.step.inputs;
    let evaluated = evaluate(version, Stage::Step, values, count, true)?;
    let (mut results, mut written, mut next_slot) = (Vec::new(), Vec::new(), inputs.len()..);
    let mut keep = |rows: Rows, input: Option<usize>| {
        let slot = input.or_else(|| next_slot.next()).expect("the numbers do not end");
        results.push(rows);
        written.push(slot);
        slot
    };
    let (mut fed_slots, mut sample_slots) = (vec![None; inputs.len()], vec![None; inputs.len()]);
    for (input, fed) in
        evaluated.fed.iter().enumerate().filter_map(|(input, fed)| Some((input, fed.as_ref()?)))
    {
        fed_slots[input] = Some(keep(fed.share(), Some(input).filter(|_| !sent[input])));
        sample_slots[input] = range_samples(version, &inputs[input], fed)?.map(|rows| keep(rows, None));
    }
    let outputs = evaluated.outputs.iter().enumerate().map(|(output, rows)| {
        fed_as_it_stands(inputs, &evaluated, output)
            .and_then(|input| fed_slots[input])
            .unwrap_or_else(|| keep(rows.share(), None))
    });
    let outputs = outputs.collect();
    Ok((results, Layout { outputs, fed: fed_slots, range_samples: sample_slots, written }))
}

/// The order of slots in a set. Those that a steady step uploads are adjacent, and so are those that it downloads.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Region {
    FillKeys,
    SentEachStep,
    Sent,
    /// It has an `init`, so it may never be sent.
    Optional,
    State,
    ReadState,
    ReadResult,
    UnreadResult,
}

fn spans(version: &Version, layout: &Layout, tensors: &[&Rows]) -> Vec<Range<usize>> {
    let step = &version.manifest.step;
    let region = |slot: usize| {
        let mut outputs =
            step.outputs.iter().enumerate().filter(|&(output, _)| layout.outputs[output] == slot);
        let is_read = layout.range_samples.contains(&Some(slot))
            || layout.outputs[step.outputs.len()..].contains(&slot)
            || outputs.any(|(index, output)| output.send || version.manifest.done == Some(index));
        match step.inputs.get(slot) {
            None if is_read => Region::ReadResult,
            None => Region::UnreadResult,
            Some(input) if input.fill.is_some() => Region::FillKeys,
            Some(_) if layout.fed[slot] == Some(slot) && is_read => Region::ReadState,
            Some(_) if layout.fed[slot] == Some(slot) => Region::State,
            Some(input) => match (input.per_step, input.init.is_some()) {
                (true, false) => Region::SentEachStep,
                (false, true) => Region::Optional,
                _ => Region::Sent,
            },
        }
    };
    let mut order: Vec<usize> = (0..tensors.len()).collect();
    order.sort_by_key(|&slot| region(slot));
    let (mut spans, mut end) = (vec![0..0; tensors.len()], 0);
    for slot in order {
        spans[slot] = end..end + tensors[slot].bytes().next_multiple_of(ALIGNMENT);
        end = spans[slot].end;
    }
    spans
}

/// Runs the step uncaptured, captures it, and compares each graph's replay with that. Nothing is committed.
fn capture(
    version: &Version,
    values: &[Values<'_>],
    sent: &[bool],
    count: usize,
    spare_bytes: usize,
    account: &Account,
) -> Result<Result<CapturedStep, Uncapturable>, StepFailure> {
    let (device, meter) = (version.run_settings.device, MemoryMeter::start(version.run_settings.device));
    let too_large = |bytes| {
        let (needed, room) = (show_size(bytes), show_size(spare_bytes));
        Uncapturable::Batch(format!("a graph would hold at least {needed}, and {room} is left for graphs"))
    };
    let input_bytes = 2 * count * values.iter().map(Values::row_bytes).sum::<usize>();
    if input_bytes > spare_bytes {
        return Ok(Err(too_large(input_bytes)));
    }
    let uncaptured = || -> Result<_, StepFailure> {
        let inputs =
            values.iter().map(|values| values.gather(version, count)).collect::<Result<Vec<_>, _>>()?;
        Ok((results(version, inputs.iter().map(Rows::share).collect(), sent, count)?, inputs))
    };
    let ((expected, layout), inputs) = match uncaptured() {
        // It holds more than a plain step does, which may still fit.
        Err(_) if meter.shortfall_bytes(None).is_some() => {
            return Ok(Err(Uncapturable::Batch("out of memory".into())));
        }
        outcome => outcome?,
    };
    let written = || layout.written.iter().copied().zip(&expected);
    if written().any(|(slot, rows)| inputs.get(slot).is_some_and(|input| input.shape() != rows.shape())) {
        return Ok(Err(Uncapturable::Batch("its state changes shape".into())));
    }
    let others = written().filter(|&(slot, _)| slot >= inputs.len()).map(|(_, rows)| rows);
    let tensors: Vec<&Rows> = inputs.iter().chain(others).collect();
    let spans = spans(version, &layout, &tensors);
    let set_bytes = 2 * spans.iter().map(Range::len).sum::<usize>();
    // The graphs keep the temporaries of a step too, which the allocator counts as reserved and not as active.
    let bytes = set_bytes + meter.peak_bytes();
    if bytes > spare_bytes {
        return Ok(Err(too_large(bytes)));
    }

    let capture = || -> Result<_, StepFailure> {
        let sets = [BufferSet::new(device, &spans, &tensors)?, BufferSet::new(device, &spans, &tensors)?];
        let graphs = Graph::capture(2, |from| {
            let values = sets[from].slots[..inputs.len()].iter().map(|slot| slot.rows.share()).collect();
            let (results, layout) = results(version, values, sent, count)?;
            for (slot, rows) in layout.written.into_iter().zip(results) {
                sets[1 - from].slots[slot].rows.share().copy_from(&rows)?;
            }
            Ok::<_, StepFailure>(())
        })?;
        Ok((sets, graphs))
    };
    let agreed = capture().and_then(|(sets, graphs)| {
        let mut captured = CapturedStep {
            graphs,
            sets,
            layout,
            current: 0,
            uploads: Vec::new(),
            downloads: None,
            bytes,
            _reservation: account.reserve(set_bytes),
        };
        Ok(captured.agrees(&inputs, &expected)?.then_some(captured))
    });
    device.synchronize().map_err(StepFailure::Broken)?;
    Ok(match agreed {
        Ok(Some(captured))
            if expected.iter().map(Rows::bytes).sum::<usize>() <= LARGEST_UNTIMED_COPY_BYTES =>
        {
            Ok(captured)
        }
        Ok(Some(mut captured)) => {
            drop(expected);
            let plain = || results(version, inputs.iter().map(Rows::share).collect(), sent, count).map(drop);
            match (time(device, plain), time(device, || Ok(captured.graphs[0].replay()?))) {
                (Ok(plain), Ok(replayed)) if replayed < plain => Ok(captured),
                (Ok(plain), Ok(replayed)) => {
                    Err(Uncapturable::Batch(format!("a step takes {plain:.0?}, and a replay {replayed:.0?}")))
                }
                // Any other failure shows again in the step itself.
                _ => Err(Uncapturable::Batch("out of memory".into())),
            }
        }
        Ok(None) => Err(Uncapturable::Program(
            "a replay differs from an uncaptured step, so the program keeps state or draws its own noise"
                .into(),
        )),
        Err(_) if meter.shortfall_bytes(None).is_some() => Err(Uncapturable::Batch("out of memory".into())),
        Err(StepFailure::Raised(fault)) => {
            Err(Uncapturable::Program(format!("it cannot be captured: {fault}")))
        }
        Err(_) => Err(Uncapturable::Program("its outputs change shape from call to call".into())),
    })
}

/// How long the host and the device take for a step, when one follows another.
fn time(device: Device, mut step: impl FnMut() -> Result<(), StepFailure>) -> Result<Duration, StepFailure> {
    let mut mean_of = |steps: u32| {
        let began = Instant::now();
        (0..steps).try_for_each(|_| step())?;
        device.synchronize()?;
        Ok(began.elapsed() / steps)
    };
    // The first also refills the allocator's cache, which the capture has emptied.
    match mean_of(1)?.min(mean_of(1)?) {
        long if long > Duration::from_millis(2) => Ok(long),
        _ => mean_of(8),
    }
}

fn replay(
    captured: &mut CapturedStep,
    members: &BatchRows<'_>,
    values: &[Values<'_>],
    queued_steps: usize,
) -> Result<StepResults, Fault> {
    let ([first, second], layout) = (&mut captured.sets, &captured.layout);
    let (source, target) = if captured.current == 0 { (first, second) } else { (second, first) };
    captured.uploads.resize_with(captured.uploads.len().max(queued_steps + 1), || None);
    let mut updates = load(source, members, values, &mut captured.uploads[queued_steps])?;
    layout.written.iter().try_for_each(|&slot| target.slots[slot].vacate())?;
    let called = Instant::now();
    captured.graphs[captured.current].replay()?;
    captured.current = 1 - captured.current;

    let fed = layout.fed.iter().enumerate().filter(|_| members.outlive_step());
    let fed: Vec<_> = fed
        .filter_map(|(input, &slot)| {
            Some((input, target.slots[slot?].lend(&members.version.store, members.count())))
        })
        .collect();
    let outputs = members.wanted_outputs().into_iter().zip(&layout.outputs);
    let outputs: Vec<_> = outputs.map(|(is_wanted, &slot)| is_wanted.then_some(slot)).collect();
    let checked = fed.iter().filter_map(|&(input, _)| layout.range_samples[input]);
    let on_host = target
        .download(outputs.iter().copied().flatten().chain(checked).collect(), &mut captured.downloads)?;
    for (input, group) in fed {
        let range_samples = layout.range_samples[input].map(&on_host).transpose()?;
        updates.push(StateUpdate { input, group, is_fed: true, range_samples });
    }
    Ok(StepResults {
        updates,
        downloads: outputs
            .into_iter()
            .map(|slot| slot.map(&on_host).transpose())
            .collect::<Result<_, _>>()?,
        outputs: layout.outputs.iter().map(|&slot| target.slots[slot].rows.share()).collect(),
        count: target.slots[layout.outputs[0]].rows.count(),
        ran: [called; 2],
    })
}

/// Puts the step's values in the inputs' slots, apart from those that are there already.
fn load(
    set: &mut BufferSet,
    members: &BatchRows<'_>,
    values: &[Values<'_>],
    staging: &mut Option<Rows>,
) -> Result<Vec<StateUpdate>, Fault> {
    let (mut uploads, mut updates) = (Vec::new(), Vec::new());
    for (input, (slot, values)) in set.slots.iter_mut().zip(values).enumerate() {
        let intact =
            RowGroup::of(values.sources(), slot.rows.count()).map(|(group, _)| Arc::downgrade(group));
        if intact.as_ref().is_some_and(|group| group.ptr_eq(&slot.group)) {
            continue;
        }
        slot.vacate()?;
        if values.is_on_host() {
            uploads.push(input);
        } else {
            slot.rows.copy_from(&values.gather(members.version, slot.rows.count())?)?;
        }
        match intact {
            Some(group) => slot.group = group,
            None if members.keep(input, true) => {
                updates.push(StateUpdate {
                    input,
                    group: slot.lend(&members.version.store, members.count()),
                    is_fed: false,
                    range_samples: None,
                });
            }
            None => {}
        }
    }
    for Transfer { slots, start, mut device, mut host } in set.transfers(uploads, 0, staging)? {
        host.write(|bytes| {
            for (slot, values) in slots.iter().map(|&input| (&set.slots[input], &values[input])) {
                values.write(&mut bytes[slot.span.start - start..][..slot.rows.bytes()]);
            }
        })?;
        device.copy_from(&host)?;
    }
    Ok(updates)
}

/// Only small rows are padded to a bucket's size.
fn padded_rows(version: &Version, rows: usize, row_bytes: usize) -> usize {
    let is_free = version.manifest.batch_sizes.is_empty() && row_bytes <= LARGEST_PADDED_ROW_BYTES;
    version.padded_rows(if is_free { bucket_size(rows).min(version.manifest.max_batch) } else { rows })
}

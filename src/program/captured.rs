//! A step of one size as two CUDA graphs, and the two sets of buffers that they alternate between.
//!
//! A graph reads its own set and writes the other, so a replay never overwrites the state that it starts from. Each
//! set is one allocation, so that what comes from the host is one copy, and what goes back is another.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use super::evaluate::{Evaluated, evaluate, suspects};
use super::members::{Members, Values};
use super::spec::Input;
use super::step::{Failure, Results, Write};
use super::version::{Stage, Version};
use crate::api::DType;
use crate::api::units::show_size;
use crate::memory::{Account, Reservation};
use crate::torch::{Fault, Graph, Group, HostRows, Meter, Rows};

/// cuBLAS and Inductor's kernels need no more than this.
const ALIGNMENT: usize = 256;
/// Downloading this much that nobody wants costs less than another copy.
const LARGEST_GAP_BYTES: usize = 256 << 10;
/// Kernels that add with atomics differ by this much from run to run: relative, and absolute.
const TOLERANCE: (f64, f64) = (1e-4, 1e-6);

/// With the cause.
pub enum Uncapturable {
    /// Batches of another size or shape may do.
    Batch(String),
    Program(String),
}

/// One tensor's place in a set.
struct Slot {
    span: Range<usize>,
    rows: Rows,
    /// The state that it holds.
    group: Weak<Group>,
    /// That state is here and nowhere else.
    is_home: bool,
}

impl Slot {
    /// Must come before anything writes here.
    fn vacate(&mut self) -> Result<(), Fault> {
        if let Some(group) = self.group.upgrade().filter(|_| self.is_home) {
            group.move_out()?;
        }
        (self.group, self.is_home) = (Weak::new(), false);
        Ok(())
    }

    fn lend(&mut self, members: &Members<'_>) -> Arc<Group> {
        let group = members.version.store.borrow(self.rows.share(), members.count());
        (self.group, self.is_home) = (Arc::downgrade(&group), true);
        group
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Rows that find no room stay valid where they are, since nothing will write here again.
        _ = self.vacate();
    }
}

struct Set {
    bytes: Rows,
    /// The inputs, in the program's order, and then the other results.
    slots: Vec<Slot>,
}

/// One copy between a set and pinned memory.
struct Transfer {
    slots: Vec<usize>,
    /// Where in the set it begins.
    start: usize,
    device: Rows,
    host: Rows,
}

/// Which slot has each result.
struct Layout {
    outputs: Vec<usize>,
    /// By input, as is `suspects`. A value that the client sends each time has its own slot to be fed to, or the
    /// upload would overwrite committed state.
    fed: Vec<Option<usize>>,
    suspects: Vec<Option<usize>>,
    /// In the order of `results`.
    written: Vec<usize>,
}

pub struct Captured {
    graphs: Vec<Graph>,
    sets: [Set; 2],
    layout: Layout,
    /// The set that the next replay reads.
    current: usize,
    /// Pinned memory, by the number of steps that are queued before this one: their copies may not have run yet.
    uploads: Vec<Option<Rows>>,
    /// A step that downloads is always waited for, so one buffer serves.
    downloads: Option<Rows>,
    bytes: usize,
    _reservation: Reservation,
}

/// An output that is fed back as it stands is kept once, as that input.
fn fed_as_it_stands(inputs: &[Input], evaluated: &Evaluated, output: usize) -> Option<usize> {
    inputs.iter().zip(&evaluated.fed).position(|(input, fed)| {
        input.feed.is_some_and(|feed| feed.output == output && feed.window.is_none())
            && fed.as_ref().is_some_and(|fed| fed.shape() == evaluated.outputs[output].shape())
    })
}

/// Runs the program, and gives all that a graph keeps of it: fed-back values, their suspects and other outputs.
fn results(
    version: &Version,
    values: Vec<Rows>,
    sent: &[bool],
    count: usize,
) -> Result<(Vec<Rows>, Layout), Failure> {
    let inputs = &version.manifest.step.inputs;
    let evaluated = evaluate(version, Stage::Step, values, count, true)?;
    let (mut results, mut written, mut next_slot) = (Vec::new(), Vec::new(), inputs.len()..);
    let mut keep = |rows: Rows, input: Option<usize>| {
        let slot = input.or_else(|| next_slot.next()).expect("the numbers do not end");
        results.push(rows);
        written.push(slot);
        slot
    };
    let (mut fed_slots, mut suspect_slots) = (vec![None; inputs.len()], vec![None; inputs.len()]);
    for (input, fed) in
        evaluated.fed.iter().enumerate().filter_map(|(input, fed)| Some((input, fed.as_ref()?)))
    {
        fed_slots[input] = Some(keep(fed.share(), Some(input).filter(|_| !sent[input])));
        suspect_slots[input] = suspects(version, &inputs[input], fed)?.map(|rows| keep(rows, None));
    }
    let outputs = evaluated.outputs.iter().enumerate().map(|(output, rows)| {
        fed_as_it_stands(inputs, &evaluated, output)
            .and_then(|input| fed_slots[input])
            .unwrap_or_else(|| keep(rows.share(), None))
    });
    let outputs = outputs.collect();
    Ok((results, Layout { outputs, fed: fed_slots, suspects: suspect_slots, written }))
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
        let is_read = layout.suspects.contains(&Some(slot))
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

impl Set {
    fn new(version: &Version, spans: &[Range<usize>], tensors: &[&Rows]) -> Result<Self, Fault> {
        let size = spans.iter().map(|span| span.end).max().unwrap_or(0);
        let bytes = Rows::empty(version.site.device, DType::U8, size, &[])?;
        let slots = spans.iter().zip(tensors).map(|(span, like)| {
            let rows = bytes.part(span.start, like.dtype(), like.count(), like.shape())?;
            Ok(Slot { span: span.clone(), rows, group: Weak::new(), is_home: false })
        });
        Ok(Self { slots: slots.collect::<Result<_, Fault>>()?, bytes })
    }

    /// Joins slots that are at most `gap_bytes` apart into one copy each, and makes `staging` large enough for all.
    fn transfers(
        &self,
        mut slots: Vec<usize>,
        gap_bytes: usize,
        staging: &mut Option<Rows>,
    ) -> Result<Vec<Transfer>, Fault> {
        let span = |slot: usize| &self.slots[slot].span;
        // An empty slot begins where the next one does.
        slots.sort_by_key(|&slot| (span(slot).start, span(slot).end));
        let runs = || slots.chunk_by(|&first, &second| span(second).start <= span(first).end + gap_bytes);
        let whole = |run: &[usize]| span(run[0]).start..span(run[run.len() - 1]).end;
        let (size, mut offset) = (runs().map(|run| whole(run).len()).sum(), 0);
        if !slots.is_empty() && staging.as_ref().is_none_or(|staging| staging.count() < size) {
            *staging = Some(Rows::pinned(DType::U8, size, &[])?);
        }
        let transfers = runs().map(|run| {
            let (span, staging) = (whole(run), staging.as_ref().expect("there is a slot"));
            let host = staging.range(offset..offset + span.len())?;
            offset += span.len();
            Ok(Transfer { slots: run.to_vec(), start: span.start, device: self.bytes.range(span)?, host })
        });
        transfers.collect()
    }

    /// Puts the step's values in the inputs' slots, apart from those that are there already.
    fn load(
        &mut self,
        members: &Members<'_>,
        values: &[Values<'_>],
        staging: &mut Option<Rows>,
    ) -> Result<Vec<Write>, Fault> {
        let (mut uploads, mut writes) = (Vec::new(), Vec::new());
        for (input, (slot, values)) in self.slots.iter_mut().zip(values).enumerate() {
            let intact =
                Group::of(values.sources(), slot.rows.count()).map(|(group, _)| Arc::downgrade(group));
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
                    writes.push(Write { input, group: slot.lend(members), is_fed: false, suspects: None });
                }
                None => {}
            }
        }
        for Transfer { slots, start, mut device, mut host } in self.transfers(uploads, 0, staging)? {
            host.write(|bytes| {
                for (slot, values) in slots.iter().map(|&input| (&self.slots[input], &values[input])) {
                    values.write(&mut bytes[slot.span.start - start..][..slot.rows.bytes()]);
                }
            })?;
            device.copy_from(&host)?;
        }
        Ok(writes)
    }

    /// Queues the copies, and returns the means to view one of the `wanted` slots on the host.
    fn download(
        &self,
        wanted: Vec<usize>,
        staging: &mut Option<Rows>,
    ) -> Result<impl Fn(usize) -> Result<HostRows, Fault>, Fault> {
        let mut transfers = self.transfers(wanted, LARGEST_GAP_BYTES, staging)?;
        transfers.iter_mut().try_for_each(|transfer| transfer.host.copy_from(&transfer.device))?;
        Ok(move |slot: usize| {
            let transfer = transfers.iter().find(|transfer| transfer.slots.contains(&slot));
            let (Transfer { start, host, .. }, Slot { span, rows, .. }) =
                (transfer.expect("the slot was wanted"), &self.slots[slot]);
            host.part(span.start - start, rows.dtype(), rows.count(), rows.shape())?.download()
        })
    }
}

impl Captured {
    /// Runs the step uncaptured, captures it, and compares each graph's replay with that. Nothing is committed.
    pub fn new(
        version: &Version,
        values: &[Values<'_>],
        sent: &[bool],
        count: usize,
        room_bytes: usize,
        account: &Account,
    ) -> Result<Result<Self, Uncapturable>, Failure> {
        let (device, meter) = (version.site.device, Meter::start(version.site.device));
        let too_large = |bytes| {
            let (needed, room) = (show_size(bytes), show_size(room_bytes));
            Uncapturable::Batch(format!(
                "a graph would hold at least {needed}, and {room} is left for graphs"
            ))
        };
        let input_bytes = 2 * count * values.iter().map(Values::row_bytes).sum::<usize>();
        if input_bytes > room_bytes {
            return Ok(Err(too_large(input_bytes)));
        }
        let uncaptured = || -> Result<_, Failure> {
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
        if bytes > room_bytes {
            return Ok(Err(too_large(bytes)));
        }

        let capture = || -> Result<_, Failure> {
            let sets = [Set::new(version, &spans, &tensors)?, Set::new(version, &spans, &tensors)?];
            let graphs = Graph::capture(2, |from| {
                let values = sets[from].slots[..inputs.len()].iter().map(|slot| slot.rows.share()).collect();
                let (results, layout) = results(version, values, sent, count)?;
                for (slot, rows) in layout.written.into_iter().zip(results) {
                    sets[1 - from].slots[slot].rows.share().copy_from(&rows)?;
                }
                Ok::<_, Failure>(())
            })?;
            Ok((sets, graphs))
        };
        let agreed = capture().and_then(|(sets, graphs)| {
            let mut captured = Self {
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
        device.synchronize().map_err(Failure::Broken)?;
        Ok(match agreed {
            Ok(Some(captured)) => Ok(captured),
            Ok(None) => Err(Uncapturable::Program(
                "a replay differs from an uncaptured step, so the program keeps state or draws its own noise"
                    .into(),
            )),
            Err(_) if meter.shortfall_bytes(None).is_some() => {
                Err(Uncapturable::Batch("out of memory".into()))
            }
            Err(Failure::Raised(fault)) => {
                Err(Uncapturable::Program(format!("it cannot be captured: {fault}")))
            }
            Err(_) => Err(Uncapturable::Program("its outputs change shape from call to call".into())),
        })
    }

    fn agrees(&mut self, inputs: &[Rows], expected: &[Rows]) -> Result<bool, Fault> {
        for from in 0..2 {
            for (slot, rows) in self.sets[from].slots.iter_mut().zip(inputs) {
                slot.rows.copy_from(rows)?;
            }
            self.graphs[from].replay()?;
            for (&slot, expected) in self.layout.written.iter().zip(expected) {
                let (got, (relative, absolute)) = (self.sets[1 - from].slots[slot].rows.tensor(), TOLERANCE);
                let differs = if expected.dtype().is_float() {
                    got.f_isclose(expected.tensor(), relative, absolute, true)?.f_logical_not()?
                } else {
                    got.f_ne_tensor(expected.tensor())?
                };
                if differs.f_any()?.f_int64_value(&[])? != 0 {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn launch(
        &mut self,
        members: &Members<'_>,
        values: &[Values<'_>],
        queued_steps: usize,
    ) -> Result<Results, Fault> {
        let ([first, second], layout) = (&mut self.sets, &self.layout);
        let (source, target) = if self.current == 0 { (first, second) } else { (second, first) };
        self.uploads.resize_with(self.uploads.len().max(queued_steps + 1), || None);
        let mut writes = source.load(members, values, &mut self.uploads[queued_steps])?;
        layout.written.iter().try_for_each(|&slot| target.slots[slot].vacate())?;
        let called = Instant::now();
        self.graphs[self.current].replay()?;
        self.current = 1 - self.current;

        let fed = layout.fed.iter().enumerate().filter(|_| members.outlive_step());
        let fed: Vec<_> =
            fed.filter_map(|(input, &slot)| Some((input, target.slots[slot?].lend(members)))).collect();
        let outputs = members.wanted_outputs().into_iter().zip(&layout.outputs);
        let outputs: Vec<_> = outputs.map(|(is_wanted, &slot)| is_wanted.then_some(slot)).collect();
        let checked = fed.iter().filter_map(|&(input, _)| layout.suspects[input]);
        let on_host = target
            .download(outputs.iter().copied().flatten().chain(checked).collect(), &mut self.downloads)?;
        for (input, group) in fed {
            let suspects = layout.suspects[input].map(&on_host).transpose()?;
            writes.push(Write { input, group, is_fed: true, suspects });
        }
        Ok(Results {
            writes,
            downloads: outputs
                .into_iter()
                .map(|slot| slot.map(&on_host).transpose())
                .collect::<Result<_, _>>()?,
            outputs: layout.outputs.iter().map(|&slot| target.slots[slot].rows.share()).collect(),
            count: target.slots[layout.outputs[0]].rows.count(),
            ran: [called; 2],
        })
    }
}

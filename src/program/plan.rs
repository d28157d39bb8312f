//! A request checked against a model. Nothing that fails here ever reaches libtorch.

use std::num::NonZeroU64;

use bytes::Bytes;

use super::extent::Extent;
use super::requested::{self, RequestedOutput, Source};
use super::spec::{Init, Input, Manifest, Stage};
use super::state::StateValue;
use crate::api::units::show_size;
use crate::api::{
    Delivery, Error, Request, Result, Shape, StepOptions, Tensor, invalid, quoted, unknown_name,
};
use crate::worker::reply::{MESSAGE_OVERHEAD_BYTES, WINDOW_BYTES};

/// The worker's bookkeeping for each row of a request. That for its state counts in `--memory`.
const ROW_OVERHEAD_BYTES: usize = 72;

/// An input's value as the request gives it.
pub struct SentInput {
    /// `[rows, ...]`, with an axis for members if it is `per_member`, and then one for steps if it is `per_step`.
    tensor: Tensor,
    pub per_member: bool,
    pub per_step: bool,
    /// A row's shape before padding, if other inputs must agree with that.
    pub unpadded: Option<Shape>,
    row_bytes: usize,
    /// The members that share each value.
    sharing: usize,
}

impl SentInput {
    pub fn shape(&self) -> &[usize] {
        &self.tensor.shape()[1 + usize::from(self.per_member) + usize::from(self.per_step)..]
    }

    /// Later steps get what the first has kept.
    pub fn applies_at(&self, step: u64) -> bool {
        step == 0 || self.per_step
    }

    /// `row` counts every member.
    pub fn row(&self, row: usize, step: u64) -> &[u8] {
        &self.tensor.data()[self.index(row, step) * self.row_bytes..][..self.row_bytes]
    }

    /// These rows' values with no copy, if each follows the one before it.
    pub fn adjacent(&self, mut rows: impl Iterator<Item = usize>, step: u64) -> Option<Bytes> {
        let first = self.index(rows.next()?, step);
        let end =
            rows.try_fold(first + 1, |next, row| (self.index(row, step) == next).then_some(next + 1))?;
        Some(self.tensor.clone().into_data().slice(first * self.row_bytes..end * self.row_bytes))
    }

    fn index(&self, row: usize, step: u64) -> usize {
        let (row, steps_axis) = (row / self.sharing, 1 + usize::from(self.per_member));
        if self.per_step { row * self.tensor.shape()[steps_axis] + step as usize } else { row }
    }
}

pub struct Plan {
    pub extent: Extent,
    pub steps: u64,
    pub options: StepOptions,
    pub in_sequence: bool,
    /// It begins its rows afresh, rather than continuing or branching from a sequence.
    pub starts: bool,
    /// For each of the step's inputs.
    pub given: Vec<Option<SentInput>>,
    /// For each of the start program's inputs, if that is to run.
    pub start_given: Option<Vec<Option<SentInput>>>,
    pub wanted: Vec<RequestedOutput>,
    /// The indexes of those that are sent as each row's top K classes, with K.
    pub classes: Vec<(usize, usize)>,
    /// Whether its responses can be sent is known only from its steps' results.
    pub checks_steps: bool,
    /// A trial's made-up values may well give NaN.
    pub checks_finite: bool,
    pub every: u64,
    /// The most returned steps in one message, and whether they lie along an axis.
    pub steps_per_message: u64,
    pub step_axis: bool,
    pub streams: bool,
    /// Host memory for its inputs and its unread answer.
    pub held_bytes: usize,
}

impl Plan {
    /// `limit_bytes` is `--max-message`. `earlier` is the extent of the sequence that it continues or branches from,
    /// once that is known.
    pub fn new(
        manifest: &Manifest,
        limit_bytes: usize,
        request: &Request,
        in_sequence: bool,
        earlier: Option<Extent>,
    ) -> Result<Self> {
        check_sequence_options(&request.options, in_sequence)?;
        let extent = extent_of(request, earlier)?;
        let mut plan = Self::check(manifest, request, (in_sequence, extent), limit_bytes)?;
        plan.check_answer_size(manifest, limit_bytes)?;
        let classified = |(name, top): &(String, usize)| {
            Some((plan.wanted.iter().position(|wanted| wanted.name(manifest) == name)?, *top))
        };
        plan.classes = request.options.classes.iter().filter_map(classified).collect();
        Ok(plan)
    }

    /// The limits on clients do not apply to a trial.
    pub fn for_trial(manifest: &Manifest, request: &Request, rows: usize, steps: u64) -> Result<Self> {
        let mut plan = Self::check(manifest, request, (false, extent_of(request, None)?), usize::MAX)?;
        // Examples and made-up values need agree only once they are padded.
        let given = plan.given.iter_mut().chain(plan.start_given.iter_mut().flatten());
        given.flatten().for_each(|given| given.unpadded = None);
        Ok(Self { extent: Extent { rows, members: None }, steps, checks_finite: false, ..plan })
    }

    fn check(
        manifest: &Manifest,
        request: &Request,
        (in_sequence, extent): (bool, Extent),
        limit_bytes: usize,
    ) -> Result<Self> {
        let options = &request.options;
        let steps = options.steps.unwrap_or(1);
        if steps > manifest.max_steps {
            return Err(invalid!(
                "parameter `steps`: expected at most {} (max_steps), got {steps}",
                manifest.max_steps
            ));
        }
        let every = options.every.map_or(1, NonZeroU64::get);
        let (steps_per_message, step_axis) = match request.delivery {
            Delivery::Unary => (u64::MAX, options.steps.is_some()),
            Delivery::Stream => (options.chunk.map_or(1, NonZeroU64::get), options.chunk.is_some()),
        };
        let mut plan = Self {
            extent,
            steps,
            options: options.clone(),
            in_sequence,
            starts: (!in_sequence || options.sequence_start) && options.from_sequence.is_none(),
            given: Vec::new(),
            start_given: None,
            wanted: requested::choose(manifest, request, extent.members.is_some())?,
            classes: Vec::new(),
            checks_steps: false,
            checks_finite: !manifest.finite.is_empty(),
            every,
            steps_per_message: steps_per_message.min(steps.div_ceil(every)),
            step_axis,
            streams: request.delivery == Delivery::Stream,
            held_bytes: 0,
        };
        plan.take_inputs(manifest, request, limit_bytes)?;
        Ok(plan)
    }

    /// Whether it takes up a live sequence's own state.
    pub fn continues(&self) -> bool {
        self.in_sequence && !self.options.sequence_start
    }

    /// Whether it does more than read its sequence.
    pub fn changes_sequence(&self) -> bool {
        let StepOptions { sequence_start, sequence_end, .. } = self.options;
        self.steps > 0 || sequence_start || sequence_end || self.given.iter().any(Option::is_some)
    }

    /// Whether its rows keep state after their last step.
    pub fn keeps_state(&self) -> bool {
        self.in_sequence || self.returns_state()
    }

    /// Whether its last message returns the value of any input.
    pub fn returns_state(&self) -> bool {
        self.wanted.iter().any(|wanted| matches!(wanted.source, Source::State(_)))
    }

    pub fn given(&self, stage: Stage, input: usize) -> Option<&SentInput> {
        match (stage, &self.start_given) {
            (Stage::Start, Some(given)) => given[input].as_ref(),
            _ => self.given[input].as_ref(),
        }
    }

    fn take_inputs(&mut self, manifest: &Manifest, request: &Request, limit_bytes: usize) -> Result<()> {
        let step_inputs = &manifest.step.inputs[..];
        let start_inputs = manifest.start.as_ref().map_or(&[][..], |start| &start.inputs);
        let inputs = || step_inputs.iter().chain(start_inputs);
        let mut given: Vec<Option<SentInput>> = inputs().map(|_| None).collect();
        let may_resume = !self.starts
            || self.options.position.is_some()
            || manifest.start.is_some()
            || step_inputs.iter().any(|input| input.feed.is_some());
        for (name, tensor) in &request.inputs {
            let Some((index, input)) = inputs().enumerate().find(|(_, input)| input.signature.name == *name)
            else {
                let known =
                    inputs().filter(|input| input.fill.is_none()).map(|input| input.signature.name.as_str());
                return Err(Error::Invalid(unknown_name("input", name, known)));
            };
            let checked = if given[index].is_some() {
                Err(invalid!("it is given twice"))
            } else if index >= step_inputs.len() && !self.starts {
                Err(invalid!(
                    "it belongs to the start program, so only a sequence's first request may give it"
                ))
            } else {
                // The start program runs once for each row.
                let has_members = self.extent.members.is_some() && index < step_inputs.len();
                let may_be_returned = may_resume && index < step_inputs.len() && input.is_state();
                self.check_input(input, tensor, (has_members, may_be_returned), limit_bytes)
                    .and_then(|value| self.check_rows(value, request))
            };
            given[index] =
                Some(checked.map_err(|error| error.about(format_args!("input {}", quoted(name))))?);
        }

        let from_start = |(input, given): (&Input, &Option<SentInput>)| {
            matches!(input.init, Some(Init::Start(_))) && given.is_none()
        };
        let runs_start = self.starts && step_inputs.iter().zip(&given).any(from_start);
        let needed = if runs_start { given.len() } else { step_inputs.len() };
        let is_needed = |input: &Input| {
            if input.required { self.steps > 0 } else { self.starts && input.lacks_default() }
        };
        let mut missing =
            inputs().zip(&given).take(needed).filter(|(input, given)| is_needed(input) && given.is_none());
        if let Some((input, _)) = missing.next() {
            let signature = &input.signature;
            return Err(invalid!(
                "missing input `{}`{}: expected {} {}",
                signature.name,
                if input.required { ", which every request that steps must send" } else { "" },
                signature.dtype,
                signature.describe(&["rows"])
            ));
        }
        // The request keeps what it sent beside any padded copy.
        let sent = request.inputs.iter().map(|(_, tensor)| tensor.data().len());
        let padded = request.inputs.iter().filter_map(|(name, tensor)| {
            inputs().find(|input| input.signature.name == *name)?.padded_bytes(tensor)
        });
        // A branch's rows refer to their source's values before they are admitted.
        let values = if self.options.from_sequence.is_some() { step_inputs.len() } else { 0 };
        let row_bytes = ROW_OVERHEAD_BYTES + values * size_of::<Option<StateValue>>();
        self.held_bytes = self.extent.count() * row_bytes + sent.chain(padded).sum::<usize>();
        self.start_given = Some(given.split_off(step_inputs.len())).filter(|_| runs_start);
        self.given = given;
        Ok(())
    }

    fn check_input(
        &self,
        input: &Input,
        tensor: &Tensor,
        (has_members, may_be_returned): (bool, bool),
        limit_bytes: usize,
    ) -> Result<SentInput> {
        if input.fill.is_some() {
            return Err(invalid!("the server supplies it (`fill`), so it may not be sent"));
        }
        let (per_member, per_step) = match tensor.shape().len().saturating_sub(input.signature.dims.len() + 1)
        {
            1 if has_members && (!input.per_step || self.steps == 0) => (true, false),
            1 if input.per_step => (false, true),
            2 if has_members && input.per_step => (true, true),
            _ => (false, false),
        };
        let members = self.extent.width();
        if per_member && tensor.shape()[1] != members {
            return Err(invalid!(
                "expected a value for each of {members} members, got {}",
                tensor.shape()[1]
            ));
        }
        if let Some(&steps) = tensor.shape().get(1 + usize::from(per_member)).filter(|_| per_step)
            && (steps as u64 != self.steps || self.steps == 0)
        {
            return Err(invalid!("expected a value for each of {} steps, got {steps}", self.steps));
        }
        let leading: &[&str] = match (per_member, per_step) {
            (false, false) => &["rows"],
            (false, true) => &["rows", "steps"],
            (true, false) => &["rows", "members"],
            (true, true) => &["rows", "members", "steps"],
        };
        let (sent, tensor) = (tensor.shape(), input.accept(tensor, leading, limit_bytes)?);
        // State is returned with its padding, so its size says nothing of its length.
        let may_hold_padding = may_be_returned && !per_step && sent == tensor.shape();
        Ok(SentInput {
            unpadded: (input.pads_named_dim() && !may_hold_padding).then(|| sent[leading.len()..].into()),
            row_bytes: input.signature.bytes_of(&tensor.shape()[leading.len()..]),
            sharing: if per_member { 1 } else { members },
            tensor,
            per_member,
            per_step,
        })
    }

    fn check_rows(&self, given: SentInput, request: &Request) -> Result<SentInput> {
        match given.tensor.shape()[0] {
            rows if rows == self.extent.rows => Ok(given),
            rows => Err(invalid!(
                "expected {} rows, as {} has, got {rows}",
                self.extent.rows,
                quoted(&request.inputs[0].0)
            )),
        }
    }

    /// Free dimensions count as 1 here, and in full once the program has shown their size.
    fn check_answer_size(&mut self, manifest: &Manifest, limit_bytes: usize) -> Result<()> {
        let (mut step_bytes, mut closing_bytes) = (0usize, 0usize);
        for wanted in &self.wanted {
            let total =
                if let Source::Output(_) = wanted.source { &mut step_bytes } else { &mut closing_bytes };
            *total = total.saturating_add(wanted.bytes(
                manifest,
                self.extent,
                &wanted.least_source_shape(manifest),
            ));
        }
        let message_bytes =
            step_bytes.saturating_mul(self.steps_per_message as usize).saturating_add(closing_bytes);
        check_message(message_bytes, limit_bytes)?;

        let messages =
            self.steps.div_ceil(self.every).div_ceil(self.steps_per_message.max(1)).max(1) as usize;
        let message_bytes =
            message_bytes + self.wanted.iter().map(|wanted| wanted.name(manifest).len()).sum::<usize>();
        let whole_bytes = (message_bytes + MESSAGE_OVERHEAD_BYTES).saturating_mul(messages);
        // One message is filled while the one before it is being sent.
        self.held_bytes += whole_bytes.min(WINDOW_BYTES + 2 * message_bytes);
        Ok(())
    }
}

/// Refuses a response whose tensors come to `bytes`, if that leaves no room for its names and parameters.
pub fn check_message(bytes: usize, limit_bytes: usize) -> Result<()> {
    if bytes.saturating_add(MESSAGE_OVERHEAD_BYTES.min(limit_bytes / 2)) <= limit_bytes {
        return Ok(());
    }
    Err(Error::TooLarge(format!(
        "a response of {} would not fit the {} of --max-message; stream the steps with ModelStreamInfer, \
         in smaller chunks, or return fewer with `every`",
        show_size(bytes),
        show_size(limit_bytes)
    )))
}

/// The first input says how many rows there are. The others are checked against it later.
fn extent_of(request: &Request, earlier: Option<Extent>) -> Result<Extent> {
    let (first, options) = (request.inputs.first(), &request.options);
    let rows = first.and_then(|(_, tensor)| tensor.shape().first().copied());
    let extent = Extent {
        rows: rows.or(earlier.map(|earlier| earlier.rows)).unwrap_or(1),
        members: options.members.or(earlier.and_then(|earlier| earlier.members)),
    };
    let about_rows = |error: Error| error.about_any(first.map(|(name, _)| format!("input {}", quoted(name))));
    Extent { members: None, ..extent }.check().map_err(about_rows)?;
    extent.check()?;
    let Some(earlier) = earlier else { return Ok(extent) };
    let branches = options.from_sequence.is_some();
    let owner = if branches { "its source" } else { "the sequence" };
    if extent.rows != earlier.rows && !(branches && earlier.rows == 1) {
        return Err(about_rows(invalid!("{owner} has {} rows, got {}", earlier.rows, extent.rows)));
    }
    if extent.members != earlier.members && !(branches && earlier.members.is_none()) {
        let has = earlier.members.map_or("none".into(), |members| members.to_string());
        return Err(invalid!("parameter `members`: {owner} has {has}, got {}", extent.width()));
    }
    Ok(extent)
}

fn check_sequence_options(options: &StepOptions, in_sequence: bool) -> Result<()> {
    let branches = options.from_sequence.is_some();
    let used = [
        ("sequence_start", options.sequence_start),
        ("sequence_end", options.sequence_end),
        ("expect_position", options.expect_position.is_some() && !branches),
        ("durable", options.durable == Some(true)),
        ("checkpoint", options.checkpoint),
    ];
    let continues = in_sequence && !options.sequence_start;
    match used.iter().find(|(_, used)| *used) {
        Some((name, _)) if !in_sequence => Err(invalid!("parameter `{name}` needs a `sequence_id`")),
        _ if branches && continues => {
            Err(invalid!("parameter `from_sequence` needs `sequence_start`, or else no `sequence_id`"))
        }
        _ if options.durable.is_some() && continues => {
            Err(invalid!("parameter `durable` needs `sequence_start`"))
        }
        _ if options.position.is_some() && branches => Err(invalid!(
            "parameter `position`: a branch has its source's position; to check that, use `expect_position`"
        )),
        _ if options.position.is_some() && continues => Err(invalid!(
            "parameter `position` needs `sequence_start`; to check a position, use `expect_position`"
        )),
        _ => Ok(()),
    }
}

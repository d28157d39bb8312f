//! A request checked against a model. Nothing that fails here ever reaches libtorch.

use std::num::NonZeroU64;

use super::spec::{Init, Input, Manifest, STEPS_RUN, Signature, Stage};
use crate::api::units::show_size;
use crate::api::{
    DType, Delivery, Error, Request, Result, StepOptions, Tensor, invalid, quoted, unknown_name,
};
use crate::worker::reply::{MESSAGE_OVERHEAD_BYTES, WINDOW_BYTES};

const MAX_ROWS: usize = 1 << 20;
/// The worker's bookkeeping for each row of a request. That for its state counts in `--memory`.
const ROW_OVERHEAD_BYTES: usize = 64;

/// An input's value as the request gives it.
pub struct SentInput {
    /// `[rows, ...]`, or `[rows, steps, ...]` when it is `per_step`.
    tensor: Tensor,
    pub per_step: bool,
    row_bytes: usize,
}

impl SentInput {
    pub fn shape(&self) -> &[usize] {
        &self.tensor.shape()[1 + usize::from(self.per_step)..]
    }

    pub fn row(&self, row: usize, step: u64) -> &[u8] {
        let index = if self.per_step { row * self.tensor.shape()[1] + step as usize } else { row };
        &self.tensor.data()[index * self.row_bytes..][..self.row_bytes]
    }
}

/// One output of an answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RequestedOutput {
    Output(usize),
    StepsRun,
    /// The value that this input would get at the next step.
    State(usize),
}

impl RequestedOutput {
    /// `None` for `steps_run`, which is one integer for each row.
    pub fn signature(self, manifest: &Manifest) -> Option<&Signature> {
        match self {
            Self::Output(index) => Some(&manifest.step.outputs[index].signature),
            Self::StepsRun => None,
            Self::State(index) => Some(&manifest.step.inputs[index].signature),
        }
    }

    pub fn dtype(self, manifest: &Manifest) -> DType {
        self.signature(manifest).map_or(DType::I64, |signature| signature.dtype)
    }
}

pub struct Plan {
    pub rows: usize,
    pub steps: u64,
    pub options: StepOptions,
    pub in_sequence: bool,
    /// It begins its rows afresh, rather than continuing a sequence.
    pub starts: bool,
    /// For each of the step's inputs.
    pub given: Vec<Option<SentInput>>,
    /// For each of the start program's inputs, if that is to run.
    pub start_given: Option<Vec<Option<SentInput>>>,
    pub wanted: Vec<RequestedOutput>,
    /// Outputs that are sent as each row's top K classes.
    pub classes: Vec<(RequestedOutput, usize)>,
    /// Whether its responses can be sent is known only from its steps' results.
    pub checks_steps: bool,
    pub every: u64,
    /// The most returned steps in one message, and whether they lie along an axis.
    pub steps_per_message: u64,
    pub step_axis: bool,
    pub streams: bool,
    /// Host memory for its inputs and its unread answer.
    pub held_bytes: usize,
}

impl Plan {
    /// `limit_bytes` is `--max-message`.
    pub fn new(
        manifest: &Manifest,
        limit_bytes: usize,
        request: &Request,
        in_sequence: bool,
    ) -> Result<Self> {
        let mut plan = Self::check(manifest, request, in_sequence, limit_bytes)?;
        plan.check_answer_size(manifest, limit_bytes)?;
        let classified = |(name, top): &(String, usize)| {
            let is_named = |wanted: &&RequestedOutput| {
                wanted.signature(manifest).map_or(STEPS_RUN, |signature| &signature.name) == name
            };
            Some((*plan.wanted.iter().find(is_named)?, *top))
        };
        plan.classes = request.options.classes.iter().filter_map(classified).collect();
        Ok(plan)
    }

    /// The limits on clients do not apply to a trial.
    pub fn for_trial(manifest: &Manifest, request: &Request, rows: usize, steps: u64) -> Result<Self> {
        Ok(Self { rows, steps, ..Self::check(manifest, request, false, usize::MAX)? })
    }

    fn check(manifest: &Manifest, request: &Request, in_sequence: bool, limit_bytes: usize) -> Result<Self> {
        let options = &request.options;
        let steps = options.steps.unwrap_or(1);
        if steps > manifest.max_steps {
            return Err(invalid!(
                "parameter `steps`: expected at most {} (max_steps), got {steps}",
                manifest.max_steps
            ));
        }
        check_sequence_options(options, in_sequence)?;
        let every = options.every.map_or(1, NonZeroU64::get);
        let (steps_per_message, step_axis) = match request.delivery {
            Delivery::Unary => (u64::MAX, options.steps.is_some()),
            Delivery::Stream => (options.chunk.map_or(1, NonZeroU64::get), options.chunk.is_some()),
        };
        let mut plan = Self {
            rows: 1,
            steps,
            options: options.clone(),
            in_sequence,
            starts: !in_sequence || options.sequence_start,
            given: Vec::new(),
            start_given: None,
            wanted: choose_outputs(manifest, request, steps)?,
            classes: Vec::new(),
            checks_steps: false,
            every,
            steps_per_message: steps_per_message.min(steps.div_ceil(every)),
            step_axis,
            streams: request.delivery == Delivery::Stream,
            held_bytes: 0,
        };
        plan.take_inputs(manifest, request, limit_bytes)?;
        Ok(plan)
    }

    /// Whether its rows keep state after their last step.
    pub fn keeps_state(&self) -> bool {
        self.in_sequence || self.returned_state().next().is_some()
    }

    /// The inputs whose values its last message returns.
    pub fn returned_state(&self) -> impl Iterator<Item = usize> {
        self.wanted.iter().filter_map(|wanted| match *wanted {
            RequestedOutput::State(input) => Some(input),
            _ => None,
        })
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
        for (place, (name, tensor)) in request.inputs.iter().enumerate() {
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
                self.check_input(input, tensor, limit_bytes)
                    .and_then(|value| self.check_rows(value, place, request))
            };
            given[index] =
                Some(checked.map_err(|error| error.about(format_args!("input {}", quoted(name))))?);
        }

        let from_start = |(input, given): (&Input, &Option<SentInput>)| {
            matches!(input.init, Some(Init::Start(_))) && given.is_none()
        };
        let runs_start = self.starts && step_inputs.iter().zip(&given).any(from_start);
        let needed = if runs_start { given.len() } else { step_inputs.len() };
        let mut missing =
            inputs().zip(&given).take(needed).filter(|(input, given)| input.is_required() && given.is_none());
        if let Some((input, _)) = missing.next().filter(|_| self.starts) {
            let signature = &input.signature;
            return Err(invalid!(
                "missing input `{}`: expected {} {}",
                signature.name,
                signature.dtype,
                signature.describe(&["rows"])
            ));
        }
        // The request keeps what it sent beside any padded copy.
        let sent = request.inputs.iter().map(|(_, tensor)| tensor.data().len());
        let padded = request.inputs.iter().filter_map(|(name, tensor)| {
            inputs().find(|input| input.signature.name == *name)?.padded_bytes(tensor)
        });
        self.held_bytes = self.rows * ROW_OVERHEAD_BYTES + sent.chain(padded).sum::<usize>();
        self.start_given = Some(given.split_off(step_inputs.len())).filter(|_| runs_start);
        self.given = given;
        Ok(())
    }

    fn check_input(&self, input: &Input, tensor: &Tensor, limit_bytes: usize) -> Result<SentInput> {
        if input.fill.is_some() {
            return Err(invalid!("the server supplies it (`fill`), so it may not be sent"));
        }
        let per_step = input.per_step && tensor.shape().len() == input.signature.dims.len() + 2;
        if per_step && (tensor.shape()[1] as u64 != self.steps || self.steps == 0) {
            return Err(invalid!(
                "expected a value for each of {} steps, got {}",
                self.steps,
                tensor.shape()[1]
            ));
        }
        let leading: &[&str] = if per_step { &["rows", "steps"] } else { &["rows"] };
        let tensor = input.accept(tensor, leading, limit_bytes)?;
        Ok(SentInput {
            row_bytes: input.signature.bytes_of(&tensor.shape()[leading.len()..]),
            tensor,
            per_step,
        })
    }

    /// The request's first input sets the number of rows.
    fn check_rows(&mut self, given: SentInput, place: usize, request: &Request) -> Result<SentInput> {
        let rows = given.tensor.shape()[0];
        if place > 0 && rows != self.rows {
            return Err(invalid!(
                "expected {} rows, as {} has, got {rows}",
                self.rows,
                quoted(&request.inputs[0].0)
            ));
        } else if self.in_sequence && rows != 1 {
            return Err(invalid!("a sequence has one row, got {rows} rows"));
        } else if !(1..=MAX_ROWS).contains(&rows) {
            return Err(invalid!("expected 1 to {MAX_ROWS} rows, got {rows}"));
        }
        self.rows = rows;
        Ok(given)
    }

    /// Free dimensions count as 1 here, and in full once the program has shown their size.
    fn check_answer_size(&mut self, manifest: &Manifest, limit_bytes: usize) -> Result<()> {
        let (mut step_bytes, mut closing_bytes) = (0usize, 0usize);
        for wanted in &self.wanted {
            let total =
                if let RequestedOutput::Output(_) = wanted { &mut step_bytes } else { &mut closing_bytes };
            let row_bytes =
                wanted.signature(manifest).map_or(wanted.dtype(manifest).size(), Signature::least_bytes);
            *total = total.saturating_add(row_bytes.saturating_mul(self.rows));
        }
        let message_bytes =
            step_bytes.saturating_mul(self.steps_per_message as usize).saturating_add(closing_bytes);
        check_message(message_bytes, limit_bytes)?;

        let messages =
            self.steps.div_ceil(self.every).div_ceil(self.steps_per_message.max(1)).max(1) as usize;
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

fn check_sequence_options(options: &StepOptions, in_sequence: bool) -> Result<()> {
    let used = [
        ("sequence_start", options.sequence_start),
        ("sequence_end", options.sequence_end),
        ("position", options.position.is_some()),
        ("expect_position", options.expect_position.is_some()),
    ];
    match used.iter().find(|(_, used)| *used) {
        Some((name, _)) if !in_sequence => Err(invalid!("parameter `{name}` needs a `sequence_id`")),
        _ if options.position.is_some() && !options.sequence_start => Err(invalid!(
            "parameter `position` needs `sequence_start`; to check a position, use `expect_position`"
        )),
        _ => Ok(()),
    }
}

fn choose_outputs(manifest: &Manifest, request: &Request, steps: u64) -> Result<Vec<RequestedOutput>> {
    let outputs = || manifest.step.outputs.iter().enumerate();
    let inputs = || manifest.step.inputs.iter().enumerate();
    let offered = || {
        let outputs =
            outputs().map(|(index, output)| (output.signature.name.as_str(), RequestedOutput::Output(index)));
        let inputs =
            inputs().map(|(index, input)| (input.signature.name.as_str(), RequestedOutput::State(index)));
        outputs.chain([(STEPS_RUN, RequestedOutput::StepsRun)]).chain(inputs)
    };
    let mut wanted = Vec::new();
    for name in &request.outputs {
        let Some((_, output)) = offered().find(|(known, _)| known == name) else {
            return Err(Error::Invalid(unknown_name("output", name, offered().map(|(known, _)| known))));
        };
        if wanted.contains(&output) {
            return Err(invalid!("output {} is requested twice", quoted(name)));
        }
        wanted.push(output);
    }
    if request.outputs.is_empty() {
        wanted.extend(
            outputs().filter(|(_, output)| output.send).map(|(index, _)| RequestedOutput::Output(index)),
        );
        wanted.extend(manifest.done.map(|_| RequestedOutput::StepsRun));
    }
    for (index, _) in inputs().filter(|(_, input)| request.options.return_state && input.fill.is_none()) {
        if !wanted.contains(&RequestedOutput::State(index)) {
            wanted.push(RequestedOutput::State(index));
        }
    }
    wanted.retain(|wanted| steps > 0 || matches!(wanted, RequestedOutput::State(_)));
    Ok(wanted)
}

//! `stepserve infer`: one request from files, and its answer to files or the terminal.

mod csv_lines;
pub(super) mod input;
mod output;
mod response;
mod table;
mod zarr;

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use clap::Args;
use futures_util::TryStreamExt;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use self::output::{Format, Sink};
use super::{CommandError, Target};
use crate::api::{StepOptions, quoted};
use crate::client::Client;
use crate::wire::proto::inference::ModelInferRequest;
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::inference::model_infer_request::InferRequestedOutputTensor;

/// Send one request to a step model, and print or save the answer
#[derive(Args)]
#[command(
    after_help = "A value is a .npy, .json, .csv or .tsv file, FILE.csv:COLUMN, or JSON written in place. It is \
converted to the input's dtype, and a value without the row axis is one row. A JSON object gives several inputs by \
name.

Examples:
  stepserve infer chronos -i sales.csv:units --steps 8 --save forecast.csv
  stepserve infer frames -i previous=clip.npy -i action=[3] --steps 500 --every 50 --save frames.npy
  stepserve infer heat --members 50 --steps 1000 --every 10 -o field:mean -o field:q0.9 --save heat.zarr
  stepserve infer lstm -i x=[0.1,0.2] --sequence-id 7 --sequence-start"
)]
pub struct Infer {
    /// The model's name [default: the server's only model]
    model: Option<String>,
    #[command(flatten)]
    target: Target,
    /// An input. NAME may be left out when the model needs only one. Repeatable
    #[arg(short, long, value_name = "[NAME=]VALUE", allow_hyphen_values = true)]
    input: Vec<String>,
    /// An output to return instead of the default ones, or an expression such as 'field[0,8:24]:q0.9'. Repeatable
    #[arg(short, long, value_name = "EXPRESSION")]
    output: Vec<String>,
    /// Run each row as an ensemble of M members, each with noise of its own
    #[arg(long, value_name = "M")]
    members: Option<NonZeroU32>,
    /// Run a rollout of up to N steps
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Return only every Kth step, and the last
    #[arg(long, value_name = "K", requires = "steps")]
    every: Option<NonZeroU64>,
    /// Write each step as it is made: a line of JSON, or lines of CSV
    #[arg(long)]
    stream: bool,
    /// Save to a .json, .csv or .npy file, to a .zarr store step by step, or as a .npy file for each output in a folder
    #[arg(long, value_name = "PATH")]
    save: Option<PathBuf>,
    /// What to print when nothing is saved
    #[arg(long, default_value = "json", conflicts_with = "save")]
    format: Format,
    /// The seed of the model's noise [default: drawn by the server]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The model's version [default: the newest]
    #[arg(long, value_name = "N")]
    model_version: Option<u64>,
    #[command(flatten)]
    sequence: Sequence,
    #[command(flatten)]
    table: input::TableFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Client-driven sequences")]
struct Sequence {
    /// Keep state on the server under this id: a number, or any other text
    #[arg(long, value_name = "ID")]
    sequence_id: Option<String>,
    /// Begin the sequence with this request
    #[arg(long, requires = "sequence_id")]
    sequence_start: bool,
    /// End the sequence with this request
    #[arg(long, requires = "sequence_id")]
    sequence_end: bool,
    /// Keep the new sequence in the server's --state-dir when it leaves memory
    #[arg(long, requires = "sequence_start")]
    durable: bool,
    /// Wait until a durable sequence's state is stored
    #[arg(long, requires = "sequence_id")]
    checkpoint: bool,
    /// Start from a copy of this sequence's state, and leave it unchanged
    #[arg(long, value_name = "ID")]
    from_sequence: Option<String>,
    /// The position at which a rollout or a moved sequence begins
    #[arg(long, value_name = "P")]
    position: Option<u64>,
    /// Fail, changing nothing, unless the sequence or the source stands at P
    #[arg(long, value_name = "P")]
    expect_position: Option<u64>,
    /// Also return the values that the next step would get
    #[arg(long)]
    return_state: bool,
}

impl Infer {
    pub async fn run(self) -> Result<(), CommandError> {
        let client = self.target.connect_when_loaded(self.model.as_deref()).await?;
        let mut request = self.request();
        if self.model.is_none() {
            request.model_name = only_model(&client).await?;
        }
        let metadata = client.metadata(&request.model_name, &request.model_version).await?;
        let by_default = || metadata.outputs.iter().map(|output| output.name.clone()).collect();
        let asked = if self.output.is_empty() { by_default() } else { self.output };
        let listed = response::inputs(&metadata)?;
        let required = &listed[..metadata.inputs.len().min(listed.len())];
        request.set_tensors(input::read_all(&self.input, self.table, required, &listed)?);
        let options = StepOptions {
            steps: self.steps,
            every: self.every,
            return_state: self.sequence.return_state,
            ..Default::default()
        };
        let progress = progress_bar(self.steps.filter(|_| self.save.is_some()));
        // Before the request: a sequence's step cannot be taken again if its answer has nowhere to go.
        let mut sink = Sink::new(self.save, self.format, options, asked, self.stream)?;
        if !sink.streams() {
            return sink.write(response::reply(client.infer(request).await?)?).map(drop);
        }
        let streamed = async {
            let mut responses = client.infer_streamed(request).await?;
            while let Some(message) = responses.try_next().await? {
                let reply = response::reply(message)?;
                progress.set_position(reply.step() + 1);
                if !sink.write(reply)? {
                    break;
                }
            }
            Ok(())
        };
        // The steps that came before a failure are kept.
        streamed.await.and(sink.flush())
    }

    /// Without its inputs.
    fn request(&self) -> ModelInferRequest {
        let output = |name: &String| InferRequestedOutputTensor { name: name.clone(), ..Default::default() };
        let mut request = ModelInferRequest {
            model_name: self.model.clone().unwrap_or_default(),
            model_version: self.model_version.map(|version| version.to_string()).unwrap_or_default(),
            outputs: self.output.iter().map(output).collect(),
            ..Default::default()
        };
        let sequence = &self.sequence;
        for (name, value) in [
            ("steps", self.steps),
            ("every", self.every.map(u64::from)),
            ("seed", self.seed),
            ("members", self.members.map(|members| members.get().into())),
            ("position", sequence.position),
            ("expect_position", sequence.expect_position),
        ] {
            if let Some(value) = value {
                request.set(name, Choice::Int64Param(value as i64));
            }
        }
        for (name, is_set) in [
            ("sequence_start", sequence.sequence_start),
            ("sequence_end", sequence.sequence_end),
            ("durable", sequence.durable),
            ("checkpoint", sequence.checkpoint),
            ("return_state", sequence.return_state),
        ] {
            if is_set {
                request.set(name, Choice::BoolParam(true));
            }
        }
        for (name, id) in [("sequence_id", &sequence.sequence_id), ("from_sequence", &sequence.from_sequence)]
        {
            if let Some(id) = id {
                request.set(
                    name,
                    id.parse().map_or_else(|_| Choice::StringParam(id.clone()), Choice::Int64Param),
                );
            }
        }
        request
    }
}

/// It is drawn only on a terminal, once a step has arrived.
fn progress_bar(steps: Option<u64>) -> ProgressBar {
    let style = ProgressStyle::with_template("[{bar:24}] {pos}/{len} steps, {eta} left");
    let bar = steps.map_or_else(ProgressBar::hidden, ProgressBar::new);
    bar.with_style(style.expect("the template is valid").progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear)
}

async fn only_model(client: &Client) -> Result<String, CommandError> {
    match &client.model_names().await?[..] {
        [name] => Ok(name.clone()),
        names => {
            let names: Vec<_> = names.iter().map(|name| quoted(name)).collect();
            Err(CommandError::Input(format!("name a model: the server has {}", names.join(", "))))
        }
    }
}

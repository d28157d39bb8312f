//! `stepserve infer`: one request from files, and its answer to files or the terminal.

pub(super) mod input;
mod output;
mod response;
mod table;

use std::num::NonZeroU64;
use std::path::PathBuf;

use clap::Args;
use futures_util::TryStreamExt;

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
name. An input that has `init` is not in the model's metadata, so give it as .npy or as NAME:DTYPE=VALUE.

Examples:
  stepserve infer chronos -i sales.csv:units --steps 8 --save forecast.csv
  stepserve infer frames -i previous=clip.npy -i action=[3] --steps 500 --every 50 --save frames.npy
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
    /// An output to return instead of the default ones. Repeatable
    #[arg(short, long, value_name = "NAME")]
    output: Vec<String>,
    /// Run a rollout of up to N steps
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Return only every Kth step, and the last
    #[arg(long, value_name = "K", requires = "steps")]
    every: Option<NonZeroU64>,
    /// Write each step as it is made: a line of JSON, or lines of CSV
    #[arg(long)]
    stream: bool,
    /// Save to a .json, .csv or .npy file, or as a .npy file for each output in a folder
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
    /// The position at which a moved sequence begins
    #[arg(long, value_name = "P", requires = "sequence_start")]
    position: Option<u64>,
    /// Fail, changing nothing, unless the sequence stands at P
    #[arg(long, value_name = "P", requires = "sequence_id")]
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
        request.set_tensors(input::read_all(&self.input, self.table, &response::inputs(metadata)?)?);
        let options = StepOptions {
            steps: self.steps,
            every: self.every,
            return_state: self.sequence.return_state,
            ..Default::default()
        };
        // Before the request: a sequence's step cannot be taken again if its answer has nowhere to go.
        let mut sink = Sink::new(self.save, self.format, options, self.stream)?;
        if !self.stream {
            return sink.write(response::reply(client.infer(request).await?)?).map(drop);
        }
        let mut responses = client.infer_streamed(request).await?;
        while let Some(message) = responses.try_next().await?
            && sink.write(response::reply(message)?)?
        {}
        Ok(())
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
            ("return_state", sequence.return_state),
        ] {
            if is_set {
                request.set(name, Choice::BoolParam(true));
            }
        }
        if let Some(id) = &sequence.sequence_id {
            request.set(
                "sequence_id",
                id.parse().map_or_else(|_| Choice::StringParam(id.clone()), Choice::Int64Param),
            );
        }
        request
    }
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

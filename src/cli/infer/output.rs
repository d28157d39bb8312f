//! Answers as JSON, CSV or `.npy`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::response::Reply;
use crate::api::{DType, Number, StepOptions, Tensor, npy};
use crate::cli::{CommandError, print};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Json,
    Csv,
    #[value(skip)]
    Npy,
    #[value(skip)]
    NpyFolder,
}

pub struct Sink {
    /// `None` is standard output.
    path: Option<PathBuf>,
    /// Opened by the first answer, so that a failed request leaves an earlier result alone.
    file: Option<File>,
    format: Format,
    options: StepOptions,
    step_axis: bool,
    header_written: bool,
}

impl Sink {
    pub fn new(
        path: Option<PathBuf>,
        printed: Format,
        options: StepOptions,
        streams: bool,
    ) -> Result<Self, CommandError> {
        let refuse = |problem: &str| Err(CommandError::Input(problem.to_owned()));
        let format = match &path {
            None => printed,
            Some(path) if path.is_dir() => Format::NpyFolder,
            Some(path) => {
                match path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref()
                {
                    Some("json" | "jsonl") => Format::Json,
                    Some("csv") => Format::Csv,
                    Some("npy") => Format::Npy,
                    None => Format::NpyFolder,
                    Some(_) => return refuse("--save takes a .json, .csv or .npy file, or a folder"),
                }
            }
        };
        if streams && matches!(format, Format::Npy | Format::NpyFolder) {
            return refuse("--stream writes JSON or CSV; leave it out to save .npy");
        }
        if options.return_state && matches!(format, Format::Csv | Format::Npy) {
            return refuse("--return-state needs JSON, or a folder to --save into");
        }
        if let Some(parent) = path
            .as_deref()
            .and_then(Path::parent)
            .filter(|parent| !parent.as_os_str().is_empty() && !parent.is_dir())
        {
            return refuse(&format!("--save: there is no folder {}", parent.display()));
        }
        let step_axis = !streams && options.steps.is_some_and(|steps| steps > 0);
        Ok(Self { path, file: None, format, options, step_axis, header_written: false })
    }

    /// False when the reader has left.
    pub fn write(&mut self, reply: Reply) -> Result<bool, CommandError> {
        let bytes = match (self.format, &reply.outputs[..]) {
            (Format::Json, _) => json(&reply).into_bytes(),
            (Format::Csv, _) => self.csv(&reply)?,
            (Format::Npy, [(_, only)]) => npy::write(only)?,
            (Format::Npy | Format::NpyFolder, _) => return self.save_each(&reply).map(|()| true),
        };
        let Some(path) = &self.path else { return print(&bytes) };
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(File::create(path).map_err(|error| unwritable(path, &error))?),
        };
        file.write_all(&bytes).map(|()| true).map_err(|error| unwritable(path, &error))
    }

    /// Several outputs for one `.npy` name go beside it, as `NAME.OUTPUT.npy`.
    fn save_each(&self, reply: &Reply) -> Result<(), CommandError> {
        let path = self.path.as_ref().expect("only --save chooses .npy");
        if self.format == Format::NpyFolder {
            fs::create_dir_all(path).map_err(|error| unwritable(path, &error))?;
        }
        for (name, tensor) in &reply.outputs {
            // The server chose the name, so it must not be able to choose the folder.
            let name = format!("{}.npy", name.replace('%', "%25").replace('/', "%2F"));
            let file =
                if self.format == Format::NpyFolder { path.join(name) } else { path.with_extension(name) };
            fs::write(&file, npy::write(tensor)?).map_err(|error| unwritable(&file, &error))?;
            eprintln!("saved {}", file.display());
        }
        let parameters: Vec<_> =
            reply.parameters.iter().map(|(name, value)| format!("{name} {value}")).collect();
        eprintln!("{}", parameters.join(", "));
        Ok(())
    }

    /// A line for each row and step. An output without a step axis is repeated on each of a row's lines.
    fn csv(&mut self, reply: &Reply) -> Result<Vec<u8>, CommandError> {
        let first = reply.outputs.first().map_or(&[][..], |(_, tensor)| tensor.shape());
        let (rows, steps) =
            (first.first().copied().unwrap_or(0), first.get(1).copied().filter(|_| self.step_axis));
        let stepped = |tensor: &Tensor| steps.is_some() && tensor.shape().get(1).copied() == steps;
        let cell_shape = |tensor: &Tensor| {
            tensor.shape().iter().skip(1 + usize::from(stepped(tensor))).copied().collect::<Vec<_>>()
        };
        let mut lines: Vec<Vec<String>> = Vec::new();
        if !std::mem::replace(&mut self.header_written, true) {
            let titles = reply.outputs.iter().flat_map(|(name, tensor)| titles(name, &cell_shape(tensor)));
            lines.push(["row".into(), "step".into()].into_iter().chain(titles).collect());
        }

        let first_step =
            reply.parameters.iter().find(|(name, _)| name == "step").map_or(0, |&(_, step)| step as u64);
        let counts = reply.outputs.iter().filter(|(name, _)| name == "steps_run");
        let counts = counts.flat_map(|(_, counts)| counts.numbers()).filter_map(Number::to_whole);
        let last_steps: Vec<_> = counts.map(|count| (count as u64).saturating_sub(1)).collect();
        let last =
            last_steps.iter().copied().max().unwrap_or(self.options.steps.unwrap_or(1).saturating_sub(1));
        let every = self.options.every.map_or(1, u64::from);
        let texts: Vec<Vec<String>> = reply.outputs.iter().map(|(_, tensor)| texts(tensor)).collect();
        for (row, index) in (0..rows).flat_map(|row| (0..steps.unwrap_or(1)).map(move |index| (row, index))) {
            let returned = (first_step + index as u64 * every).min(last);
            // A row that ended since the previous returned step has its last output here.
            let step = last_steps
                .get(row)
                .copied()
                .filter(|own| own / every == returned / every)
                .unwrap_or(returned);
            let mut line = vec![row.to_string(), step.to_string()];
            for ((_, tensor), texts) in reply.outputs.iter().zip(&texts) {
                let width: usize = cell_shape(tensor).iter().product();
                let cell = if stepped(tensor) { row * steps.unwrap_or(1) + index } else { row };
                line.extend(texts.iter().skip(cell * width).take(width).cloned());
            }
            lines.push(line);
        }
        let mut writer = csv::Writer::from_writer(Vec::new());
        let written =
            lines.iter().try_for_each(|line| writer.write_record(line)).map_err(|error| error.to_string());
        written
            .and_then(|()| writer.into_inner().map_err(|error| error.to_string()))
            .map_err(CommandError::Job)
    }
}

fn unwritable(path: &Path, error: &std::io::Error) -> CommandError {
    CommandError::Job(format!("cannot write {}: {error}", path.display()))
}

/// `name[i][j]` for each element. A leading quote keeps a spreadsheet from running a name as a formula.
fn titles(name: &str, shape: &[usize]) -> Vec<String> {
    let name =
        if name.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{name}") } else { name.to_owned() };
    shape.iter().fold(vec![name], |titles, &size| {
        titles.iter().flat_map(|title| (0..size).map(move |index| format!("{title}[{index}]"))).collect()
    })
}

/// Each element in the fewest digits that read back exactly.
fn texts(tensor: &Tensor) -> Vec<String> {
    let text = |number| match (number, tensor.dtype()) {
        (Number::Int(flag), DType::Bool) => (flag != 0).to_string(),
        (Number::Int(whole), _) => whole.to_string(),
        (Number::Float(value), DType::F64) => format!("{value:?}"),
        (Number::Float(value), _) => format!("{:?}", value as f32),
    };
    tensor.numbers().map(text).collect()
}

/// One line. JSON has no NaN or infinity, so they become null and the strings "inf" and "-inf".
fn json(reply: &Reply) -> String {
    fn nest(shape: &[usize], elements: &mut impl Iterator<Item = String>) -> String {
        match shape.split_first() {
            Some((&size, inner)) => {
                format!("[{}]", (0..size).map(|_| nest(inner, elements)).collect::<Vec<_>>().join(","))
            }
            None => match elements.next().unwrap_or_default() {
                text if text == "NaN" => "null".into(),
                text if text.ends_with("inf") => format!("\"{text}\""),
                text => text,
            },
        }
    }
    let member = |name: &str, value: String| format!("{}:{value}", serde_json::Value::from(name));
    let outputs = reply
        .outputs
        .iter()
        .map(|(name, tensor)| member(name, nest(tensor.shape(), &mut texts(tensor).into_iter())));
    let outputs = member("outputs", format!("{{{}}}", outputs.collect::<Vec<_>>().join(",")));
    let parameters = reply.parameters.iter().map(|(name, value)| member(name, value.to_string()));
    format!("{{{}}}\n", parameters.chain([outputs]).collect::<Vec<_>>().join(","))
}

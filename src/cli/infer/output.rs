//! Where an answer goes, and in which format.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use clap::ValueEnum;

use super::csv_lines;
use super::response::{Reply, file_name, texts};
use super::zarr::ZarrStore;
use crate::api::{StepOptions, npy};
use crate::cli::{CommandError, print};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Json,
    Csv,
    #[value(skip)]
    Npy,
    #[value(skip)]
    NpyFolder,
    #[value(skip)]
    Zarr,
}

pub struct Sink {
    /// `None` is standard output.
    path: Option<PathBuf>,
    /// Opened by the first answer, so that a failed request leaves an earlier result alone.
    file: Option<File>,
    store: Option<ZarrStore>,
    format: Format,
    options: StepOptions,
    streams: bool,
    header_written: bool,
}

impl Sink {
    pub fn new(
        path: Option<PathBuf>,
        printed: Format,
        options: StepOptions,
        asked: Vec<String>,
        streams: bool,
    ) -> Result<Self, CommandError> {
        let refuse = |problem: &str| Err(CommandError::Input(problem.to_owned()));
        let format = match &path {
            None => printed,
            Some(path)
                if path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zarr")) =>
            {
                Format::Zarr
            }
            Some(path) if path.is_dir() => Format::NpyFolder,
            Some(path) => {
                match path.extension().map(|extension| extension.to_string_lossy().to_lowercase()).as_deref()
                {
                    Some("json" | "jsonl") => Format::Json,
                    Some("csv") => Format::Csv,
                    Some("npy") => Format::Npy,
                    None => Format::NpyFolder,
                    Some(_) => {
                        return refuse("--save takes a .json, .csv or .npy file, a .zarr store, or a folder");
                    }
                }
            }
        };
        if streams && matches!(format, Format::Npy | Format::NpyFolder) {
            return refuse("--stream writes JSON, CSV or Zarr; leave it out to save .npy");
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
        let store = path
            .as_deref()
            .filter(|_| format == Format::Zarr)
            .map(|path| ZarrStore::new(path, &options, asked));
        let (store, streams) =
            (store.transpose().map_err(CommandError::Input)?, streams || format == Format::Zarr);
        Ok(Self { path, file: None, store, format, options, streams, header_written: false })
    }

    /// Whether it takes a message for each step.
    pub fn streams(&self) -> bool {
        self.streams
    }

    pub fn flush(&mut self) -> Result<(), CommandError> {
        self.with_store(ZarrStore::flush)
    }

    fn with_store(
        &mut self,
        write: impl FnOnce(&mut ZarrStore) -> std::io::Result<()>,
    ) -> Result<(), CommandError> {
        let Some((store, path)) = self.store.as_mut().zip(self.path.as_deref()) else { return Ok(()) };
        write(store).map_err(|error| unwritable(path, &error))
    }

    /// False when the reader has left.
    pub fn write(&mut self, reply: Reply) -> Result<bool, CommandError> {
        let bytes = match (self.format, &reply.outputs[..]) {
            (Format::Json, _) => json(&reply).into_bytes(),
            (Format::Csv, _) => {
                let step_axis = !self.streams && self.options.steps.is_some_and(|steps| steps > 0);
                let has_header = !std::mem::replace(&mut self.header_written, true);
                csv_lines::of(&reply, &self.options, step_axis, has_header).map_err(CommandError::Job)?
            }
            (Format::Zarr, _) => return self.with_store(|store| store.append(reply)).map(|()| true),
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
            let name = format!("{}.npy", file_name(name));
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
}

fn unwritable(path: &Path, error: &std::io::Error) -> CommandError {
    CommandError::Job(format!("cannot write {}: {error}", path.display()))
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

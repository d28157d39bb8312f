//! Reads `model.toml`. Every refusal names the file, the line and the fix.

mod reader;
mod syntax;
mod tensors;

use std::time::Duration;

use toml::{Spanned, Value};

pub use self::reader::ManifestSource;
use self::reader::Reader;
use self::syntax::{Key, OutputTable, Root, StartTable, Versioned};
use super::spec::{FileRef, Function, Manifest, STEPS_RUN};
use crate::api::units::parse_duration;
use crate::api::{DType, Result, invalid, quoted, unknown_name};
use crate::torch::Mode;

pub const FILE_NAME: &str = "model.toml";

const FORMAT_VERSION: u32 = 1;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_MAX_STEPS: u64 = 10_000_000;
const LARGEST_BATCH: u32 = 1 << 20;

pub fn read(origin: ManifestSource) -> Result<Manifest> {
    let unreadable = |error| invalid!("{}: cannot be read: {error}", origin.path.display());
    parse(&std::fs::read(origin.path).map_err(unreadable)?, origin)
}

pub fn parse(bytes: &[u8], origin: ManifestSource) -> Result<Manifest> {
    let text = str::from_utf8(bytes).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        invalid!("{}:{line}: is not UTF-8 text; save it as UTF-8", origin.path.display())
    })?;
    Reader { origin, text: text.trim_start_matches('\u{feff}') }.manifest()
}

impl Reader<'_> {
    fn manifest(&self) -> Result<Manifest> {
        if let Some(version) =
            self.parse::<Versioned>()?.version.filter(|version| *version.get_ref() != FORMAT_VERSION)
        {
            let found = version.get_ref();
            return Err(self.error(
                &version,
                format!("this stepserve reads manifest version {FORMAT_VERSION}, not {found}; upgrade it"),
            ));
        }
        let root: Root = self.parse()?;
        self.check_names(&root)?;
        let start = root.start.as_ref().map(|start| self.start(start)).transpose()?;
        let mut step = self.function(&root.program, &root.output)?;
        for table in &root.input {
            step.inputs.push(self.input(table.get_ref(), &step.outputs, start.as_ref())?);
        }
        let batch_sizes = self.sizes("batch_sizes", &root.batch_sizes)?;
        Ok(Manifest {
            path: self.origin.path.to_owned(),
            done: self.done(&root.output, &step)?,
            finite: self.finite(&root.output, &step.outputs)?,
            mode: root.mode.as_ref().map_or(Ok(None), |mode| self.mode(mode))?,
            advertise: root.advertise,
            max_batch: self.max_batch(&root, &batch_sizes)?,
            max_wait: self.duration("max_wait", &root.max_wait)?.unwrap_or_default(),
            idle_timeout: self.timeout("idle_timeout", &root.idle_timeout)?,
            durable: root.durable.as_ref().filter(|key| *key.get_ref()).map(|key| self.line(&key.span())),
            stall_timeout: self.timeout("stall_timeout", &root.stall_timeout)?,
            max_sequences: self
                .count("max_sequences", &root.max_sequences)?
                .map_or(usize::MAX, |count| count as usize),
            max_steps: self.count("max_steps", &root.max_steps)?.unwrap_or(DEFAULT_MAX_STEPS),
            operators: root.ops.iter().map(|name| self.file(name, name.get_ref())).collect::<Result<_>>()?,
            batch_sizes,
            step,
            start,
        })
    }

    /// Clients name tensors without saying of which kind, so one name must mean one thing.
    fn check_names(&self, root: &Root) -> Result<()> {
        let start = root.start.iter();
        let inputs = root.input.iter().chain(start.clone().flat_map(|start| &start.input));
        let public = inputs
            .map(|table| &table.get_ref().name)
            .chain(root.output.iter().map(|table| &table.get_ref().name));
        let private = start.flat_map(|start| &start.output).map(|table| &table.get_ref().name);
        for mut names in [public.collect::<Vec<_>>(), private.collect()] {
            names.sort_by_key(|name| name.span().start);
            for (index, name) in names.iter().enumerate() {
                let problem = match names[..index].iter().find(|earlier| earlier.get_ref() == name.get_ref())
                {
                    Some(earlier) => format!("is already used on line {}", self.line(&earlier.span())),
                    None if name.get_ref() == STEPS_RUN => {
                        "is reserved for the server's own output".to_owned()
                    }
                    None if name.get_ref().is_empty() => "is empty".to_owned(),
                    None => continue,
                };
                return Err(
                    self.error(name, format!("the name {} {problem}; rename it", quoted(name.get_ref())))
                );
            }
        }
        Ok(())
    }

    /// A function with its outputs, and as yet no inputs.
    fn function(&self, program: &Spanned<Value>, outputs: &[Spanned<OutputTable>]) -> Result<Function> {
        if outputs.is_empty() {
            return Err(self.error(
                program,
                "the program has no output; add an [[output]] table for each of its results",
            ));
        }
        let outputs = outputs.iter().map(|table| self.output(table.get_ref())).collect::<Result<_>>()?;
        Ok(Function { program: self.program(program)?, inputs: Vec::new(), outputs })
    }

    fn start(&self, start: &StartTable) -> Result<Function> {
        let mut function = self.function(&start.program, &start.output)?;
        let misplaced = |key: &str, span| {
            self.error_in(&span, format!("`{key}` has no meaning for [start], which runs once; remove it"))
        };
        for table in start.input.iter().map(Spanned::get_ref) {
            let keys = [
                ("feed", table.feed.as_ref().map(Spanned::span)),
                ("init", table.init.as_ref().map(Spanned::span)),
                ("fill", table.fill.as_ref().map(Spanned::span)),
                ("per_step", table.per_step.as_ref().map(Spanned::span)),
                ("required", table.required.as_ref().map(Spanned::span)),
            ];
            if let Some((key, span)) = keys.into_iter().find_map(|(key, span)| Some((key, span?))) {
                return Err(misplaced(key, span));
            }
            function.inputs.push(self.input(table, &[], None)?);
        }
        for table in start.output.iter().map(Spanned::get_ref) {
            let keys = [("done", &table.done), ("finite", &table.finite)];
            if let Some((key, value)) = keys.into_iter().find_map(|(key, value)| Some((key, value.as_ref()?)))
            {
                return Err(misplaced(key, value.span()));
            }
        }
        Ok(function)
    }

    fn program(&self, program: &Spanned<Value>) -> Result<FileRef> {
        let name = match program.get_ref() {
            Value::Table(by_device) => {
                if let Some(key) = by_device.keys().find(|key| !["cpu", "cuda"].contains(&key.as_str())) {
                    return Err(self.error(program, unknown_name("device", key, ["cpu", "cuda"])));
                }
                let kind = self.origin.device_kind;
                by_device.get(kind).ok_or_else(|| {
                    self.error(program, format!("there is no program for {kind}; add `{kind} = \"FILE\"`, or choose another --device"))
                })?
            }
            name => name,
        };
        let wrong = || {
            self.error(
                program,
                "expected `program` to be a file name, or { cpu = \"FILE\", cuda = \"FILE\" }",
            )
        };
        self.file(program, name.as_str().ok_or_else(wrong)?)
    }

    fn done(&self, tables: &[Spanned<OutputTable>], step: &Function) -> Result<Option<usize>> {
        let flags = tables
            .iter()
            .enumerate()
            .filter_map(|(index, table)| Some((index, table.get_ref().done.as_ref()?)));
        let mut found = None;
        for (index, flag) in flags.filter(|(_, flag)| *flag.get_ref()) {
            let dtype = step.outputs[index].signature.dtype;
            if dtype != DType::Bool {
                return Err(self.error(
                    flag,
                    format!("a `done` output must have the dtype bool, not {}", dtype.torch_name()),
                ));
            }
            if found.replace(index).is_some() {
                return Err(self.error(flag, "only one output may be `done`; combine them in the program"));
            }
        }
        Ok(found)
    }

    fn mode(&self, name: &Spanned<String>) -> Result<Option<(Mode, usize)>> {
        let mode = Mode::ALL.into_iter().find(|mode| mode.name() == name.get_ref());
        if mode.is_none() && name.get_ref() != "auto" {
            let known = Mode::ALL.map(Mode::name).into_iter().chain(["auto"]);
            return Err(self.error(name, unknown_name("mode", name.get_ref(), known)));
        }
        Ok(mode.map(|mode| (mode, self.line(&name.span()))))
    }

    fn max_batch(&self, root: &Root, batch_sizes: &[usize]) -> Result<usize> {
        let largest = batch_sizes.last().copied();
        let (Some(key), Some(rows)) = (&root.max_batch, self.count("max_batch", &root.max_batch)?) else {
            return Ok(largest.unwrap_or(1).min(LARGEST_BATCH as usize));
        };
        match largest {
            Some(largest) if rows as usize > largest => Err(self.error(
                key,
                format!("`max_batch` is {rows}, but the largest of `batch_sizes` is {largest}; lower it, or add that size"),
            )),
            _ if rows > LARGEST_BATCH => Err(self.error(key, format!("`max_batch` must be at most {LARGEST_BATCH}"))),
            _ => Ok(rows as usize),
        }
    }

    fn count<T: Copy + Default + PartialEq>(&self, name: &str, key: &Key<T>) -> Result<Option<T>> {
        match key {
            Some(count) if *count.get_ref() == T::default() => {
                Err(self.error(count, format!("`{name}` must be 1 or more, not 0")))
            }
            _ => Ok(key.as_ref().map(|count| *count.get_ref())),
        }
    }

    fn duration(&self, name: &str, key: &Key<Value>) -> Result<Option<Duration>> {
        let read = |value: &Spanned<Value>| {
            parse_duration(value.get_ref().as_str().unwrap_or_default()).map_err(|expected| {
                self.error(value, format!("`{name}`: {expected}, in quotes; got {}", value.get_ref()))
            })
        };
        key.as_ref().map(read).transpose()
    }

    fn timeout(&self, name: &str, key: &Key<Value>) -> Result<Duration> {
        match (key, self.duration(name, key)?) {
            (Some(value), Some(Duration::ZERO)) => Err(self.error(
                value,
                format!("`{name}` must be above zero; for no practical limit, write \"100years\""),
            )),
            (_, duration) => Ok(duration.unwrap_or(DEFAULT_TIMEOUT)),
        }
    }
}

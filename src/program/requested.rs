//! The outputs that a request asks for, found in the manifest.

use super::extent::Extent;
use super::spec::{MEMBER_SEEDS, Manifest, STEPS_RUN, Signature};
use crate::api::{DType, Error, Expression, Request, Result, Shape, invalid, quoted, unknown_name};

/// Each is work for the device at every step.
const MAX_EXPRESSIONS: usize = 256;
/// After the name. Every message repeats it.
const MAX_EXPRESSION_BYTES: usize = 256;

/// Where an output's values come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Output(usize),
    StepsRun,
    MemberSeeds,
    /// The value that this input would get at the next step.
    State(usize),
}

impl Source {
    /// `None` for the server's own outputs, which are one integer for each row.
    pub fn signature(self, manifest: &Manifest) -> Option<&Signature> {
        match self {
            Self::Output(index) => Some(&manifest.step.outputs[index].signature),
            Self::StepsRun | Self::MemberSeeds => None,
            Self::State(index) => Some(&manifest.step.inputs[index].signature),
        }
    }

    fn name(self, manifest: &Manifest) -> &str {
        let own = if self == Self::StepsRun { STEPS_RUN } else { MEMBER_SEEDS };
        self.signature(manifest).map_or(own, |signature| &signature.name)
    }
}

/// One output of an answer.
#[derive(Debug)]
pub struct RequestedOutput {
    pub source: Source,
    pub expression: Expression,
    /// What the client wrote, if that is an expression.
    text: Option<String>,
}

impl From<Source> for RequestedOutput {
    fn from(source: Source) -> Self {
        Self { source, expression: Expression::default(), text: None }
    }
}

impl RequestedOutput {
    pub fn name<'a>(&'a self, manifest: &'a Manifest) -> &'a str {
        self.text.as_deref().unwrap_or_else(|| self.source.name(manifest))
    }

    pub fn dtype(&self, manifest: &Manifest) -> DType {
        self.source.signature(manifest).map_or(DType::I64, |signature| self.expression.dtype(signature.dtype))
    }

    pub fn is_fixed(&self, manifest: &Manifest) -> bool {
        self.source.signature(manifest).is_none_or(Signature::is_fixed)
    }

    /// Its rows and members.
    pub fn extent(&self, request: Extent) -> Extent {
        Extent { members: request.members.filter(|_| self.expression.over_members.is_none()), ..request }
    }

    /// One row of its source, with each free dimension at 1.
    pub fn least_source_shape(&self, manifest: &Manifest) -> Shape {
        self.source.signature(manifest).map_or_else(Shape::new, |signature| signature.shape_near(1))
    }

    /// The bytes of all its rows at one step, where one row of its source has this shape.
    pub fn bytes(&self, manifest: &Manifest, request: Extent, source_shape: &[usize]) -> usize {
        let sizes = self.expression.shape(source_shape).into_iter().chain(self.extent(request).axes());
        sizes.fold(self.dtype(manifest).size(), usize::saturating_mul)
    }

    /// Whether its expression can index a row of this shape.
    pub fn check_shape(&self, manifest: &Manifest, source_shape: &[usize]) -> Result<()> {
        let checked = self.expression.check(source_shape);
        checked.map_err(|error| error.about(format_args!("output {}", quoted(self.name(manifest)))))
    }
}

pub fn choose(manifest: &Manifest, request: &Request, has_members: bool) -> Result<Vec<RequestedOutput>> {
    let mut wanted: Vec<RequestedOutput> = Vec::new();
    let has =
        |wanted: &[RequestedOutput], name: &str| wanted.iter().any(|known| known.name(manifest) == name);
    for name in &request.outputs {
        if has(&wanted, name) {
            return Err(invalid!("output {} is requested twice", quoted(name)));
        }
        wanted.push(find(manifest, name, has_members)?);
        if wanted.iter().filter(|wanted| wanted.text.is_some()).nth(MAX_EXPRESSIONS).is_some() {
            return Err(invalid!("expected at most {MAX_EXPRESSIONS} outputs that are expressions"));
        }
    }
    if request.outputs.is_empty() {
        let sent = manifest.step.outputs.iter().enumerate().filter(|(_, output)| output.send);
        let sources =
            sent.map(|(index, _)| Source::Output(index)).chain(manifest.done.map(|_| Source::StepsRun));
        wanted.extend(sources.map(RequestedOutput::from));
    }
    for (index, input) in manifest.step.inputs.iter().enumerate() {
        if request.options.return_state && input.is_state() && !has(&wanted, &input.signature.name) {
            wanted.push(Source::State(index).into());
        }
    }
    if request.options.steps == Some(0) {
        wanted.retain(|wanted| matches!(wanted.source, Source::State(_) | Source::MemberSeeds));
    }
    Ok(wanted)
}

/// The longest name that fits wins, and the model's own before the server's.
fn find(manifest: &Manifest, text: &str, has_members: bool) -> Result<RequestedOutput> {
    let (outputs, inputs) = (0..manifest.step.outputs.len(), 0..manifest.step.inputs.len());
    let offered = outputs.map(Source::Output).chain([Source::StepsRun]).chain(inputs.map(Source::State));
    let sources = offered.clone().chain([Source::MemberSeeds]);
    let fitting =
        sources.filter_map(|source| Some((source, Expression::after_name(text, source.name(manifest))?)));
    let Some((source, rest)) = fitting.min_by_key(|(_, rest)| rest.len()) else {
        let offered = offered.chain(has_members.then_some(Source::MemberSeeds));
        return Err(Error::Invalid(unknown_name(
            "output",
            text,
            offered.map(|source| source.name(manifest)),
        )));
    };
    if rest.len() > MAX_EXPRESSION_BYTES {
        return Err(invalid!(
            "output {}: expected at most {MAX_EXPRESSION_BYTES} bytes after the name",
            quoted(text)
        ));
    }
    let checked = Expression::parse(rest).and_then(|expression| {
        check(manifest, source, &expression, has_members)?;
        Ok(RequestedOutput { source, expression, text: (!rest.is_empty()).then(|| text.to_owned()) })
    });
    checked.map_err(|error| error.about(format_args!("output {}", quoted(text))))
}

fn check(manifest: &Manifest, source: Source, expression: &Expression, has_members: bool) -> Result<()> {
    let name = source.name(manifest);
    match (source, source.signature(manifest)) {
        (Source::State(input), _) if manifest.step.inputs[input].required => {
            Err(invalid!("`{name}` is a `required` input, which the server does not keep"))
        }
        (Source::State(_), _) if expression.reduces() => {
            Err(invalid!("`{name}` is an input, which can be sliced but not reduced"))
        }
        (_, None) if !expression.is_plain() => Err(invalid!("`{name}` cannot be sliced or reduced")),
        _ if !has_members && (source == Source::MemberSeeds || expression.over_members.is_some()) => {
            Err(invalid!("it needs the parameter `members`"))
        }
        (_, Some(signature)) => expression.check(&signature.shape_near(usize::MAX)),
        (_, None) => Ok(()),
    }
}

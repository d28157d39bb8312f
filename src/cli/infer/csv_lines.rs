//! An answer as CSV: a line for each row, member and step. An output that lacks one of those axes is repeated along it.

use super::response::{Reply, has_members, is_per_request, texts};
use crate::api::{Number, StepOptions, Tensor};

struct Columns<'a> {
    name: &'a str,
    /// The sizes of its own axes for members and steps, if it has them.
    members: Option<usize>,
    steps: Option<usize>,
    cell_shape: &'a [usize],
    texts: Vec<String>,
}

impl<'a> Columns<'a> {
    fn new((name, tensor): &'a (String, Tensor), members: Option<usize>, step_axis: bool) -> Self {
        let members = members.filter(|_| has_members(name, tensor, members));
        let rest = tensor.shape().get(1 + usize::from(members.is_some())..).unwrap_or_default();
        let steps = rest.first().copied().filter(|_| step_axis && !is_per_request(name, tensor, members));
        Self { name, members, steps, cell_shape: &rest[usize::from(steps.is_some())..], texts: texts(tensor) }
    }

    fn cell(&self, row: usize, member: usize, step: usize) -> &[String] {
        let within =
            |outer: usize, size: Option<usize>, index: usize| size.map_or(outer, |size| outer * size + index);
        let (cell, width) =
            (within(within(row, self.members, member), self.steps, step), self.cell_shape.iter().product());
        self.texts.get(cell * width..).and_then(|rest| rest.get(..width)).unwrap_or_default()
    }
}

pub fn of(
    reply: &Reply,
    options: &StepOptions,
    step_axis: bool,
    has_header: bool,
) -> Result<Vec<u8>, String> {
    let columns = |output| Columns::new(output, reply.members(), step_axis);
    let mut outputs: Vec<_> = reply.outputs.iter().map(columns).collect();
    let rows = reply.outputs.first().and_then(|(_, tensor)| tensor.shape().first().copied()).unwrap_or(0);
    let (members, steps) =
        (outputs.iter().find_map(|output| output.members), outputs.iter().find_map(|output| output.steps));
    // An input's next value has no step axis.
    for (output, named) in outputs.iter_mut().zip(&reply.outputs).filter(|(output, _)| output.steps != steps)
    {
        *output = Columns::new(named, reply.members(), false);
    }
    let mut lines: Vec<Vec<String>> = Vec::new();
    if has_header {
        let axes =
            [Some("row"), members.map(|_| "member"), Some("step")].into_iter().flatten().map(String::from);
        lines.push(
            axes.chain(outputs.iter().flat_map(|output| titles(output.name, output.cell_shape))).collect(),
        );
    }

    let counts = reply.outputs.iter().filter(|(name, _)| name == "steps_run");
    let counts = counts.flat_map(|(_, counts)| counts.numbers()).filter_map(Number::to_whole);
    let last_steps: Vec<_> = counts.map(|count| (count as u64).saturating_sub(1)).collect();
    let last = last_steps.iter().copied().max().unwrap_or(options.steps.unwrap_or(1).saturating_sub(1));
    let (every, width) = (options.every.map_or(1, u64::from), members.unwrap_or(1));
    for (stepper, index) in
        (0..rows * width).flat_map(|row| (0..steps.unwrap_or(1)).map(move |index| (row, index)))
    {
        let returned = (reply.step() + index as u64 * every).min(last);
        // A row that ended since the previous returned step has its last output here.
        let own = last_steps.get(stepper).copied().filter(|own| own / every == returned / every);
        let (row, member) = (stepper / width, stepper % width);
        let axes = [Some(row as u64), members.map(|_| member as u64), own.or(Some(returned))];
        let cells = outputs.iter().flat_map(|output| output.cell(row, member, index)).cloned();
        lines.push(axes.iter().flatten().map(u64::to_string).chain(cells).collect());
    }
    let mut writer = csv::Writer::from_writer(Vec::new());
    lines.iter().try_for_each(|line| writer.write_record(line)).map_err(|error| error.to_string())?;
    writer.into_inner().map_err(|error| error.to_string())
}

/// `name[i][j]` for each element. A leading quote keeps a spreadsheet from running a name as a formula.
fn titles(name: &str, shape: &[usize]) -> Vec<String> {
    let name =
        if name.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{name}") } else { name.to_owned() };
    shape.iter().fold(vec![name], |titles, &size| {
        titles.iter().flat_map(|title| (0..size).map(move |index| format!("{title}[{index}]"))).collect()
    })
}

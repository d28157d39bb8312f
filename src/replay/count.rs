//! How much work a request's responses stand for.

use super::job::Job;
use crate::api::Delivery;
use crate::wire::AnyResponse;
use crate::wire::proto::inference::ModelInferResponse;

#[derive(Default, Clone, Copy)]
pub struct Count {
    /// Of every row. A language model's step is a token.
    pub steps: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// Known once the request has run to its end.
    all_steps: u64,
}

impl Count {
    pub fn add(&mut self, job: &Job, response: &AnyResponse) {
        match response {
            AnyResponse::Generate(response) => {
                self.input_tokens = response.prompt_tokens.into();
                self.add_tokens(1);
            }
            AnyResponse::Infer(response) if job.is_text => {
                let sent = || {
                    job.infer()?.inputs.iter().find(|input| input.name == "input_ids")?.shape.last().copied()
                };
                let prompt = sum(response, "num_input_tokens").or_else(|| sent()?.try_into().ok());
                self.input_tokens = prompt.unwrap_or(self.input_tokens);
                let ids = || Some(response.tensor("token_ids")?.ok()?.numbers().count() as u64);
                // A server that does not count is taken to stream a token at a time.
                let guess = u64::from(job.delivery == Delivery::Stream);
                self.add_tokens(sum(response, "num_output_tokens").or_else(ids).unwrap_or(guess));
            }
            AnyResponse::Infer(response) => {
                let rows = response
                    .outputs
                    .first()
                    .and_then(|output| output.shape.first())
                    .map_or(1, |&rows| rows.max(0) as u64);
                let asked = job.infer().and_then(|request| request.count("steps")).unwrap_or(1);
                let so_far = response.integer("step").unwrap_or(0).saturating_add(1).min(asked);
                let run = sum(response, "steps_run");
                self.steps = run.unwrap_or(rows.saturating_mul(so_far));
                self.all_steps = run.unwrap_or(rows.saturating_mul(asked));
            }
        }
    }

    pub fn complete(&mut self) {
        self.steps = self.steps.max(self.all_steps);
    }

    fn add_tokens(&mut self, tokens: u64) {
        self.output_tokens += tokens;
        self.steps += tokens;
    }
}

fn sum(response: &ModelInferResponse, output: &str) -> Option<u64> {
    let tensor = response.tensor(output)?.ok().filter(|tensor| tensor.dtype().is_integer())?;
    Some(tensor.numbers().map(|number| number.to_f64()).sum::<f64>() as u64)
}

//! An answer's pieces as responses, in the form that its request came in.

use std::mem;
use std::sync::Arc;

use super::generate;
use super::outputs::{Gathered, Generation, Wanted};
use super::tools::CallReader;
use crate::llm::{GeneratedToken, LanguageModel, TextSubmission};
use crate::wire::decode::Envelope;
use crate::wire::{AnyResponse, encode};

#[derive(Clone, Copy)]
pub enum Form {
    Generate,
    Tensors(Wanted),
}

pub struct Encoder {
    form: Form,
    generation: Generation,
    gathered: Gathered,
    calls: Option<CallReader>,
}

impl Encoder {
    pub fn new(form: Form, model: Arc<LanguageModel>, submission: &TextSubmission) -> Self {
        let (seed, prompt_tokens) = (submission.seed, submission.prompt.len());
        let generation =
            Generation { model, seed, prompt_tokens, generated_tokens: vec![0; submission.choice_count()] };
        Self { form, generation, gathered: Gathered::default(), calls: None }
    }

    pub fn with_calls(self, calls: Option<CallReader>) -> Self {
        Self { calls, ..self }
    }

    /// `None` for a piece that is kept for a later response. It refuses nothing, since the request may already have been
    /// counted as a success.
    pub fn add(&mut self, piece: GeneratedToken, envelope: &Envelope) -> Option<AnyResponse> {
        self.generation.generated_tokens[piece.index] += 1;
        let Form::Tensors(wanted) = self.form else {
            let mut response = generate::response(&self.generation, piece);
            if let Some(calls) = &mut self.calls {
                calls.rewrite(&mut response);
            }
            return Some(AnyResponse::Generate(response));
        };
        let is_due = wanted.each_piece || piece.finish.is_some();
        self.gathered.add(piece, &self.generation, wanted);
        if !is_due {
            return None;
        }
        let message = mem::take(&mut self.gathered).into_message(&self.generation, wanted);
        Some(AnyResponse::Infer(encode::response(envelope, message)))
    }
}

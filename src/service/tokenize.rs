//! Text to tokens and back, for a caller that wants no more. It shares the turns and memory of prompts.

use super::admit::text::{allowed_tokenizing_bytes, check_tokenizing, in_turn};
use super::{Received, Service, wait};
use crate::api::{Result, invalid};
use crate::llm::Prompt;
use crate::wire::openai::tokenize::{Detokenize, Tokenize, text_body, tokens_body};
use crate::wire::text::generate;

/// The decoded text with room to spare, and its copies as JSON.
const TEXT_COPIES: usize = 4;

impl Service {
    /// The answer's body. The text may be longer than the context, since callers count tokens in order to cut it.
    pub async fn tokenize(&self, received: Received<Tokenize>) -> Result<String> {
        let Received { message, size, memory, .. } = received;
        let Tokenize { request, add_special_tokens, return_token_strs } = message;
        let model = self.registry.language(&request.model, "")?.model;
        let _permit = self.registry.queue_budget.admit(size)?;
        let shared = model.clone();
        let mut request =
            wait::offload(size, move || (generate::request(&shared, request), memory).0).await??;
        if let Prompt::Chat(_) = request.prompt {
            let model = model.clone();
            request = self
                .in_turn(request.tokenizing_bytes(), move || {
                    if let Prompt::Chat(chat) = &request.prompt {
                        request.prompt = Prompt::Rendered(model.tokenizer.render_chat(chat)?);
                    }
                    Ok(request)
                })
                .await?;
        }
        self.in_turn(request.tokenizing_bytes(), move || {
            let (Prompt::Text(text) | Prompt::Rendered(text)) = &request.prompt else {
                unreachable!("it was a text or a chat")
            };
            let tokens = model.tokenizer.encode(text, add_special_tokens)?;
            Ok(tokens_body(&model, &tokens, return_token_strs))
        })
        .await
    }

    /// The answer's body. Special tokens are kept.
    pub async fn detokenize(&self, received: Received<Detokenize>) -> Result<String> {
        let Received { message: Detokenize { model, tokens }, size, memory, .. } = received;
        let model = self.registry.language(&model, "")?.model;
        let _permit = self.registry.queue_budget.admit(size)?;
        let bytes = tokens.len() * model.tokenizer.longest_token_bytes() * TEXT_COPIES;
        self.in_turn(bytes, move || {
            let _memory = memory;
            let is_known = |&id: &u32| {
                (id as usize) < model.vocab_size || model.tokenizer.token_name(id, false).is_some()
            };
            if let Some(index) = tokens.iter().position(|id| !is_known(id)) {
                let last = model.vocab_size - 1;
                return Err(invalid!(
                    "`tokens`: expected ids from 0 to {last}, got {} at index {index}",
                    tokens[index]
                ));
            }
            Ok(text_body(&model.tokenizer.decode(&tokens, false)))
        })
        .await
    }

    async fn in_turn<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        check_tokenizing(bytes, allowed_tokenizing_bytes(&self.registry))?;
        in_turn(bytes, self.registry.queue_budget.host().empty(), None, work).await
    }
}

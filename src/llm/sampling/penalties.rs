//! Repetition, presence and frequency penalties.

use rustc_hash::FxHashMap;

use super::SamplingParams;

pub struct Penalties {
    repetition: f32,
    presence: f32,
    frequency: f32,
    /// How often each token was generated: 0 for one that only the prompt holds.
    counts: FxHashMap<u32, u32>,
}

impl Penalties {
    /// `None` when they would change nothing.
    pub fn new(params: &SamplingParams, prompt: &[u32]) -> Option<Self> {
        let (repetition, presence, frequency) =
            (params.repetition_penalty, params.presence_penalty, params.frequency_penalty);
        let prompt = if repetition == 1.0 { &[] } else { prompt };
        ((repetition, presence, frequency) != (1.0, 0.0, 0.0)).then(|| {
            let mut counts = FxHashMap::default();
            // One at a time: collecting would reserve room for the prompt's repeats too.
            for &token in prompt {
                counts.insert(token, 0);
            }
            Self { repetition, presence, frequency, counts }
        })
    }

    pub fn record(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
    }

    pub fn apply(&self, logits: &mut [f32]) {
        for (&token, &count) in &self.counts {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit = if *logit > 0.0 { *logit / self.repetition } else { *logit * self.repetition };
            if count > 0 {
                *logit -= self.presence + self.frequency * count as f32;
            }
        }
    }
}

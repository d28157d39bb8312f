//! Made-up requests for traces, which hold lengths and no text.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde_json::Map;

use super::Entry;
use super::prompt::{self, Prompt};
use crate::api::{Result, invalid};

/// The tokens that one of Mooncake's `hash_ids` stands for.
pub const BLOCK_TOKENS: u64 = 512;
const MAX_TOKENS: u64 = if cfg!(any(test, fuzzing)) { 1 << 12 } else { 1 << 24 };
/// Small enough for any vocabulary, and above the usual ids for padding, start and end.
const IDS: Range<u64> = 3..32;

/// `--length-scale` as an exact fraction. With floats, 0.07 times 100 would round up to 8.
#[derive(Debug, Clone, Copy)]
pub struct LengthScale {
    numerator: u64,
    denominator: u64,
}

impl LengthScale {
    fn apply(self, tokens: u64) -> u64 {
        let scaled = (u128::from(tokens) * u128::from(self.numerator)).div_ceil(self.denominator.into());
        scaled.try_into().unwrap_or(u64::MAX)
    }
}

impl fmt::Display for LengthScale {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (self.numerator as f64 / self.denominator as f64).fmt(f)
    }
}

impl Default for LengthScale {
    fn default() -> Self {
        Self { numerator: 1, denominator: 1 }
    }
}

impl FromStr for LengthScale {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (decimal, exponent) = text.trim().split_once(['e', 'E']).unwrap_or((text.trim(), "0"));
            let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
            let fraction = fraction.trim_end_matches('0');
            let digits: u64 = format!("{whole}{fraction}").parse().ok().filter(|&digits| digits > 0)?;
            let exponent = exponent.parse::<i32>().ok()?.checked_sub(fraction.len() as i32)?;
            let power = 10u64.checked_pow(exponent.unsigned_abs())?;
            Some(match exponent {
                0.. => Self { numerator: digits.checked_mul(power)?, denominator: 1 },
                _ => Self { numerator: digits, denominator: power },
            })
        };
        parse().ok_or_else(|| "expected a decimal above zero with at most 19 digits, such as 0.05".into())
    }
}

/// A row of a trace, before scaling.
pub struct TraceRow {
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// An id for each block of the prompt. Whatever follows the last block is unique to this prompt.
    pub blocks: Vec<u64>,
}

pub struct PromptGenerator {
    scale: LengthScale,
    /// Seeds each prompt. It counts rows and not lines, so that a title or a blank line changes no prompt.
    rows: u64,
}

impl PromptGenerator {
    pub fn new(scale: LengthScale) -> Self {
        Self { scale, rows: 0 }
    }

    pub fn make(&mut self, lengths: &TraceRow) -> Result<Entry> {
        let [input_tokens, output_tokens, block_tokens] =
            [lengths.input_tokens, lengths.output_tokens, BLOCK_TOKENS]
                .map(|tokens| self.scale.apply(tokens));
        let longest = input_tokens.max(output_tokens);
        if longest > MAX_TOKENS {
            return Err(invalid!(
                "expected at most {MAX_TOKENS} tokens, got {longest}; lower --length-scale"
            ));
        }
        self.rows += 1;
        let shared = lengths.blocks.iter().flat_map(|&block| tokens(block, 0).take(block_tokens as usize));
        let ids = shared.chain(tokens(self.rows, 1)).take(input_tokens as usize).collect();
        let sampling =
            [("max_tokens", output_tokens.into()), ("temperature", 0.into()), ("ignore_eos", true.into())];
        let sampling = Map::from_iter(sampling.map(|(key, value)| (key.to_owned(), value)));
        Ok(prompt::entry(Prompt::Ids(ids), sampling, true))
    }
}

/// Endless pseudo-random tokens. The first few encode `id`, so that even short blocks differ when their ids do.
/// It uses no library's generator, because prompts must not change when a dependency is upgraded.
fn tokens(mut id: u64, mut state: u64) -> impl Iterator<Item = i32> {
    let radix = IDS.end - IDS.start;
    std::iter::repeat_with(move || {
        let digit = id % radix;
        let token = IDS.start + (digit + (state >> 33)) % radix;
        state = (state ^ digit << 8).wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(5);
        id /= radix;
        token as i32
    })
}

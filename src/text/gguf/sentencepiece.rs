//! SentencePiece's BPE, which files call `llama`.

use std::cmp::Reverse;

use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::fuse::Fuse;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::Vocab;
use tokenizers::normalizers::{Prepend, Replace};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{Result, Tokenizer, decoders, normalizers};

use super::vocabulary::{Kind, MAX_MERGES, Vocabulary, bpe, one_each};
use crate::api::quoted;
use crate::gguf::{Header, Value};

const SPACE: &str = "▁";

pub fn build(header: &Header, vocabulary: &Vocabulary) -> Result<Tokenizer> {
    let ids = vocabulary.ids_by_name()?;
    let merges = merges(vocabulary, &ids, &scores(header, vocabulary)?);
    let mut model = bpe(ids, merges)?.byte_fallback(true).fuse_unk(true);
    let unknown = header.get("tokenizer.ggml.unknown_token_id").ok().flatten().unwrap_or(0);
    if let Some(name) = vocabulary.name(unknown) {
        model = model.unk_token(name.to_owned());
    }
    let mut tokenizer = Tokenizer::new(model.build()?);

    let scheme = prepend_scheme(header)?;
    if scheme == PrependScheme::Always {
        // Unlike `Metaspace`, SentencePiece adds its space even to a text that begins with one.
        let steps = vec![Prepend::new(SPACE.into()).into(), Replace::new(" ", SPACE)?.into()];
        tokenizer.with_normalizer(Some(normalizers::Sequence::new(steps)))?;
    } else {
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    }
    let mut steps = vec![Replace::new(SPACE, " ")?.into(), ByteFallback::new().into(), Fuse::new().into()];
    steps.extend((scheme != PrependScheme::Never).then(|| Strip::new(' ', 1, 0).into()));
    tokenizer.with_decoder(Some(decoders::sequence::Sequence::new(steps)));

    // Phi-3's markers swallow the white space after them, which the format cannot say.
    let is_phi3 = header.get("general.architecture")? == Some("phi3");
    tokenizer.add_tokens(vocabulary.added_tokens().map(|token| {
        let swallows = is_phi3 && !["<unk>", "<s>", "<|endoftext|>"].contains(&token.content.as_str());
        token.rstrip(swallows)
    }))?;
    Ok(tokenizer)
}

/// Whether a space goes before the text, and before each part of it that follows an added token.
fn prepend_scheme(header: &Header) -> Result<PrependScheme> {
    const KEY: &str = "tokenizer.ggml.metaspace.prepend_scheme";
    Ok(match (header.get("tokenizer.ggml.add_space_prefix")?, header.get(KEY)?) {
        (Some(false), _) | (_, Some("never")) => PrependScheme::Never,
        (_, Some("first")) => PrependScheme::First,
        (_, Some("always") | None) => PrependScheme::Always,
        (_, Some(other)) => {
            return Err(format!("`{KEY}`: expected always, first or never, got {}", quoted(other)).into());
        }
    })
}

fn scores(header: &Header, vocabulary: &Vocabulary) -> Result<Vec<f64>> {
    const KEY: &str = "tokenizer.ggml.scores";
    let scores = match header.metadata.get(KEY) {
        Some(Value::Integers(scores)) => scores.iter().map(|&score| score as f64).collect(),
        _ => header.get(KEY)?.map_or_else(|| vec![0.0; vocabulary.size()], <[f64]>::to_vec),
    };
    one_each(KEY, vocabulary.size(), scores.len())?;
    // A file made from a tokenizer.json has one score throughout. Its ids are in the order of the merges.
    let mut normal =
        vocabulary.tokens().filter(|token| token.2 == Kind::Normal).map(|token| scores[token.0 as usize]);
    let first = normal.next();
    let are_real = normal.any(|score| Some(score) != first);
    Ok(if are_real { scores } else { (0..scores.len()).map(|id| -(id as f64)).collect() })
}

/// SentencePiece joins the two neighbours that make the token with the best score. So each way to cut a token into
/// two others is a merge, ranked by that token's score.
fn merges<'a>(vocabulary: &Vocabulary<'a>, ids: &Vocab, scores: &[f64]) -> Vec<(&'a str, &'a str)> {
    let words = vocabulary.tokens().filter(|(.., kind)| matches!(kind, Kind::Normal | Kind::UserDefined));
    let cuts = words.flat_map(|(id, name, _)| {
        name.char_indices().skip(1).map(move |(at, _)| (scores[id as usize], name.split_at(at)))
    });
    let is_merge =
        |&(_, (left, right)): &(f64, (&str, &str))| ids.contains_key(left) && ids.contains_key(right);
    let mut merges: Vec<_> = cuts.filter(is_merge).take(MAX_MERGES + 1).collect();
    // Among equal scores the leftmost pair wins, so a run of spaces grows from its left end.
    let growth = |(left, right): (&str, &str)| Reverse((left.len(), right.len()));
    merges.sort_by(|one, other| other.0.total_cmp(&one.0).then(growth(one.1).cmp(&growth(other.1))));
    merges.into_iter().map(|(_, pair)| pair).collect()
}

//! Reads what a model's files say about text.

use siskin_model::gguf::Vocabulary;
use siskin_model::{Checkpoint, Config, Folder, Spec};

use crate::defaults::Family;
use crate::{Result, SamplingDefaults, Text, Tokenizer, template};

/// The files beside a safetensors model's weights that this crate reads.
pub const FILES: [&str; 5] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
];

impl Text {
    pub fn load(folder: &dyn Folder, checkpoint: Checkpoint, spec: &Spec) -> Result<Self> {
        let (mut text, template) = match checkpoint.vocabulary {
            Some(vocabulary) => from_gguf(&checkpoint.config, vocabulary, spec)?,
            None => from_files(folder, &checkpoint.config, spec)?,
        };
        let template = template.filter(|source| !source.trim().is_empty());
        let family = Family::of(spec, &checkpoint.config, &text.tokenizer, template.as_deref());
        text.stop_tokens.extend(spec.stop_markers.iter().filter_map(|it| text.tokenizer.id(it)));
        (text.reasoning, text.sampling) = (spec.reasoning, text.sampling.or(family.sampling));
        Ok(match template.or(family.template.map(String::from)) {
            Some(source) => text.with_template(source),
            None => text,
        })
    }
}

/// Each of these returns the template's source too.
fn from_gguf(
    config: &Config,
    vocabulary: Vocabulary,
    spec: &Spec,
) -> Result<(Text, Option<String>)> {
    let (tokenizer, adds_start) = Tokenizer::from_gguf(config, vocabulary)?;
    let ids = |name: &str| token_ids(config, &format!("tokenizer.ggml.{name}"));
    // SentencePiece has these unless it says otherwise.
    let model = config.get::<String>("tokenizer.ggml.model")?;
    let has_defaults = model == "llama";
    let start = ids("bos_token_id")?.pop().or(has_defaults.then_some(1));
    let end = ids("eos_token_id")?.pop().or(has_defaults.then_some(2));
    let stop_tokens =
        [Vec::from_iter(end), ids("eos_token_ids")?, ids("eot_token_id")?, ids("eom_token_id")?];
    let markers = [start, end].map(|id| id.and_then(|id| tokenizer.spelling(id)));
    let start_token = start.filter(|_| adds_start || spec.needs_start_token);
    let frame = if model == "bert" {
        // The misspelling is GGUF's.
        let first = ids("cls_token_id")?.pop().or(start).or(tokenizer.id("[CLS]"));
        [first, ids("seperator_token_id")?.pop().or(tokenizer.id("[SEP]"))]
    } else {
        let adds_end = config.optional("tokenizer.ggml.add_eos_token")?.unwrap_or(false);
        [start_token, end.filter(|_| adds_end)]
    };
    let text = Text {
        start_token,
        frame: frame.map(Vec::from_iter),
        // Some converters take it out of the template, and rely on this.
        starts_chats: start_token.is_some(),
        sampling: SamplingDefaults::from_gguf(config)?,
        ..Text::new(tokenizer, markers, stop_tokens.concat())
    };
    Ok((text, config.optional("tokenizer.chat_template")?))
}

fn from_files(folder: &dyn Folder, config: &Config, spec: &Spec) -> Result<(Text, Option<String>)> {
    let [tokenizer, settings, generation, template, processor] = FILES;
    let (tokenizer, frame) = Tokenizer::from_json(folder, tokenizer)?;
    let (settings, generation) =
        (Config::read(folder, settings)?, Config::read(folder, generation)?);
    // A special token is named by its text, or by an object that holds the text.
    let marker = |key| match settings.section(key) {
        Some(token) => token.optional::<String>("content"),
        None => settings.optional(key),
    };
    let markers = [marker("bos_token")?, marker("eos_token")?];
    let [mut start, end] = markers.each_ref().map(|marker| tokenizer.id(marker.as_ref()?));
    // A model that also sees images keeps its language model's settings apart.
    let language = config.section("text_config").unwrap_or_default();
    let mut stop_tokens = Vec::from_iter(end);
    for source in [&generation, config, &language] {
        start = start.or(token_ids(source, "bos_token_id")?.pop());
        stop_tokens.extend(token_ids(source, "eos_token_id")?);
    }
    let adds_start = settings.optional("add_bos_token")?.unwrap_or(false);
    // A token that goes after a text would end the prompt that the model is to continue.
    let prefix = frame[0].first().copied();
    let text = Text {
        start_token: prefix.or(start.filter(|_| adds_start || spec.needs_start_token)),
        frame,
        starts_chats: spec.needs_start_token,
        sampling: SamplingDefaults::from_generation_config(&generation)?,
        ..Text::new(tokenizer, markers, stop_tokens)
    };
    let source = match folder.text(template)? {
        Some(source) => Some(source),
        // A model that sees images may have one for its processor.
        None => template::source_in(&Config::read(folder, processor)?)?
            .or(template::source_in(&settings)?),
    };
    Ok((text, source))
}

/// One id or several. Files write -1 for none, which GGUF stores as the largest id.
fn token_ids(config: &Config, key: &str) -> Result<Vec<u32>> {
    let ids = config.list::<i64>(key)?.into_iter();
    Ok(ids.filter_map(|id| u32::try_from(id).ok()).filter(|&id| id != u32::MAX).collect())
}

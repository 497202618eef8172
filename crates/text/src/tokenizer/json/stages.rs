//! The steps that `tokenizer.json` lists before and after its model.

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::tokenizer::alphabet::SPACE;
use crate::tokenizer::splits::{DIGITS, WORDS};
use crate::tokenizer::{LeadingSpace, Pipeline, WordPiece};

const MAX_STAGE: usize = 64 << 10;

/// Null, one step, or a sequence of steps.
#[derive(Default, Deserialize)]
#[serde(try_from = "Box<RawValue>")]
pub struct Stage(Value);

/// A tree takes dozens of times the size of its text, so the text is measured first.
impl TryFrom<Box<RawValue>> for Stage {
    type Error = String;

    fn try_from(text: Box<RawValue>) -> Result<Self, String> {
        if text.get().len() > MAX_STAGE {
            return Err("a stage is larger than 64 KiB".into());
        }
        serde_json::from_str(text.get()).map(Self).map_err(|error| error.to_string())
    }
}

impl Stage {
    /// Sequences, which keep their steps under `key`, may nest.
    fn steps(&self, key: &str) -> Vec<&Value> {
        let (mut steps, mut pending) = (Vec::new(), vec![&self.0]);
        while let Some(step) = pending.pop() {
            match &step[key] {
                Value::Array(inner) => pending.extend(inner.iter().rev()),
                _ if step.is_null() => {}
                _ => steps.push(step),
            }
        }
        steps
    }
}

/// Fails with the name of a step that is not implemented, or not in that place.
pub fn pipeline(normalizer: &Stage, pre_tokenizer: &Stage) -> Result<Pipeline, String> {
    let mut pipeline = Pipeline::default();
    // Whether spaces have been replaced, which goes with an alphabet of characters.
    let mut marked = false;

    let prepend = json!({ "type": "Prepend", "prepend": SPACE });
    let replace = json!({ "type": "Replace", "pattern": { "String": " " }, "content": SPACE });
    for step in normalizer.steps("normalizers") {
        if step["type"] == "NFC" {
            pipeline.normalizer.composes = true;
        } else if *step == prepend {
            pipeline.normalizer.space = LeadingSpace::Always;
        } else if *step == replace {
            marked = true;
        } else {
            return Err(format!("the normalizer {step}"));
        }
    }

    for step in pre_tokenizer.steps("pretokenizers") {
        let refusal = || format!("the pre-tokenizer {step}");
        // Patterns here run on plain text, so none may follow a step that respells it.
        let plain = !marked && !pipeline.byte_level;
        match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
            (Some("ByteLevel"), _) if plain && step["add_prefix_space"] != true => {
                pipeline.byte_level = true;
                pipeline.splits.extend((step["use_regex"] != false).then(|| WORDS.into()));
            }
            (Some("Metaspace"), _) if plain && pipeline.splits.is_empty() => {
                marked = true;
                metaspace(step, &mut pipeline).ok_or_else(refusal)?;
            }
            (Some("Digits"), _) if !pipeline.byte_level => {
                let repeat = if step["individual_digits"] == true { "" } else { "+" };
                pipeline.splits.push(format!("{DIGITS}{repeat}"));
            }
            (Some("Split"), Some(pattern)) if plain && step["behavior"] == "Isolated" => {
                pipeline.splits.push(pattern.into());
            }
            // No space is left to split at.
            (Some("Split"), None) if marked && step["pattern"]["String"] == " " => {}
            _ => return Err(refusal()),
        }
    }
    let bytes = pipeline.byte_level && pipeline.normalizer.space == LeadingSpace::Never;
    if !bytes && !marked {
        return Err(format!(
            "an alphabet other than bytes, or characters with {SPACE} for a space,"
        ));
    }
    Ok(pipeline)
}

fn metaspace(step: &Value, pipeline: &mut Pipeline) -> Option<()> {
    if step["replacement"] != json!(SPACE) || pipeline.normalizer.space != LeadingSpace::Never {
        return None;
    }
    pipeline.normalizer.space = match step["prepend_scheme"].as_str() {
        // How older files say `never`.
        _ if step["add_prefix_space"] == false => LeadingSpace::Never,
        Some("never") => LeadingSpace::Never,
        Some("first") => LeadingSpace::IfMissingAtStart,
        Some("always") | None => LeadingSpace::IfMissing,
        Some(_) => return None,
    };
    pipeline.splits.extend((step["split"] != false).then(|| format!("[ {SPACE}][^ {SPACE}]*")));
    Some(())
}

/// Takes the settings of BERT's normalizer. Fails with the name of any other step.
pub fn bert(
    normalizer: &Stage,
    pre_tokenizer: &Stage,
    word_piece: WordPiece,
) -> Result<WordPiece, String> {
    let step = match normalizer.steps("normalizers")[..] {
        [step] if step["type"] == "BertNormalizer" => step,
        _ => return Err(format!("WordPiece after the normalizer {}", normalizer.0)),
    };
    if !matches!(pre_tokenizer.steps("pretokenizers")[..], [it] if it["type"] == "BertPreTokenizer")
    {
        return Err(format!("WordPiece after the pre-tokenizer {}", pre_tokenizer.0));
    }
    let lowercases = step["lowercase"] != false;
    Ok(WordPiece {
        cleans: step["clean_text"] != false,
        isolates_han: step["handle_chinese_chars"] != false,
        strips_accents: step["strip_accents"].as_bool().unwrap_or(lowercases),
        lowercases,
        ..word_piece
    })
}

/// The spellings of the tokens that a post-processor puts before and after a text.
pub fn frame(post_processor: &Stage) -> [Vec<String>; 2] {
    let mut frame = [Vec::new(), Vec::new()];
    for step in post_processor.steps("processors") {
        if step["type"] == "BertProcessing" {
            frame =
                ["cls", "sep"].map(|key| Vec::from_iter(step[key][0].as_str().map(String::from)));
        }
        let mut side = 0;
        for item in step["single"].as_array().into_iter().flatten() {
            match item["SpecialToken"]["id"].as_str() {
                Some(token) => frame[side].push(token.into()),
                None => side = 1,
            }
        }
    }
    frame
}

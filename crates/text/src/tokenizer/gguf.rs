//! GGUF names a tokenizer's pipeline and leaves the reader to know it.

use siskin_model::gguf::Vocabulary;
use siskin_model::{Config, Error, Result};

use super::alphabet::SPACE;
use super::splits::{DIGITS, WORDS};
use super::{Added, LeadingSpace, Normalizer, Parts, Pipeline, Rules, Tokenizer, WordPiece};

// llama.cpp's token types.
const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

// Each of these pipelines goes by several names.
const LLAMA3: [&str; 3] = ["llama-bpe", "llama3", "llama-v3"];
const TEKKEN: [&str; 2] = ["tekken", "pixtral"];

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const THREE_DIGITS: &str = r"\p{N}{1,3}";
/// The space or the sign that a word takes with it.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const HAN_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+";
/// A word of ASCII takes the sign before it, and any other only a space or the like.
const DEEPSEEK_WORDS: &str =
    r"[[:punct:]][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";

impl Tokenizer {
    /// Also returns whether a text begins with the start token.
    pub fn from_gguf(config: &Config, vocabulary: Vocabulary) -> Result<(Self, bool)> {
        let Vocabulary { tokens, merges, kinds, scores } = vocabulary;
        let kind = |id: u32| match kinds.get(id as usize).copied().unwrap_or(NORMAL) {
            // Ollama pads a vocabulary with tokens that no text should spell.
            USER_DEFINED if tokens.get(id as usize).is_some_and(is_padding) => UNUSED,
            kind => kind,
        };
        let unsupported = |what: String| {
            Error::unsupported(config.file(), what, "Use the model's safetensors files.")
        };
        let model: String = config.get("tokenizer.ggml.model")?;
        let name = config.optional("tokenizer.ggml.pre")?.unwrap_or_else(|| "default".to_owned());
        let (pipeline, rules, adds_start) = match model.as_str() {
            "gemma4" if merges.is_empty() => {
                return Err(config.invalid("tokenizer.ggml.merges", "is missing"));
            }
            "gemma4" => (Pipeline::default(), Rules::Pairs(merges), true),
            "gpt2" => {
                let pipeline = byte_level(&name).ok_or_else(|| {
                    unsupported(format!("the tokenizer `gpt2` with the splitting rule `{name}`"))
                })?;
                let adds_start = LLAMA3.contains(&&*name) || TEKKEN.contains(&&*name);
                (pipeline, Rules::Pairs(merges), adds_start)
            }
            "llama" if scores.len() < tokens.len() => {
                return Err(config.invalid("tokenizer.ggml.scores", "lacks some tokens"));
            }
            "llama" => {
                let scores = (0..).zip(scores).map(|(id, it)| (kind(id) == NORMAL).then_some(it));
                (sentence_piece(config)?, Rules::Scores(scores.collect()), true)
            }
            "bert" => (word_piece(config, tokens.len())?, Rules::Scores(Vec::new()), true),
            _ => return Err(unsupported(format!("the tokenizer `{model}`"))),
        };

        let (mut added, mut hidden) = (Vec::new(), Vec::new());
        for (id, spelling) in (0..).zip(tokens.iter()) {
            let special = matches!(kind(id), UNKNOWN | CONTROL);
            if special || kind(id) == USER_DEFINED {
                added.push(Added::new(id, spelling, special));
            }
            if special || kind(id) == UNUSED {
                hidden.push(id);
            }
        }
        let tokenizer = Self::new(Parts { tokens, rules, added, hidden, pipeline })
            .map_err(|problem| Error::unrecognized(config.file(), problem))?;
        Ok((tokenizer, config.optional("tokenizer.ggml.add_bos_token")?.unwrap_or(adds_start)))
    }
}

fn is_padding(spelling: &[u8]) -> bool {
    let number = spelling.strip_prefix(b"[PAD").and_then(|rest| rest.strip_suffix(b"]"));
    number.is_some_and(|digits| !digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
}

fn sentence_piece(config: &Config) -> Result<Pipeline> {
    config.expect("tokenizer.ggml.remove_extra_whitespaces", false)?;
    let space = match config.optional("tokenizer.ggml.add_space_prefix")? {
        Some(false) => LeadingSpace::Never,
        _ => LeadingSpace::Always,
    };
    Ok(Pipeline { normalizer: Normalizer { composes: false, space }, ..Pipeline::default() })
}

/// The converter marks the first piece of a word, where BERT marks the others.
fn word_piece(config: &Config, tokens: usize) -> Result<Pipeline> {
    const UNKNOWN_ID: &str = "tokenizer.ggml.unknown_token_id";
    let unknown = config.optional(UNKNOWN_ID)?.unwrap_or(100);
    if unknown as usize >= tokens {
        return Err(config.invalid(UNKNOWN_ID, "is beyond the vocabulary"));
    }
    let lowercases = config.optional("tokenizer.ggml.normalizer.lowercase")?.unwrap_or(true);
    let strips_accents = config.optional("tokenizer.ggml.normalizer.strip_accents")?;
    let word_piece = WordPiece {
        lowercases,
        strips_accents: strips_accents.unwrap_or(lowercases),
        ..WordPiece::uncased([SPACE.into(), String::new()], unknown)
    };
    Ok(Pipeline { word_piece: Some(word_piece), ..Pipeline::default() })
}

/// The pipeline that llama.cpp knows by this name. It leaves out the NFC of Qwen's own files.
fn byte_level(name: &str) -> Option<Pipeline> {
    // Each ends with the signs, and then the spaces, that are left over.
    let by_letters = |letters: &str, digits: &str| {
        let signs = format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*");
        vec![format!("{CONTRACTION}|{LEAD}[{letters}]+|{digits}|{signs}|{SPACES}")]
    };
    let by_case = |ending: &str, digits: &str| {
        let words = format!("{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}");
        vec![format!(r"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")]
    };
    let (splits, whole_words) = match name {
        "gpt-2" => (vec![WORDS.into()], false),
        "refact" | "starcoder" | "smollm" => (vec![DIGITS.into(), WORDS.into()], false),
        "qwen2" | "deepseek-r1-qwen" => (by_letters(r"\p{L}", DIGITS), false),
        "qwen35" => (by_letters(r"\p{L}\p{M}", DIGITS), false),
        "dbrx" | "smaug-bpe" => (by_letters(r"\p{L}", THREE_DIGITS), false),
        "glm4" | "glm5" => (by_letters(r"\p{L}", THREE_DIGITS), true),
        "deepseek-v3" | "joyai-llm" => {
            let words = format!("{DEEPSEEK_WORDS}|{SPACES}");
            (vec![THREE_DIGITS.into(), HAN_AND_KANA.into(), words], false)
        }
        "gpt-4o" => (by_case(&format!("{CONTRACTION}?"), THREE_DIGITS), false),
        _ if LLAMA3.contains(&name) => (by_letters(r"\p{L}", THREE_DIGITS), true),
        _ if TEKKEN.contains(&name) => (by_case("", DIGITS), true),
        _ => return None,
    };
    Some(Pipeline { splits, byte_level: true, whole_words, ..Pipeline::default() })
}

//! Reads `tokenizer.json` as a stream, straight into flat tables.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, MapAccess, SeqAccess, Visitor};
use serde_json::{Value, json};
use siskin_model::{Error, Folder, Result, Strings};

use super::alphabet::SPACE;
use super::{Added, DIGITS, Parts, Tokenizer, WORDS, looks_like_markup};

const MAX_FILE: u64 = 128 << 20;
const MAX_TOKENS: u32 = 1 << 21;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
    model: Model,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    id: u32,
    content: String,
    special: bool,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    r#type: Option<String>,
    vocab: Entries,
    merges: Rules,
    byte_fallback: bool,
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
}

impl Tokenizer {
    /// Also returns the token that the file puts before every text.
    pub fn from_json(folder: &dyn Folder, name: &str) -> Result<(Self, Option<u32>)> {
        let (path, size) = (folder.locate(name), folder.length(name)?);
        if size > MAX_FILE {
            return Err(Error::damaged(path, "it is larger than 128 MiB"));
        }
        let file: File = serde_json::from_reader(folder.stream(name, 0..size)?)
            .map_err(|error| Error::damaged(&path, error))?;
        let prefix = steps(&file.post_processor, "processors")
            .iter()
            .find_map(|step| step["single"][0]["SpecialToken"]["id"].as_str().map(String::from));
        let remedy = "Siskin reads BPE tokenizers like GPT-2's and Gemma's.";
        let parts = file.parts().map_err(|what| Error::unsupported(&path, what, remedy))?;
        let tokenizer = Self::new(parts).map_err(|problem| Error::damaged(&path, problem))?;
        let prefix = prefix.and_then(|prefix| tokenizer.id(&prefix));
        Ok((tokenizer, prefix))
    }
}

impl File {
    /// Fails with the name of a feature that is not implemented.
    fn parts(self) -> Result<Parts, String> {
        let Model { r#type, mut vocab, merges, byte_fallback, ignore_merges, .. } = self.model;
        let affixes = [self.model.continuing_subword_prefix, self.model.end_of_word_suffix];
        if r#type.is_some_and(|kind| kind != "BPE")
            || affixes.iter().flatten().any(|affix| !affix.is_empty())
        {
            return Err("a model other than plain BPE".into());
        }

        let marks_spaces =
            json!({ "type": "Replace", "pattern": { "String": " " }, "content": SPACE });
        let characters = match steps(&self.normalizer, "normalizers") {
            [] => false,
            [only] if *only == marks_spaces && byte_fallback => true,
            _ => return Err(format!("the normalizer {}", self.normalizer)),
        };
        let (mut byte_level, mut splits) = (false, Vec::new());
        for step in steps(&self.pre_tokenizer, "pretokenizers") {
            match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
                (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
                    byte_level = true;
                    splits.extend((step["use_regex"] != false).then(|| WORDS.into()));
                }
                (Some("Digits"), _) if step["individual_digits"] == true => {
                    splits.push(DIGITS.into())
                }
                (Some("Split"), Some(pattern)) if step["behavior"] == "Isolated" => {
                    splits.push(pattern.into())
                }
                // No space is left to split at.
                (Some("Split"), None) if characters && step["pattern"]["String"] == " " => {}
                _ => return Err(format!("the pre-tokenizer {step}")),
            }
        }
        if byte_level == characters {
            return Err("an alphabet other than bytes, or characters with byte fallback,".into());
        }

        let mut added = Vec::new();
        for AddedToken { id, content, special, single_word, lstrip, rstrip } in self.added_tokens {
            if single_word || lstrip || rstrip || id >= MAX_TOKENS {
                return Err(format!("the way that `{content}` is added"));
            }
            vocab.push(&content, id);
            added.push(Added {
                id,
                control: special || looks_like_markup(content.as_bytes()),
                hidden: special,
            });
        }
        let (tokens, merges) = (vocab.by_id(), merges.0);
        Ok(Parts { tokens, merges, added, byte_level, splits, whole_words: ignore_merges })
    }
}

/// The steps of a stage, which is null, one step, or a sequence under `key`.
fn steps<'a>(stage: &'a Value, key: &str) -> &'a [Value] {
    match (stage, &stage[key]) {
        (Value::Null, _) => &[],
        (_, Value::Array(steps)) => steps,
        _ => std::slice::from_ref(stage),
    }
}

/// Spellings and their ids, in the file's order.
#[derive(Default)]
struct Entries {
    spellings: Strings,
    ids: Vec<u32>,
}

impl Entries {
    fn push(&mut self, spelling: &str, id: u32) {
        self.spellings.push(spelling.as_bytes());
        self.ids.push(id);
    }

    fn by_id(self) -> Strings {
        let mut places = vec![u32::MAX; self.ids.iter().max().map_or(0, |&id| id as usize + 1)];
        (0..).zip(self.ids).for_each(|(place, id)| places[id as usize] = place);
        let mut tokens = Strings::default();
        for place in places {
            tokens.push(self.spellings.get(place as usize).unwrap_or_default());
        }
        tokens
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a BPE vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((spelling, id)) = map.next_entry::<String, u32>()? {
            if id >= MAX_TOKENS {
                return Err(A::Error::custom(format!(
                    "the id {id} is over the limit of {MAX_TOKENS}"
                )));
            }
            self.push(&spelling, id);
        }
        Ok(self)
    }
}

/// Merges, which older files write as `"a b"` and newer ones as `["a", "b"]`.
#[derive(Default)]
struct Rules(Strings);

impl<'de> Deserialize<'de> for Rules {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Rules {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut rules: A) -> Result<Self, A::Error> {
        while let Some(rule) = rules.next_element::<Value>()? {
            match (rule.as_str(), rule[0].as_str(), rule[1].as_str()) {
                (Some(joined), ..) => self.0.push(joined.as_bytes()),
                (_, Some(left), Some(right)) => self.0.push([left, right].join(" ").as_bytes()),
                _ => return Err(A::Error::custom("a merge is not two tokens")),
            }
        }
        Ok(self)
    }
}

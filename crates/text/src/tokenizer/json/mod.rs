//! Reads `tokenizer.json` as a stream, straight into flat tables.

mod stages;
mod tables;

use std::io::BufReader;

use serde::Deserialize;
use siskin_model::{Error, Folder, Result, decode_text};

use self::stages::Stage;
use self::tables::{Entries, Pairs};
use super::wordpiece::{MAX_WORD, WordPiece};
use super::{Added, Parts, Pipeline, Rules, Tokenizer};

const MAX_FILE: u64 = 128 << 20;
const OTHER_FORMATS: [&str; 3] = ["tokenizer.model", "tekken.json", "vocab.json"];
const USE_GGUF: &str = "Try a GGUF copy of the model.";

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Stage,
    #[serde(default)]
    pre_tokenizer: Stage,
    #[serde(default)]
    post_processor: Stage,
    model: Model,
}

#[derive(Deserialize)]
struct AddedToken {
    id: u32,
    content: String,
    #[serde(default)]
    special: bool,
    #[serde(default)]
    single_word: bool,
    #[serde(default)]
    lstrip: bool,
    #[serde(default)]
    rstrip: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Model {
    r#type: Option<String>,
    vocab: Entries,
    merges: Pairs,
    byte_fallback: bool,
    ignore_merges: bool,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    unk_token: Option<String>,
    max_input_chars_per_word: Option<usize>,
}

impl Tokenizer {
    /// Also returns the tokens that the file puts before and after every text.
    pub fn from_json(folder: &dyn Folder, name: &str) -> Result<(Self, [Vec<u32>; 2])> {
        for other in OTHER_FORMATS {
            if !folder.contains(name)? && folder.contains(other)? {
                let what = format!("this format of tokenizer, without {name},");
                return Err(Error::unsupported(folder.locate(other), what, USE_GGUF));
            }
        }
        let (path, size) = (folder.locate(name), folder.length(name)?);
        if size > MAX_FILE {
            return Err(Error::too_large(path, "a tokenizer of over 128 MiB"));
        }
        let text = decode_text(folder.stream(name, 0..size)?);
        let file: File = serde_json::from_reader(BufReader::new(text))
            .map_err(|error| folder.diagnose(name, Error::json(&path, error)))?;
        let pipeline = file.pipeline().map_err(|what| Error::unsupported(&path, what, USE_GGUF))?;
        let frame = stages::frame(&file.post_processor);
        let tokenizer = (file.parts(pipeline).and_then(Self::new))
            .map_err(|problem| Error::unrecognized(&path, problem))?;
        let frame = frame.map(|side| side.iter().filter_map(|it| tokenizer.id(it)).collect());
        Ok((tokenizer, frame))
    }
}

impl File {
    /// Fails with the name of a feature that is not implemented.
    fn pipeline(&self) -> Result<Pipeline, String> {
        let model = &self.model;
        if let Some(token) = self.added_tokens.iter().find(|token| token.single_word) {
            return Err(format!("`single_word` on the added token `{}`", token.content));
        }
        // The oldest files do not name their model.
        if model.max_input_chars_per_word.is_some() {
            return Ok(Pipeline { word_piece: Some(self.word_piece()?), ..Pipeline::default() });
        }
        if let Some(kind) = model.r#type.as_ref().filter(|&kind| kind != "BPE") {
            return Err(format!("the model `{kind}`"));
        }
        let affixes = [&model.continuing_subword_prefix, &model.end_of_word_suffix];
        if let Some(affix) = affixes.into_iter().flatten().find(|affix| !affix.is_empty()) {
            return Err(format!("marking the parts of words with `{affix}`"));
        }
        let pipeline = stages::pipeline(&self.normalizer, &self.pre_tokenizer)?;
        if !pipeline.byte_level && !model.byte_fallback {
            return Err("an alphabet of characters without `byte_fallback`".into());
        }
        Ok(Pipeline { whole_words: model.ignore_merges, ..pipeline })
    }

    fn word_piece(&self) -> Result<WordPiece, String> {
        let model = &self.model;
        let unknown = model.unk_token.as_ref().and_then(|token| model.vocab.id(token));
        let unknown = unknown.ok_or("WordPiece without a token for unknown words")?;
        let max_characters = model.max_input_chars_per_word.filter(|&most| most <= MAX_WORD);
        let max_characters =
            max_characters.ok_or(format!("WordPiece on words of over {MAX_WORD} characters"))?;
        let prefix = model.continuing_subword_prefix.clone().unwrap_or_default();
        let uncased = WordPiece::uncased([String::new(), prefix], unknown);
        stages::bert(&self.normalizer, &self.pre_tokenizer, WordPiece { max_characters, ..uncased })
    }

    fn parts(self, pipeline: Pipeline) -> Result<Parts, String> {
        let Model { mut vocab, merges, .. } = self.model;
        let (mut added, mut hidden) = (Vec::new(), Vec::new());
        for AddedToken { id, content, special, lstrip, rstrip, .. } in self.added_tokens {
            vocab.push(&content, id);
            let token = Added::new(id, content.as_bytes(), special);
            added.push(Added { strips_left: lstrip, strips_right: rstrip, ..token });
            hidden.extend(special.then_some(id));
        }
        Ok(Parts { tokens: vocab.by_id()?, rules: Rules::Pairs(merges.0), added, hidden, pipeline })
    }
}

//! Byte-pair encoding over flat tables: some 15 MiB for a vocabulary of 262,144.
//!
//! A text is cut at its added tokens. Each stretch between them is normalized and split into
//! words, and each word is spelled in the alphabet and merged. BERT's WordPiece takes the place of
//! those steps.

mod added;
mod alphabet;
mod gguf;
mod json;
mod merges;
mod normalizer;
mod splits;
mod vocabulary;
mod wordpiece;

use std::borrow::Cow;

use siskin_model::Strings;

use self::added::{Added, AddedTokens};
use self::alphabet::Alphabet;
use self::merges::{Merges, Rules};
use self::normalizer::{LeadingSpace, Normalizer};
use self::splits::Splits;
use self::vocabulary::Vocabulary;
use self::wordpiece::WordPiece;
use crate::Result;

/// What either file format provides.
struct Parts {
    tokens: Strings,
    rules: Rules,
    added: Vec<Added>,
    /// Tokens that are left out of decoded text.
    hidden: Vec<u32>,
    pipeline: Pipeline,
}

/// What happens to text before it is merged.
#[derive(Default)]
struct Pipeline {
    normalizer: Normalizer,
    splits: Vec<String>,
    byte_level: bool,
    /// Whether a word that is itself a token skips the merges.
    whole_words: bool,
    word_piece: Option<WordPiece>,
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    added: AddedTokens,
    /// Sorted.
    hidden: Vec<u32>,
    normalizer: Normalizer,
    splits: Splits,
    whole_words: bool,
    alphabet: Alphabet,
    merges: Merges,
    word_piece: Option<WordPiece>,
}

impl Tokenizer {
    fn new(Parts { tokens, rules, added, mut hidden, pipeline }: Parts) -> Result<Self, String> {
        if tokens.is_empty() {
            return Err("it lists no tokens".into());
        }
        let Pipeline { normalizer, splits, byte_level, whole_words, word_piece } = pipeline;
        let vocabulary = Vocabulary::new(tokens);
        hidden.sort_unstable();
        Ok(Self {
            added: AddedTokens::new(&vocabulary, added)?,
            splits: Splits::new(&splits)?,
            alphabet: Alphabet::new(&vocabulary, byte_level),
            merges: Merges::new(&vocabulary, rules)?,
            vocabulary,
            hidden,
            normalizer,
            whole_words,
            word_piece,
        })
    }

    pub fn heap_bytes(&self) -> usize {
        self.vocabulary.heap_bytes()
            + self.added.heap_bytes()
            + size_of_val(self.hidden.as_slice())
            + self.splits.heap_bytes()
            + self.merges.heap_bytes()
    }

    /// Whether encoding puts a space before a text, which decoding should take off again.
    pub fn adds_space(&self) -> bool {
        self.normalizer.space != LeadingSpace::Never || self.word_piece.is_some()
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.vocabulary.id(spelling.as_bytes())
    }

    pub fn spelling(&self, id: u32) -> Option<String> {
        String::from_utf8(self.vocabulary.spelling(id).into()).ok().filter(|text| !text.is_empty())
    }

    /// Whether the token is matched whole, as markers are.
    pub fn is_added(&self, id: u32) -> bool {
        self.added.get(id).is_some()
    }

    /// Whether only a template can write the token.
    pub fn is_control(&self, id: u32) -> bool {
        self.added.get(id).is_some_and(|token| token.control)
    }

    /// The control token with this spelling.
    pub fn marker(&self, spelling: &str) -> Option<u32> {
        self.id(spelling).filter(|&id| self.is_control(id))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, |plain| plain.into())
    }

    /// Marks the control tokens that the text spells, so that they are encoded as plain text.
    pub fn escape(&self, text: &str) -> String {
        self.added.escape(text)
    }

    /// Undoes [`Self::escape`].
    pub fn unescape(&self, text: &str) -> String {
        added::unescape(text)
    }

    /// Encodes text of which parts have been through [`Self::escape`].
    pub fn encode_escaped(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, |plain| added::unescape(plain).into())
    }

    fn encode_with(&self, mut text: &str, restore: impl Fn(&str) -> Cow<str>) -> Result<Vec<u32>> {
        let mut tokens = Vec::new();
        while !text.is_empty() {
            let (plain, added, rest) = self.added.cut(text);
            let plain = self.normalizer.apply(restore(plain), tokens.is_empty());
            match &self.word_piece {
                Some(word_piece) => word_piece.encode(&self.vocabulary, &plain, &mut tokens),
                None => self
                    .splits
                    .for_each_word(&plain, &mut |it| self.encode_word(it, &mut tokens))?,
            }
            tokens.extend(added);
            text = rest;
        }
        Ok(tokens)
    }

    fn encode_word(&self, word: &str, tokens: &mut Vec<u32>) {
        let whole = self.whole_words.then(|| self.id(&self.alphabet.spell(word))).flatten();
        // A word can spell an added token only if it was escaped.
        match whole.filter(|&token| !self.is_added(token)) {
            Some(token) => tokens.push(token),
            None => {
                let symbols = self.alphabet.symbols(&self.vocabulary, word);
                tokens.extend(self.merges.apply(&self.vocabulary, symbols));
            }
        }
    }

    /// The bytes that a token adds to the text, which may be part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let spelling = self.vocabulary.spelling(id);
        if self.hidden.binary_search(&id).is_ok() {
            Vec::new()
        } else if self.is_added(id) {
            spelling.into()
        } else if let Some(word_piece) = &self.word_piece {
            word_piece.text(&String::from_utf8_lossy(spelling)).into()
        } else {
            self.alphabet.bytes(&String::from_utf8_lossy(spelling))
        }
    }
}

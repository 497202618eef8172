//! Byte-pair encoding over flat tables: some 15 MiB for a vocabulary of 262,144.

mod alphabet;
mod gguf;
mod json;
mod merges;
mod vocabulary;

use std::borrow::Cow;

use aho_corasick::{AhoCorasick, MatchKind};
use fancy_regex::Regex;
use siskin_model::Strings;

use self::alphabet::Alphabet;
use self::merges::Merges;
use self::vocabulary::Vocabulary;
use crate::{Error, Result};

/// GPT-2's split into words.
const WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGITS: &str = r"\p{N}";
/// A noncharacter that keeps a control token's spelling from being recognised. Doubled, it
/// stands for itself.
const SHIELD: char = '\u{fdd0}';
/// The compiled splits and the matcher of added tokens.
const MATCHER_BYTES: usize = 2 << 20;

/// A token that is matched whole, before any other step.
struct Added {
    id: u32,
    /// A message cannot spell it.
    control: bool,
    /// It is left out of decoded text.
    hidden: bool,
}

/// What either file format provides.
struct Parts {
    tokens: Strings,
    merges: Strings,
    added: Vec<Added>,
    byte_level: bool,
    /// Applied in turn. Both the matches and the gaps between them become words.
    splits: Vec<String>,
    /// Whether a word that is itself a token skips the merges.
    whole_words: bool,
}

pub struct Tokenizer {
    vocabulary: Vocabulary,
    alphabet: Alphabet,
    merges: Merges,
    /// By id, and in the order of the matcher's patterns.
    added: Vec<Added>,
    matcher: AhoCorasick,
    splits: Vec<Regex>,
    whole_words: bool,
}

impl Tokenizer {
    fn new(parts: Parts) -> Result<Self, String> {
        let Parts { tokens, merges, mut added, byte_level, splits, whole_words } = parts;
        let vocabulary = Vocabulary::new(tokens);
        added.retain(|token| {
            str::from_utf8(vocabulary.spelling(token.id)).is_ok_and(|text| !text.is_empty())
        });
        added.sort_by_key(|token| token.id);
        let matcher = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(added.iter().map(|token| vocabulary.spelling(token.id)));
        let splits =
            splits.iter().map(|pattern| Regex::new(pattern).map_err(|error| error.to_string()));
        Ok(Self {
            alphabet: Alphabet::new(&vocabulary, byte_level),
            merges: Merges::new(&vocabulary, &merges)?,
            matcher: matcher.map_err(|error| error.to_string())?,
            splits: splits.collect::<Result<_, _>>()?,
            vocabulary,
            added,
            whole_words,
        })
    }

    pub fn heap_bytes(&self) -> usize {
        self.vocabulary.heap_bytes() + self.merges.heap_bytes() + MATCHER_BYTES
    }

    /// No text of more than this many bytes for each token can be encoded.
    pub fn longest_token(&self) -> usize {
        self.vocabulary.longest()
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.vocabulary.id(spelling.as_bytes())
    }

    pub fn spelling(&self, id: u32) -> Option<String> {
        String::from_utf8(self.vocabulary.spelling(id).into()).ok().filter(|text| !text.is_empty())
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, |plain| plain.into())
    }

    /// Encodes text of which parts have been through [`Self::shield`].
    pub fn encode_shielded(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, |plain| {
            let mut characters = plain.chars();
            let next = || match characters.next()? {
                SHIELD => characters.next(),
                other => Some(other),
            };
            Cow::Owned(std::iter::from_fn(next).collect())
        })
    }

    /// Marks the control tokens that the text spells, so that they are encoded as plain text.
    pub fn shield(&self, text: &str) -> String {
        let mut shielded = String::with_capacity(text.len());
        let next_match = |from: usize| {
            self.matcher.find(&text[from..]).map(|found| (from + found.start(), found.pattern()))
        };
        let mut upcoming = next_match(0);
        for (at, character) in text.char_indices() {
            shielded.push(character);
            let begins = upcoming.filter(|&(start, _)| start == at);
            if character == SHIELD || begins.is_some_and(|(_, token)| self.added[token].control) {
                shielded.push(SHIELD);
            }
            if begins.is_some() {
                upcoming = next_match(at + character.len_utf8());
            }
        }
        shielded
    }

    fn encode_with(&self, text: &str, restore: impl Fn(&str) -> Cow<str>) -> Result<Vec<u32>> {
        let (mut tokens, mut done) = (Vec::new(), 0);
        for found in self.matcher.find_iter(text) {
            self.split(&restore(&text[done..found.start()]), &self.splits, &mut tokens)?;
            tokens.push(self.added[found.pattern()].id);
            done = found.end();
        }
        self.split(&restore(&text[done..]), &self.splits, &mut tokens)?;
        Ok(tokens)
    }

    fn split(&self, text: &str, splits: &[Regex], tokens: &mut Vec<u32>) -> Result<()> {
        if text.is_empty() {
            return Ok(());
        }
        let Some((pattern, finer)) = splits.split_first() else {
            self.encode_word(text, tokens);
            return Ok(());
        };
        let mut done = 0;
        for found in pattern.find_iter(text) {
            let found = found.map_err(|error| Error::Split(error.to_string()))?;
            self.split(&text[done..found.start()], finer, tokens)?;
            self.split(found.as_str(), finer, tokens)?;
            done = found.end();
        }
        self.split(&text[done..], finer, tokens)
    }

    fn encode_word(&self, word: &str, tokens: &mut Vec<u32>) {
        match self.whole_words.then(|| self.id(&self.alphabet.spell(word))).flatten() {
            Some(token) => tokens.push(token),
            None => tokens.extend(self.merges.apply(self.alphabet.symbols(&self.vocabulary, word))),
        }
    }

    /// The bytes that a token adds to the text, which may be part of a character.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let spelling = self.vocabulary.spelling(id);
        match self.added.binary_search_by_key(&id, |token| token.id) {
            Ok(at) if self.added[at].hidden => Vec::new(),
            Ok(_) => spelling.into(),
            Err(_) => self.alphabet.bytes(&String::from_utf8_lossy(spelling)),
        }
    }
}

/// Markup is a control token even where its file does not say so: Gemma's GGUF files leave
/// their tool and channel markers unmarked.
fn looks_like_markup(spelling: &[u8]) -> bool {
    spelling.starts_with(b"<") && spelling.ends_with(b">")
}

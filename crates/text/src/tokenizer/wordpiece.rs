//! BERT's tokenizer: words are cut at spaces and signs, and each into the longest pieces that the
//! vocabulary has.

// The tables that `tokenizers` has. Newer ones would class some thousand characters differently.
use unicode_categories::UnicodeCategories;
use unicode_normalization::UnicodeNormalization;

use super::vocabulary::Vocabulary;

/// Of `max_characters`, since a word takes time by the square of its length.
pub const MAX_WORD: usize = 1000;

pub struct WordPiece {
    /// Whether control characters are dropped.
    pub cleans: bool,
    /// Whether each Chinese character is a word.
    pub isolates_han: bool,
    pub strips_accents: bool,
    pub lowercases: bool,
    /// What the vocabulary writes before a word's first piece, and before the others.
    pub prefixes: [String; 2],
    /// Stands for a word that cannot be spelled.
    pub unknown: u32,
    /// A longer word is unknown.
    pub max_characters: usize,
}

impl WordPiece {
    /// As the uncased models have it.
    pub fn uncased(prefixes: [String; 2], unknown: u32) -> Self {
        Self {
            cleans: true,
            isolates_han: true,
            strips_accents: true,
            lowercases: true,
            prefixes,
            unknown,
            max_characters: 100,
        }
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let (text, mut piece) = (self.normalize(text), String::new());
        for mut rest in text.split_whitespace() {
            while let Some(first) = rest.chars().next() {
                let length = match is_sign(first) {
                    true => first.len_utf8(),
                    false => rest.find(is_sign).unwrap_or(rest.len()),
                };
                let (word, before) = (&rest[..length], tokens.len());
                if self.pieces(vocabulary, word, &mut piece, tokens).is_none() {
                    tokens.truncate(before);
                    tokens.push(self.unknown);
                }
                rest = &rest[length..];
            }
        }
    }

    fn normalize(&self, text: &str) -> String {
        let mut normal = String::with_capacity(text.len());
        for character in text.chars().filter(|&it| !(self.cleans && is_control(it))) {
            match self.isolates_han && is_han(character) {
                true => normal.extend([' ', character, ' ']),
                false => normal.push(character),
            }
        }
        if self.strips_accents && !normal.is_ascii() {
            normal = normal.nfd().filter(|it| !it.is_mark_nonspacing()).collect();
        }
        match self.lowercases {
            // Letter by letter, which makes no final sigma.
            true => normal.chars().flat_map(char::to_lowercase).collect(),
            false => normal,
        }
    }

    /// Fails if some part of the word is in no token. `piece` is scratch.
    fn pieces(
        &self,
        vocabulary: &Vocabulary,
        word: &str,
        piece: &mut String,
        tokens: &mut Vec<u32>,
    ) -> Option<()> {
        if word.chars().nth(self.max_characters).is_some() {
            return None;
        }
        let mut rest = word;
        while !rest.is_empty() {
            let prefix = &self.prefixes[usize::from(rest.len() < word.len())];
            piece.clear();
            piece.extend([prefix, rest]);
            loop {
                if piece.len() == prefix.len() {
                    return None;
                }
                if let Some(token) = vocabulary.id(piece.as_bytes()) {
                    tokens.push(token);
                    break;
                }
                piece.pop();
            }
            rest = &rest[piece.len() - prefix.len()..];
        }
        Some(())
    }

    /// The text that a token adds, with a space before a word.
    pub fn text(&self, spelling: &str) -> String {
        match self
            .prefixes
            .each_ref()
            .map(|it| spelling.strip_prefix(it).filter(|_| !it.is_empty()))
        {
            [Some(word), _] => format!(" {word}"),
            [_, Some(piece)] => piece.into(),
            _ if self.prefixes[0].is_empty() => format!(" {spelling}"),
            _ => spelling.into(),
        }
    }
}

fn is_control(character: char) -> bool {
    match character {
        '\t' | '\n' | '\r' | ' '..='~' => false,
        _ => character == char::REPLACEMENT_CHARACTER || character.is_other(),
    }
}

fn is_sign(character: char) -> bool {
    character.is_ascii_punctuation() || !character.is_ascii() && character.is_punctuation()
}

/// With the gap that `tokenizers` has from U+2B820 to U+2B91F.
fn is_han(character: char) -> bool {
    matches!(
        u32::from(character),
        0x3400..=0x4dbf
            | 0x4e00..=0x9fff
            | 0xf900..=0xfaff
            | 0x2_0000..=0x2_a6df
            | 0x2_a700..=0x2_b81f
            | 0x2_b920..=0x2_ceaf
            | 0x2_f800..=0x2_fa1f
    )
}

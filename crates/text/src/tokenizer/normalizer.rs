use std::borrow::Cow;

use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::alphabet::SPACE;

/// Changes each stretch of text between added tokens, before it is split.
#[derive(Clone, Copy, Default)]
pub struct Normalizer {
    /// Whether letters and their accents are composed, as in Unicode's NFC.
    pub composes: bool,
    pub space: LeadingSpace,
}

/// Which stretches get a space before them, so that their first word is spelled like the others.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum LeadingSpace {
    #[default]
    Never,
    /// SentencePiece, and the normalizer `Prepend`.
    Always,
    /// `Metaspace` with the scheme `always`.
    IfMissing,
    /// `Metaspace` with the scheme `first`.
    IfMissingAtStart,
}

impl Normalizer {
    pub fn apply<'a>(&self, mut text: Cow<'a, str>, at_start: bool) -> Cow<'a, str> {
        if self.composes && !is_nfc(&text) {
            text = text.nfc().collect();
        }
        let missing = !text.starts_with([' ', SPACE]);
        let adds_space = match self.space {
            LeadingSpace::Never => false,
            LeadingSpace::Always => true,
            LeadingSpace::IfMissing => missing,
            LeadingSpace::IfMissingAtStart => missing && at_start,
        };
        if adds_space && !text.is_empty() { format!(" {text}").into() } else { text }
    }
}

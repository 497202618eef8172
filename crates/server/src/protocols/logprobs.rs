//! An answer's log-probabilities, which are kept compact and spelled out only as they are sent.
//!
//! As JSON values they would take a kilobyte for each alternative. So a long list is a placeholder
//! in the text of a response, and [`Logprobs::spell`] writes it in its place, a few tokens at a time.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::Value;
use siskin_runtime::{Alternative, Logprob};
use siskin_text::Text;

use super::Transcript;

/// The most tokens that are spelled out at once.
const PIECE_TOKENS: usize = 8;

/// A token of the answer.
pub struct Token<'a> {
    pub chosen: &'a Logprob,
    /// In characters from the answer's start.
    pub offset: usize,
    alternatives: &'a [Alternative],
    text: &'a Text,
}

impl Token<'_> {
    pub fn likeliest(&self) -> impl Iterator<Item = Logprob> {
        self.alternatives.iter().map(|it| Logprob::new(self.text, it.token, it.logprob))
    }
}

/// Writes a token as an item of a list.
type Item = fn(&Token) -> Value;

/// A part of a response that has yet to be sent.
pub enum Piece {
    Text(String),
    List(List),
}

/// Items of a list, without its brackets.
pub struct List {
    /// The index of the answer whose tokens they are.
    pub answer: usize,
    tokens: Range<usize>,
    item: Item,
    is_begun: bool,
}

/// How many of each answer's tokens a stream has sent.
#[derive(Default)]
pub struct Cursors(HashMap<usize, usize>);

impl Cursors {
    /// Returns the first token that has not been sent, and counts all as sent.
    pub fn advance(&mut self, transcript: &Transcript) -> usize {
        self.0.insert(transcript.index, transcript.tokens.len()).unwrap_or(0)
    }
}

pub struct Logprobs {
    text: Arc<Text>,
    tokens: Vec<(Logprob, usize, Box<[Alternative]>)>,
    characters: usize,
    /// A longer list is a placeholder.
    inline_tokens: usize,
    /// What begins a placeholder. No client gets to see it.
    marker: String,
    /// The lists that placeholders stand for.
    deferred: RefCell<Vec<(Range<usize>, Item)>>,
}

impl Logprobs {
    /// For one of so many answers in a response.
    pub fn new(text: Arc<Text>, marker: String, answers: usize) -> Self {
        let inline_tokens = PIECE_TOKENS / answers;
        Self {
            text,
            tokens: Vec::new(),
            characters: 0,
            inline_tokens,
            marker,
            deferred: RefCell::default(),
        }
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn push(&mut self, chosen: Logprob, alternatives: Box<[Alternative]>) {
        let offset = self.characters;
        // Every byte begins a character but those that continue one.
        self.characters += chosen.bytes.iter().filter(|&byte| byte & 0xc0 != 0x80).count();
        self.tokens.push((chosen, offset, alternatives));
    }

    /// A list of the tokens from `first` on, or its placeholder.
    pub fn list(&self, first: usize, item: Item) -> Value {
        let range = first..self.len();
        if range.len() <= self.inline_tokens {
            return self.items(range, item).collect();
        }
        let mut deferred = self.deferred.borrow_mut();
        deferred.push((range, item));
        format!("{}{}", self.marker, deferred.len() - 1).into()
    }

    /// Cuts pieces of JSON at the placeholders of this answer, which has that index.
    pub fn cut(&self, whole: Vec<Piece>, answer: usize) -> Vec<Piece> {
        let deferred = self.deferred.take();
        if deferred.is_empty() {
            return whole;
        }
        let (mut pieces, marker) = (Vec::new(), format!("\"{}", self.marker));
        for piece in whole {
            let mut rest = match &piece {
                Piece::Text(json) if json.contains(&marker) => json.as_str(),
                _ => {
                    pieces.push(piece);
                    continue;
                }
            };
            while let Some((before, after)) = rest.split_once(&marker)
                && let Some((index, after)) = after.split_once('"')
                && let Some((range, item)) =
                    index.parse().ok().and_then(|at: usize| deferred.get(at))
            {
                let list = List { answer, tokens: range.clone(), item: *item, is_begun: false };
                let [open, close] = [format!("{before}["), "]".into()].map(Piece::Text);
                pieces.extend([open, Piece::List(list), close]);
                rest = after;
            }
            pieces.push(Piece::Text(rest.into()));
        }
        pieces
    }

    /// The text of a list's first items, and the others.
    pub fn spell(&self, list: List) -> (String, Option<List>) {
        let Range { start, end } = list.tokens;
        let middle = end.min(start + PIECE_TOKENS);
        let items = Vec::from_iter(self.items(start..middle, list.item).map(|it| it.to_string()));
        let text = if list.is_begun { "," } else { "" }.to_string() + &items.join(",");
        (text, (middle < end).then_some(List { tokens: middle..end, is_begun: true, ..list }))
    }

    fn items(&self, range: Range<usize>, item: Item) -> impl Iterator<Item = Value> {
        self.tokens[range].iter().map(move |(chosen, offset, alternatives)| {
            item(&Token { chosen, offset: *offset, alternatives, text: &self.text })
        })
    }
}

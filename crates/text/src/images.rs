//! Carries a chat's images through its template.
//!
//! Each becomes a tag in its message's text, so that it moves with that text while the history is
//! adapted. The template then gets it as a part of the content, and writes its own marker for it.

use std::hash::{BuildHasher, RandomState};

use serde_json::{Value, json};
use siskin_image::Image;

use crate::{Chat, Error, Message, Result};

/// Stands on both sides of a tag. It is a noncharacter, which no template trims.
const EDGE: char = '\u{fdd1}';

/// The images of one rendering.
pub struct Tags {
    /// Begins each tag. It is random, so that no text can spell it.
    opener: String,
    images: Vec<Image>,
}

/// A message's text, cut at its tags.
enum Piece<'a> {
    Text(&'a str),
    Image(usize),
}

impl Tags {
    /// Replaces the chat's images by tags.
    pub fn take(chat: &mut Chat) -> Self {
        let secret = RandomState::new().hash_one(0);
        let mut tags = Self { opener: format!("{EDGE}{secret:020}"), images: Vec::new() };
        for Message { content, images, .. } in &mut chat.messages {
            if images.is_empty() {
                continue;
            }
            images.sort_by_key(|(offset, _)| *offset);
            let (mut tagged, mut done) = (String::new(), 0);
            for (offset, image) in images.drain(..) {
                let offset = content.floor_char_boundary(offset);
                tagged += &content[done..offset];
                tagged += &tags.tag(tags.images.len());
                tags.images.push(image);
                done = offset;
            }
            *content = tagged + &content[done..];
        }
        tags
    }

    fn tag(&self, index: usize) -> String {
        format!("{}{index}{EDGE}", self.opener)
    }

    pub fn are_in(&self, text: &str) -> bool {
        !self.images.is_empty() && text.contains(&self.opener)
    }

    /// The tags with which a text begins, and the rest.
    pub fn split_leading<'a>(&self, text: &'a str) -> (&'a str, &'a str) {
        let mut rest = text;
        while let Some((_, after)) =
            rest.strip_prefix(&self.opener).and_then(|it| it.split_once(EDGE))
        {
            rest = after;
        }
        text.split_at(text.len() - rest.len())
    }

    fn pieces<'a>(&'a self, text: &'a str) -> impl Iterator<Item = Piece<'a>> {
        let mut stretches = text.split(&self.opener);
        let first = stretches.next().map(Piece::Text);
        let others = stretches.flat_map(|stretch| {
            let (index, rest) = stretch.split_once(EDGE).unwrap_or(("", stretch));
            let index = index.parse().ok().filter(|&index| index < self.images.len());
            index.map(Piece::Image).into_iter().chain([Piece::Text(rest)])
        });
        first.into_iter().chain(others).filter(|piece| !matches!(piece, Piece::Text("")))
    }

    /// Content as the list of parts that transformers gives to a template.
    pub fn parts(&self, text: &str) -> Value {
        let part = |piece| match piece {
            Piece::Text(text) => json!({ "type": "text", "text": text }),
            Piece::Image(_) => json!({ "type": "image" }),
        };
        self.pieces(text).map(part).collect()
    }

    /// The tags of a text, in its order.
    pub fn only(&self, text: &str) -> Vec<String> {
        let tag =
            |piece| if let Piece::Image(index) = piece { Some(self.tag(index)) } else { None };
        self.pieces(text).filter_map(tag).collect()
    }

    /// Spells out the tags of a prompt, and lists their images in its order.
    pub fn spell(
        &self,
        prompt: String,
        spell: &dyn Fn(&Image) -> String,
    ) -> Result<(String, Vec<Image>)> {
        if self.images.is_empty() {
            return Ok((prompt, Vec::new()));
        }
        let (mut spelled, mut images) = (String::with_capacity(prompt.len()), Vec::new());
        for piece in self.pieces(&prompt) {
            match piece {
                Piece::Text(text) => spelled += text,
                Piece::Image(index) => {
                    spelled += &spell(&self.images[index]);
                    images.push(self.images[index].clone());
                }
            }
        }
        match self.images.iter().find(|image| !images.contains(image)) {
            Some(image) => Err(Error::ImageDropped(image.name().into())),
            None => Ok((spelled, images)),
        }
    }
}

/// Puts tags in place of the markers that a template wrote for parts, unless their numbers differ.
pub fn retag(prompt: &str, marker: &str, tags: &[String]) -> Option<String> {
    let mut stretches = prompt.split(marker);
    let mut tagged = String::from(stretches.next()?);
    for tag in tags {
        tagged.extend([tag, stretches.next()?]);
    }
    stretches.next().is_none().then_some(tagged)
}

//! The two large parts of `tokenizer.json`, which are never held as trees.

use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, Error as _, IgnoredAny, MapAccess, SeqAccess, Visitor};
use siskin_model::Strings;

/// Of tokens, and of merges.
const MAX_ITEMS: usize = 1 << 21;
/// Ids that no token has. Each costs memory that the file does not pay for with its own size.
const MAX_GAPS: usize = 1 << 14;

/// Spellings and their ids, in the file's order.
#[derive(Default)]
pub struct Entries {
    spellings: Strings,
    ids: Vec<u32>,
}

impl Entries {
    pub fn push(&mut self, spelling: &str, id: u32) {
        self.spellings.push(spelling.as_bytes());
        self.ids.push(id);
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        Some(self.ids[self.spellings.iter().position(|it| it == spelling.as_bytes())?])
    }

    pub fn by_id(self) -> Result<Strings, String> {
        let (count, last) = (self.ids.len(), self.ids.iter().max().map(|&id| id as usize));
        if let Some(id) = last.filter(|&id| id >= count + MAX_GAPS) {
            return Err(format!("the id {id} is far beyond its {count} tokens"));
        }
        let mut places = vec![u32::MAX; last.map_or(0, |id| id + 1)];
        (0..).zip(self.ids).for_each(|(place, id)| places[id as usize] = place);
        let mut tokens = Strings::default();
        for place in places {
            tokens.push(self.spellings.get(place as usize).unwrap_or_default());
        }
        Ok(tokens)
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Entries {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a BPE vocabulary")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((spelling, id)) = map.next_entry::<String, u32>()? {
            if self.ids.len() == MAX_ITEMS {
                return Err(A::Error::custom(format!("it has over {MAX_ITEMS} tokens")));
            }
            self.push(&spelling, id);
        }
        Ok(self)
    }

    /// Unigram's list is passed over, so that the model can be refused by its name.
    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self, A::Error> {
        IgnoredAny.visit_seq(list).map(|_| self)
    }
}

/// Merges, each as two tokens with a space between them.
#[derive(Default)]
pub struct Pairs(pub Strings);

impl<'de> Deserialize<'de> for Pairs {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Pairs {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut pairs: A) -> Result<Self, A::Error> {
        while let Some(Pair(pair)) = pairs.next_element()? {
            if self.0.len() == MAX_ITEMS {
                return Err(A::Error::custom(format!("it has over {MAX_ITEMS} merges")));
            }
            self.0.push(pair.as_bytes());
        }
        Ok(self)
    }
}

/// Older files write `"a b"`, and newer ones `["a", "b"]`.
#[derive(Default)]
struct Pair(String);

impl<'de> Deserialize<'de> for Pair {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

impl<'de> Visitor<'de> for Pair {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a merge of two tokens")
    }

    fn visit_str<E>(self, joined: &str) -> Result<Self, E> {
        Ok(Self(joined.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut halves: A) -> Result<Self, A::Error> {
        match (halves.next_element::<String>()?, halves.next_element::<String>()?) {
            (Some(left), Some(right)) => Ok(Self([left, right].join(" "))),
            _ => Err(A::Error::custom("a merge is not two tokens")),
        }
    }
}

//! Values as models write them: JSON, Gemma's notation, Python's, and mixtures of those.

use serde_json::{Map, Value};

const MAX_DEPTH: usize = 32;

/// Why there is nothing to return. More text can mend only the first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    Unfinished,
    Invalid,
}

pub type Read<T> = Result<T, Halt>;

pub struct Reader<'a> {
    pub rest: &'a str,
    /// Lies on both sides of a string that has no escapes.
    pub quote: &'a str,
}

impl<'a> Reader<'a> {
    /// The one value that a text is.
    pub fn whole(text: &str) -> Option<Value> {
        // A bare word ends only where something follows.
        let closed = format!("{text},");
        let mut reader = Reader { rest: &closed, quote: super::GEMMA_QUOTE };
        reader.value(0).ok().filter(|_| reader.rest.trim_start() == ",")
    }

    /// Skips white space, and then this text if it comes next.
    pub fn takes(&mut self, text: &str) -> Read<bool> {
        self.rest = self.rest.trim_start();
        match self.rest.strip_prefix(text) {
            Some(rest) => self.rest = rest,
            None if text.starts_with(self.rest) => return Err(Halt::Unfinished),
            None => return Ok(false),
        }
        Ok(true)
    }

    pub fn expect(&mut self, text: &str) -> Read<()> {
        if self.takes(text)? { Ok(()) } else { Err(Halt::Invalid) }
    }

    /// The text before `end`, which is skipped too.
    pub fn until(&mut self, end: &str) -> Read<&'a str> {
        let (text, rest) = self.rest.split_once(end).ok_or(Halt::Unfinished)?;
        self.rest = rest;
        Ok(text)
    }

    /// Some text on one line, up to a character that ends it.
    pub fn word(&mut self, ends: impl Fn(char) -> bool) -> Read<&'a str> {
        let text = self.rest.trim_start();
        let (word, rest) =
            text.split_at(text.find(|it| it == '\n' || ends(it)).ok_or(Halt::Unfinished)?);
        self.rest = rest;
        Some(word.trim_end()).filter(|word| !word.is_empty()).ok_or(Halt::Invalid)
    }

    pub fn object(&mut self, depth: usize) -> Read<Map<String, Value>> {
        self.expect("{")?;
        let mut fields = Map::new();
        self.items("}", |reader| {
            let key = match reader.string()? {
                Some(key) => key,
                None => reader.word(|it| ":,{}".contains(it))?.into(),
            };
            reader.expect(":")?;
            fields.insert(key, reader.value(depth + 1)?);
            Ok(())
        })?;
        Ok(fields)
    }

    fn value(&mut self, depth: usize) -> Read<Value> {
        if depth > MAX_DEPTH {
            return Err(Halt::Invalid);
        } else if let Some(text) = self.string()? {
            return Ok(text.into());
        } else if self.rest.starts_with('{') {
            return self.object(depth).map(Value::Object);
        } else if self.takes("[")? {
            let mut items = Vec::new();
            self.items("]", |reader| reader.value(depth + 1).map(|item| items.push(item)))?;
            return Ok(items.into());
        }
        Ok(match self.word(|it| ",]}".contains(it) || it == super::MARK)? {
            "True" => true.into(),
            "False" => false.into(),
            "None" => Value::Null,
            word => serde_json::from_str(word).unwrap_or_else(|_| word.into()),
        })
    }

    fn items(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Read<()>) -> Read<()> {
        while !self.takes(end)? {
            item(self)?;
            if !self.takes(",")? {
                return self.expect(end);
            }
        }
        Ok(())
    }

    fn string(&mut self) -> Read<Option<String>> {
        if self.takes(self.quote)? {
            return Ok(Some(self.until(self.quote)?.replace(super::MARK, "")));
        }
        let mut characters = self.rest.chars();
        let Some(quote @ ('"' | '\'')) = characters.next() else { return Ok(None) };
        let (mut next, mut units) = (|| characters.next().ok_or(Halt::Unfinished), Vec::new());
        loop {
            let character = match next()? {
                closing if closing == quote => break,
                super::MARK => continue,
                '\\' => match next()? {
                    'u' => {
                        let digits = String::from_iter([next()?, next()?, next()?, next()?]);
                        units.push(u16::from_str_radix(&digits, 16).map_err(|_| Halt::Invalid)?);
                        continue;
                    }
                    'n' => '\n',
                    't' => '\t',
                    'r' => '\r',
                    'b' => '\u{8}',
                    'f' => '\u{c}',
                    escaped @ ('"' | '\'' | '\\' | '/') => escaped,
                    // As in a regular expression whose backslash was not doubled.
                    other => {
                        units.push(b'\\'.into());
                        other
                    }
                },
                plain => plain,
            };
            units.extend(&*character.encode_utf16(&mut [0; 2]));
        }
        self.rest = characters.as_str();
        Ok(Some(String::from_utf16_lossy(&units)))
    }
}

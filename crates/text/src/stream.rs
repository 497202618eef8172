use std::ops::Range;

use encoding_rs::{Decoder, UTF_8};

/// Turns the bytes of successive tokens into whole characters.
pub struct Characters(Decoder);

impl Characters {
    pub fn new() -> Self {
        Self(UTF_8.new_decoder_without_bom_handling())
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.decode(bytes, false)
    }

    /// Returns a replacement for half a character, if there is one, and begins anew.
    pub fn flush(&mut self) -> String {
        std::mem::replace(self, Self::new()).decode(&[], true)
    }

    fn decode(&mut self, bytes: &[u8], last: bool) -> String {
        let mut text =
            String::with_capacity(self.0.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.0.decode_to_string(bytes, &mut text, last);
        text
    }
}

/// Holds back anything that may turn out to begin a stop string.
pub struct Stops {
    stops: Vec<String>,
    held: String,
    /// Where `held` has the spellings of control tokens, which are never returned.
    hidden: Vec<Range<usize>>,
    /// The bytes of text that were dropped with the stop string.
    dropped: usize,
    /// The one that has appeared. Neither it nor what follows is ever returned.
    pub found: Option<String>,
    /// A line after the first that is indented by less counts as an empty stop string.
    pub min_indent: usize,
    /// The indentation so far, while such a line has nothing else.
    indent: Option<usize>,
}

impl Stops {
    pub fn new(stops: &[String]) -> Self {
        let stops = stops.iter().filter(|stop| !stop.is_empty()).cloned().collect();
        Self {
            stops,
            held: String::new(),
            hidden: Vec::new(),
            dropped: 0,
            found: None,
            min_indent: 0,
            indent: None,
        }
    }

    pub fn push(&mut self, text: &str) -> String {
        if self.found.is_some() {
            self.dropped += text.len();
            return String::new();
        }
        let outdent = self.find_outdent(text).map(|at| (self.held.len() + at, ""));
        self.held += text;
        let stops = self.stops.iter().filter_map(|stop| Some((self.held.find(stop)?, &**stop)));
        if let Some((at, stop)) = stops.chain(outdent).min() {
            self.found = Some(stop.into());
            let before = self.release(at);
            self.dropped = self.flush().len();
            return before;
        }
        let may_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let doubtful = self.held.char_indices().map(|(at, _)| at).find(may_stop);
        self.release(doubtful.unwrap_or(self.held.len()))
    }

    /// Takes a control token that has no text. Only a stop string that spells all of it sees it.
    pub fn push_control(&mut self, spelling: &str) -> String {
        if self.found.is_some() || !self.stops.iter().any(|stop| stop.contains(spelling)) {
            return String::new();
        }
        self.hidden.push(self.held.len()..self.held.len() + spelling.len());
        self.push(spelling)
    }

    /// The bytes of text that have come in, and have not been returned.
    pub fn withheld(&self) -> usize {
        self.held.len() - self.hidden.iter().map(Range::len).sum::<usize>() + self.dropped
    }

    /// Returns what was held back.
    pub fn flush(&mut self) -> String {
        self.release(self.held.len())
    }

    /// Where the first line that is indented too little has the end of its indentation.
    fn find_outdent(&mut self, text: &str) -> Option<usize> {
        for (at, byte) in text.bytes().enumerate() {
            self.indent = match (byte, self.indent) {
                (b' ' | b'\t', indent) => indent.map(|it| it + 1),
                (_, Some(indent)) if indent < self.min_indent => return Some(at),
                _ => (byte == b'\n').then_some(0),
            };
        }
        None
    }

    fn release(&mut self, length: usize) -> String {
        let mut text: String = self.held.drain(..length).collect();
        for range in self.hidden.iter_mut().rev() {
            text.replace_range(range.start.min(length)..range.end.min(length), "");
            *range = range.start.saturating_sub(length)..range.end.saturating_sub(length);
        }
        self.hidden.retain(|range| !range.is_empty());
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_is_indented_too_little_ends_the_text_wherever_that_is_split() {
        let text = "a\n\t\tb\r\n   c\n d END";
        for size in 1..=text.len() {
            let mut stops = Stops { min_indent: 2, ..Stops::new(&["END".into()]) };
            let parts = text.as_bytes().chunks(size).map(|it| str::from_utf8(it).unwrap());
            assert_eq!(String::from_iter(parts.map(|it| stops.push(it))), "a\n\t\tb\r\n   c\n ");
            assert_eq!(stops.found.as_deref(), Some(""));
        }
    }

    #[test]
    fn the_text_is_the_same_however_its_bytes_are_split() {
        let cases: [(&[u8], &[&str], &str); 5] = [
            ("caf\u{e9} \u{1f999}!".as_bytes(), &[], "caf\u{e9} \u{1f999}!"),
            ("one EN two END three".as_bytes(), &["END", ""], "one EN two "),
            ("aa\u{e9}aa\u{e9}b".as_bytes(), &["a\u{e9}b"], "aa\u{e9}a"),
            (b"ends in E", &["END"], "ends in E"),
            (b"bad \xff and half \xf0\x9f", &[], "bad \u{fffd} and half \u{fffd}"),
        ];
        for (bytes, stops, expected) in cases {
            let stops: Vec<_> = stops.iter().map(|stop| stop.to_string()).collect();
            for size in 1..=bytes.len() {
                let (mut characters, mut stops) = (Characters::new(), Stops::new(&stops));
                let text: String =
                    bytes.chunks(size).map(|it| stops.push(&characters.push(it))).collect();
                assert_eq!(text + &stops.push(&characters.flush()) + &stops.flush(), expected);
            }
        }
    }
}

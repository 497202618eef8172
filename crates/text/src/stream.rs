use encoding_rs::{Decoder, UTF_8};

/// Turns the bytes of successive tokens into text that is safe to show. It holds back half a
/// character, and anything that may turn out to begin a stop string.
pub struct TextStream {
    decoder: Decoder,
    stops: Vec<String>,
    held: String,
    stopped: bool,
}

impl TextStream {
    pub fn new(stops: &[String]) -> Self {
        Self {
            decoder: UTF_8.new_decoder_without_bom_handling(),
            stops: stops.iter().filter(|stop| !stop.is_empty()).cloned().collect(),
            held: String::new(),
            stopped: false,
        }
    }

    /// Whether a stop string has appeared. Neither it nor what follows is ever returned.
    pub fn stopped(&self) -> bool {
        self.stopped
    }

    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.advance(bytes, false)
    }

    /// Returns what was held back.
    pub fn finish(mut self) -> String {
        self.advance(&[], true)
    }

    fn advance(&mut self, bytes: &[u8], last: bool) -> String {
        if self.stopped {
            return String::new();
        }
        self.held.reserve(self.decoder.max_utf8_buffer_length(bytes.len()).unwrap_or(0));
        let _ = self.decoder.decode_to_string(bytes, &mut self.held, last);

        let stop = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        self.stopped = stop.is_some();
        let may_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let doubtful = self.held.char_indices().map(|(at, _)| at).find(may_stop).filter(|_| !last);
        self.held.drain(..stop.or(doubtful).unwrap_or(self.held.len())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
                let mut stream = TextStream::new(&stops);
                let text: String = bytes.chunks(size).map(|chunk| stream.push(chunk)).collect();
                assert_eq!(text + &stream.finish(), expected);
            }
        }
    }
}

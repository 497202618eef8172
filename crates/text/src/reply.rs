use crate::reasoning::{Part, Role, Splitter};
use crate::stream::TextStream;
use crate::{Text, Tokenizer};

/// The text that a token adds, in whole characters. The reasoning comes first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    pub reasoning: String,
    pub answer: String,
}

/// Turns the tokens that a model generates into its reasoning and its answer.
pub struct Reply<'a> {
    tokenizer: &'a Tokenizer,
    splitter: Option<Splitter>,
    /// Whether the next text begins with the space that the tokenizer puts before a text.
    drops_space: bool,
    reasoning: Passages,
    answer: Passages,
    /// Line breaks that count only if more reasoning follows.
    held_breaks: String,
}

impl<'a> Reply<'a> {
    /// Continues a raw prompt. All of it is the answer, byte for byte.
    pub fn to_raw(text: &'a Text, stops: &[String]) -> Self {
        Self {
            tokenizer: &text.tokenizer,
            splitter: None,
            drops_space: false,
            reasoning: Passages::new(&[]),
            answer: Passages::new(stops),
            held_breaks: String::new(),
        }
    }

    /// Answers the conversation with these tokens. Only the answer can end at a stop string.
    pub fn to_chat(text: &'a Text, prompt: &[u32], stops: &[String]) -> Self {
        let mut reply = Self::to_raw(text, stops);
        reply.drops_space = text.tokenizer.adds_space();
        reply.splitter = Splitter::new(text.reasoning, &text.tokenizer, prompt);
        if reply.splitter.is_some() {
            reply.end_passage();
        }
        reply
    }

    /// Whether a stop string has appeared.
    pub fn stopped(&self) -> bool {
        self.answer.stream.stopped()
    }

    pub fn push(&mut self, token: u32) -> Piece {
        let bytes = self.tokenizer.bytes(token);
        let role = self.splitter.as_mut().map(|splitter| splitter.read(token, &bytes));
        let Role::Text(part) = role.unwrap_or(Role::Text(Part::Answer)) else {
            self.end_passage();
            return Piece::default();
        };
        let drops_space = !bytes.is_empty() && std::mem::take(&mut self.drops_space);
        let bytes = bytes.strip_prefix(b" ").filter(|_| drops_space).unwrap_or(&bytes);
        match part {
            Part::Answer => Piece { answer: self.answer.push(bytes), ..Piece::default() },
            Part::Reasoning => {
                let mut reasoning = std::mem::take(&mut self.held_breaks);
                reasoning += &self.reasoning.push(bytes);
                self.held_breaks = reasoning.split_off(reasoning.trim_end_matches('\n').len());
                Piece { reasoning, ..Piece::default() }
            }
        }
    }

    /// Returns what was held back.
    pub fn finish(self) -> Piece {
        Piece { reasoning: self.reasoning.stream.finish(), answer: self.answer.stream.finish() }
    }

    fn end_passage(&mut self) {
        (self.reasoning.between, self.answer.between) = (true, true);
        self.held_breaks.clear();
        self.drops_space = self.tokenizer.adds_space();
    }
}

/// The stretches of one part, with a blank line between them. The line breaks that follow a
/// marker belong to the format, and are dropped.
struct Passages {
    stream: TextStream,
    begun: bool,
    between: bool,
}

impl Passages {
    fn new(stops: &[String]) -> Self {
        Self { stream: TextStream::new(stops), begun: false, between: false }
    }

    fn push(&mut self, bytes: &[u8]) -> String {
        if !self.between {
            return self.stream.push(bytes);
        }
        let Some(first) = bytes.iter().position(|&byte| byte != b'\n') else {
            return String::new();
        };
        let gap: &[u8] = if self.begun { b"\n\n" } else { b"" };
        (self.begun, self.between) = (true, false);
        self.stream.push(&[gap, &bytes[first..]].concat())
    }
}

//! Tells a model's reasoning from its answer by the ids of its markers, so that text which only
//! looks like a marker stays text.

use siskin_model::Reasoning;

use crate::Tokenizer;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Reasoning,
    Answer,
}

/// What a token is.
pub enum Role {
    Text(Part),
    /// A marker, or a header between markers. Text after it begins a new passage.
    Markup,
    /// The end of a header that addresses this tool.
    Call(String),
}

/// Where a reply stands as to reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// It may begin to reason, or to answer.
    Undecided,
    Reasoning,
    Answering,
}

pub enum Splitter {
    Between(Between),
    Harmony(Harmony),
}

impl Splitter {
    /// Takes up where the prompt leaves off. A vocabulary without the markers has no splitter.
    pub fn new(reasoning: Reasoning, tokenizer: &Tokenizer, prompt: &[u32]) -> Option<Self> {
        match reasoning {
            Reasoning::None => None,
            Reasoning::Between(open, close) => {
                Between::new(open, close, tokenizer, prompt).map(Self::Between)
            }
            Reasoning::Harmony => Harmony::new(tokenizer, prompt).map(Self::Harmony),
        }
    }

    pub fn stage(&self) -> Stage {
        match self {
            Self::Between(Between { place: Place::Opening(_) | Place::Reasoning, .. }) => {
                Stage::Reasoning
            }
            Self::Between(Between { closed: false, .. })
            | Self::Harmony(Harmony { part: None, .. }) => Stage::Undecided,
            _ => Stage::Answering,
        }
    }

    /// A call has begun. Models do that without closing their reasoning too.
    pub fn leave_reasoning(&mut self) {
        match self {
            Self::Between(between) => between.place = Place::Answer,
            Self::Harmony(harmony) => harmony.part = Some(Part::Answer),
        }
    }

    /// `bytes` are the token's own.
    pub fn read(&mut self, token: u32, bytes: &[u8]) -> Role {
        match self {
            Self::Between(between) => between.read(token, bytes),
            Self::Harmony(harmony) => harmony.read(token, bytes),
        }
    }
}

/// `OPEN reasoning CLOSE answer`, or the answer alone.
pub struct Between {
    open: u32,
    /// What follows the opening marker, such as Gemma's `thought`.
    label: &'static [u8],
    close: u32,
    place: Place,
    /// Whether the prompt ends with an empty reasoning, which is how a template turns it off.
    closed: bool,
}

#[derive(Clone, Copy)]
enum Place {
    BeforeAnswer,
    /// After this many bytes of the label.
    Opening(usize),
    Reasoning,
    /// An answer may well mention a marker, and must not vanish from there on.
    Answer,
}

impl Between {
    fn new(open: &'static str, close: &str, tokenizer: &Tokenizer, prompt: &[u32]) -> Option<Self> {
        let (marker, label) = open.split_at(open.find('>')? + 1);
        let (open, close) = (tokenizer.marker(marker)?, tokenizer.id(close)?);
        let mut between = Self {
            open,
            label: label.as_bytes(),
            close,
            place: Place::BeforeAnswer,
            closed: false,
        };

        // Only a marker at the very end counts: a template's instructions may name one too.
        let last = prompt.iter().rposition(|&token| token == between.open);
        let ending = &prompt[last.unwrap_or(prompt.len())..];
        let is_bare = |&token: &u32| match between.read(token, &tokenizer.bytes(token)) {
            Role::Markup | Role::Call(_) => true,
            Role::Text(_) => !tokenizer.is_added(token) && is_blank(&tokenizer.bytes(token)),
        };
        if !ending.iter().all(is_bare) {
            between.place = Place::BeforeAnswer;
        } else {
            between.closed = ending.contains(&between.close);
        }
        Some(between)
    }

    fn read(&mut self, token: u32, bytes: &[u8]) -> Role {
        let (place, role) = match self.place {
            Place::Answer => (Place::Answer, Role::Text(Part::Answer)),
            _ if token == self.close => (Place::BeforeAnswer, Role::Markup),
            _ if token == self.open => (Place::Opening(0), Role::Markup),
            Place::Opening(done) if self.label[done..].starts_with(bytes) => {
                (Place::Opening(done + bytes.len()), Role::Markup)
            }
            Place::Opening(_) | Place::Reasoning => (Place::Reasoning, Role::Text(Part::Reasoning)),
            Place::BeforeAnswer if is_blank(bytes) => (self.place, Role::Text(Part::Answer)),
            Place::BeforeAnswer => (Place::Answer, Role::Text(Part::Answer)),
        };
        self.place = place;
        role
    }
}

fn is_blank(bytes: &[u8]) -> bool {
    bytes.trim_ascii().is_empty()
}

/// Any number of `<|start|>ROLE<|channel|>CHANNEL<|message|>TEXT<|end|>`. A call of a tool has
/// `to=NAME` after the role or after the channel.
pub struct Harmony {
    /// The three tokens that end a message's text, and that part the words of a header.
    boundaries: [u32; 3],
    message: u32,
    header: Vec<u8>,
    /// Absent within a header.
    part: Option<Part>,
}

impl Harmony {
    /// Ends a message, and not the turn.
    pub const END: &str = "<|end|>";

    fn new(tokenizer: &Tokenizer, prompt: &[u32]) -> Option<Self> {
        let start = tokenizer.id("<|start|>")?;
        let mut harmony = Self {
            boundaries: [start, tokenizer.id("<|channel|>")?, tokenizer.id(Self::END)?],
            message: tokenizer.id("<|message|>")?,
            header: Vec::new(),
            part: Some(Part::Answer),
        };
        let last = prompt.iter().rposition(|&token| token == start);
        for &token in &prompt[last.unwrap_or(prompt.len())..] {
            harmony.read(token, &tokenizer.bytes(token));
        }
        Some(harmony)
    }

    fn read(&mut self, token: u32, bytes: &[u8]) -> Role {
        if token == self.message {
            // Commentary is meant for the user, unless it is addressed to a tool.
            let header = std::mem::take(&mut self.header);
            let mut words = header.split(u8::is_ascii_whitespace);
            let tool = words.clone().find_map(|word| word.strip_prefix(b"to=functions."));
            let private = words.any(|word| word == b"analysis" || word.starts_with(b"to="));
            self.part = Some(if private { Part::Reasoning } else { Part::Answer });
            if let Some(tool) = tool {
                return Role::Call(String::from_utf8_lossy(tool).into());
            }
        } else if self.boundaries.contains(&token) {
            self.part = None;
            self.header.push(b' ');
        } else if let Some(part) = self.part {
            return Role::Text(part);
        } else {
            // A hidden token, such as `<|constrain|>`, parts two words.
            self.header.extend(if bytes.is_empty() { b" " } else { bytes });
        }
        Role::Markup
    }
}

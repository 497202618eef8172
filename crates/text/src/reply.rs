use std::sync::Arc;

use crate::calls::{MARK, Scanner};
use crate::reasoning::{Part, Role, Splitter, Stage};
use crate::stream::{Characters, Stops};
use crate::{Call, Chat, Dialect, Text, Tool};

/// Something that a model has said. Texts are whole characters, and never empty.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    Reasoning(String),
    Answer(String),
    Call(Call),
}

/// Turns the tokens that a model generates into its reasoning, its answer and its calls.
pub struct Reply {
    text: Arc<Text>,
    splitter: Option<Splitter>,
    scanner: Option<Scanner>,
    stops: Stops,
    /// Whether the next text begins with the space that the tokenizer puts before a text.
    drops_space: bool,
    reasoning: Passages,
    answer: Passages,
    /// The end of the reasoning so far: line breaks, which count only if more follows, and what
    /// may begin a call.
    held: String,
    latest: Option<Part>,
}

impl Reply {
    /// Continues a raw prompt. All of it is the answer, byte for byte.
    pub fn to_raw(text: &Arc<Text>, stops: &[String]) -> Self {
        Self {
            text: text.clone(),
            splitter: None,
            scanner: None,
            stops: Stops::new(stops),
            drops_space: false,
            reasoning: Passages::new(),
            answer: Passages::new(),
            held: String::new(),
            latest: None,
        }
    }

    /// Answers the conversation with these tokens. Only the answer can end at a stop string, and
    /// calls are looked for only if there are tools.
    pub fn to_chat(text: &Arc<Text>, prompt: &[u32], tools: Vec<Tool>, stops: &[String]) -> Self {
        let mut reply = Self::to_raw(text, stops);
        reply.drops_space = text.tokenizer.adds_space();
        reply.splitter = Splitter::new(text, prompt);
        if reply.splitter.is_some() {
            reply.end_passage();
        }
        let dialect = text.dialect().filter(|_| !tools.is_empty());
        reply.scanner = dialect.map(|dialect| Scanner::new(dialect, tools, &text.tokenizer));
        reply
    }

    /// Goes on from the chat's opening, if it has one, so that nothing is taken off the start.
    pub fn continuing(mut self, chat: &Chat) -> Self {
        let Some(opening) = self.text.opening(chat) else { return self };
        self.drops_space = false;
        if opening.answer.is_some() {
            self.splitter.iter_mut().for_each(Splitter::leave_reasoning);
            (self.answer.between, self.answer.begun) = (false, true);
        } else {
            self.splitter.iter_mut().for_each(Splitter::enter_reasoning);
            self.reasoning.begun = !opening.reasoning.is_empty();
            self.reasoning.between = !self.reasoning.begun;
        }
        self
    }

    /// Ends the answer, as if at an empty stop string, once a later line is indented by less.
    pub fn indented_by(mut self, min_indent: usize) -> Self {
        self.stops.min_indent = min_indent;
        self
    }

    /// The stop string that has appeared.
    pub fn stop(&self) -> Option<&str> {
        self.stops.found.as_deref()
    }

    pub fn was_reasoning(&self) -> bool {
        self.latest == Some(Part::Reasoning)
    }

    /// Whether the latest token was the answer's text, and no part of a call.
    pub fn was_answering(&self) -> bool {
        self.latest == Some(Part::Answer)
    }

    /// Whether the next token would be reasoning too.
    pub fn is_reasoning(&self) -> bool {
        self.stage() == Stage::Reasoning
    }

    /// The answer's last bytes that have not been returned, and after a stop string never will be.
    pub fn withheld(&self) -> usize {
        self.stops.withheld() + self.scanner.as_ref().map_or(0, Scanner::withheld)
    }

    pub(crate) fn stage(&self) -> Stage {
        self.splitter.as_ref().map_or(Stage::Answering, Splitter::stage)
    }

    pub fn push(&mut self, token: u32) -> Vec<Output> {
        self.latest = None;
        let bytes = self.text.tokenizer.bytes(token);
        let has_text = !bytes.is_empty();
        let mut outputs = match self.call_marker(token) {
            Some(marker) => self.mark(&marker),
            None => self.read(Some((token, bytes))),
        };
        let tokenizer = &self.text.tokenizer;
        if tokenizer.is_control(token) && !(has_text && self.was_answering()) {
            let released = self.stops.push_control(&tokenizer.spelling(token).unwrap_or_default());
            outputs.extend(filled(released).map(Output::Answer));
        }
        outputs
    }

    /// Returns what was held back. `cut` tells that the model had not finished.
    pub fn finish(&mut self, cut: bool) -> Vec<Output> {
        let mut outputs = self.read(None);
        outputs.extend(self.release_reasoning());
        outputs.extend(filled(self.reasoning.characters.flush()).map(Output::Reasoning));
        outputs.extend(self.mark(""));
        let found = self.scanner.as_mut().map_or_else(Vec::new, |scanner| scanner.finish(cut));
        outputs.extend(self.before_stop(found));
        outputs.extend(filled(self.stops.flush()).map(Output::Answer));
        outputs
    }

    /// What the scanner takes in place of a token, if that is one of the dialect's markers.
    fn call_marker(&mut self, token: u32) -> Option<String> {
        let scanner = self.scanner.as_ref()?;
        let marker = format!("{}{}", self.held.trim_start_matches('\n'), scanner.marker(token)?);
        if scanner.opener().starts_with(&marker) {
            self.splitter.iter_mut().for_each(Splitter::leave_reasoning);
            self.held.clear();
        }
        (!self.is_reasoning()).then_some(marker)
    }

    /// Takes a token with its bytes, or none at the end.
    fn read(&mut self, token: Option<(u32, Vec<u8>)>) -> Vec<Output> {
        let pieces = match &mut self.splitter {
            Some(splitter) => splitter.read(token),
            None => Vec::from_iter(token.map(|(_, bytes)| (Role::Text(Part::Answer), bytes))),
        };
        let mut outputs = Vec::new();
        for (role, bytes) in pieces {
            match (role, &self.scanner) {
                (Role::Text(part), _) => outputs.extend(self.say(part, &bytes)),
                (Role::Call(name), Some(scanner)) if scanner.dialect == Dialect::Harmony => {
                    self.splitter.iter_mut().for_each(Splitter::leave_reasoning);
                    outputs.extend(self.mark(&format!("{}{name} ", scanner.opener())));
                }
                _ => {
                    outputs.extend(self.release_reasoning());
                    self.end_passage();
                }
            }
        }
        outputs
    }

    fn say(&mut self, part: Part, bytes: &[u8]) -> Vec<Output> {
        let drops_space = !bytes.is_empty() && std::mem::take(&mut self.drops_space);
        let bytes = bytes.strip_prefix(b" ").filter(|_| drops_space).unwrap_or(bytes);
        if part == Part::Reasoning {
            let mut reasoning = std::mem::take(&mut self.held) + &self.reasoning.push(bytes);
            let opening = self.scanner.as_ref().map_or("", |it| it.dialect.before_marker());
            let certain = reasoning.strip_suffix(opening).unwrap_or(&reasoning);
            self.held = reasoning.split_off(certain.trim_end_matches('\n').len());
            self.latest = Some(part);
            return Vec::from_iter(filled(reasoning).map(Output::Reasoning));
        }
        let in_call = |reply: &Self| reply.scanner.as_ref().is_some_and(Scanner::is_in_call);
        let (was_in_call, mut text) = (in_call(self), self.answer.push(bytes));
        if self.scanner.is_some() {
            text = text.replace(MARK, "\u{fffd}");
        }
        let outputs = self.scan(text);
        self.latest = (!was_in_call && !in_call(self)).then_some(part);
        outputs
    }

    /// Adds a marker to the answer.
    fn mark(&mut self, marker: &str) -> Vec<Output> {
        self.answer.between = false;
        let text = self.answer.characters.flush() + marker;
        self.scan(text)
    }

    fn scan(&mut self, text: String) -> Vec<Output> {
        let found = match &mut self.scanner {
            Some(scanner) => scanner.push(&text),
            None => vec![Output::Answer(text)],
        };
        self.before_stop(found)
    }

    fn before_stop(&mut self, found: Vec<Output>) -> Vec<Output> {
        let mut outputs = Vec::new();
        for output in found {
            match output {
                Output::Answer(text) => {
                    outputs.extend(filled(self.stops.push(&text)).map(Output::Answer))
                }
                _ if self.stops.found.is_some() => {}
                call => outputs.extend(
                    filled(self.stops.flush()).map(Output::Answer).into_iter().chain([call]),
                ),
            }
        }
        outputs
    }

    /// What was held of reasoning that has ended, without its last line breaks.
    fn release_reasoning(&mut self) -> Option<Output> {
        filled(std::mem::take(&mut self.held).trim_end_matches('\n').into()).map(Output::Reasoning)
    }

    fn end_passage(&mut self) {
        (self.reasoning.between, self.answer.between) = (true, true);
        self.drops_space = self.text.tokenizer.adds_space();
    }
}

fn filled(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

/// The stretches of one part, with a blank line between them. The line breaks that follow a
/// marker belong to the format, and are dropped.
struct Passages {
    characters: Characters,
    begun: bool,
    between: bool,
}

impl Passages {
    fn new() -> Self {
        Self { characters: Characters::new(), begun: false, between: false }
    }

    fn push(&mut self, bytes: &[u8]) -> String {
        if !self.between {
            return self.characters.push(bytes);
        }
        let Some(first) = bytes.iter().position(|&byte| byte != b'\n') else {
            return String::new();
        };
        let gap: &[u8] = if self.begun { b"\n\n" } else { b"" };
        (self.begun, self.between) = (true, false);
        self.characters.push(&[gap, &bytes[first..]].concat())
    }
}

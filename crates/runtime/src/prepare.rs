//! All the work on a request that needs no weights.

use std::sync::Arc;

use siskin_engine::Error::ContextFull;
use siskin_engine::{Shortage, check_known};
use siskin_image::{Image, MAX_IMAGES};
use siskin_model::Vision;
use siskin_text::{Chat, Constraint, Demand, Format, Grammars, Message, Reply, Text};

use crate::memory::TOKEN_TEXT_BYTES;
use crate::{Error, Events, Generation, Prompt, Request, Result, Sight, ToolChoice, vision};

/// Tokenizing takes many times a text's size, so a long one is first counted in parts of this size.
const PART_BYTES: usize = 64 << 10;

/// Reserves more bytes for a request, and returns once they may be used.
pub type Reserve<'a> = &'a mut dyn FnMut(u64) -> Result<(), Shortage>;

pub struct Preparer {
    pub text: Arc<Text>,
    pub context: usize,
    pub vocabulary: usize,
    pub sight: Sight,
    /// Once it is [`Sight::Loaded`].
    pub vision: Option<Arc<Vision>>,
    /// The size of its vectors, if the model is for embeddings alone.
    pub embedding_size: Option<usize>,
    grammars: Grammars,
}

impl Preparer {
    pub fn new(text: Arc<Text>, vocabulary: usize, context: usize) -> Self {
        let (grammars, sight) = (Grammars::new(text.clone(), vocabulary), Sight::Blind);
        Self { grammars, text, context, vocabulary, sight, vision: None, embedding_size: None }
    }

    /// Returns the prompt's tokens, and the task to submit with them.
    pub fn prepare(&self, request: Request) -> Result<(Vec<u32>, Generation, Events)> {
        self.prepare_within(request, &mut |_| Ok(()))
    }

    /// The same for a caller that has reserved [`Self::preparation_bytes`], and can reserve more.
    pub fn prepare_within(
        &self,
        mut request: Request,
        reserve: Reserve,
    ) -> Result<(Vec<u32>, Generation, Events)> {
        if self.embedding_size.is_some() {
            return Err(Error::OnlyEmbeds);
        }
        self.complete_prompt(&mut request)?;
        let (tokens, images) = self.encode(request.prompt.clone())?;
        let tokens = self.after(&request.earlier_tokens, tokens)?;
        check_known(tokens.iter().copied(), self.vocabulary)?;
        let biased = request.sampling.biases.iter().map(|bias| bias.0);
        check_known(biased, self.vocabulary).map_err(Error::Bias)?;
        request.parallel_calls &= !matches!(request.tool_choice, ToolChoice::Named(_));

        if let Prompt::Infill(_) = request.prompt {
            request.stop_tokens.extend(self.text.infill_stop_tokens());
        }

        let reply = match &request.prompt {
            Prompt::Chat(chat) => {
                Reply::to_chat(&self.text, &tokens, chat.tools.clone(), &request.stop)
                    .continuing(chat)
            }
            _ => Reply::to_raw(&self.text, &request.stop),
        };
        let reply = reply.indented_by(request.min_indent);
        let constraint = self.constraint(&request, &reply, reserve)?;
        let (mut generation, events) = Generation::new(self, request, &tokens, reply, constraint);
        let tokens = self.with_images(tokens, &images)?;
        generation.images = images;
        Ok((tokens, generation, events))
    }

    /// The tokens of one input of an embedding model. Only if it `truncates` is a long one cut.
    pub fn prepare_embedding(&self, input: Prompt, truncates: bool) -> Result<Vec<u32>> {
        self.embedding_size.ok_or(Error::NoEmbedder)?;
        let ([before, after], tokenizer) = (&self.text.frame, &self.text.tokenizer);
        let mut tokens = match input {
            Prompt::Tokens(tokens) => tokens,
            Prompt::Raw(text) => {
                // No more of a text than this can matter, and a memory limit holds for no more.
                let kept =
                    if truncates { self.context * TOKEN_TEXT_BYTES as usize } else { text.len() };
                let text = &text[..text.floor_char_boundary(kept)];
                if !truncates {
                    self.check_length(text)?;
                }
                tokenizer.encode_escaped(&tokenizer.escape(text))?
            }
            Prompt::Chat(_) | Prompt::Infill(_) => return Err(Error::OnlyEmbeds),
        };
        check_known(tokens.iter().copied(), self.vocabulary)?;
        // A client's own tokens may have their frame already.
        if tokens.len() >= before.len() + after.len()
            && tokens.starts_with(before)
            && tokens.ends_with(after)
        {
            tokens = tokens[before.len()..tokens.len() - after.len()].into();
        }
        if truncates {
            tokens.truncate(self.context.saturating_sub(before.len() + after.len()));
        }
        self.fitting([&before[..], &tokens, after].concat())
    }

    /// A conversation's prompt, with placeholders for its images, and those in its order.
    pub fn render(&self, chat: Chat) -> Result<(String, Vec<Image>)> {
        let vision = match (&self.vision, chat.images().count()) {
            (_, 0) => return Ok((self.text.render(chat)?, Vec::new())),
            (None, _) => return Err(Error::Sight(self.sight)),
            (_, count) if count > MAX_IMAGES => return Err(Error::TooManyImages(count)),
            (Some(vision), _) => vision,
        };
        let spell = |image: &Image| vision.spelling(&vision.tiling(image.size()));
        Ok(self.text.render_with_images(chat, &spell)?)
    }

    /// Puts the images' own tokens in place of the last placeholders. Any before those are a client's.
    fn with_images(&self, mut tokens: Vec<u32>, images: &[Image]) -> Result<Vec<u32>> {
        let Some(vision) = self.vision.as_ref().filter(|_| !images.is_empty()) else {
            return Ok(tokens);
        };
        let placeholder = self.text.tokenizer.id(vision.placeholder());
        let mut places = tokens.iter_mut().rev().filter(|token| Some(**token) == placeholder);
        for own in
            images.iter().rev().flat_map(|it| vision::tokens_of(vision, it).into_iter().rev())
        {
            *places.next().ok_or(Error::Sight(Sight::Blind))? = own;
        }
        Ok(tokens)
    }

    /// Tells the model of the format, and cuts the prompt to fit if that was asked for.
    pub fn complete_prompt(&self, request: &mut Request) -> Result<()> {
        if let Prompt::Chat(chat) = &mut request.prompt {
            chat.instructions.extend(request.format.as_ref().and_then(Format::instruction));
            if request.truncates {
                self.truncate(chat)?;
            }
        }
        Ok(())
    }

    fn constraint(
        &self,
        request: &Request,
        reply: &Reply,
        reserve: Reserve,
    ) -> Result<Option<Constraint>> {
        let chat = if let Prompt::Chat(chat) = &request.prompt { Some(chat) } else { None };
        let mut tools = chat.map(|chat| chat.tools.clone()).unwrap_or_default();
        if let ToolChoice::Named(name) = &request.tool_choice {
            tools.retain(|tool| tool.name == *name);
        }
        let demand = Demand {
            format: request.format.as_ref(),
            tools: &tools,
            must_call: request.tool_choice != ToolChoice::Auto,
            parallel: request.parallel_calls,
            reasons: chat.is_some_and(|chat| chat.thinking != Some(false)),
        };
        if !demand.needs_grammar() {
            return Ok(None);
        }
        let has_format = demand.format.is_some() && !demand.must_call;
        reserve(demand.spread_bytes())?;
        let mut stages = Grammars::STAGES.into_iter();
        let compiled = loop {
            let (divisor, bytes) = stages.next().expect("the last stage decides");
            reserve(bytes)?;
            if let Some(compiled) = self.grammars.try_compile(divisor, demand, reply) {
                break compiled;
            }
        };
        let mut constraint =
            compiled.map_err(if has_format { Error::Text } else { Error::Calls })?;
        // An answer that the prompt has begun goes on from there.
        let opening = chat.and_then(|chat| self.text.opening(chat)?.answer);
        if let Some(opening) = opening.filter(|_| has_format) {
            constraint.accept_text(&opening)?;
        }
        Ok(Some(constraint))
    }

    /// The tokens with which a conversation's next prompt will begin, whatever the user says.
    pub fn next_turn_prefix(&self, chat: &Chat) -> Option<Vec<u32>> {
        let [first, second] = ["a", "b"].map(|next| {
            let mut chat = chat.clone();
            chat.messages.push(Message::new("user", next));
            self.render(chat).ok()
        });
        let ((first, images), (second, _)) = (first?, second?);
        let same = first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count();
        let mut tokens = self.text.tokenizer.encode_escaped(first.get(..same)?).ok()?;
        tokens.truncate(tokens.iter().rposition(|&token| self.text.ends_message(token))? + 1);
        self.with_images(tokens, &images).ok().filter(|tokens| tokens.len() < self.context)
    }

    /// The number of a prompt's tokens, even if they would not fit.
    pub fn count(&self, prompt: Prompt) -> Result<usize> {
        match self.encode(prompt) {
            Err(Error::Engine(ContextFull { tokens, .. })) => Ok(tokens),
            outcome => outcome.map(|(tokens, _)| tokens.len()),
        }
    }

    fn encode(&self, prompt: Prompt) -> Result<(Vec<u32>, Vec<Image>)> {
        let mut images = Vec::new();
        let tokens = match prompt {
            Prompt::Chat(chat) if chat.messages.is_empty() => Vec::new(),
            Prompt::Chat(chat) => {
                let text;
                (text, images) = self.render(chat)?;
                self.check_length(&text)?;
                self.text.tokenizer.encode_escaped(&text)?
            }
            Prompt::Raw(text) => self.encode_raw(&text)?,
            Prompt::Tokens(tokens) => tokens,
            Prompt::Infill(infill) => {
                let text = self.text.render_infill(&infill)?;
                self.check_length(&text)?;
                let mut tokens = self.text.tokenizer.encode_escaped(&text)?;
                self.text.add_start(&mut tokens);
                tokens
            }
        };
        Ok((self.fitting(tokens)?, images))
    }

    /// Puts a prompt's tokens after earlier ones, without a second start token.
    fn after(&self, earlier: &[u32], tokens: Vec<u32>) -> Result<Vec<u32>> {
        if earlier.is_empty() {
            return Ok(tokens);
        }
        let rest = tokens.strip_prefix(self.text.start_token.as_slice()).unwrap_or(&tokens);
        self.fitting([earlier, rest].concat())
    }

    fn fitting(&self, tokens: Vec<u32>) -> Result<Vec<u32>> {
        match tokens.len() {
            0 => Err(Error::Empty),
            count if count > self.context => {
                Err(ContextFull { tokens: count, context: self.context }.into())
            }
            _ => Ok(tokens),
        }
    }

    /// Refuses only a text that is far too long.
    pub fn encode_raw(&self, text: &str) -> Result<Vec<u32>> {
        self.check_length(text)?;
        Ok(self.text.encode_raw(text)?)
    }

    /// The count may be off by a token or two for each part.
    fn check_length(&self, text: &str) -> Result<()> {
        if text.len() <= PART_BYTES {
            return Ok(());
        }
        self.check_parts([text])
    }

    /// About the number of a text's tokens, in little memory.
    pub fn count_in_parts(&self, mut text: &str) -> Result<usize> {
        let mut tokens = 0;
        while !text.is_empty() {
            let (part, rest) = text.split_at(text.floor_char_boundary(PART_BYTES));
            tokens += self.text.tokenizer.encode_escaped(part)?.len();
            text = rest;
        }
        Ok(tokens)
    }

    /// Refuses texts that are far too long together, in little memory.
    pub fn check_parts<'a>(&self, texts: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let mut tokens = 0;
        let mut cuts = 0;
        for text in texts {
            tokens += self.count_in_parts(text)?;
            cuts += text.len() / PART_BYTES;
        }
        // Each cut between parts may add a few tokens.
        if tokens > self.context + 16 * cuts {
            return Err(ContextFull { tokens, context: self.context }.into());
        }
        Ok(())
    }
}

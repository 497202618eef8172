//! Constrained decoding, through llguidance.

mod calls;
mod lark;

use std::sync::{Arc, OnceLock};
use std::thread;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use crate::{Error, Reply, Result, Text, Tool};

/// Bounds the memory of one constraint to some tens of MiB, whatever its patterns.
const MAX_LEXER_STATES: usize = 30_000;
/// A chain of references is followed by recursion.
const STACK_BYTES: usize = 64 << 20;

/// What an answer must be. With both a schema and tools, it is one or the other.
#[derive(Clone, Copy, Debug)]
pub struct Demand<'a> {
    pub schema: Option<&'a Value>,
    pub tools: &'a [Tool],
    /// Whether there may be more calls than one.
    pub parallel: bool,
    /// Whether reasoning may come first.
    pub reasons: bool,
}

/// Compiles grammars for one vocabulary, whose trie is built on first use.
pub struct Grammars {
    text: Arc<Text>,
    /// The number of logits, which may pass the tokenizer's.
    vocabulary: usize,
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    /// What the trie takes, once it is built.
    pub fn bytes(vocabulary: usize) -> u64 {
        48 * vocabulary as u64
    }

    pub fn new(text: Arc<Text>, vocabulary: usize) -> Self {
        Self { text, vocabulary, factory: OnceLock::new() }
    }

    /// For a reply that has had no token yet.
    pub fn compile(&self, demand: Demand, reply: &Reply) -> Result<Constraint> {
        let factory = self.factory.get_or_init(|| self.build()).as_ref().map_err(failure)?;
        let grammar = lark::write(&self.text, demand, reply.stage()).map_err(Error::Grammar)?;
        let compile = || {
            let parser = factory.create_parser(TopLevelGrammar::from_lark(grammar));
            let mut matcher = Matcher::new(Ok(parser.map_err(failure)?));
            // Some grammars turn out too large only now.
            matcher.compute_mask().map(|_| matcher).map_err(failure)
        };
        let matcher = thread::scope(|scope| {
            let compiler =
                thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            compiler.map_err(failure)?.join().map_err(|_| failure("the compiler failed"))?
        })?;
        Ok(Constraint { matcher, stop_tokens: self.stop_tokens() })
    }

    fn stop_tokens(&self) -> Vec<u32> {
        self.text
            .stop_tokens
            .iter()
            .copied()
            .filter(|&it| (it as usize) < self.vocabulary)
            .collect()
    }

    fn build(&self) -> Result<ParserFactory, String> {
        let (tokenizer, stop_tokens) = (&self.text.tokenizer, self.stop_tokens());
        // A token without any text would be allowed everywhere, and for ever.
        let bytes = |token: u32| match tokenizer.bytes(token) {
            bytes
                if bytes.is_empty()
                    || tokenizer.is_control(token)
                    || stop_tokens.contains(&token) =>
            {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{token}]>").as_bytes()].concat()
            }
            bytes => bytes,
        };
        let end = *stop_tokens.first().ok_or("this model has no token that ends an answer")?;
        let info = TokRxInfo::new(self.vocabulary as u32, end);
        let trie = TokTrie::from(&info, &Vec::from_iter((0..info.vocab_size).map(bytes)));
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        // Slices would speed masks up, at the price of more tries. But most tokens need no mask.
        let mut factory = ParserFactory::new(&environment, Default::default(), &[])
            .map_err(|it| it.to_string())?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.verbose_errors) = (MAX_LEXER_STATES, false);
        Ok(factory)
    }
}

/// A grammar, and how far an answer has come through it.
pub struct Constraint {
    matcher: Matcher,
    stop_tokens: Vec<u32>,
}

impl Constraint {
    /// Much faster than [`Self::mask`].
    pub fn allows(&mut self, token: u32) -> Result<bool> {
        match self.stop_tokens.contains(&token) {
            true => self.matcher.is_accepting().map_err(failure),
            false => Ok(self.matcher.validate_tokens(&[token]).map_err(failure)? == 1),
        }
    }

    /// Rules out every token that may not come next.
    pub fn mask(&mut self, logits: &mut [f32]) -> Result<()> {
        let mut mask = self.matcher.compute_mask_or_eos().map_err(failure)?;
        let may_end = self.matcher.is_accepting().map_err(failure)?;
        self.stop_tokens.iter().for_each(|&token| mask.set(token as usize, may_end));
        let forbidden = (0..).zip(logits).filter(|(token, _)| !mask.is_allowed(*token));
        forbidden.for_each(|(_, logit)| *logit = f32::NEG_INFINITY);
        Ok(())
    }

    /// Takes any token but the one that ends the answer.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(failure)
    }
}

/// The lines after the first quote the grammar, which the user has never seen.
fn failure(cause: impl ToString) -> Error {
    let cause = cause.to_string();
    let line = cause.lines().next().unwrap_or_default();
    Error::Grammar(
        line.rsplit_once("schema: ").map_or(line, |it| it.1).trim_end_matches('.').into(),
    )
}

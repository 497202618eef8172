use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use siskin_engine::{Feed, Phase, Runner};
use siskin_model::Spec;
use siskin_store::Location;
use siskin_text::Text;

use crate::error::Internal;
use crate::load::Described;
use crate::{Error, ErrorKind, LoadOptions, Plan, Result};

/// A loaded model. It remembers its last prompt and answer, so that a conversation that
/// continues them prefills only what is new.
pub struct Model {
    pub(crate) runner: Box<dyn Runner>,
    pub(crate) spec: Arc<Spec>,
    pub(crate) text: Result<Arc<Text>>,
    pub(crate) load_time: Duration,
    plan: Plan,
}

impl Model {
    /// Loads a GGUF file, a folder of safetensors files or an installed model, in place.
    /// [`Store::find`](crate::Store::find) turns a name into such a path.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Self> {
        let start = Instant::now();
        let location = Location::at(path.as_ref()).map_err(Internal::public)?;
        let described = Described::at(&location)?;
        let (runner, plan) = described
            .on_device(options, |planned| described.start(&location.folder, planned, options))?;
        let Described { spec, text, .. } = described;
        Ok(Self { runner, spec, text: text.map(Arc::new), load_time: start.elapsed(), plan })
    }

    /// How the model uses its budget.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The tokens of a text as [`Prompt::Raw`](crate::Prompt::Raw) would have them, with the
    /// model's start token if it uses one. A text far too long for the context is refused.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.text_for(text.len())?.encode_raw(text).map_err(Internal::public)
    }

    /// Tokenizing takes many times a text's size, so a hopeless one is refused before that.
    pub(crate) fn text_for(&self, bytes: usize) -> Result<Arc<Text>> {
        let (text, context) = (self.text.clone()?, self.plan.context);
        if bytes > context * text.tokenizer.longest_token() {
            let message = format!(
                "{bytes} bytes of text do not fit in the context of {context} tokens. \
                 Shorten the input or raise --context."
            );
            return Err(Error::new(ErrorKind::ContextFull, message));
        }
        Ok(text)
    }

    pub(crate) fn check_fits(&self, tokens: usize) -> Result<()> {
        match self.plan.context {
            context if tokens > context => {
                Err(siskin_engine::Error::ContextFull { tokens, context }.public())
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn rewind(&mut self, length: usize) -> Result<usize> {
        self.runner.rewind(0, length).map_err(Internal::public)
    }

    pub(crate) fn step(&mut self, phase: Phase, tokens: &[u32]) -> Result<()> {
        self.runner.step(phase, &[Feed { sequence: 0, tokens }]).map_err(Internal::public)
    }

    pub(crate) fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]> {
        self.runner.logits(rows).map_err(Internal::public)
    }

    /// Appends tokens in chunks, telling `progress` after each layer how many tokens' worth are
    /// done. Returns the last token's row, unless `progress` stopped it.
    pub(crate) fn prefill(
        &mut self,
        tokens: &[u32],
        mut progress: impl FnMut(usize) -> ControlFlow<()>,
    ) -> Result<Option<u32>> {
        let (size, layers) = (self.plan.prefill_chunk, self.spec.layers.len());
        for (index, tokens) in tokens.chunks(size).enumerate() {
            self.runner
                .begin(Phase::Prefill, &[Feed { sequence: 0, tokens }])
                .map_err(Internal::public)?;
            for layer in 1..=layers {
                self.runner.advance().map_err(Internal::public)?;
                if progress(index * size + tokens.len() * layer / layers).is_break() {
                    return Ok(None);
                }
            }
        }
        Ok(Some(((tokens.len() - 1) % size) as u32))
    }
}

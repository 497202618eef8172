use siskin_runtime::Prompt;

use crate::advice::Internal;
use crate::{Model, Result};

/// How to make embeddings.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct EmbedOptions {
    /// Whether a text that is longer than the context loses its end. If not, it is refused.
    pub truncate: bool,
}

impl Model {
    /// A vector for each text, from an embedding model, with its own pooling. It has unit length if the
    /// model says so, and does not depend on the other texts.
    pub fn embed(
        &mut self,
        texts: &[impl AsRef<str>],
        options: &EmbedOptions,
    ) -> Result<Vec<Vec<f32>>> {
        let preparer = self.preparer()?;
        preparer.embedding_size.ok_or_else(|| siskin_runtime::Error::NoEmbedder.public())?;
        let prepare =
            |text: &str| preparer.prepare_embedding(Prompt::Raw(text.into()), options.truncate);
        let texts: Result<_, _> = texts.iter().map(|text| prepare(text.as_ref())).collect();
        self.scheduler.embed(texts.map_err(Internal::public)?).map_err(|error| error.to_public())
    }
}

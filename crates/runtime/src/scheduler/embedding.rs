//! Runs the jobs of an embedding model. They take turns, each with as many texts as fit in a step.

use std::sync::Arc;

use siskin_engine::{Error, Result, Runner};
use siskin_model::Embedder;
use tokio::sync::oneshot;

use super::{Scheduler, Task};

type Vectors = Vec<Vec<f32>>;

/// Texts whose vectors are wanted. Dropping the receiver abandons it.
pub struct EmbeddingJob {
    /// Each has one token at least, and fits the context.
    pub texts: Vec<Vec<u32>>,
    pub reply: oneshot::Sender<Result<Vectors, Arc<Error>>>,
}

/// A job, and the vectors of its first texts.
pub type Embedding = (EmbeddingJob, Vectors);

impl<T: Task> Scheduler<T> {
    /// For an embedding model, whose rows have this width.
    pub fn set_embedder(&mut self, embedder: Embedder, width: usize) {
        self.embedder = Some((embedder, width));
    }

    pub fn submit_embedding(&mut self, job: EmbeddingJob) {
        self.embeddings.push_back((job, Vec::new()));
    }

    /// Runs one job to its end.
    pub fn embed(&mut self, texts: Vec<Vec<u32>>) -> Result<Vectors, Arc<Error>> {
        let (reply, mut vectors) = oneshot::channel();
        self.submit_embedding(EmbeddingJob { texts, reply });
        while !self.embeddings.is_empty() {
            self.step_embedding();
        }
        vectors.try_recv().expect("it has ended")
    }

    pub(super) fn step_embedding(&mut self) {
        self.embeddings.retain(|(job, _)| !job.reply.is_closed());
        let Some((job, mut vectors)) = self.embeddings.pop_front() else { return };
        let embedder = self.embedder.expect("the job was prepared for it");
        let stepped = (self.guard.files.check().map_err(Error::from))
            .and_then(|()| self.rebalance())
            .and_then(|()| step(&mut *self.runner, embedder, &job.texts[vectors.len()..]));
        match stepped.map(|more| vectors.extend(more)) {
            Ok(()) if vectors.len() < job.texts.len() => self.embeddings.push_back((job, vectors)),
            outcome => {
                let outcome = outcome.and(self.runner.clear(0));
                drop(job.reply.send(outcome.map(|()| vectors).map_err(Arc::new)));
            }
        }
    }
}

/// The vectors of as many of the first texts as fit in one step.
fn step(
    runner: &mut dyn Runner,
    (embedder, width): (Embedder, usize),
    texts: &[Vec<u32>],
) -> Result<Vectors> {
    let ends = texts.iter().scan(0, |end, text| Some(*end + text.len()).inspect(|&it| *end = it));
    let ends = Vec::from_iter(ends.take_while(|&end| end <= runner.plan().chunk));
    let Some(&rows) = ends.last() else { return Ok(Vec::new()) };
    runner.begin_texts(&texts[..ends.len()])?;
    while runner.advance()? {}
    let mut all = vec![0.0; rows * width];
    runner.read_encoding(&mut all)?;
    let pool = |(text, end): (&Vec<u32>, usize)| {
        embedder.pool(&all[(end - text.len()) * width..end * width], width)
    };
    Ok(texts.iter().zip(ends).map(pool).collect())
}

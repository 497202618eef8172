//! Sequences and steps, and the moving of memory between KV, scratch and weights.

use std::path::PathBuf;
use std::sync::Arc;

use siskin_model::{LocalFolder, Mixer, Rope, Spec, Storage, UnitId};
use siskin_pager::{Access, Checksums, Readers, Traffic};

use crate::forward::Forward;
use crate::lookahead::Lookahead;
use crate::plan::extents;
use crate::profile::Profiler;
use crate::step::divided;
use crate::weights::Weights;
use crate::{Backend, Error, LOGIT_ROWS, Phase, Plan, Profile, Result, Segment, Step};

const DISK_SAMPLE_BYTES: usize = 2_000_000_000;

/// Tokens to append to a sequence.
#[derive(Clone, Copy)]
pub struct Feed<'a> {
    pub sequence: usize,
    pub tokens: &'a [u32],
}

/// How to read the weights.
#[derive(Clone, Debug)]
pub struct Reading {
    /// By default, whichever measures best.
    pub access: Option<Access>,
    /// Whether experts may be read on a guess.
    pub lookahead: bool,
    /// What an installed model's weights must match. By default, nothing.
    pub checksums: Arc<Checksums>,
}

impl Default for Reading {
    fn default() -> Self {
        Self { access: None, lookahead: true, checksums: Arc::default() }
    }
}

/// Totals since the engine was loaded.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    pub experts: Traffic,
    pub dense: Traffic,
}

impl Statistics {
    pub fn since(&self, earlier: &Self) -> Self {
        Self { experts: self.experts - earlier.experts, dense: self.dense - earlier.dense }
    }

    pub fn total(&self) -> Traffic {
        self.experts + self.dense
    }
}

/// An [`Engine`] on any back end.
pub trait Runner: Send {
    /// Starts a step of one to [`Plan::chunk`] rows, at most one feed for each sequence.
    /// A sequence whose last step was left unfinished must be rewound first.
    fn begin(&mut self, phase: Phase, feeds: &[Feed]) -> Result<()>;

    /// Runs the step's next layer, and tells whether more remain.
    fn advance(&mut self) -> Result<bool>;

    /// The logits of up to [`LOGIT_ROWS`] rows of the finished step.
    fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]>;

    /// The tokens whose keys and values a sequence holds.
    fn tokens(&self, sequence: usize) -> &[u32];

    /// Keeps `length` tokens, or none if a ring or a delta net has overwritten what they need.
    /// Returns how many.
    fn rewind(&mut self, sequence: usize, length: usize) -> Result<usize>;

    /// Reads as many experts as there are slots for.
    fn warm(&mut self) -> Result<()>;

    fn statistics(&self) -> Statistics;

    /// What has happened since the last call.
    fn take_profile(&mut self) -> Profile;

    fn access(&self) -> Access;

    /// The bytes a second at which random experts arrive, or dense weights if no experts are
    /// paged. Empties the experts' cache.
    fn disk_bandwidth(&mut self) -> Result<f64>;

    /// The bytes a second at which the device can merely read its weights.
    fn memory_bandwidth(&self) -> Option<f64>;

    /// Runs a whole step.
    fn step(&mut self, phase: Phase, feeds: &[Feed]) -> Result<()> {
        self.begin(phase, feeds)?;
        while self.advance()? {}
        Ok(())
    }
}

#[derive(Clone, Default)]
struct Sequence {
    tokens: Vec<u32>,
    /// Exceeds `tokens` while a step is unfinished.
    written: usize,
    /// The positions that the cache has taken memory for.
    touched: usize,
}

pub struct Engine<B: Backend> {
    forward: Forward<B>,
    plan: Plan,
    sequences: Vec<Sequence>,
    ropes: Vec<Rope>,
    /// The current step, and its next layer.
    step: Option<(Step, usize)>,
    access: Access,
}

impl<B: Backend> Engine<B> {
    /// Allocates what the plan allows, and reads the dense weights.
    pub fn load(
        spec: Arc<Spec>,
        storage: &Storage,
        folder: &LocalFolder,
        mut backend: B,
        plan: Plan,
        reading: Reading,
    ) -> Result<Self> {
        let mut vectors = storage.read_vectors(folder)?;
        spec.adjustments.iter().for_each(|(id, adjustment)| adjustment.apply(&mut vectors[id.0]));
        let ropes = spec.ropes.iter().map(|rope| divided(rope, &vectors)).collect();
        backend.prepare(vectors, plan.chunk)?;
        let caches = (0..plan.sequences).map(|_| backend.cache(plan.context));
        let caches = caches.collect::<Result<_>>()?;

        let paths: Vec<PathBuf> = storage.files.iter().map(|name| folder.0.join(name)).collect();
        let units = (0..storage.units.len()).map(|unit| extents(storage, UnitId(unit))).collect();
        let access = Access::choose(&paths, reading.access)?;
        let readers = Readers::start(&paths, units, access, reading.checksums)?;
        let Weights { dense, experts } = Weights::load(&spec, &plan, &mut backend, &readers)?;
        Ok(Self {
            access,
            forward: Forward {
                lookahead: [Lookahead::new(reading.lookahead); 2],
                profiler: Profiler::new(&spec, storage),
                experts_are_fixed: plan.fixes_experts(&backend),
                unseen_uses: 0,
                spec,
                backend,
                caches,
                dense,
                experts,
            },
            sequences: vec![Sequence::default(); plan.sequences],
            plan,
            ropes,
            step: None,
        })
    }

    fn check(&self, Feed { sequence, tokens }: Feed) -> Result<()> {
        let (held, context) = (&self.sequences[sequence], self.plan.context);
        assert_eq!(held.written, held.tokens.len(), "the sequence was rewound");
        if held.written + tokens.len() > context {
            return Err(Error::ContextFull { tokens: held.written + tokens.len(), context });
        }
        let vocabulary = self.forward.spec.vocabulary;
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::UnknownToken { token, vocabulary }),
            None => Ok(()),
        }
    }

    /// Frees before it allocates, so that the total never passes the budget.
    fn make_room(&mut self, step: &Step) -> Result<()> {
        let Forward { backend, dense, experts, .. } = &mut self.forward;
        let kv = self.sequences.iter().map(|sequence| backend.cache_bytes(sequence.touched)).sum();
        let division = self.plan.during(backend, kv, step.rows());
        experts.resize(division.expert_slots);
        dense.resize(&division);
        backend.begin(step)?;
        dense.fill()
    }
}

impl<B: Backend> Runner for Engine<B> {
    fn begin(&mut self, phase: Phase, feeds: &[Feed]) -> Result<()> {
        self.step = None;
        feeds.iter().try_for_each(|&feed| self.check(feed))?;
        let (mut tokens, mut segments) = (Vec::new(), Vec::new());
        for feed in feeds {
            let sequence = &mut self.sequences[feed.sequence];
            let rows = tokens.len()..tokens.len() + feed.tokens.len();
            segments.push(Segment {
                sequence: feed.sequence,
                rows,
                first_position: sequence.written,
            });
            tokens.extend(feed.tokens);
            sequence.written += feed.tokens.len();
            sequence.touched = sequence.touched.max(sequence.written);
        }
        assert!((1..=self.plan.chunk).contains(&tokens.len()), "the step fits the plan");

        let step = Step::new(phase, tokens, segments, &self.ropes);
        self.make_room(&step)?;
        self.forward.embed(&step)?;
        self.step = Some((step, 0));
        Ok(())
    }

    fn advance(&mut self) -> Result<bool> {
        let (step, layer) = self.step.take().expect("a step has begun");
        self.forward.layer(layer, &step)?;
        if layer + 1 < self.forward.spec.layers.len() {
            self.step = Some((step, layer + 1));
            return Ok(true);
        }
        for segment in step.segments {
            self.sequences[segment.sequence].tokens.extend(&step.tokens[segment.rows]);
        }
        Ok(false)
    }

    fn logits(&mut self, rows: &[u32]) -> Result<&mut [f32]> {
        assert!(self.step.is_none() && rows.len() <= LOGIT_ROWS);
        let logits = self.forward.logits(rows)?;
        let finite = logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
        if finite { Ok(logits) } else { Err(Error::NotFinite) }
    }

    fn tokens(&self, sequence: usize) -> &[u32] {
        &self.sequences[sequence].tokens
    }

    fn rewind(&mut self, index: usize, length: usize) -> Result<usize> {
        self.step = None;
        let Forward { spec, backend, caches, .. } = &mut self.forward;
        let sequence = &mut self.sequences[index];
        let length = length.min(sequence.tokens.len());
        let remembers = |mixer: &Mixer| match mixer {
            Mixer::Attention(attention) => attention.visible(sequence.written - 1).start == 0,
            Mixer::Delta(_) => false,
        };
        let intact =
            sequence.written == length || spec.layers.iter().all(|layer| remembers(&layer.mixer));
        sequence.written = if intact { length } else { 0 };
        sequence.tokens.truncate(sequence.written);
        if sequence.written == 0 && sequence.touched > 0 && backend.is_elastic() {
            caches[index] = backend.cache(self.plan.context)?;
            sequence.touched = 0;
        }
        Ok(sequence.written)
    }

    fn warm(&mut self) -> Result<()> {
        let Forward { spec, experts, .. } = &mut self.forward;
        let evenly = (0..spec.most_experts()).flat_map(|expert| {
            spec.mixtures().filter_map(move |mixture| Some(mixture.units.get(expert)?.0))
        });
        Ok(experts.fill(evenly)?)
    }

    fn statistics(&self) -> Statistics {
        let Forward { experts, dense, unseen_uses, .. } = &self.forward;
        let unseen = Traffic { uses: *unseen_uses, ..Traffic::default() };
        Statistics { experts: experts.traffic() + unseen, dense: dense.traffic() }
    }

    fn take_profile(&mut self) -> Profile {
        self.forward.profiler.take()
    }

    fn access(&self) -> Access {
        self.access
    }

    fn disk_bandwidth(&mut self) -> Result<f64> {
        let Forward { spec, experts, dense, experts_are_fixed, .. } = &mut self.forward;
        if self.plan.expert_count == 0 || *experts_are_fixed {
            return dense.bandwidth(DISK_SAMPLE_BYTES.div_ceil(self.plan.stream_slot_bytes));
        }
        let units = spec.mixtures().flat_map(|mixture| &mixture.units);
        let mut units = Vec::from_iter(units.map(|unit| unit.0));
        fastrand::shuffle(&mut units);
        units.truncate(DISK_SAMPLE_BYTES.div_ceil(self.plan.expert_slot_bytes));
        Ok(experts.bandwidth(&units)?)
    }

    fn memory_bandwidth(&self) -> Option<f64> {
        self.forward.backend.bandwidth(&self.forward.dense.residents())
    }
}

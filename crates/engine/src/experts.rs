//! The cache of routed experts, which all layers share.

use siskin_model::{Experts, Spec};
use siskin_pager::{Pool, Presence, Slot, Traffic};

use crate::routing::{Routing, weigh};
use crate::{
    Batch, Choice, ExpertSum, ExpertWork, FeedForward, PREDICTED_ROWS, Phase, Residency, Result,
    Routed, choose,
};

/// What is left of an expert's frequency score one token later.
const DECAY: f32 = 0.97;
/// What an expert that the latest token used gains, as a count of uses. It makes the score four
/// fifths frequency and one fifth recency. With 360 slots, that is worth 3 and 4 points of hits on
/// traces of trained Gemma 4 and Qwen3.
const RECENCY_BONUS: f32 = 0.25 / (1.0 - DECAY);

pub struct ExpertCache<S> {
    pub pool: Pool<S>,
    /// Whether every expert has a fixed slot.
    pub is_fixed: bool,
    /// Uses of experts that the device chose by itself, and the pool never saw.
    pub unseen_uses: u64,
    /// Whether decoding prefers experts that are in memory, which changes the answer.
    pub prefers_cached: bool,
    pub routers: RouterData,
}

/// What the host needs to choose experts by itself.
#[derive(Default)]
pub struct RouterData {
    /// Those that no router uses are empty.
    vectors: Vec<Vec<f32>>,
    pub integers: Vec<Vec<i64>>,
}

impl RouterData {
    pub fn new(spec: &Spec, all: &[Vec<f32>], integers: Vec<Vec<i64>>) -> Self {
        let mut vectors = vec![Vec::new(); all.len()];
        for id in spec
            .moe_layers()
            .flat_map(|moe| [moe.router.biases, moe.router.expert_scales])
            .flatten()
        {
            vectors[id.0].clone_from(&all[id.0]);
        }
        Self { vectors, integers }
    }
}

impl<S: Slot> ExpertCache<S> {
    pub fn new(pool: Pool<S>, is_fixed: bool) -> Self {
        Self {
            pool,
            is_fixed,
            unseen_uses: 0,
            prefers_cached: false,
            routers: RouterData::default(),
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.pool.traffic() + Traffic { uses: self.unseen_uses, ..Traffic::default() }
    }

    /// Runs a layer's router, and starts to read its experts. Returns nothing if the device has
    /// taken them by itself.
    pub fn route(
        &mut self,
        moe: &Experts,
        router: &S,
        next_router: Option<&S>,
        layer: &mut impl FeedForward<S>,
        batch: &Batch,
    ) -> Result<Option<Routing>> {
        let routed = if self.is_biased(batch) || moe.router.by_token.is_some() {
            Routed::Choices(self.choose(moe, &layer.router_logits(router)?, batch))
        } else {
            let slot =
                |expert: usize| self.pool.resident(moe.units[expert].0).expect("it is fixed");
            let residency = match self.is_fixed {
                true => Residency::Fixed([slot(0), slot(moe.units.len() - 1)]),
                false => Residency::Paged { next_router },
            };
            layer.route(router, residency)?
        };
        let Routed::Choices(choices) = routed else {
            self.unseen_uses += (batch.rows() * moe.router.top_k) as u64;
            return Ok(None);
        };
        Ok(Some(self.request(moe, &choices, batch)))
    }

    /// A prefill reads nearly every expert anyway.
    fn is_biased(&self, batch: &Batch) -> bool {
        self.prefers_cached && !self.is_fixed && batch.phase == Phase::Decode
    }

    fn choose(&self, moe: &Experts, logits: &[f32], batch: &Batch) -> Vec<Choice> {
        let (router, RouterData { vectors, integers }) = (&moe.router, &self.routers);
        if let Some(table) = router.by_token {
            let rows = logits.chunks_exact(moe.units.len()).zip(&batch.tokens);
            let choices = rows.flat_map(|(logits, &token)| {
                let own = &integers[table.0][token as usize * router.top_k..][..router.top_k];
                weigh(
                    router,
                    vectors,
                    logits,
                    &Vec::from_iter(own.iter().map(|&expert| expert as usize)),
                )
            });
            return choices.collect();
        }
        let in_memory = moe.units.iter().map(|unit| self.pool.presence(unit.0) != Presence::OnDisk);
        let preferred = self.is_biased(batch).then(|| Vec::from_iter(in_memory));
        choose(router, vectors, logits, preferred.as_deref())
    }

    /// Ages the frequency scores by the batch's tokens. A long batch will use most experts, so those
    /// of the layers that it has yet to reach are the last to be evicted, and the nearest last of all.
    pub fn begin(&mut self, spec: &Spec, batch: &Batch) {
        self.pool.decay_uses(DECAY.powi(batch.rows() as i32));
        let is_long = |moe: &&Experts| batch.rows() * moe.router.top_k >= 2 * moe.units.len();
        for (depth, moe) in spec.moe_layers().filter(is_long).enumerate() {
            let bonus = (spec.layers.len() - depth) as f32 * 8.0 * RECENCY_BONUS;
            moe.units.iter().for_each(|unit| self.pool.set_bonus(unit.0, bonus));
        }
    }

    /// Starts to fetch the likeliest of the experts that a router is predicted to choose.
    pub fn prefetch(&mut self, moe: &Experts, logits: &[f32], batch: &Batch, from_disk: bool) {
        let logits = &logits[..logits.len().min(PREDICTED_ROWS * moe.units.len())];
        let likeliest =
            Routing::new(moe.router.top_k, &self.choose(moe, logits, batch)).by_weight();
        // A copy to a card cannot be withdrawn, and a row's mixer lasts about as long as one.
        let mut copies = 0..batch.rows();
        let units = likeliest.map(|expert| moe.units[expert].0).filter(|&unit| {
            match self.pool.presence(unit) {
                Presence::Resident => true,
                Presence::Backed => copies.next().is_some(),
                Presence::OnDisk => from_disk,
            }
        });
        self.pool.prefetch(Vec::from_iter(units));
    }

    /// Starts the reads, and scores each use as if the batch's rows had come one at a time.
    fn request(&mut self, moe: &Experts, choices: &[Choice], batch: &Batch) -> Routing {
        let routing = Routing::new(moe.router.top_k, choices);
        let units = || routing.groups.iter().map(|group| moe.units[group.expert].0);
        let decayed = std::iter::successors(Some(1.0), |share| Some(share * DECAY));
        let by_age = Vec::from_iter(decayed.take(batch.rows().min(1000)));
        for (unit, group) in units().zip(&routing.groups) {
            let rows = routing.rows[group.choices.clone()].iter();
            self.pool.count_uses(
                unit,
                rows.filter_map(|&row| by_age.get(batch.rows() - 1 - row as usize)).sum(),
            );
        }
        for unit in &moe.units {
            self.pool.set_bonus(unit.0, 0.0);
        }
        for span in &batch.spans {
            // Of drafted rows, any may prove to be the latest.
            let first =
                if batch.phase == Phase::Decode { span.rows.start } else { span.rows.end - 1 };
            for choice in &choices[first * moe.router.top_k..span.rows.end * moe.router.top_k] {
                self.pool.set_bonus(moe.units[choice.expert].0, RECENCY_BONUS);
            }
        }
        self.pool.request(units());
        routing
    }

    /// Runs the requested experts as they arrive, and sums them in ascending order.
    pub fn run(&mut self, routing: &Routing, mut sum: impl ExpertSum<S>) -> Result<()> {
        for wave in routing.waves(sum.staged_rows()) {
            let staged = routing.choices(&wave);
            self.pool.consume(wave, |ready| {
                let work = ready.iter().map(|&(group, slot)| {
                    let choices = routing.groups[group].choices.clone();
                    let first_staged = choices.start - staged.start;
                    ExpertWork { slot, rows: &routing.rows[choices], first_staged }
                });
                sum.run(&work.collect::<Vec<_>>())
            })?;
            sum.accumulate(&routing.rows[staged.clone()], &routing.weights[staged])?;
        }
        Ok(())
    }
}

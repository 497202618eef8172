//! Writes a [`Graph`] in the order of its formulas. Each call adds an operation, and most return its result.

use super::{
    Attend, Entry, Graph, Op, Place, Pool, Pooling, Projection, Select, Source, Sum, Value, View,
};
use crate::{CacheLayout, Delta, Matrix, UnitId, VectorId};

pub struct GraphBuilder {
    graph: Graph,
    pub residual: View,
    /// Of its norms.
    pub epsilon: f32,
}

impl GraphBuilder {
    pub fn new(unit: Option<UnitId>, hidden_size: usize, epsilon: f32) -> Self {
        let residual = Value { place: Place::Residual, width: hidden_size }.into();
        Self { graph: Graph { unit, ..Graph::default() }, residual, epsilon }
    }

    /// For a graph that shares its caches with others.
    pub fn with_caches(mut self, caches: &[CacheLayout]) -> Self {
        self.graph.caches = caches.into();
        self
    }

    pub fn finish(self) -> Graph {
        self.graph
    }

    /// Only a graph with a matrix has a unit.
    pub fn unit(&self) -> UnitId {
        self.graph.unit.expect("the graph has a unit")
    }

    pub fn push(&mut self, op: Op) {
        self.graph.ops.push(op);
    }

    pub fn temporary(&mut self, groups: usize, lanes: usize) -> View {
        let value =
            Value { place: Place::Temporary(self.graph.temporary_floats), width: groups * lanes };
        self.graph.temporary_floats += value.width;
        View::from(value).grouped(groups)
    }

    pub fn assign(&mut self, to: View, sum: Sum) {
        self.push(Op::Map { sum, to });
    }

    pub fn compute(&mut self, sum: Sum) -> View {
        let most = |size: fn(View) -> usize| sum.views().map(size).fold(1, usize::max);
        let to = self.temporary(most(|view| view.groups), most(|view| view.lanes));
        self.assign(to, sum);
        to
    }

    /// The outputs of all the matrices, side by side.
    pub fn project(&mut self, from: View, matrices: &[Matrix]) -> View {
        let to = self.temporary(1, matrices.iter().map(|matrix| matrix.rows).sum());
        self.project_into(from, matrices, to.value);
        to
    }

    pub fn project_into(&mut self, from: View, matrices: &[Matrix], to: Value) {
        let mut end = 0;
        let part = |&matrix: &Matrix| {
            end += matrix.rows;
            Projection { matrix, group: 0, start: end - matrix.rows }
        };
        let (parts, from) = (matrices.iter().map(part).collect(), self.whole(from));
        self.push(Op::Matmul { from, groups: 1, parts, to });
    }

    /// Takes each group through a matrix of its own.
    pub fn project_groups(&mut self, from: View, matrices: &[Matrix], to: View) {
        let part = |(group, &matrix)| Projection { matrix, group, start: to.group(group).start };
        let (parts, whole) = (matrices.iter().enumerate().map(part).collect(), self.whole(from));
        self.push(Op::Matmul { from: whole, groups: from.groups, parts, to: to.value });
    }

    /// The `weights` are the same for every group, or each group has its own.
    pub fn norm(&mut self, from: View, weights: Option<View>) -> View {
        let to = self.temporary(from.groups, from.lanes);
        self.push(Op::Norm { from, weights, epsilon: self.epsilon, centred: false, to });
        to
    }

    /// With the same weights for every group.
    pub fn norm_in_place(&mut self, view: View, weights: impl Into<Option<VectorId>>) {
        let weights = weights.into().map(|weights| View::vector(weights, view.lanes));
        self.push(Op::Norm {
            from: view,
            weights,
            epsilon: self.epsilon,
            centred: false,
            to: view,
        });
    }

    pub fn rotate(&mut self, heads: View, rope: usize) {
        self.push(Op::Rotate { heads, rope });
    }

    /// Keeps an entry for each `period` of positions, or only the latest `window`. Returns the cache.
    pub fn store(&mut self, from: View, window: Option<usize>, period: usize) -> usize {
        let cache = self.cache(CacheLayout::Rows { width: from.floats(), window, period });
        self.store_in(cache, from);
        cache
    }

    pub fn store_in(&mut self, cache: usize, from: View) {
        self.push(Op::Store { from: from.grouped(1), cache });
    }

    /// The mean of a cache's latest entries, of which the last is that of the row's own position.
    pub fn mean_of_latest(&mut self, cache: usize, taps: usize) -> View {
        let to = self.temporary(1, self.graph.caches[cache].entry_bytes() / 2);
        let pooling = Pooling::Mean;
        self.push(Op::Pool(Pool { cache, taps, dilation: 1, period: 1, pooling, to: to.value }));
        to
    }

    /// Two views of one group, side by side.
    pub fn join(&mut self, parts: [View; 2]) -> View {
        let to = self.temporary(1, parts[0].lanes + parts[1].lanes);
        for (from, to) in parts.into_iter().zip(to.split(parts.map(|part| part.lanes))) {
            self.assign(to, Sum::of(from));
        }
        to
    }

    /// Stores the row for as long as later ones need it, and pools it with those before.
    pub fn pool(
        &mut self,
        from: View,
        pooling: Pooling,
        [taps, dilation, period]: [usize; 3],
    ) -> View {
        let cache = self.store(from, Some((taps - 1) * dilation + 1), 1);
        let parts = if let Pooling::Gated(_) = pooling { 2 * taps / period } else { 1 };
        let to = self.temporary(1, from.floats() / parts);
        self.push(Op::Pool(Pool { cache, taps, dilation, period, pooling, to: to.value }));
        to
    }

    pub fn select(
        &mut self,
        queries: View,
        weights: Option<View>,
        cache: usize,
        [count, block]: [usize; 2],
    ) -> Value {
        let to = self.temporary(1, Select::width(count, block)).value;
        self.push(Op::Select(Select { queries, weights, cache, count, block, to }));
        to
    }

    pub fn attend(
        &mut self,
        queries: View,
        entry: Entry,
        sources: &[Source],
        scale: f32,
        sinks: Option<VectorId>,
    ) -> View {
        let to = self.temporary(queries.groups, entry.value_size);
        let sources = sources.into();
        self.push(Op::Attend(Attend { queries, entry, sources, scale, sinks, to: to.value }));
        to
    }

    pub fn delta(&mut self, from: View, net: Delta) -> View {
        let (from, to) = (self.whole(from), self.temporary(1, net.output.rows));
        let cache = self.cache(net.cache_layout());
        self.push(Op::Delta { net: net.into(), cache, from, to: to.value });
        to
    }

    fn cache(&mut self, layout: CacheLayout) -> usize {
        self.graph.caches.push(layout);
        self.graph.caches.len() - 1
    }

    /// A value that has just these floats, which may be a copy.
    fn whole(&mut self, view: View) -> Value {
        if view.floats() == view.value.width {
            view.value
        } else {
            self.compute(Sum::of(view)).value
        }
    }
}

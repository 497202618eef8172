//! Mixers that between them have every operation of a graph.

use super::{F32, Synthetic};
use crate::graph::*;
use crate::{Mixer, Pairing, Rope};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SparseShape {
    pub heads: usize,
    pub key_size: usize,
    pub entry: Entry,
    /// The blocks that the indexer picks, and the positions in each.
    pub selected: [usize; 2],
}

impl Synthetic {
    fn graph(&mut self) -> GraphBuilder {
        GraphBuilder::new(Some(self.unit()), self.spec.hidden_size, self.spec.epsilon)
    }

    fn project(&mut self, graph: &mut GraphBuilder, from: View, rows: usize) -> View {
        graph.project(from, &[self.matrix(F32, [rows, from.floats()], None)])
    }

    /// Attends to selected positions and to compressed entries at once.
    pub fn sparse_attention(
        &mut self,
        SparseShape { heads, key_size, entry, selected }: SparseShape,
    ) -> Mixer {
        const INDEX: [usize; 2] = [6, 16];
        let rope = Rope { pairing: Pairing::Neighbours, ..Rope::new(1e3, 8) };
        self.spec.ropes = vec![Rope::new(1e3, 8), Rope { lag: 2, ..rope.inverse() }];
        let mut graph = self.graph();
        let (residual, width) = (
            graph.residual,
            (entry.kv_heads * key_size).max(entry.value_start + entry.kv_heads * entry.value_size),
        );
        let input = graph.norm(residual, None);
        let queries = self
            .project(&mut graph, input, heads * (key_size + 1))
            .grouped(heads)
            .part(1..key_size + 1);
        graph.rotate(queries.part(0..8), 0);
        let own = self.project(&mut graph, input, width);
        let own = graph.store(own, None, 1);

        let index = self.project(&mut graph, input, (INDEX[0] + 1) * INDEX[1] + INDEX[0]);
        let [index_queries, key, weights] = index.split([INDEX[0] * INDEX[1], INDEX[1], INDEX[0]]);
        let key = graph.pool(key, Pooling::Mean, [selected[1], 1, selected[1]]);
        graph.push(Op::Norm { from: key, weights: None, epsilon: 1e-3, centred: true, to: key });
        let keys = graph.store(key, None, selected[1]);
        let weights = Some(weights).filter(|_| selected[1] == 1);
        let selection =
            Some(graph.select(index_queries.grouped(INDEX[0]), weights, keys, selected));

        let (raw, biases) =
            (self.project(&mut graph, input, 4 * width), self.vector(6 * width, 0.0, 1.0));
        let pooled = graph.pool(raw, Pooling::Gated(biases), [6, 1, 3]);
        graph.rotate(pooled.part(width - 8..width), 1);
        let compressed = graph.store(pooled, None, 3);

        let sources =
            [Source { cache: own, selection }, Source { cache: compressed, selection: None }];
        let sinks = Some(self.vector(heads, 1.0, 2.0));
        let mixed = graph.attend(queries, entry, &sources, 2.0 / (key_size as f32).sqrt(), sinks);
        let (narrow, matrices) = (
            graph.temporary(heads, 8),
            Vec::from_iter((0..heads).map(|_| self.matrix(F32, [8, mixed.lanes], None))),
        );
        graph.project_groups(mixed, &matrices, narrow);
        let branch = self.project(&mut graph, narrow, residual.lanes);
        graph.assign(residual, Sum::of(branch).gain(3.0).plus(residual));
        Mixer::Graph(graph.finish())
    }

    /// Spreads the residual over some streams, which are carried, and works on them in every way.
    pub fn streams(&mut self, count: usize) -> Mixer {
        let (mut graph, size) = (self.graph(), self.spec.hidden_size);
        let (residual, width) = (graph.residual, count * size);
        self.spec.carried = vec![Value { place: Place::Carried(0), width }];
        let streams = View::from(self.spec.carried[0]).grouped(count);
        graph.project_into(residual, &[self.matrix(F32, [width, size], None)], streams.value);
        let normed =
            graph.norm(streams, Some(View::vector(self.norm(width), width).grouped(count)));

        let logits = self.project(&mut graph, normed, (2 + count) * count);
        let (scales, biases) = (self.norm(3), self.vector(logits.lanes, 0.0, 1.0));
        graph.push(Op::Connect(Connect {
            logits: logits.value,
            streams: count,
            scales,
            biases,
            iterations: 3,
            epsilon: 1e-2,
        }));
        let [reads, gains, square] = logits.split([count, count, count * count]);
        let shares = View { step: count, ..square.part(0..count).grouped(count) };
        let mixed = graph.compute(Sum::of(normed.by_group()).times(shares).over(count));

        let scores = graph.compute(Sum::of(mixed.by_lane()).times(normed.by_lane()).over(size));
        let gates = graph.compute(
            Sum::through(Function::SigmoidOfRoot, 0.1, scores).times(gains.grouped(count)),
        );
        let taps = Pooling::Convolution(self.vector(3 * width, 0.0, 1.0));
        let convolved = graph.pool(mixed, taps, [3, 2, 1]).grouped(count);
        for function in [Function::Sigmoid, Function::Silu, Function::Gelu, Function::ExactGelu] {
            graph
                .assign(streams, Sum::through(function, 1.5, convolved).times(gates).plus(streams));
        }
        graph.assign(residual, Sum::of(streams.by_group()).times(reads.by_lane()).over(count));
        Mixer::Graph(graph.finish())
    }
}

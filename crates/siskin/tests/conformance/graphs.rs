//! The reference's graphs.

use siskin_model::graph::*;
use siskin_model::{Float, testing};

use crate::reference::{Reference, Values, add, dot, scaled, sigmoid};

/// One row's values. What was never written is not a number.
struct Row(Vec<(Value, Values)>);

impl Row {
    fn of(&mut self, value: Value) -> &mut Values {
        if !self.0.iter().any(|it| it.0 == value) {
            self.0.push((value, vec![f64::NAN; value.width]));
        }
        &mut self.0.iter_mut().find(|it| it.0 == value).unwrap().1
    }
}

fn apply(function: Function, x: f64) -> f64 {
    match function {
        Function::Identity => x,
        Function::Sigmoid => sigmoid(x),
        Function::Silu => x * sigmoid(x),
        Function::Gelu => 0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044715 * x.powi(3))).tanh()),
        Function::ExactGelu => {
            let density = |at: u32| (-(x * (f64::from(at) + 0.5) / 2e3).powi(2) / 2.0).exp();
            x * (0.5 + (0..2000).map(density).sum::<f64>() * x / 2e3 / std::f64::consts::TAU.sqrt())
        }
        Function::SigmoidOfRoot => sigmoid(x.signum() * x.abs().max(1e-6).sqrt()),
    }
}

/// A selection must not turn on what the cache's f16 loses.
fn as_stored(values: &[f64]) -> Values {
    let bytes = testing::encoded(Float::F16, &Vec::from_iter(values.iter().map(|&it| it as f32)));
    (0..values.len()).map(|at| Float::F16.get(&bytes, at).into()).collect()
}

impl Reference<'_> {
    pub fn run(&mut self, graph: &Graph, residual: &mut Values) {
        let value = Value { place: Place::Residual, width: residual.len() };
        let mut row = Row(vec![(value, residual.clone())]);
        self.entries.resize(graph.caches.len(), Vec::new());
        graph.ops.iter().for_each(|op| self.op(graph, op, &mut row));
        residual.clone_from(row.of(value));
    }

    fn whole(&self, row: &mut Row, value: Value) -> Values {
        if let Place::Vector(id) = value.place { self.vector(id) } else { row.of(value).clone() }
    }

    fn groups(&self, row: &mut Row, view: View) -> Vec<Values> {
        let all = self.whole(row, view.value);
        (0..view.groups)
            .map(|group| all[view.start + group * view.stride..][..view.lanes].into())
            .collect()
    }

    fn op(&mut self, graph: &Graph, op: &Op, row: &mut Row) {
        let position = self.position;
        let (to, groups): (View, Vec<Values>) = match *op {
            Op::Matmul { from, groups, ref parts, to } => {
                let inputs = self.groups(row, View::from(from).grouped(groups));
                for Projection { matrix, group, start } in parts {
                    let output = self.multiply(graph.unit.unwrap(), matrix, &inputs[*group]);
                    row.of(to)[*start..][..matrix.rows].copy_from_slice(&output);
                }
                return;
            }
            Op::Map { sum, to } => (to, self.map(row, &sum, to)),
            Op::Norm { from, weights, epsilon, centred, to } => {
                let weights =
                    weights.map_or(vec![vec![1.0; from.lanes]], |it| self.groups(row, it));
                let norm = |(group, weights): (Values, &Values)| {
                    let mean =
                        if centred { group.iter().sum::<f64>() / from.lanes as f64 } else { 0.0 };
                    let group = Values::from_iter(group.iter().map(|value| value - mean));
                    let size =
                        (dot(&group, &group) / from.lanes as f64 + f64::from(epsilon)).sqrt();
                    group.iter().zip(weights).map(|(value, weight)| value / size * weight).collect()
                };
                (
                    to,
                    self.groups(row, from)
                        .into_iter()
                        .zip(weights.iter().cycle())
                        .map(norm)
                        .collect(),
                )
            }
            Op::Rotate { heads, rope } => (
                heads,
                self.groups(row, heads)
                    .into_iter()
                    .map(|it| self.rotate(rope, it, position))
                    .collect(),
            ),
            Op::Store { from, cache } => {
                if (position + 1).is_multiple_of(graph.caches[cache].period()) {
                    let entry = as_stored(&self.groups(row, from)[0]);
                    self.entries[cache].push(entry);
                }
                return;
            }
            Op::Pool(pool) => (pool.to.into(), vec![self.pool(&pool)]),
            Op::Select(select) => return self.select(row, &select),
            Op::Attend(ref it) => (
                View::from(it.to).grouped(it.queries.groups),
                self.attend_to_entries(graph, row, it),
            ),
            Op::Connect(connect) => {
                (connect.logits.into(), vec![self.connect(row.of(connect.logits), &connect)])
            }
            Op::Delta { .. } => unimplemented!("the families' tests cover a delta net in a graph"),
        };
        for (group, values) in groups.iter().enumerate() {
            row.of(to.value)[to.start + group * to.stride..][..to.lanes].copy_from_slice(values);
        }
    }

    fn map(&self, row: &mut Row, sum: &Sum, to: View) -> Vec<Values> {
        let [first, second, addend] = [Some(sum.first), sum.second, sum.addend]
            .map(|view| view.map(|view| (view, self.whole(row, view.value))));
        let lane = |group: usize, lane: usize| {
            let read = |(view, all): &(View, Values), term: usize| {
                all[view.start
                    + term * view.step
                    + group % view.groups * view.stride
                    + lane % view.lanes]
            };
            let term = |term| {
                let x = f64::from(sum.scale) * read(first.as_ref().unwrap(), term);
                apply(sum.function, x) * second.as_ref().map_or(1.0, |it| read(it, term))
            };
            addend.as_ref().map_or(0.0, |it| read(it, 0))
                + f64::from(sum.gain) * (0..sum.terms).map(term).sum::<f64>()
        };
        (0..to.groups).map(|group| (0..to.lanes).map(|at| lane(group, at)).collect()).collect()
    }

    fn pool(&self, &Pool { cache, taps, dilation, period, pooling, to }: &Pool) -> Values {
        if !(self.position + 1).is_multiple_of(period) {
            return vec![0.0; to.width];
        }
        let latest =
            Vec::from_iter((0..taps).rev().zip(self.entries[cache].iter().rev().step_by(dilation)));
        let weights = match pooling {
            Pooling::Mean => vec![1.0 / taps as f64; taps * to.width],
            Pooling::Convolution(id) | Pooling::Gated(id) => self.vector(id),
        };
        let lane = |lane: usize| {
            let Pooling::Gated(_) = pooling else {
                return latest
                    .iter()
                    .map(|(tap, entry)| entry[lane] * weights[tap * to.width + lane])
                    .sum();
            };
            let (mut sum, mut total) = (0.0, 0.0);
            for (tap, entry) in &latest {
                let ((values, gates), own) =
                    (entry.split_at(entry.len() / 2), tap / period * to.width + lane);
                let weight = (gates[own] + weights[tap % period * gates.len() + own]).exp();
                (sum, total) = (sum + weight * values[own], total + weight);
            }
            sum / total
        };
        (0..to.width).map(lane).collect()
    }

    fn select(
        &self,
        row: &mut Row,
        &Select { queries, weights, cache, count, block, to }: &Select,
    ) {
        let weights = weights.map_or(vec![1.0; queries.groups], |it| self.groups(row, it).concat());
        let queries = self.groups(row, queries);
        let score = |key: &Values| {
            queries
                .iter()
                .zip(&weights)
                .fold(0.0, |sum, (query, weight)| sum + weight * dot(query, key).max(0.0))
        };
        let scores = Values::from_iter(self.entries[cache].iter().map(score));
        let mut order = Vec::from_iter(0..scores.len());
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let blocks = order.iter().take(count).flat_map(|entry| entry * block..(entry + 1) * block);
        let chosen =
            blocks.chain(scores.len() * block..self.position + 1).map(|entry| entry as f64);
        *row.of(to) = chosen.collect();
    }

    fn attend_to_entries(&self, graph: &Graph, row: &mut Row, it: &Attend) -> Vec<Values> {
        let mut seen = Vec::new();
        for &Source { cache, selection } in &it.sources {
            let entries = &self.entries[cache];
            match selection {
                Some(chosen) => {
                    seen.extend(row.of(chosen).iter().map(|&entry| &entries[entry as usize]))
                }
                None => seen.extend(
                    entries.iter().rev().take(graph.caches[cache].window().unwrap_or(usize::MAX)),
                ),
            }
        }
        let head = |(head, query): (usize, Values)| {
            let (kv_head, size) =
                (head / (it.queries.groups / it.entry.kv_heads), it.entry.value_size);
            let (mut sum, mut total) =
                (vec![0.0; size], it.sinks.map_or(0.0, |sinks| self.vector(sinks)[head].exp()));
            for entry in &seen {
                let weight =
                    (dot(&query, &entry[kv_head * query.len()..]) * f64::from(it.scale)).exp();
                add(&mut sum, weight, &entry[it.entry.value_start + kv_head * size..]);
                total += weight;
            }
            scaled(&sum, total.recip())
        };
        self.groups(row, it.queries).into_iter().enumerate().map(head).collect()
    }

    fn connect(&self, logits: &[f64], it: &Connect) -> Values {
        let (n, epsilon, scales, biases) =
            (it.streams, f64::from(it.epsilon), self.vector(it.scales), self.vector(it.biases));
        let x = |at: usize| logits[at] * scales[(at / n).min(2)] + biases[at];
        let divided = |square: Vec<Values>, more: f64| {
            Vec::from_iter(
                square.iter().map(|it| scaled(it, (it.iter().sum::<f64>() + more).recip())),
            )
        };
        let turned = |square: Vec<Values>| {
            Vec::from_iter((0..n).map(|at| Values::from_iter(square.iter().map(|it| it[at]))))
        };
        let exponentials = (0..n).map(|row| (0..n).map(|at| x((2 + row) * n + at).exp()).collect());
        let mut square = divided(exponentials.collect(), 0.0);
        square.iter_mut().flatten().for_each(|value| *value += epsilon);
        for turn in 0..it.iterations {
            square = if turn > 0 { divided(square, epsilon) } else { square };
            square = turned(divided(turned(square), epsilon));
        }
        let gates = (0..2 * n)
            .map(|at| if at < n { sigmoid(x(at)) + epsilon } else { 2.0 * sigmoid(x(at)) });
        gates.chain(square.concat()).collect()
    }
}

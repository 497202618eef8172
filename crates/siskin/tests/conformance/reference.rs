//! A spec's forward pass as its documentation words it: a token at a time, in f64.

use std::collections::HashMap;

use siskin_model::*;

use siskin_model::synthetic::Synthetic;

pub type Values = Vec<f64>;

pub struct Reference<'a> {
    pub model: &'a Synthetic,
    /// The rows of each matrix that has been used, by its unit and first piece.
    decoded: HashMap<(UnitId, usize), Vec<Vec<f32>>>,
    /// By position: keys and values, or a delta net's inputs and nothing.
    past: Vec<[Values; 2]>,
    /// By value lane, and then by key lane.
    memories: Vec<Values>,
    /// By cache and entry, for a graph.
    pub entries: Vec<Vec<Values>>,
    pub position: usize,
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn add(sum: &mut [f64], factor: impl Into<f64> + Copy, term: &[f64]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += factor.into() * term);
}

pub fn scaled(values: &[f64], factor: f64) -> Values {
    values.iter().map(|value| value * factor).collect()
}

impl<'a> Reference<'a> {
    pub fn new(model: &'a Synthetic) -> Self {
        Self {
            model,
            decoded: HashMap::new(),
            past: Vec::new(),
            memories: Vec::new(),
            entries: Vec::new(),
            position: 0,
        }
    }

    /// Takes the next token.
    pub fn logits(&mut self, token: usize) -> Values {
        let Spec { embedding, embedding_scale, layers, head, hidden_size, .. } = &self.model.spec;
        let slice = embedding.iter().rfind(|slice| slice.first_token <= token).unwrap();
        let row = &self.rows(slice.unit, &slice.matrix)[token - slice.first_token];
        let mut residual = Values::from_iter(row.iter().map(|&it| f64::from(it * embedding_scale)));

        let Layer { mixer, dense, experts, merge, .. } = &layers[0];
        self.mix(mixer, &mut residual);

        let mut sum =
            experts.as_ref().map_or(vec![0.0; *hidden_size], |it| self.experts(it, &residual));
        if let Some(Dense { unit, norm, mlp, output_gate, output_norm }) = dense {
            let input = self.norm(&residual, *norm);
            let factor =
                output_gate.map_or(1.0, |factor| sigmoid(self.multiply(*unit, &factor, &input)[0]));
            let output = self.mlp(*unit, mlp, &input);
            add(&mut sum, factor, &self.norm(&output, *output_norm));
        }
        if merge.replaces {
            residual.fill(0.0);
        }
        self.position += 1;
        add(&mut residual, merge.branch_scale, &self.norm(&sum, merge.norm));
        residual =
            scaled(&residual, merge.residual_scale.map_or(1.0, |scale| self.vector(scale)[0]));

        let (input, scale) = (self.norm(&residual, head.norm), f64::from(head.scale));
        let logits =
            head.slices.iter().flat_map(|slice| self.multiply(slice.unit, &slice.matrix, &input));
        let softcap = head.softcap.map(f64::from);
        logits
            .map(|it| softcap.map_or(it * scale, |softcap| softcap * (it * scale / softcap).tanh()))
            .collect()
    }

    fn mix(&mut self, mixer: &Mixer, residual: &mut Values) {
        let input = self.norm(residual, mixer.common().and_then(|common| common.norm));
        let mixed = match mixer {
            Mixer::Attention(attention) => self.attend(attention, &input),
            Mixer::Delta(delta) => self.recur(delta, &input),
            Mixer::Graph(graph) => return self.run(graph, residual),
        };
        let common = mixer.common().unwrap();
        let branch = self.multiply(mixer.unit(), &common.output, &mixed);
        add(residual, common.branch_scale, &self.norm(&branch, common.output_norm));
    }

    fn attend(&mut self, it: &Attention, input: &[f64]) -> Values {
        let (size, position) = (it.shape.size, self.position);
        let queries = self.multiply(it.unit, &it.query, input);
        let keys = self.multiply(it.unit, &it.key.unwrap(), input);
        let mut values = self.multiply(it.unit, &it.value.or(it.key).unwrap(), input);
        if it.value_norm {
            values = values.chunks(size).flat_map(|head| self.unit_rms(head)).collect();
        }
        let keys = keys
            .chunks(size)
            .flat_map(|key| self.rotate(it.rope, self.norm(key, it.key_norm), position));
        self.past.push([keys.collect(), values]);

        let head = |(head, projected): (usize, &[f64])| {
            let query =
                self.rotate(it.rope, self.norm(&projected[..size], it.query_norm), position);
            let mut total = it.sinks.map_or(0.0, |sinks| self.vector(sinks)[head].exp());
            let (mut sum, start) = (vec![0.0; size], head / it.shape.group() * size);
            for [keys, values] in &self.past[it.visible(position)] {
                let weight = (dot(&query, &keys[start..]) * f64::from(it.score_scale)).exp();
                add(&mut sum, weight, &values[start..]);
                total += weight;
            }
            let gate = |lane: usize| projected.get(size + lane).map_or(1.0, |&gate| sigmoid(gate));
            Values::from_iter((0..size).map(|lane| sum[lane] / total * gate(lane)))
        };
        queries.chunks(it.shape.query_stride()).enumerate().flat_map(head).collect()
    }

    pub fn rotate(&self, rope: usize, mut head: Values, position: usize) -> Values {
        let rope = &self.model.spec.ropes[rope];
        let position = position.saturating_sub(rope.lag);
        for (pair, &frequency) in rope.frequencies.iter().enumerate() {
            let first = pair / rope.distance() * 2 * rope.distance() + pair % rope.distance();
            let second = first + rope.distance();
            let (sine, cosine) = f64::from(position as f32 * frequency).sin_cos();
            let [x, y] = [first, second].map(|lane| head[lane] * f64::from(rope.magnitude));
            (head[first], head[second]) = (x * cosine - y * sine, y * cosine + x * sine);
        }
        head
    }

    fn recur(&mut self, it: &Delta, input: &[f64]) -> Values {
        let (shape, channels) = (it.shape, it.shape.channels());
        let [mixed, gates, decays, betas] = it.projections().map(|(stack, _)| {
            Values::from_iter(stack.iter().flat_map(|matrix| self.multiply(it.unit, matrix, input)))
        });
        let [weights, rates, biases] =
            [it.convolution, it.decay_rates, it.decay_biases].map(|id| self.vector(id));
        self.past.push([mixed, Vec::new()]);
        let mixed = Values::from_iter((0..channels).map(|channel| {
            let taps = weights.chunks(channels).rev().zip(self.past.iter().rev());
            let sum: f64 =
                taps.map(|(weights, [inputs, _])| weights[channel] * inputs[channel]).sum();
            sum * sigmoid(sum)
        }));

        self.memories.resize(shape.value_width(), vec![0.0; shape.key_size]);
        let mut answers = Vec::new();
        for (lane, memory) in self.memories.iter_mut().enumerate() {
            let head = lane / shape.value_size;
            let [query, key] = [0, shape.key_width()].map(|start| {
                let own = &mixed[start + shape.key_head(head) * shape.key_size..][..shape.key_size];
                scaled(own, (dot(own, own) + f64::from(Delta::LENGTH_EPSILON)).sqrt().recip())
            });
            *memory =
                scaled(memory, (rates[head] * (decays[head] + biases[head]).exp().ln_1p()).exp());
            let surprise = mixed[2 * shape.key_width() + lane] - dot(memory, &key);
            add(memory, surprise * sigmoid(betas[head]), &key);
            answers.push(dot(memory, &query) / (shape.key_size as f64).sqrt());
        }
        let normed =
            answers.chunks(shape.value_size).flat_map(|head| self.norm(head, it.head_norm));
        normed
            .zip(gates)
            .map(|(answer, gate)| answer * sigmoid(gate) * if it.sigmoid_gate { 1.0 } else { gate })
            .collect()
    }

    fn experts(&mut self, it: &Experts, residual: &[f64]) -> Values {
        let Router {
            unit,
            norm,
            matrix,
            scale,
            scoring,
            top_k,
            biases,
            weight_scale,
            expert_scales,
            ..
        } = it.router;
        let logits = self.multiply(unit, &matrix, &self.norm(residual, norm));
        let weight = |expert: usize| {
            let x = logits[expert] * f64::from(scale);
            match scoring {
                Scoring::Exponential => x.exp(),
                Scoring::Sigmoid => sigmoid(x),
                Scoring::RootOfSoftplus => x.exp().ln_1p().sqrt(),
            }
        };
        let biases = biases.map_or(vec![0.0; logits.len()], |biases| self.vector(biases));
        let mut order = Vec::from_iter(0..logits.len());
        order.sort_by(|&a, &b| (weight(b) + biases[b]).total_cmp(&(weight(a) + biases[a])));
        let total = order[..top_k].iter().map(|&expert| weight(expert)).sum::<f64>()
            / f64::from(weight_scale);
        let (input, mut sum) = (self.norm(residual, it.norm), vec![0.0; residual.len()]);
        for &expert in &order[..top_k] {
            let scale = expert_scales.map_or(1.0, |scales| self.vector(scales)[expert]);
            add(
                &mut sum,
                weight(expert) / total * scale,
                &self.mlp(it.units[expert], &it.mlp, &input),
            );
        }
        self.norm(&sum, it.output_norm)
    }

    fn mlp(&mut self, unit: UnitId, mlp: &Mlp, input: &[f64]) -> Values {
        let Activation { linear, cubic, shift, limit } = mlp.activation;
        let [linear, cubic, shift, limit] = [linear, cubic, shift, limit].map(f64::from);
        let gates = self.multiply(unit, &mlp.gate, input);
        let pairs: Vec<_> = match &mlp.up {
            Some(up) => gates.into_iter().zip(self.multiply(unit, up, input)).collect(),
            None => gates.chunks(2).map(|pair| (pair[0], pair[1])).collect(),
        };
        let intermediate_size = Values::from_iter(pairs.into_iter().map(|(gate, up)| {
            let gate = gate.min(limit);
            gate * sigmoid(linear * gate + cubic * gate.powi(3)) * (up.clamp(-limit, limit) + shift)
        }));
        self.multiply(unit, &mlp.down, &intermediate_size)
    }

    fn norm(&self, values: &[f64], weights: impl Into<Option<VectorId>>) -> Values {
        let Some(weights) = weights.into() else { return values.into() };
        self.unit_rms(values).iter().zip(self.vector(weights)).map(|(a, b)| a * b).collect()
    }

    fn unit_rms(&self, values: &[f64]) -> Values {
        let mean_square = dot(values, values) / values.len() as f64;
        scaled(values, (mean_square + f64::from(self.model.spec.epsilon)).sqrt().recip())
    }

    pub fn multiply(&mut self, unit: UnitId, matrix: &Matrix, input: &[f64]) -> Values {
        let biases = matrix.bias.zip(matrix.bias_piece().map(|piece| self.piece(unit, piece)));
        let output = |(row, weights): (usize, &Vec<f32>)| {
            let sum: f64 =
                weights.iter().zip(input).map(|(&weight, value)| f64::from(weight) * value).sum();
            sum + biases.map_or(0.0, |(float, bytes)| float.get(bytes, row).into())
        };
        self.rows(unit, matrix).iter().enumerate().map(output).collect()
    }

    fn rows(&mut self, unit: UnitId, matrix: &Matrix) -> &[Vec<f32>] {
        let planes = [0, 1, 2].map(|plane| self.piece(unit, matrix.first_piece + plane));
        let scale =
            matrix.scale_piece().map_or(1.0, |piece| Float::F32.get(self.piece(unit, piece), 0));
        let row = |row| {
            let mut values = vec![0.0; matrix.columns];
            matrix.format.decode_row(planes, row, &mut values);
            values.into_iter().map(|value| value * scale).collect()
        };
        self.decoded
            .entry((unit, matrix.first_piece))
            .or_insert_with(|| (0..matrix.rows).map(row).collect())
    }

    pub fn vector(&self, id: VectorId) -> Values {
        let vector = self.model.storage.vectors[id.0];
        vector.decode(self.bytes(vector.extent)).into_iter().map(f64::from).collect()
    }

    fn piece(&self, unit: UnitId, index: usize) -> &'a [u8] {
        self.bytes(self.model.storage.units[unit.0][index])
    }

    fn bytes(&self, extent: Extent) -> &'a [u8] {
        &self.model.bytes[extent.offset as usize..][..extent.length as usize]
    }
}

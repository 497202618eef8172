//! Binds what encoders have in common: LayerNorm, plain MLPs, patches and two-way attention.

use std::ops::Range;

use super::{Binder, LayerBinder, Name};
use crate::graph::{Function, GraphBuilder, Op, Sum, View};
use crate::{Attention, Heads, KvSource, Matrix, Patches, Result, Role, VectorId};

/// The names of attention's matrices. Files have either the first three, or those `fused`.
pub struct Projections {
    pub apart: [Name<'static>; 3],
    pub fused: Name<'static>,
    pub output: Name<'static>,
}

impl Binder<'_> {
    /// Adds a LayerNorm with a bias to a graph.
    pub fn layer_norm(
        &mut self,
        graph: &mut GraphBuilder,
        name: &str,
        [from, to]: [View; 2],
    ) -> Result<()> {
        let weights = Some(View::vector(self.vector(name, &[to.lanes])?, to.lanes));
        let biases = View::vector(self.vector(&format!("{name}.bias"), &[to.lanes])?, to.lanes);
        graph.push(Op::Norm { from, weights, epsilon: graph.epsilon, centred: true, to });
        graph.assign(to, Sum::of(to).plus(biases));
        Ok(())
    }

    /// Adds `down(activation(up from))` to a graph, with this many hidden values and outputs.
    pub fn plain_mlp(
        &mut self,
        graph: &mut GraphBuilder,
        [up, down]: [&str; 2],
        from: View,
        [width, outputs]: [usize; 2],
        activation: Function,
    ) -> Result<View> {
        let hidden = graph.project(from, &[self.matrix(up, [width, from.floats()], Role::Dense)?]);
        graph.assign(hidden, Sum::through(activation, 1.0, hidden));
        Ok(graph.project(hidden, &[self.matrix(down, [outputs, width], Role::Dense)?]))
    }

    /// The kernel that takes a patch of `size` to a row, and the order in which it wants the pixels.
    pub fn patch_kernel(
        &mut self,
        name: &str,
        rows: usize,
        size: usize,
    ) -> Result<(Matrix, Patches)> {
        let (shape, frames, channels_last) = match self.shape(name).unwrap_or_default() {
            [_, _] => (vec![rows, 3 * size * size], 1, true),
            [_, _, _, 3] => (vec![rows, size, size, 3], 1, true),
            [_, _, _, _, 3] => (vec![rows, 2, size, size, 3], 2, true),
            [_, _, _, _, _] => (vec![rows, 3, 2, size, size], 2, false),
            _ => (vec![rows, 3, size, size], 1, false),
        };
        let source = self.kernel_source(name, &shape)?;
        Ok((self.append(&source), Patches { size, frames, channels_last }))
    }

    /// Some rows of a small tensor, whose last dimension they have.
    pub fn vector_rows(
        &mut self,
        name: &str,
        shape: &[usize],
        rows: Range<usize>,
    ) -> Result<VectorId> {
        let (id, columns) = (self.vector(name, shape)?, shape[shape.len() - 1]);
        let vector = &mut self.storage.vectors[id.0];
        let row_bytes = vector.format.row_bytes(columns)[0];
        vector.extent.offset += (rows.start * row_bytes) as u64;
        vector.extent.length = (rows.len() * row_bytes) as u64;
        vector.length = rows.len() * columns;
        Ok(id)
    }
}

impl LayerBinder<'_, '_> {
    /// Two-way attention without norms. An encoder's layers take turns with one cache.
    pub fn encoder_attention(&mut self, names: &Projections, heads: Heads) -> Result<Attention> {
        self.check_heads(heads.size, heads.query_heads, heads.kv_heads)?;
        let (unit, hidden_size) = (self.open_unit(), self.hidden_size);
        let (queries, keys) = (heads.query_width(), heads.kv_width());
        let runs = [0..queries, queries..queries + keys, queries + keys..queries + 2 * keys];
        let matrices = match self.has(names.fused) {
            true => self.parts(names.fused, [runs[2].end, hidden_size], Role::Dense, runs)?,
            false => (names.apart.into_iter().zip(runs))
                .map(|(name, rows)| self.matrix(name, [rows.len(), hidden_size]))
                .collect::<Result<_>>()?,
        };
        let output = self.matrix(names.output, [hidden_size, queries])?;
        Ok(Attention {
            kv: KvSource::in_encoder(self.index),
            key: Some(matrices[1]),
            value: Some(matrices[2]),
            two_way: true,
            ..Attention::new(unit, heads, matrices[0], output)
        })
    }
}

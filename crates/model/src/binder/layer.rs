//! Binds the blocks of one layer, under the names that most families give them.

use std::ops::Range;

use super::{Binder, Name};
use crate::{
    Activation, Adjustment, Attention, Dense, Heads, KvSource, Matrix, Mlp, Result, Role, UnitId,
    VectorId,
};

/// The query's rows, the key's and the value's in one matrix.
const FUSED_PROJECTION: Name = ["self_attn.qkv_proj", "attn_qkv"];

pub struct LayerBinder<'b, 'a> {
    pub binder: &'b mut Binder<'a>,
    pub index: usize,
    pub hidden_size: usize,
}

impl<'a> Binder<'a> {
    pub fn layer(&mut self, index: usize, hidden_size: usize) -> LayerBinder<'_, 'a> {
        LayerBinder { binder: self, index, hidden_size }
    }
}

impl LayerBinder<'_, '_> {
    pub fn name(&self, name: Name) -> String {
        format!(
            "{}.{}.{}",
            self.binder.name(self.binder.layers),
            self.index,
            self.binder.pick(name)
        )
    }

    pub fn has(&self, name: Name) -> bool {
        self.binder.has(&self.name(name))
    }

    pub fn vector(&mut self, name: Name, shape: &[usize]) -> Result<VectorId> {
        self.binder.vector(&self.name(name), shape)
    }

    pub fn adjust(&mut self, vector: VectorId, adjustment: Adjustment) {
        self.binder.adjustments.push((vector, adjustment));
    }

    /// The weights of a norm of the stream.
    pub fn norm(&mut self, name: Name) -> Result<VectorId> {
        self.norm_of(name, self.hidden_size)
    }

    /// The same for this many values.
    pub fn norm_of(&mut self, name: Name, length: usize) -> Result<VectorId> {
        self.binder.norm(&self.name(name), length)
    }

    /// Begins the unit that the next matrices go into.
    pub fn open_unit(&mut self) -> UnitId {
        self.binder.open_unit()
    }

    pub fn matrix(&mut self, name: Name, shape: [usize; 2]) -> Result<Matrix> {
        self.bind(name, shape, Role::Dense)
    }

    /// A few rows that steer the others, and that an install never rounds.
    pub fn steering(&mut self, name: Name, rows: usize) -> Result<Matrix> {
        self.bind(name, [rows, self.hidden_size], Role::Router)
    }

    /// Checks that kernels can take heads of this size, `heads` of which share `shared` others.
    pub fn check_heads(&self, size: usize, heads: usize, shared: usize) -> Result<()> {
        self.binder.check_multiple("a layer with heads", size)?;
        if heads.is_multiple_of(shared) {
            return Ok(());
        }
        Err(self.binder.unrecognized(format!("{heads} heads cannot share {shared} evenly")))
    }

    /// Plain attention, with the first rope.
    pub fn attention(&mut self, heads: Heads) -> Result<Attention> {
        let attention = self.attention_without_values(heads)?;
        let start = heads.query_heads * heads.query_stride() + heads.kv_width();
        let value = self.projection(
            ["self_attn.v_proj", "attn_v"],
            heads,
            start..start + heads.kv_width(),
        )?;
        Ok(Attention { value: Some(value), ..attention })
    }

    pub fn attention_without_values(&mut self, heads: Heads) -> Result<Attention> {
        self.attention_from(KvSource::Own, heads)
    }

    /// It has no matrix for values, and one for keys unless it borrows them.
    pub fn attention_from(&mut self, kv: KvSource, heads: Heads) -> Result<Attention> {
        let (hidden_size, queries) = (self.hidden_size, heads.query_heads * heads.query_stride());
        self.check_heads(heads.size, heads.query_heads, heads.kv_heads)?;
        let unit = self.open_unit();
        let norm = Some(self.norm(["input_layernorm", "attn_norm"])?);
        let query = self.projection(["self_attn.q_proj", "attn_q"], heads, 0..queries)?;
        let keys = queries..queries + heads.kv_width();
        let key = match kv {
            KvSource::Borrowed(_) => None,
            _ => Some(self.projection(["self_attn.k_proj", "attn_k"], heads, keys)?),
        };
        let output =
            self.matrix(["self_attn.o_proj", "attn_output"], [hidden_size, heads.query_width()])?;
        Ok(Attention { norm, kv, key, ..Attention::new(unit, heads, query, output) })
    }

    /// Some runs of the rows of one matrix, each as a matrix of its own.
    pub fn parts(
        &mut self,
        name: Name,
        shape: [usize; 2],
        role: Role,
        runs: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<Vec<Matrix>> {
        let whole = self.binder.source(&self.name(name), &shape, role)?;
        runs.into_iter()
            .map(|rows| Ok(self.binder.append(&self.binder.rows(&whole, rows)?)))
            .collect()
    }

    /// Each matrix of a stack of `[count, rows, columns]`, which the files may have as one matrix.
    pub fn stack(&mut self, name: Name, [count, rows, columns]: [usize; 3]) -> Result<Vec<Matrix>> {
        if self.binder.shape(&self.name(name)).is_some_and(|shape| shape.len() == 2) {
            let runs = (0..count).map(|at| at * rows..(at + 1) * rows);
            return self.parts(name, [count * rows, columns], Role::Dense, runs);
        }
        let whole = self.binder.source(&self.name(name), &[count, rows, columns], Role::Dense)?;
        Ok((0..count).map(|at| self.binder.append(&whole.slice(at))).collect())
    }

    /// The matrix of this name, or else these rows of the fused one.
    fn projection(&mut self, name: Name, heads: Heads, rows: Range<usize>) -> Result<Matrix> {
        if self.has(name) || !self.has(FUSED_PROJECTION) {
            return self.matrix(name, [rows.len(), self.hidden_size]);
        }
        let shape =
            [heads.query_heads * heads.query_stride() + 2 * heads.kv_width(), self.hidden_size];
        Ok(self.parts(FUSED_PROJECTION, shape, Role::Dense, [rows])?[0])
    }

    /// Adds the norms of each query and each key.
    pub fn with_head_norms(&mut self, attention: Attention) -> Result<Attention> {
        let mut norm = |name| self.norm_of(name, attention.shape.size).map(Some);
        Ok(Attention {
            query_norm: norm(["self_attn.q_norm", "attn_q_norm"])?,
            key_norm: attention
                .key
                .map_or(Ok(None), |_| norm(["self_attn.k_norm", "attn_k_norm"]))?,
            ..attention
        })
    }

    /// A dense MLP, whose tensors are in a `module`, or have a `suffix` in GGUF.
    pub fn dense(
        &mut self,
        [module, suffix]: Name,
        norm: impl Into<Option<VectorId>>,
        intermediate_size: usize,
        activation: Activation,
    ) -> Result<Dense> {
        let names = ["gate", "up", "down"]
            .map(|part| [format!("{module}.{part}_proj"), format!("ffn_{part}{suffix}")]);
        let names = names.each_ref().map(|name| name.each_ref().map(String::as_str));
        self.dense_named(names, norm.into(), intermediate_size, activation)
    }

    pub fn dense_named(
        &mut self,
        [gate, up, down]: [Name; 3],
        norm: Option<VectorId>,
        intermediate_size: usize,
        activation: Activation,
    ) -> Result<Dense> {
        let (unit, hidden_size) = (self.open_unit(), self.hidden_size);
        let mlp = Mlp {
            gate: self.matrix(gate, [intermediate_size, hidden_size])?,
            up: Some(self.matrix(up, [intermediate_size, hidden_size])?),
            down: self.matrix(down, [hidden_size, intermediate_size])?,
            activation,
        };
        Ok(Dense { unit, norm, mlp, output_gate: None, output_norm: None })
    }

    pub fn bind(&mut self, name: Name, shape: [usize; 2], role: Role) -> Result<Matrix> {
        self.binder.matrix(&self.name(name), shape, role)
    }
}

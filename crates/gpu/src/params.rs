//! The structs that the host shares with the kernels: their parameters, and the records of tables.
//!
//! CUDA declares them again in `params.cuh`, and WGSL in `params.wgsl`. Each device's tests compare
//! its declarations with [`LAYOUTS`]. Every field has four bytes, so none has padding.

use std::hash::{Hash, Hasher};
use std::ops::Add;

use bytemuck::{Pod, Zeroable, bytes_of};

/// The size of the largest parameters, which devices reserve for any kernel's.
pub const MAX_BYTES: usize = 108;

/// A word of the scratch, the vectors or the tables. A field's comment says which, unless it is
/// the scratch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Offset(u32);

impl Offset {
    pub const NONE: Self = Self(u32::MAX);

    pub fn new(words: usize) -> Self {
        Self(words as u32)
    }

    pub fn bytes(self) -> usize {
        4 * self.0 as usize
    }
}

impl Add<usize> for Offset {
    type Output = Self;

    fn add(self, words: usize) -> Self {
        Self(self.0 + words as u32)
    }
}

/// A struct as the compiler laid it out.
#[derive(Debug, PartialEq, Eq)]
pub struct StructLayout<'a> {
    pub name: &'a str,
    pub bytes: usize,
    /// Each field's name, type and offset.
    pub fields: &'a [(&'a str, &'a str, usize)],
}

/// Declares the structs and their [`LAYOUTS`]. They compare by their bits, so that a device can
/// look up a graph by its dispatches.
macro_rules! shared_structs {
    ($($(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty,)* })*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Debug, Pod, Zeroable)]
            #[repr(C)]
            pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

            impl PartialEq for $name {
                fn eq(&self, other: &Self) -> bool {
                    bytes_of(self) == bytes_of(other)
                }
            }

            impl Eq for $name {}

            impl Hash for $name {
                fn hash<H: Hasher>(&self, state: &mut H) {
                    state.write(bytes_of(self));
                }
            }
        )*

        pub const LAYOUTS: &[StructLayout] = &[$(StructLayout {
            name: stringify!($name),
            bytes: size_of::<$name>(),
            fields: &[$((stringify!($field), stringify!($type), std::mem::offset_of!($name, $field))),*],
        }),*];
    };
}

shared_structs! {
    /// The rows that a matrix multiplies, which are normed or gated as they are read.
    struct OperandParams {
        start: Offset,
        columns: u32,
        /// The weights of a norm in the vectors, or none.
        norm: Offset,
        epsilon: f32,
        /// From a gate to its up value: 1 if they alternate, and 0 if there are no gates.
        up: u32,
        /// These four are an [`Activation`](siskin_model::Activation).
        linear_term: f32,
        cubic_term: f32,
        shift: f32,
        limit: f32,
    }

    struct MatmulParams {
        operand: OperandParams,
        /// A table of [`MatmulJob`].
        jobs: Offset,
        /// Of the largest job's matrix, and of all together.
        most_rows: u32,
        all_rows: u32,
        /// Of any job.
        fewest_inputs: u32,
    }

    /// One matmul among those of a dispatch.
    struct MatmulJob {
        /// The matrix's three planes in the dispatch's buffer, in units of 16 bytes.
        codes: u32,
        scales: u32,
        biases: u32,
        /// Likewise a value to add to each output, or `u32::MAX`.
        bias: u32,
        /// A [`Float`](siskin_model::Float).
        bias_type: u32,
        /// Likewise one f32 that multiplies every weight, or `u32::MAX`.
        scale: u32,
        rows: u32,
        /// A table of the operand's rows to use, or none for every `step`th from `first` on.
        list: Offset,
        first: u32,
        step: u32,
        inputs: u32,
        output: Offset,
        /// From one input's outputs to the next one's.
        stride: u32,
        /// The number of an expert that the device chose, or none. Its planes are that many times
        /// `expert_stride` further on.
        choice: Offset,
        expert_stride: u32,
    }

    struct MaterializeParams {
        operand: OperandParams,
        output: Offset,
    }

    struct EmbedParams {
        /// A table with a [`MatmulJob`] for each token, whose `first` is its row of the matrix.
        jobs: Offset,
        hidden_size: u32,
        scale: f32,
    }

    /// Where a row stands in its sequence.
    struct AttentionRow {
        position: u32,
        /// The positions that it sees.
        start: u32,
        end: u32,
        /// A table of where each tile of the layer's cache is, in units of 16 bytes.
        tiles: Offset,
        /// The tiles that it sees are cut into this many splits, of this many tiles each.
        splits: u32,
        split_tiles: u32,
    }

    struct RopeParams {
        queries: Offset,
        keys: Offset,
        values: Offset,
        /// In the vectors, or none.
        query_norm: Offset,
        key_norm: Offset,
        /// Whether values are normed, without weights.
        value_norm: u32,
        epsilon: f32,
        /// The cosine and sine of each pair of each row.
        rotations: Offset,
        pairs: u32,
        /// From a pair's first lane to its second.
        distance: u32,
        /// A table of [`AttentionRow`].
        rows: Offset,
        /// The cache wraps around after this many tiles.
        ring_tiles: u32,
    }

    struct AttentionParams {
        queries: Offset,
        /// For each query head and split: its weighted values, highest score and total weight.
        partials: Offset,
        /// A table of [`AttentionRow`].
        rows: Offset,
        row_count: u32,
        /// Whether the rows are consecutive positions of one prompt, and so can share loads.
        consecutive: u32,
        /// Whether they are decoded ones that may do so too, on a device where that keeps their bits.
        shares_splits: u32,
        ring_tiles: u32,
        /// The splits that `partials` has for each query head.
        max_splits: u32,
        scale: f32,
    }

    struct CombineParams {
        partials: Offset,
        /// A table of [`AttentionRow`].
        rows: Offset,
        max_splits: u32,
        /// For their gates, if they have any.
        queries: Offset,
        /// In the vectors, a score for each head that joins its softmax, or none.
        sinks: Offset,
        output: Offset,
    }

    struct ConvParams {
        qkv: Offset,
        /// In the vectors.
        weights: Offset,
        rows: u32,
        /// The sequence's state in the dispatch's buffer, in units of 16 bytes.
        state: u32,
        /// Whether the sequence begins here, so that the state is stale.
        fresh: u32,
        /// Whether the state moves on.
        commits: u32,
    }

    struct DeltaRuleParams {
        qkv: Offset,
        decays: Offset,
        betas: Offset,
        /// These two are in the vectors.
        decay_rates: Offset,
        decay_biases: Offset,
        output: Offset,
        rows: u32,
        /// These three are as in [`ConvParams`].
        state: u32,
        fresh: u32,
        commits: u32,
    }

    struct GatedNormParams {
        values: Offset,
        gates: Offset,
        /// In the vectors.
        weights: Offset,
        epsilon: f32,
        /// Whether a gate takes a sigmoid in place of silu.
        sigmoid_gate: u32,
    }

    struct TopKParams {
        logits: Offset,
        experts: u32,
        top_k: u32,
        scale: f32,
        /// A [`Scoring`](siskin_model::Scoring).
        scoring: u32,
        weight_scale: f32,
        /// In the vectors, what each expert's score gains for the choice, or none.
        biases: Offset,
        /// Likewise a factor for each expert's routing weight.
        expert_scales: Offset,
        /// For each row, its experts in ascending order: a number and a weight, both as floats.
        choices: Offset,
    }

    struct WeightedSumParams {
        /// A table of [`SumRow`].
        rows: Offset,
        staged: Offset,
        sums: Offset,
        hidden_size: u32,
        /// The choice of each staged row, or none if the terms have the weights.
        choices: Offset,
    }

    struct SumRow {
        row: u32,
        /// A table of [`SumTerm`].
        terms: Offset,
        count: u32,
        /// Whether it adds to an earlier sum.
        begun: u32,
    }

    struct SumTerm {
        staged_row: u32,
        weight: f32,
    }

    /// `residual = (residual + branch_scale * N(sigmoid(gate) * N(first) + N(second))) * residual_scale`.
    /// Any of the branches, norms, gates and the last scale may be none.
    struct AddResidualParams {
        residual: Offset,
        hidden_size: u32,
        epsilon: f32,
        first: Offset,
        /// The norms and `residual_scale` are in the vectors.
        first_norm: Offset,
        gates: Offset,
        second: Offset,
        second_norm: Offset,
        norm: Offset,
        branch_scale: f32,
        residual_scale: Offset,
        /// Whether the residual counts as zero.
        replaces: u32,
    }

    struct SoftcapParams {
        logits: Offset,
        vocabulary: u32,
        scale: f32,
        /// Zero for none.
        cap: f32,
    }

    struct ShortlistParams {
        logits: Offset,
        vocabulary: u32,
        chunks: u32,
        /// For each row: each chunk's highest logit, and then each one's weight relative to that, or
        /// -1 if a logit is not finite.
        summaries: Offset,
        /// For each row: its total weight, or -1; and then the listed chunks in the order of their
        /// peaks, each a number and its logits.
        output: Offset,
        /// From one row's output to the next.
        stride: u32,
    }

    struct ReceiptParams {
        /// A table of two floats: the number of the last submission with a receipt, and this one's.
        numbers: Offset,
        /// The number of the last submission that ran, and where a copy goes.
        receipt: Offset,
        copy: Offset,
    }

    /// A graph's [`View`](siskin_model::graph::View) of a ubatch.
    struct ViewParams {
        /// It may be none.
        start: Offset,
        /// From one row to the next. It is zero for a view of the vectors.
        row_stride: u32,
        group_stride: u32,
        lane_stride: u32,
        term_stride: u32,
    }

    /// Where a row stands in one of a graph's caches.
    struct CacheRow {
        position: u32,
        /// As in [`AttentionRow`].
        tiles: Offset,
    }

    struct CacheParams {
        /// A table of [`CacheRow`], or none.
        rows: Offset,
        width: u32,
        ring_tiles: u32,
        period: u32,
        /// Zero for none.
        window: u32,
    }

    struct MapParams {
        first: ViewParams,
        second: ViewParams,
        addend: ViewParams,
        output: ViewParams,
        groups: u32,
        lanes: u32,
        /// A [`Function`](siskin_model::graph::Function).
        kind: u32,
        scale: f32,
        gain: f32,
        terms: u32,
    }

    struct NormParams {
        input: ViewParams,
        weights: ViewParams,
        output: ViewParams,
        lanes: u32,
        epsilon: f32,
        centred: u32,
    }

    struct RotateParams {
        heads: ViewParams,
        groups: u32,
        /// These three are as in [`RopeParams`].
        rotations: Offset,
        pairs: u32,
        distance: u32,
    }

    struct StoreParams {
        input: ViewParams,
        cache: CacheParams,
    }

    struct PoolParams {
        cache: CacheParams,
        taps: u32,
        dilation: u32,
        period: u32,
        /// In the vectors: a convolution's weights or the gates' biases. A mean has none.
        weights: Offset,
        gated: u32,
        output: Offset,
        lanes: u32,
    }

    struct SelectParams {
        queries: ViewParams,
        weights: ViewParams,
        cache: CacheParams,
        heads: u32,
        /// A row of `stride` for each row of the dispatch.
        scores: Offset,
        stride: u32,
        /// The dispatch's first row in the ubatch.
        first_row: u32,
        count: u32,
        block: u32,
        output: ViewParams,
    }

    struct SourceParams {
        cache: CacheParams,
        /// What a selection gave, or none, and its floats in each row.
        selection: Offset,
        width: u32,
    }

    struct AttendParams {
        queries: ViewParams,
        first: SourceParams,
        second: SourceParams,
        heads: u32,
        /// The heads that share a KV head.
        group: u32,
        key_size: u32,
        value_start: u32,
        value_size: u32,
        scale: f32,
        /// In the vectors, or none.
        sinks: Offset,
        output: Offset,
    }

    struct ConnectParams {
        logits: Offset,
        width: u32,
        rows: u32,
        streams: u32,
        /// These two are in the vectors.
        scales: Offset,
        biases: Offset,
        iterations: u32,
        epsilon: f32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_reserve_as_much_as_the_largest_parameters_take() {
        let parameters = LAYOUTS.iter().filter(|layout| layout.name.ends_with("Params"));
        assert_eq!(parameters.map(|layout| layout.bytes).max(), Some(MAX_BYTES));
    }
}

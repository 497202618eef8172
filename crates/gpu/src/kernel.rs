//! The kernels that a device must have.

use bytemuck::bytes_of;
use siskin_model::{DeltaHeads, Format, Heads};

use crate::Buffer;
use crate::params::*;

/// A kernel with its parameters. "Over" names what the numbers of its [`Dispatch::extent`] count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Looks up embeddings. Over rows.
    Embed(Format, EmbedParams),
    /// Decode's matmul, which norms or gates its operand as it reads it. Over a matrix's rows,
    /// inputs and jobs.
    Gemv(Format, MatmulParams),
    /// Prefill's matmul, whose operand must be materialized. Over the same.
    Gemm(Format, MatmulParams),
    /// Writes out an operand in the form that the device's `Gemm` reads, which has four bytes for
    /// each value. Over rows.
    Materialize(MaterializeParams),
    /// Norms and rotates heads, and stores keys and values in the cache. Over query, key and value
    /// heads, and rows.
    Rope(Heads, RopeParams),
    /// Attends to a split of the cache. Over KV heads, rows and splits.
    Attention(Heads, AttentionParams),
    /// Combines the splits. Over the query heads of all rows.
    Combine(Heads, CombineParams),
    /// A delta net's causal convolution. Over channels.
    Conv(DeltaHeads, ConvParams),
    /// Its recurrence. Over the lanes of all value heads.
    DeltaRule(DeltaHeads, DeltaRuleParams),
    /// Its output norm and gate. Over value heads and rows.
    GatedNorm(DeltaHeads, GatedNormParams),
    /// Picks each row's experts. Over rows.
    TopK(TopKParams),
    /// Sums each row's experts. Over the hidden size, and rows.
    WeightedSum(WeightedSumParams),
    /// Norms branches and adds them to the residual. Over rows.
    AddResidual(AddResidualParams),
    /// Scales and caps logits. Over the vocabulary, and rows.
    Softcap(SoftcapParams),
    /// The first half of a shortlist: each chunk's peak and weight. Over chunks and rows.
    Summarize(ShortlistParams),
    /// Its second half, which copies out the chunks with the highest peaks. Over the same.
    Shortlist(ShortlistParams),
    /// Ends a submission with the proof that it and all before it ran. One thread.
    Receipt(ReceiptParams),

    // The operations of a graph.
    /// Over the floats of a row, and rows.
    Map(MapParams),
    /// Over groups and rows.
    Norm(NormParams),
    /// Over the pairs of all heads, and rows.
    Rotate(RotateParams),
    /// Over pairs of lanes, and rows.
    Store(StoreParams),
    /// Over lanes and rows.
    Pool(PoolParams),
    /// The first half of a selection. Over entries and rows.
    Score(SelectParams),
    /// Its second half. Over rows.
    Select(SelectParams),
    /// Over heads and rows.
    Attend(AttendParams),
    /// Over rows.
    Connect(ConnectParams),
}

/// What a model fixes about a kernel. A device may compile a variant for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    Any,
    Weights(Format),
    Attention(Heads),
    Delta(DeltaHeads),
}

impl Kernel {
    /// As its source calls it.
    pub fn name(&self) -> &'static str {
        self.parts().0
    }

    pub fn shape(&self) -> Shape {
        self.parts().1
    }

    /// Its parameters, followed by zeros.
    pub fn params(&self) -> [u8; MAX_BYTES] {
        let (mut padded, bytes) = ([0; MAX_BYTES], self.parts().2);
        padded[..bytes.len()].copy_from_slice(bytes);
        padded
    }

    fn parts(&self) -> (&'static str, Shape, &[u8]) {
        match self {
            Self::Embed(format, p) => ("embed", Shape::Weights(*format), bytes_of(p)),
            Self::Gemv(format, p) => ("gemv", Shape::Weights(*format), bytes_of(p)),
            Self::Gemm(format, p) => ("gemm", Shape::Weights(*format), bytes_of(p)),
            Self::Materialize(p) => ("materialize", Shape::Any, bytes_of(p)),
            Self::Rope(heads, p) => ("rope", Shape::Attention(*heads), bytes_of(p)),
            Self::Attention(heads, p) => ("attention", Shape::Attention(*heads), bytes_of(p)),
            Self::Combine(heads, p) => ("combine", Shape::Attention(*heads), bytes_of(p)),
            Self::Conv(heads, p) => ("conv", Shape::Delta(*heads), bytes_of(p)),
            Self::DeltaRule(heads, p) => ("delta_rule", Shape::Delta(*heads), bytes_of(p)),
            Self::GatedNorm(heads, p) => ("gated_norm", Shape::Delta(*heads), bytes_of(p)),
            Self::TopK(p) => ("top_k", Shape::Any, bytes_of(p)),
            Self::WeightedSum(p) => ("weighted_sum", Shape::Any, bytes_of(p)),
            Self::AddResidual(p) => ("add_residual", Shape::Any, bytes_of(p)),
            Self::Softcap(p) => ("softcap", Shape::Any, bytes_of(p)),
            Self::Summarize(p) => ("summarize", Shape::Any, bytes_of(p)),
            Self::Shortlist(p) => ("shortlist", Shape::Any, bytes_of(p)),
            Self::Receipt(p) => ("receipt", Shape::Any, bytes_of(p)),
            Self::Map(p) => ("map_lanes", Shape::Any, bytes_of(p)),
            Self::Norm(p) => ("norm_groups", Shape::Any, bytes_of(p)),
            Self::Rotate(p) => ("rotate_heads", Shape::Any, bytes_of(p)),
            Self::Store(p) => ("store_entries", Shape::Any, bytes_of(p)),
            Self::Pool(p) => ("pool_entries", Shape::Any, bytes_of(p)),
            Self::Score(p) => ("score_entries", Shape::Any, bytes_of(p)),
            Self::Select(p) => ("select_entries", Shape::Any, bytes_of(p)),
            Self::Attend(p) => ("attend_entries", Shape::Any, bytes_of(p)),
            Self::Connect(p) => ("connect_streams", Shape::Any, bytes_of(p)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dispatch {
    pub kernel: Kernel,
    /// A buffer of weights, or of KV caches.
    pub data: Option<Buffer>,
    /// The size of the work. A device cuts it into groups of threads as it likes.
    pub extent: [u32; 3],
}

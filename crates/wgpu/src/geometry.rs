//! How the shaders cut their work into workgroups and teams.

use siskin_gpu::params::MatmulParams;
use siskin_gpu::{Dispatch, Kernel};
use siskin_model::Format;

use crate::tuning::{Matrices, Tuning};

/// A row of at most so many columns would leave much of a whole team idle, and gets a small one.
pub const SHORT_ROW: u32 = 1024;
pub const SMALL_TEAM: u32 = 8;

pub fn workgroups(
    &Dispatch { kernel, extent: [x, y, z], .. }: &Dispatch,
    tuning: Tuning,
) -> [u32; 3] {
    let [wide, high] = match kernel {
        Kernel::Gemv(format, params) => [gemv_rows(format, params, tuning), rows(&kernel, tuning)],
        Kernel::Attention(..) => [1, rows(&kernel, tuning)],
        Kernel::Gemm(format, _) => match matrices(format, tuning) {
            Some(Matrices { side, .. }) => [8 * side, 4 * side],
            None => [64, 32],
        },
        Kernel::Conv(..) | Kernel::DeltaRule(..) => [64, 1],
        Kernel::Summarize(_) => [32, 1],
        Kernel::WeightedSum(_)
        | Kernel::Softcap(_)
        | Kernel::Map(_)
        | Kernel::Rotate(_)
        | Kernel::Store(_)
        | Kernel::Pool(_)
        | Kernel::Score(_)
        | Kernel::Connect(_) => [tuning.threads, 1],
        _ => [1, 1],
    };
    [x.div_ceil(wide), y.div_ceil(high), z]
}

/// The rows of a batch that share a workgroup, and so its loads.
pub fn rows(kernel: &Kernel, tuning: Tuning) -> u32 {
    match *kernel {
        Kernel::Gemv(format, params) => GemvShape::new(format, params, tuning).inputs,
        // Decoded rows find each other's keys in the cache, and are no faster together.
        Kernel::Attention(heads, params) if params.consecutive != 0 => {
            (8 / heads.group() as u32).max(1)
        }
        _ => 1,
    }
}

pub struct GemvShape {
    pub inputs: u32,
    /// The octets of each that fit in shared memory.
    pub pass: u32,
    /// The rows that a team multiplies together, and the runs of each that a thread loads at once.
    pub rows: u32,
    pub turns: u32,
}

impl GemvShape {
    pub fn new(format: Format, params: MatmulParams, tuning: Tuning) -> Self {
        let [inputs, pass, rows, turns] = match params.fewest_inputs {
            // A run of floats is short, and a router has few rows.
            _ if format.block() == 1 => [1, 512, 1, 6],
            2 if tuning.batches => [2, 384, 4, 1],
            3.. if tuning.batches => [4, 128, 4, 1],
            _ => [1, 512, 2, 1],
        };
        Self { inputs, pass, rows, turns }
    }
}

/// A workgroup that stages its inputs only once takes several rounds, if that leaves enough workgroups to
/// fill a large card.
fn gemv_rows(format: Format, params: MatmulParams, tuning: Tuning) -> u32 {
    let (columns, shape) = (params.operand.columns, GemvShape::new(format, params, tuning));
    let team = if columns <= SHORT_ROW { SMALL_TEAM } else { team(tuning) };
    let round = tuning.threads / team * shape.rows;
    let most = if columns <= 8 * shape.pass { 8 } else { 1 };
    round * (params.all_rows / round / 256).clamp(1, most)
}

/// The adjacent threads that can sum their terms cheaply.
pub fn team(tuning: Tuning) -> u32 {
    tuning.subgroup.map_or(32, |lanes| lanes.min(32))
}

/// Floats, such as a router's, deserve more than f16.
pub fn matrices(format: Format, tuning: Tuning) -> Option<Matrices> {
    tuning.matrices.filter(|_| format.block() > 1)
}

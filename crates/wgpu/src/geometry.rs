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
        Kernel::Gemv(format, params) => {
            return [y, x.div_ceil(gemv_rows(format, params, tuning)), z];
        }
        Kernel::Attention(..) => [1, rows(&kernel)],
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

/// The rows of a prompt that share a workgroup of attention, and so its loads. Decoded rows keep to the
/// pipeline for one, since a compiler may round differently in another.
pub fn rows(kernel: &Kernel) -> u32 {
    match kernel {
        Kernel::Attention(heads, params) if params.consecutive != 0 => {
            (8 / heads.group() as u32).max(1)
        }
        _ => 1,
    }
}

/// The rows that a team multiplies together, and the runs of each that a thread loads at once. A run of
/// floats is short, and a router has few rows.
pub fn gemv_shape(format: Format) -> [u32; 2] {
    if format.block() == 1 { [1, 6] } else { [2, 1] }
}

/// A workgroup stages its input once, so it takes several rounds if that leaves enough workgroups to
/// fill a large card.
fn gemv_rows(format: Format, params: MatmulParams, tuning: Tuning) -> u32 {
    let team = if params.operand.columns <= SHORT_ROW { SMALL_TEAM } else { team(tuning) };
    let round = tuning.threads / team * gemv_shape(format)[0];
    round * (params.all_rows / round / 256).clamp(1, 8)
}

/// The adjacent threads that can sum their terms cheaply.
pub fn team(tuning: Tuning) -> u32 {
    tuning.subgroup.map_or(32, |lanes| lanes.min(32))
}

/// Floats, such as a router's, deserve more than f16.
pub fn matrices(format: Format, tuning: Tuning) -> Option<Matrices> {
    tuning.matrices.filter(|_| format.block() > 1)
}

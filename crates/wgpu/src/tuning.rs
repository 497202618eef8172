//! Which of an adapter's abilities the shaders use.

use wgpu::{CooperativeScalarType as Scalar, Features};

/// The most that the shaders may use. Each level includes the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// What every adapter can run.
    Plain,
    Subgroups,
    CooperativeMatrices,
}

const MATRIX_FEATURES: Features =
    Features::SHADER_F16.union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);

impl Level {
    /// The highest that an adapter has the features for.
    pub(crate) fn of(adapter: &wgpu::Adapter) -> Self {
        if !adapter.features().contains(Features::SUBGROUP) {
            Self::Plain
        } else if matrix_side(adapter).is_some() {
            Self::CooperativeMatrices
        } else {
            Self::Subgroups
        }
    }

    pub(crate) fn lower(self) -> Option<Self> {
        match self {
            Self::Plain => None,
            Self::Subgroups => Some(Self::Plain),
            Self::CooperativeMatrices => Some(Self::Subgroups),
        }
    }

    pub(crate) fn features(self) -> Features {
        match self {
            Self::Plain => Features::IMMEDIATES,
            Self::Subgroups => Features::IMMEDIATES | Features::SUBGROUP,
            Self::CooperativeMatrices => Self::Subgroups.features() | MATRIX_FEATURES,
        }
    }
}

/// The side of the largest square matrix that the adapter multiplies in f16 and sums in f32.
pub fn matrix_side(adapter: &wgpu::Adapter) -> Option<u32> {
    let is_offered = |&side: &u32| {
        adapter.cooperative_matrix_properties().iter().any(|it| {
            [it.m_size, it.n_size, it.k_size] == [side; 3]
                && (it.ab_type, it.cr_type) == (Scalar::F16, Scalar::F32)
        })
    };
    [16, 8].into_iter().find(is_offered).filter(|_| adapter.features().contains(MATRIX_FEATURES))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// In a workgroup: 64, 128 or 256.
    pub threads: u32,
    /// The fewest lanes that a subgroup may have, if that is enough to be of use.
    pub subgroup: Option<u32>,
    pub matrices: Option<Matrices>,
    /// Whether decoded rows share a pass over the weights.
    pub batches: bool,
}

/// Cooperative matrices of f16. Their shader has eight subgroups, and must know their exact size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrices {
    pub side: u32,
    pub lanes: u32,
}

impl Tuning {
    pub const PLAIN: Self = Self { threads: 256, subgroup: None, matrices: None, batches: false };

    /// `lanes` is the subgroup size that a pipeline was seen to have.
    ///
    /// A Vulkan driver may choose another for each pipeline, down to `promised_lanes`. wgpu's promise
    /// for Metal is a constant 4, whatever the GPU, so there the size that was seen counts.
    pub fn new(backend: wgpu::Backend, promised_lanes: u32, lanes: u32, side: Option<u32>) -> Self {
        let fewest = if backend == wgpu::Backend::Metal { lanes } else { promised_lanes };
        if fewest < 8 {
            return Self::PLAIN;
        }
        // Each thread must have a part of one row of a tile to load.
        let matrices = side
            .filter(|&side| (side..=4 * side).contains(&lanes))
            .map(|side| Matrices { side, lanes });
        Self { threads: (8 * fewest).min(256), subgroup: Some(fewest), matrices, batches: true }
    }

    pub fn describe(self) -> String {
        let abilities = match (self.subgroup, self.matrices) {
            (None, _) => return "plain shaders".into(),
            (Some(lanes), None) => format!("subgroups of {lanes}"),
            (Some(_), Some(Matrices { side, lanes })) => {
                format!("subgroups of {lanes} and {side}x{side} matrices")
            }
        };
        abilities + if self.batches { "" } else { ", a token at a time" }
    }
}

#[cfg(test)]
mod tests {
    use wgpu::Backend::{Metal, Vulkan};

    use super::*;

    #[test]
    fn each_makers_gpus_get_what_they_can_run() {
        for (maker, backend, promised, lanes, side, expected) in [
            ("Apple", Metal, 4, 32, Some(8), "subgroups of 32 and 8x8 matrices"),
            ("AMD in a Mac", Metal, 4, 64, Some(8), "subgroups of 64"),
            ("NVIDIA", Vulkan, 32, 32, Some(16), "subgroups of 32 and 16x16 matrices"),
            ("AMD RDNA 3", Vulkan, 32, 64, Some(16), "subgroups of 64 and 16x16 matrices"),
            ("AMD RDNA 2", Vulkan, 32, 64, None, "subgroups of 32"),
            ("Intel", Vulkan, 8, 32, None, "subgroups of 8"),
            ("one with wide matrices", Vulkan, 8, 8, Some(16), "subgroups of 8"),
            ("a narrow one", Vulkan, 4, 16, None, "plain shaders"),
        ] {
            assert_eq!(Tuning::new(backend, promised, lanes, side).describe(), expected, "{maker}");
        }
    }
}

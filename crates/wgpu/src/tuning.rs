//! Which of an adapter's abilities the shaders use.

use wgpu::{CooperativeScalarType as Scalar, Features};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// In a workgroup: 64, 128 or 256.
    pub threads: u32,
    /// The fewest lanes that a subgroup may have, if that is enough to be of use.
    pub subgroup: Option<u32>,
    /// The side of a cooperative matrix of f16. A workgroup then has eight subgroups.
    pub matrix_side: Option<u32>,
}

impl Tuning {
    /// What every adapter can run.
    pub const PLAIN: Self = Self { threads: 256, subgroup: None, matrix_side: None };

    pub(crate) fn of(adapter: &wgpu::Adapter) -> Self {
        let (info, features) = (adapter.get_info(), adapter.features());
        let lanes = info.subgroup_min_size;
        if !features.contains(Features::SUBGROUP) || lanes < 8 {
            return Self::PLAIN;
        }
        let has_side = |&side: &u32| {
            adapter.cooperative_matrix_properties().iter().any(|it| {
                [it.m_size, it.n_size, it.k_size] == [side; 3]
                    && (it.ab_type, it.cr_type) == (Scalar::F16, Scalar::F32)
            })
        };
        let cooperates =
            features.contains(Self::MATRICES) && lanes == info.subgroup_max_size && lanes <= 32;
        let matrix_side = [16, 8].into_iter().filter(|_| cooperates).find(has_side);
        Self { threads: (8 * lanes).min(256), subgroup: Some(lanes), matrix_side }
    }

    const MATRICES: Features =
        Features::SHADER_F16.union(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);

    pub(crate) fn features(&self) -> Features {
        let subgroups = self.subgroup.map_or(Features::empty(), |_| Features::SUBGROUP);
        Features::IMMEDIATES
            | subgroups
            | self.matrix_side.map_or(Features::empty(), |_| Self::MATRICES)
    }
}

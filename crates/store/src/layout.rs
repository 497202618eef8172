//! Decides where each tensor goes in the installed file.

use std::collections::BTreeMap;

use siskin_model::{AFFINE_GROUP, Checkpoint, DType, Extent, Float, Role, Tensor, Usage};

/// Each expert begins on a page, and Apple's pages are the largest.
const EXPERT_ALIGNMENT: u64 = 16 << 10;
const CACHE_LINE: u64 = 64;

pub struct Layout {
    pub tensors: BTreeMap<String, Tensor>,
    /// In the order of the source files.
    pub moves: Vec<Move>,
    pub bytes: u64,
}

/// One source tensor, and what it becomes.
pub struct Move {
    pub source: Extent,
    /// Its experts, or 1.
    pub slices: u64,
    /// The values' type and the bits to round them to.
    pub quantize: Option<(Float, usize)>,
    /// The tensor itself, or its codes, scales and biases.
    pub targets: Vec<(String, Tensor)>,
}

impl Layout {
    /// Dense tensors come first. Then each expert is one aligned extent, with its part of each
    /// of its layer's stacked tensors.
    pub fn new(checkpoint: &Checkpoint, usage: &[Usage], bits: Option<usize>) -> Self {
        let mut layers: BTreeMap<Option<usize>, Vec<Move>> = BTreeMap::new();
        for Usage { tensor, role, .. } in usage {
            let layer = if let Role::Experts { layer } = role { Some(*layer) } else { None };
            layers.entry(layer).or_default().push(Move::new(
                tensor,
                &checkpoint.tensors[tensor],
                *role,
                bits,
            ));
        }

        let (mut end, mut moves) = (0u64, Vec::new());
        for (layer, mut group) in layers {
            let (start, slices) = (end, group[0].slices);
            for (_, target) in group.iter_mut().flat_map(|each| &mut each.targets) {
                target.offset = end;
                end = (end + checked_bytes(target) / slices).next_multiple_of(CACHE_LINE);
            }
            let stride = (end - start).next_multiple_of(EXPERT_ALIGNMENT);
            for (_, target) in group.iter_mut().flat_map(|each| &mut each.targets) {
                target.stride = layer.and(Some(stride));
            }
            end = start + slices * stride;
            moves.append(&mut group);
        }
        moves.sort_by_key(|each| (each.source.file, each.source.offset));
        let tensors = moves.iter().flat_map(|each| each.targets.clone()).collect();
        Self { tensors, moves, bytes: end }
    }
}

impl Move {
    fn new(name: &str, tensor: &Tensor, role: Role, bits: Option<usize>) -> Self {
        let columns = tensor.shape[tensor.shape.len() - 1];
        let is_matrix = matches!(role, Role::Dense | Role::Experts { .. });
        let whole_groups = is_matrix && columns.is_multiple_of(AFFINE_GROUP as u64);
        let quantize = tensor.dtype.float().zip(bits).filter(|_| whole_groups);

        let target = |dtype, columns| {
            let shape = [&tensor.shape[..tensor.shape.len() - 1], &[columns]].concat();
            Tensor { dtype, shape, file: 0, offset: 0, stride: None }
        };
        let (stem, groups) = (name.trim_end_matches(".weight"), columns / AFFINE_GROUP as u64);
        let targets = match quantize {
            None => vec![(name.into(), target(tensor.dtype.clone(), columns))],
            Some((_, bits)) => vec![
                (format!("{stem}.weight"), target(DType::U32, columns * bits as u64 / 32)),
                (format!("{stem}.scales"), target(DType::BF16, groups)),
                (format!("{stem}.biases"), target(DType::BF16, groups)),
            ],
        };
        Self {
            source: Extent {
                file: tensor.file,
                offset: tensor.offset,
                length: checked_bytes(tensor),
            },
            slices: if let Role::Experts { .. } = role { tensor.shape[0] } else { 1 },
            quantize,
            targets,
        }
    }
}

fn checked_bytes(tensor: &Tensor) -> u64 {
    tensor.bytes().expect("the family checked the tensor's type and shape")
}

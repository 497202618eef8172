//! Adds the output of a mixer, or of the MLPs, to the residual.

use siskin_model::{Merge, Spec, VectorId};

use crate::Kernel;
use crate::params::{AddResidualParams, Offset};
use crate::recorder::Recorder;

/// Rows in the scratch, and the weights to norm them with.
#[derive(Clone, Copy)]
pub struct Branch {
    pub start: Offset,
    pub norm: Option<VectorId>,
}

impl Branch {
    pub const NONE: Self = Self { start: Offset::NONE, norm: None };
}

impl Recorder {
    /// The first branch is scaled by the sigmoids of `gates`, if there are any.
    pub fn add_residual(
        &mut self,
        spec: &Spec,
        [first, second]: [Branch; 2],
        gates: Offset,
        merge: &Merge,
        rows: usize,
    ) {
        let params = AddResidualParams {
            residual: self.scratch.residual,
            hidden_size: self.hidden_size as u32,
            epsilon: spec.epsilon,
            first: first.start,
            first_norm: self.vector(first.norm),
            gates,
            second: second.start,
            second_norm: self.vector(second.norm),
            norm: self.vector(merge.norm),
            branch_scale: merge.branch_scale,
            residual_scale: self.vector(merge.residual_scale),
            replaces: merge.replaces.into(),
        };
        self.dispatch(Kernel::AddResidual(params), None, [rows, 1, 1]);
    }
}

//! Matmuls and MLPs. Those whose weights share a buffer and a format share a dispatch.

use std::iter;
use std::ops::Range;

use siskin_engine::Phase;
use siskin_model::{Activation, Matrix, Mlp, Spec, VectorId};

use crate::params::{MaterializeParams, MatmulJob, MatmulParams, Offset, OperandParams};
use crate::recorder::Recorder;
use crate::slot::GpuSlot;
use crate::{Buffer, Kernel};

/// The most inputs that share one pass of a prefill's matmul over the weights, on any device.
pub const TILE_INPUTS: usize = 64;

impl OperandParams {
    /// Rows in the scratch, with no norm and no gate.
    pub(crate) fn plain(start: Offset, columns: usize) -> Self {
        Self { start, columns: columns as u32, norm: Offset::NONE, ..bytemuck::Zeroable::zeroed() }
    }
}

/// The rows of an operand to use.
#[derive(Clone)]
pub enum Inputs {
    Range(Range<usize>),
    List(Vec<u32>),
}

impl Inputs {
    fn len(&self) -> usize {
        match self {
            Self::Range(rows) => rows.len(),
            Self::List(rows) => rows.len(),
        }
    }
}

/// Where a unit of weights is.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub slot: &'a GpuSlot,
    /// Moves on from there to the slot of an expert that the device chose.
    pub chosen: Option<ChosenExpert>,
}

#[derive(Clone, Copy)]
pub struct ChosenExpert {
    /// Where the scratch has its number.
    pub choice: Offset,
    /// From one expert's pieces to the next one's.
    pub stride: u32,
}

impl<'a> From<&'a GpuSlot> for Weights<'a> {
    fn from(slot: &'a GpuSlot) -> Self {
        Self { slot, chosen: None }
    }
}

pub struct Matmul {
    matrix: Matrix,
    buffer: Buffer,
    inputs: Inputs,
    /// It lacks its list of inputs, which belongs in the submission that runs it.
    job: MatmulJob,
}

impl Matmul {
    pub fn new<'a>(
        matrix: Matrix,
        weights: impl Into<Weights<'a>>,
        inputs: Inputs,
        output: Offset,
    ) -> Self {
        let Weights { slot, chosen } = weights.into();
        let piece = |index| slot.piece(matrix.first_piece + index) as u32;
        let optional =
            |piece: Option<usize>| piece.map_or(u32::MAX, |piece| slot.piece(piece) as u32);
        let job = MatmulJob {
            codes: piece(0),
            scales: piece(1),
            biases: piece(2),
            bias: optional(matrix.bias_piece()),
            bias_type: matrix.bias.map_or(0, |float| float as u32),
            scale: optional(matrix.scale_piece()),
            rows: matrix.rows as u32,
            list: Offset::NONE,
            first: 0,
            step: 1,
            inputs: inputs.len() as u32,
            output,
            stride: matrix.rows as u32,
            choice: chosen.map_or(Offset::NONE, |expert| expert.choice),
            expert_stride: chosen.map_or(0, |expert| expert.stride),
        };
        Self { matrix, buffer: slot.address().buffer, inputs, job }
    }

    /// Makes a range of inputs take only every `step`th row.
    pub fn with_step(mut self, step: usize) -> Self {
        self.job.step = step as u32;
        self
    }

    pub fn with_stride(mut self, stride: usize) -> Self {
        self.job.stride = stride as u32;
        self
    }
}

/// An MLP's weights, its inputs, and where its outputs go.
pub struct MlpWork<'a> {
    pub weights: Weights<'a>,
    pub inputs: Inputs,
    pub output: Offset,
}

impl Recorder {
    /// The first rows of the residual, normed if there are weights.
    pub fn normed(&mut self, spec: &Spec, norm: Option<VectorId>, rows: usize) -> OperandParams {
        self.norm_rows(
            spec,
            OperandParams::plain(self.scratch.residual, self.hidden_size),
            norm,
            rows,
        )
    }

    pub fn norm_rows(
        &mut self,
        spec: &Spec,
        plain: OperandParams,
        norm: Option<VectorId>,
        rows: usize,
    ) -> OperandParams {
        let normed = OperandParams { norm: self.vector(norm), epsilon: spec.epsilon, ..plain };
        self.materialize(normed, rows, self.scratch.input)
    }

    /// Rows in the scratch as they are. This overwrites the projections.
    pub fn plain(&mut self, start: Offset, columns: usize, rows: usize) -> OperandParams {
        self.materialize(OperandParams::plain(start, columns), rows, self.scratch.projected)
    }

    pub fn matmul(&mut self, operand: OperandParams, matmuls: impl IntoIterator<Item = Matmul>) {
        let mut left = Vec::from_iter(matmuls);
        while let Some(&Matmul { matrix: Matrix { format, .. }, buffer, .. }) = left.first() {
            let alike = |it: &mut Matmul| it.matrix.format == format && it.buffer == buffer;
            let jobs = Vec::from_iter(left.extract_if(.., alike).map(|matmul| self.job(&matmul)));
            let rows = jobs.iter().map(|job| job.rows);
            let (most_rows, all_rows) = (rows.clone().fold(0, u32::max), rows.sum());
            let fewest_inputs = jobs.iter().map(|job| job.inputs).fold(u32::MAX, u32::min);
            let params = MatmulParams {
                operand,
                jobs: self.table(&jobs),
                most_rows,
                all_rows,
                fewest_inputs,
            };
            let kernel = match self.phase {
                Phase::Prefill => Kernel::Gemm(format, params),
                Phase::Decode => Kernel::Gemv(format, params),
            };

            let inputs = jobs.iter().map(|job| job.inputs as usize).fold(0, usize::max);
            self.dispatch(kernel, Some(buffer), [most_rows as usize, inputs, jobs.len()]);
        }
    }

    /// Runs MLPs of one shape side by side.
    pub fn mlps(&mut self, mlp: &Mlp, input: OperandParams, work: &[MlpWork]) {
        let (size, projected) = (mlp.intermediate_size(), self.scratch.projected);
        // Each MLP has its own rows of the intermediate values.
        let mut rows = 0;
        let ranges = Vec::from_iter(work.iter().map(|work| {
            rows += work.inputs.len();
            rows - work.inputs.len()..rows
        }));
        let gates_and_ups = work.iter().zip(&ranges).flat_map(|(work, range)| {
            iter::once(mlp.gate).chain(mlp.up).zip([0, size]).map(move |(matrix, offset)| {
                let output = projected + range.start * 2 * size + offset;
                Matmul::new(matrix, work.weights, work.inputs.clone(), output).with_stride(2 * size)
            })
        });
        self.matmul(input, gates_and_ups);

        let Activation { linear, cubic, shift, limit } = mlp.activation;
        let gated = OperandParams {
            up: if mlp.up.is_some() { size as u32 } else { 1 },
            linear_term: linear,
            cubic_term: cubic,
            shift,
            limit,
            ..OperandParams::plain(projected, size)
        };
        let gated = self.materialize(gated, rows, self.scratch.intermediate);
        let downs = (work.iter().zip(ranges)).map(|(work, range)| {
            Matmul::new(mlp.down, work.weights, Inputs::Range(range), work.output)
        });
        self.matmul(gated, downs);
    }

    pub fn job(&mut self, matmul: &Matmul) -> MatmulJob {
        match &matmul.inputs {
            Inputs::Range(rows) => MatmulJob { first: rows.start as u32, ..matmul.job },
            Inputs::List(rows) => MatmulJob { list: self.table(rows), ..matmul.job },
        }
    }

    /// A prefill reads each row many times, so it norms, gates and rounds them once, into `output`.
    /// Decode leaves that to its matmuls.
    fn materialize(
        &mut self,
        operand: OperandParams,
        rows: usize,
        output: Offset,
    ) -> OperandParams {
        if self.phase == Phase::Decode {
            return operand;
        }
        self.dispatch(
            Kernel::Materialize(MaterializeParams { operand, output }),
            None,
            [rows, 1, 1],
        );
        OperandParams::plain(output, operand.columns as usize)
    }
}

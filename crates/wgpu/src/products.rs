//! Matrix products and MLPs. Products in one slab and format share a dispatch.

use std::iter;
use std::ops::Range;

use siskin_engine::Phase;
use siskin_model::{Activation, Matrix, Mlp};

use crate::kernels::Kernel;
use crate::recorder::{NONE, Recorder, float};
use crate::slot::DeviceSlot;

/// The rows of a product's operand to use.
#[derive(Clone)]
pub enum Inputs<'a> {
    Run(Range<usize>),
    List(&'a [u32]),
}

impl Inputs<'_> {
    fn len(&self) -> usize {
        match self {
            Self::Run(rows) => rows.len(),
            Self::List(rows) => rows.len(),
        }
    }
}

pub struct Product<'a> {
    pub matrix: Matrix,
    pub slot: &'a DeviceSlot,
    pub inputs: Inputs<'a>,
    pub output: usize,
    /// From one input's outputs to the next one's.
    pub stride: usize,
}

impl<'a> Product<'a> {
    pub fn new(matrix: Matrix, slot: &'a DeviceSlot, inputs: Inputs<'a>, output: usize) -> Self {
        Self { matrix, slot, inputs, output, stride: matrix.rows }
    }
}

impl Recorder {
    /// Multiplies the rows that begin at `operand`.
    pub fn multiply<'a>(
        &mut self,
        phase: Phase,
        operand: usize,
        products: impl IntoIterator<Item = Product<'a>>,
    ) {
        let mut left = Vec::from_iter(products);
        while let Some(&Product { matrix: Matrix { format, columns, .. }, slot, .. }) = left.first()
        {
            let alike =
                |other: &mut Product| other.matrix.format == format && other.slot.slab == slot.slab;
            let batch: Vec<_> = left.extract_if(.., alike).collect();
            let jobs: Vec<_> = batch.iter().flat_map(|product| self.job(product)).collect();
            let (kernel, tile) = match phase {
                Phase::Prefill => (Kernel::MatrixMatrix(format), [64, 32]),
                Phase::Decode => (Kernel::MatrixVector(format), [8, 1]),
            };
            let most = |size: fn(&Product) -> usize| batch.iter().map(size).max().unwrap_or(0);
            let (rows, inputs) = (most(|it| it.matrix.rows), most(|it| it.inputs.len()));
            let parameters = [self.table(jobs), operand, columns];
            let groups = [rows.div_ceil(tile[0]), inputs.div_ceil(tile[1]), batch.len()];
            self.dispatch(kernel, Some(&slot.slab), &parameters, groups);
        }
    }

    /// In the order of the shaders' `Job`.
    fn job(&mut self, Product { matrix, slot, inputs, output, stride }: &Product) -> [u32; 11] {
        let (list, first) = match inputs {
            Inputs::Run(rows) => (NONE, rows.start),
            Inputs::List(rows) => (self.table(rows.iter().copied()), 0),
        };
        let [codes, scales, biases] = slot.planes(matrix).map(|offset| offset as usize);
        let (bias, float) =
            matrix.bias.map_or((NONE, 0), |float| (slot.bias(matrix), float as usize));
        [
            codes,
            scales,
            biases,
            matrix.rows,
            bias,
            float,
            list,
            first,
            inputs.len(),
            *output,
            *stride,
        ]
        .map(|word| word as u32)
    }

    /// Runs MLPs of one shape side by side, each on its own inputs and into its own output.
    pub fn mlps(&mut self, phase: Phase, mlp: &Mlp, work: &[(Inputs, &DeviceSlot, usize)]) {
        let width = mlp.hidden();
        let mut rows = 0;
        let runs = work.iter().map(|(inputs, ..)| {
            rows += inputs.len();
            rows - inputs.len()..rows
        });
        let runs: Vec<_> = runs.collect();
        let gates = self.at.projected;
        let (ups, stride) =
            if mlp.up.is_some() { (gates + rows * width, 1) } else { (gates + 1, 2) };

        let products = work.iter().zip(&runs).flat_map(|((inputs, slot, _), run)| {
            iter::once(mlp.gate).chain(mlp.up).zip([gates, ups]).map(|(matrix, start)| {
                Product::new(matrix, slot, inputs.clone(), start + run.start * matrix.rows)
            })
        });
        self.multiply(phase, self.at.input, products);

        let Activation { linear, cubic, shift, limit } = mlp.activation;
        let [linear, cubic, shift, limit] = [linear, cubic, shift, limit].map(float);
        let parameters = [gates, ups, stride, self.at.hidden, width, linear, cubic, shift, limit];
        self.dispatch(Kernel::Gate, None, &parameters, [width.div_ceil(64), rows, 1]);

        let products = (work.iter().zip(runs)).map(|(&(_, slot, output), run)| {
            Product::new(mlp.down, slot, Inputs::Run(run), output)
        });
        self.multiply(phase, self.at.hidden, products);
    }
}

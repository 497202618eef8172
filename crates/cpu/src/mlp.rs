//! The gated MLP, dense or an expert's.

use siskin_model::Mlp;
use siskin_pager::HostSlot;

use crate::kernels::multiply::{Product, multiply};
use crate::kernels::rowwise;
use crate::machine::Machine;
use crate::operand::Operand;

/// Some rows of the input, an MLP's weights for them, and where its output goes.
pub type MlpWork<'a> = (&'a [u32], &'a HostSlot, &'a mut [f32]);

pub struct MlpBuffers<'a> {
    pub input: &'a Operand,
    pub projected: &'a mut [f32],
    pub hidden: &'a mut Operand,
}

/// Runs MLPs of one shape side by side, so that there are tasks enough for every thread.
pub fn run_mlps(
    machine: &Machine,
    counting: &[u32],
    mlp: &Mlp,
    buffers: MlpBuffers,
    work: Vec<MlpWork>,
) {
    let MlpBuffers { input, projected, hidden } = buffers;
    let (rows, width) = (work.iter().map(|work| work.0.len()).sum::<usize>(), mlp.up.rows);
    let (gates, ups) = projected[..2 * rows * width].split_at_mut(rows * width);

    let mut free = [&mut *gates, &mut *ups];
    let mut products = Vec::new();
    for &(inputs, slot, _) in &work {
        for (matrix, free) in [&mlp.gate, &mlp.up].into_iter().zip(&mut free) {
            let output = free.split_off_mut(..inputs.len() * width).expect("all rows were counted");
            products.push(Product::new(matrix, slot, inputs, output));
        }
    }
    multiply(machine, input, products);

    hidden.fill(machine, [rows, width], |row, hidden| {
        rowwise::gate(
            machine.isa,
            mlp.activation,
            hidden,
            &gates[row * width..],
            &ups[row * width..],
        );
    });
    let mut counting = counting;
    let products = work.into_iter().map(|(inputs, slot, output)| {
        let inputs = counting.split_off(..inputs.len()).expect("all rows were counted");
        Product::new(&mlp.down, slot, inputs, output)
    });
    multiply(machine, hidden, products);
}

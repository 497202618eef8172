//! A model that takes a whole input in one step and keeps nothing of it: an embedding model, or the
//! tower that turns an image's patches into rows for a language model.

use crate::graph::{Place, Value};
use crate::{Coordinates, Graph, KvSource, VectorId};

#[derive(Clone, Debug)]
pub struct Encoder {
    /// The value that starts as each row's learned position, if the model has those.
    pub positions: Option<(Value, Positions)>,
    /// The value that starts as each patch's pixels, in a model without an embedding.
    pub pixels: Option<Value>,
    /// The epilogue takes this many rows as one, side by side in its residual.
    pub joined_rows: usize,
    pub epilogue: Graph,
    /// Where that leaves its result.
    pub output: Value,
}

impl Encoder {
    /// One whose result is the residual.
    pub fn of_text(hidden_size: usize, epilogue: Graph) -> Self {
        let output = Value { place: Place::Residual, width: hidden_size };
        Self { positions: None, pixels: None, joined_rows: 1, epilogue, output }
    }
}

/// Tables with a row for each position. Only the host has them.
#[derive(Clone, Copy, Debug)]
pub enum Positions {
    /// The sum of a row for each coordinate that has a table.
    ByAxis([Option<VectorId>; 3]),
    /// A square of this side, which is stretched bilinearly until its corners are the image's.
    Square(VectorId, usize),
}

impl Positions {
    pub fn tables(self) -> Vec<VectorId> {
        match self {
            Self::ByAxis(tables) => tables.into_iter().flatten().collect(),
            Self::Square(table, _) => vec![table],
        }
    }

    /// Adds the position of a row, in an input whose `last` row has the highest coordinates.
    pub fn add(self, vectors: &[Vec<f32>], [own, last]: [Coordinates; 2], sum: &mut [f32]) {
        let width = sum.len();
        let mut add = |table: VectorId, row: usize, weight: f32| {
            let values = &vectors[table.0][row * width..][..width];
            sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += weight * value);
        };
        match self {
            Self::ByAxis(tables) => {
                let rows = tables.into_iter().zip(own).filter_map(|(table, at)| Some((table?, at)));
                rows.for_each(|(table, at)| add(table, at, 1.0));
            }
            Self::Square(table, side) => {
                let [rows, columns] = [1, 2].map(|axis| {
                    let exact = (own[axis] * (side - 1)) as f32 / last[axis].max(1) as f32;
                    let (before, beyond) = (exact as usize, exact.fract());
                    [(before, 1.0 - beyond), ((before + 1).min(side - 1), beyond)]
                });
                for (row, of_row) in rows {
                    for (column, of_column) in columns {
                        add(table, row * side + column, of_row * of_column);
                    }
                }
            }
        }
    }
}

impl KvSource {
    /// A layer's keys and values are of no use to the next, so all write to the first one's cache.
    pub(crate) fn in_encoder(layer: usize) -> Self {
        if layer == 0 { Self::Own } else { Self::Borrowed(0) }
    }
}

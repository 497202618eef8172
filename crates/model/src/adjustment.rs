/// Takes a small tensor from the form that a file has to the one that the spec describes.
#[derive(Clone, Copy, Debug)]
pub enum Adjustment {
    PlusOne,
    NegativeExp,
    /// Of a matrix with this many columns.
    Transpose(usize),
}

impl Adjustment {
    pub fn apply(self, values: &mut Vec<f32>) {
        match self {
            Self::PlusOne => values.iter_mut().for_each(|value| *value += 1.0),
            Self::NegativeExp => values.iter_mut().for_each(|value| *value = -value.exp()),
            Self::Transpose(columns) => {
                let column = |first| values.iter().skip(first).step_by(columns).copied();
                *values = (0..columns).flat_map(column).collect();
            }
        }
    }
}

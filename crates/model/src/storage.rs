use std::io::Read;

use crate::{Extent, Float, Folder, Result};

/// Where the weights that a spec refers to lie.
#[derive(Clone, Debug, Default)]
pub struct Storage {
    /// The files that [`Extent::file`] counts, by their names in the folder.
    pub files: Vec<String>,
    /// The pieces of each unit: three planes for each matrix, of which unused ones are empty.
    pub units: Vec<Vec<Extent>>,
    pub vectors: Vec<(Float, Extent)>,
    /// Every tensor that the model needs, in the order of the forward pass.
    pub usage: Vec<Usage>,
}

#[derive(Clone, Debug)]
pub struct Usage {
    pub tensor: String,
    pub role: Role,
    /// Whether this is a row-major matrix, or a stack of them, that an install may round.
    pub quantizable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Vector,
    /// Small, and decides which experts run: never worth quantizing.
    Router,
    Dense,
    /// One slice of the outermost dimension for each expert of the layer.
    Experts {
        layer: usize,
    },
    /// One expert's own tensor, called `PREFIX.experts.N.REST`. Families also read the stack of
    /// all of them, called `PREFIX.experts.REST`.
    Expert {
        layer: usize,
        expert: usize,
    },
}

impl Storage {
    pub fn read_vectors(&self, folder: &dyn Folder) -> Result<Vec<Vec<f32>>> {
        let read = |&(float, extent): &(Float, Extent)| {
            let name = &self.files[extent.file];
            let mut bytes = vec![0; extent.length as usize];
            let mut reader = folder.stream(name, extent.range())?;
            reader.read_exact(&mut bytes).map_err(|error| folder.failure(name, error))?;
            Ok((0..bytes.len() / float.bytes()).map(|index| float.get(&bytes, index)).collect())
        };
        self.vectors.iter().map(read).collect()
    }

    /// The memory that the vectors take as f32.
    pub fn vector_bytes(&self) -> u64 {
        self.vectors.iter().map(|(float, extent)| extent.length / float.bytes() as u64 * 4).sum()
    }
}

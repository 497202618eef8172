//! Looks up the tensors that a family names, checks their shapes, and groups them into units.

mod encoder;
mod experts;
mod graph;
mod layer;
mod source;

use std::collections::HashSet;

pub use encoder::Projections;
pub use experts::{ExpertShape, ExpertTensors};
pub use layer::LayerBinder;

use crate::graph::Value;
use crate::{
    Adjustment, Checkpoint, DType, Embedder, Error, Extent, Format, Result, Role, Spec, Storage,
    Tensor, UnitId, Usage, Vector, VectorId, VocabSlice,
};

/// Kernels rely on rows and heads being multiples of this.
const LANE_MULTIPLE: usize = 8;

/// llama.cpp's mixes in which every tensor runs, each with its `general.file_type`.
const SAFE_GGUF_TYPES: [(&str, u32); 4] =
    [("Q4_K_M", 15), ("Q4_0", 2), ("Q5_K_M", 17), ("Q8_0", 7)];

/// What safetensors files call the embedding.
pub const EMBEDDINGS: [&str; 2] = ["embed_tokens", "embed"];

/// What transformers and MLX call a tensor or a setting, and what GGUF calls it.
pub type Name<'a> = [&'a str; 2];

pub struct Binder<'a> {
    checkpoint: &'a Checkpoint,
    /// What the names of the text model's tensors begin with.
    pub prefix: &'static str,
    /// What comes next in a layer's, before its number.
    pub layers: Name<'static>,
    /// Whether the files hold each norm's weights less one.
    pub centred_norms: bool,
    /// The endings of tensors that are named like a matrix's scale or bias, and are something else.
    pub reserved: &'static [&'static str],
    pub adjustments: Vec<(VectorId, Adjustment)>,
    storage: Storage,
    pub carried: Vec<Value>,
    used: HashSet<String>,
}

impl<'a> Binder<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        let embeds = |prefix: &&str| {
            EMBEDDINGS
                .iter()
                .any(|name| checkpoint.tensors.contains_key(&format!("{prefix}{name}.weight")))
        };
        let nested = [
            "model.language_model.",
            "language_model.model.",
            "model.text_model.",
            "language_model.",
            "",
        ]
        .into_iter()
        .find(embeds);
        Self {
            checkpoint,
            prefix: if checkpoint.is_gguf() { "" } else { nested.unwrap_or("model.") },
            layers: ["layers", "blk"],
            centred_norms: false,
            reserved: &[],
            adjustments: Vec::new(),
            storage: Storage { files: checkpoint.files.clone(), ..Storage::default() },
            carried: Vec::new(),
            used: HashSet::new(),
        }
    }

    /// One that numbers its units and vectors after those of another checkpoint.
    pub fn after(checkpoint: &'a Checkpoint, earlier: &Storage) -> Self {
        Self { storage: Storage { usage: Vec::new(), ..earlier.clone() }, ..Self::new(checkpoint) }
    }

    /// Completes a spec with what was bound for it.
    pub fn complete(self, spec: Spec) -> (Spec, Storage) {
        (Spec { adjustments: self.adjustments, carried: self.carried, ..spec }, self.storage)
    }

    pub fn embedder(&self) -> Option<Embedder> {
        self.checkpoint.embedder
    }

    pub fn finish(self) -> Storage {
        self.storage
    }

    /// The whole name of a tensor of the text model.
    pub fn name(&self, name: Name) -> String {
        format!("{}{}", self.prefix, self.pick(name))
    }

    /// The shape of the tensor called `name` or `name.weight`, if there is one.
    pub fn shape(&self, name: &str) -> Option<&'a [u64]> {
        self.checkpoint.tensors.get(&self.full_name(name)).map(|tensor| &tensor.shape[..])
    }

    pub fn has(&self, name: &str) -> bool {
        self.shape(name).is_some()
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<VectorId> {
        let name = self.full_name(name);
        let tensor = self.tensor(&name, Role::Vector)?;
        // llama.cpp quantizes even the small tensors that have two dimensions.
        let format = match tensor.dtype {
            DType::Ggml(kind) => Some(Format::Ggml(kind)),
            ref other => other.float().map(Format::Float),
        };
        let format = format.ok_or_else(|| self.wrong_type(&name, tensor))?;
        self.check_shape(&name, tensor, shape)?;
        let length = shape.iter().product();
        let bytes = format.row_bytes(length)[0] as u64;
        let extent = Extent { file: tensor.file, offset: tensor.offset, length: bytes };
        self.storage.vectors.push(Vector { format, extent, length });
        Ok(VectorId(self.storage.vectors.len() - 1))
    }

    pub fn norm(&mut self, name: &str, length: usize) -> Result<VectorId> {
        let weights = self.vector(name, &[length])?;
        self.adjustments.extend(self.centred_norms.then_some((weights, Adjustment::PlusOne)));
        Ok(weights)
    }

    /// Binds an embedding or a head, in slices of at most `bytes` unless 64 rows are larger.
    pub fn slices(
        &mut self,
        name: &str,
        shape: [usize; 2],
        bytes: usize,
    ) -> Result<Vec<VocabSlice>> {
        let ([vocabulary, hidden_size], source) = (shape, self.source(name, &shape, Role::Dense)?);
        let step = source.format.block_rows().max(64);
        let rows = (bytes / source.format.row_bytes(hidden_size).iter().sum::<usize>() / step)
            .max(1)
            * step;
        let slice = |first_token| {
            let part = self.rows(&source, first_token..vocabulary.min(first_token + rows))?;
            Ok(VocabSlice { unit: self.open_unit(), first_token, matrix: self.append(&part) })
        };
        (0..vocabulary).step_by(rows).map(slice).collect()
    }

    /// Begins the unit that the next matrices go into.
    fn open_unit(&mut self) -> UnitId {
        self.storage.units.push(Vec::new());
        UnitId(self.storage.units.len() - 1)
    }

    pub fn pick<T>(&self, [safetensors, gguf]: [T; 2]) -> T {
        if self.checkpoint.is_gguf() { gguf } else { safetensors }
    }

    fn full_name(&self, name: &str) -> String {
        match self.checkpoint.tensors.contains_key(name) {
            true => name.into(),
            false => format!("{name}.weight"),
        }
    }

    fn tensor(&mut self, name: &str, role: Role) -> Result<&'a Tensor> {
        self.take(Usage { tensor: name.into(), role, quantizable: false })
    }

    fn take(&mut self, usage: Usage) -> Result<&'a Tensor> {
        let name = &usage.tensor;
        let tensor = self.checkpoint.tensors.get(name);
        let tensor =
            tensor.ok_or_else(|| self.unrecognized(format!("the model lacks `{name}`")))?;
        if self.used.insert(name.clone()) {
            self.storage.usage.push(usage);
        }
        Ok(tensor)
    }

    /// Writers disagree on dimensions of size one, which move no byte.
    fn check_shape(&self, name: &str, tensor: &Tensor, expected: &[usize]) -> Result<()> {
        let (found, matters) = (&tensor.shape, |size: &u64| *size != 1);
        let implied = expected.iter().map(|&size| size as u64);
        if found.iter().copied().filter(matters).eq(implied.filter(matters)) {
            return Ok(());
        }
        Err(self.unrecognized(format!("it implies {expected:?} for `{name}`, which is {found:?}")))
    }

    pub fn check_multiple(&self, what: &str, size: usize) -> Result<()> {
        if size.is_multiple_of(LANE_MULTIPLE) {
            return Ok(());
        }
        Err(self.unsupported(format!("{what} of {size} values,"), "Use a multiple of 8."))
    }

    fn wrong_type(&self, name: &str, tensor: &Tensor) -> Error {
        let remedy = match self.checkpoint.is_gguf() {
            true => format!("Use a plain {} file.", self.other_gguf_types().join(" or ")),
            false => "Use a GGUF copy of the model.".into(),
        };
        self.unsupported(format!("the type {} of `{name}`", tensor.dtype.name()), &remedy)
    }

    /// Publishers mix types under the usual names, so the file's own may be among those.
    fn other_gguf_types(&self) -> Vec<&'static str> {
        let config = &self.checkpoint.config;
        let own: Option<u32> = config.optional("general.file_type").unwrap_or_default();
        let path = config.file().to_ascii_uppercase();
        let others = SAFE_GGUF_TYPES
            .into_iter()
            .filter(|&(name, id)| Some(id) != own && !path.contains(name));
        others.map(|(name, _)| name).take(2).collect()
    }

    pub fn unsupported(&self, what: String, remedy: &str) -> Error {
        Error::unsupported(self.checkpoint.config.file(), what, remedy)
    }

    pub fn unrecognized(&self, problem: String) -> Error {
        Error::unrecognized(self.checkpoint.config.file(), problem)
    }
}

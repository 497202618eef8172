//! Looks up the tensors that a family names, checks their shapes, and groups them into units.

use std::collections::HashSet;
use std::ops::Range;

use crate::{
    AFFINE_GROUP, Activation, Checkpoint, DType, Error, Extent, Format, Heads, Matrix, Mlp, Result,
    Role, Slab, Storage, Tensor, UnitId, Usage, VectorId,
};

/// Slabs of the embedding and the head are at most this large, unless 64 rows are larger.
const SLAB_BYTES: usize = 16 << 20;
/// Kernels rely on rows and heads being multiples of this.
const LANE_MULTIPLE: usize = 8;

pub struct Binder<'a> {
    checkpoint: &'a Checkpoint,
    storage: Storage,
    used: HashSet<String>,
}

/// Some rows of a stored matrix, or of each matrix in a stack.
#[derive(Clone)]
pub struct Source<'a> {
    format: Format,
    planes: Vec<&'a Tensor>,
    stored_rows: usize,
    rows: Range<usize>,
    columns: usize,
}

impl Source<'_> {
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self { rows, ..self.clone() }
    }

    fn append_to(&self, pieces: &mut Vec<Extent>, slice: usize) -> Matrix {
        let first_piece = pieces.len();
        for (tensor, row_bytes) in self.planes.iter().zip(self.format.row_bytes(self.columns)) {
            let stride = tensor.stride.unwrap_or((self.stored_rows * row_bytes) as u64);
            let offset = tensor.offset + slice as u64 * stride;
            pieces.push(Extent {
                file: tensor.file,
                offset: offset + (self.rows.start * row_bytes) as u64,
                length: (self.rows.len() * row_bytes) as u64,
            });
        }
        pieces.resize(first_piece + 3, Extent::default());
        Matrix { format: self.format, rows: self.rows.len(), columns: self.columns, first_piece }
    }
}

/// The matrices of an attention block, bound into one unit.
pub struct Projections {
    pub unit: UnitId,
    pub query: Matrix,
    pub key: Matrix,
    pub value: Option<Matrix>,
    pub output: Matrix,
}

impl<'a> Binder<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        let storage = Storage { files: checkpoint.files.clone(), ..Storage::default() };
        Self { checkpoint, storage, used: HashSet::new() }
    }

    pub fn finish(self) -> Storage {
        self.storage
    }

    /// Chooses between a tensor's name in safetensors files and in GGUF.
    pub fn pick<T>(&self, safetensors: T, gguf: T) -> T {
        if self.checkpoint.is_gguf() { gguf } else { safetensors }
    }

    /// Names the tensors of a layer, given the ends of their safetensors and GGUF names.
    pub fn layer_names(&self, prefix: &str, layer: usize) -> impl Fn(&str, &str) -> String + use<> {
        let is_gguf = self.checkpoint.is_gguf();
        let start = self.pick(format!("{prefix}layers.{layer}"), format!("blk.{layer}"));
        move |safetensors, gguf| format!("{start}.{}", if is_gguf { gguf } else { safetensors })
    }

    /// Whether there is a tensor called `name` or `name.weight`.
    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.tensors.contains_key(&self.full_name(name))
    }

    pub fn vector(&mut self, name: &str, length: usize) -> Result<VectorId> {
        let name = self.full_name(name);
        let tensor = self.tensor(&name, Role::Vector)?;
        let float = tensor.dtype.float().ok_or_else(|| self.wrong_type(&name, tensor))?;
        self.check_shape(&name, tensor, &[], length)?;
        let length = (length * float.bytes()) as u64;
        let extent = Extent { file: tensor.file, offset: tensor.offset, length };
        self.storage.vectors.push((float, extent));
        Ok(VectorId(self.storage.vectors.len() - 1))
    }

    /// Finds a matrix of shape `[rows, columns]`, or a stack of `[experts, rows, columns]`.
    pub fn source(&mut self, name: &str, shape: &[usize], role: Role) -> Result<Source<'a>> {
        let (&columns, outer) = shape.split_last().expect("a matrix has dimensions");
        let codes_name = self.full_name(name);
        let codes = self.tensor(&codes_name, role)?;
        let mut planes = vec![codes];
        let format = match codes.dtype.format() {
            Some(format) => {
                self.check_shape(&codes_name, codes, outer, columns).map(|()| format)?
            }
            None if codes.dtype == DType::U32 => self.affine(name, shape, role, &mut planes)?,
            None => return Err(self.wrong_type(&codes_name, codes)),
        };
        self.check_multiple(&format!("`{name}`, with rows"), columns)?;
        let rows = outer[outer.len() - 1];
        Ok(Source { format, planes, stored_rows: rows, rows: 0..rows, columns })
    }

    /// The shapes of an MLX matrix give its bits and group size, which differ between tensors.
    fn affine(
        &mut self,
        name: &str,
        shape: &[usize],
        role: Role,
        planes: &mut Vec<&'a Tensor>,
    ) -> Result<Format> {
        let (&columns, outer) = shape.split_last().expect("a matrix has dimensions");
        let names = [".scales", ".biases"].map(|suffix| format!("{name}{suffix}"));
        let (codes, scales) = (planes[0], self.tensor(&names[0], role)?);
        let row_length = |tensor: &Tensor| tensor.shape.last().map_or(0, |&size| size as usize);
        let bits = row_length(codes).saturating_mul(32) / columns;
        let group = columns / row_length(scales).max(1);
        if ![4, 8].contains(&bits) || group != AFFINE_GROUP || !columns.is_multiple_of(group) {
            let what = format!("`{name}` at {bits} bits in groups of {group}");
            return Err(self.unsupported(what, "Use 4 or 8 bits in groups of 64."));
        }
        self.check_shape(name, codes, outer, columns * bits / 32)?;
        let float = scales.dtype.float().ok_or_else(|| self.wrong_type(&names[0], scales))?;
        for name in &names {
            let tensor = self.tensor(name, role)?;
            if tensor.dtype != scales.dtype {
                return Err(self.wrong_type(name, tensor));
            }
            self.check_shape(name, tensor, outer, columns / group)?;
            planes.push(tensor);
        }
        Ok(Format::Affine { bits, scales: float })
    }

    /// Binds an embedding or a head.
    pub fn slabs(&mut self, name: &str, vocabulary: usize, width: usize) -> Result<Vec<Slab>> {
        let source = self.source(name, &[vocabulary, width], Role::Dense)?;
        let row_bytes: usize = source.format.row_bytes(width).iter().sum();
        let rows = (SLAB_BYTES / row_bytes / 64).max(1) * 64;
        let slab = |first_token| {
            let part = source.rows(first_token..vocabulary.min(first_token + rows));
            let (unit, [matrix]) = self.unit([&part], 0);
            Slab { unit, first_token, matrix }
        };
        Ok((0..vocabulary).step_by(rows).map(slab).collect())
    }

    /// Binds the query, key, output and, if named, value matrices.
    pub fn projections(
        &mut self,
        [query, key, output]: [&str; 3],
        value: Option<&str>,
        heads: Heads,
        width: usize,
    ) -> Result<Projections> {
        self.check_multiple("attention with heads", heads.size)?;
        if !heads.query_heads.is_multiple_of(heads.kv_heads) {
            return Err(self.damaged("the query heads are not a multiple of the KV heads".into()));
        }
        let mut pieces = Vec::new();
        let mut bind = |name, shape: [usize; 2]| -> Result<Matrix> {
            Ok(self.source(name, &shape, Role::Dense)?.append_to(&mut pieces, 0))
        };
        let query = bind(query, [heads.query_width(), width])?;
        let key = bind(key, [heads.kv_width(), width])?;
        let value = value.map(|name| bind(name, [heads.kv_width(), width])).transpose()?;
        let output = bind(output, [width, heads.query_width()])?;
        Ok(Projections { unit: self.push_unit(pieces), query, key, value, output })
    }

    pub fn router(&mut self, name: &str, experts: usize, width: usize) -> Result<(UnitId, Matrix)> {
        let source = self.source(name, &[experts, width], Role::Router)?;
        let (unit, [matrix]) = self.unit([&source], 0);
        Ok((unit, matrix))
    }

    /// Binds the gate, up and down matrices of a dense MLP.
    pub fn mlp(
        &mut self,
        [gate, up, down]: [&str; 3],
        [hidden, width]: [usize; 2],
        activation: Activation,
    ) -> Result<(UnitId, Mlp)> {
        let gate = self.source(gate, &[hidden, width], Role::Dense)?;
        let up = self.source(up, &[hidden, width], Role::Dense)?;
        let down = self.source(down, &[width, hidden], Role::Dense)?;
        let (unit, [gate, up, down]) = self.unit([&gate, &up, &down], 0);
        Ok((unit, Mlp { gate, up, down, activation }))
    }

    /// Binds a layer's experts. Their gate and up matrices are either `fused`, gate first, or
    /// stacks of their own.
    pub fn experts(
        &mut self,
        layer: usize,
        fused: &str,
        [gate, up, down]: [&str; 3],
        [count, hidden, width]: [usize; 3],
        activation: Activation,
    ) -> Result<(Vec<UnitId>, Mlp)> {
        let role = Role::Experts { layer };
        let (gate, up) = if self.has(fused) {
            let both = self.source(fused, &[count, 2 * hidden, width], role)?;
            (both.rows(0..hidden), both.rows(hidden..2 * hidden))
        } else {
            let shape = [count, hidden, width];
            (self.source(gate, &shape, role)?, self.source(up, &shape, role)?)
        };
        let down = self.source(down, &[count, width, hidden], role)?;
        let (units, matrices): (_, Vec<_>) =
            (0..count).map(|expert| self.unit([&gate, &up, &down], expert)).unzip();
        let [gate, up, down] = matrices[0];
        Ok((units, Mlp { gate, up, down, activation }))
    }

    fn unit<const N: usize>(&mut self, parts: [&Source; N], slice: usize) -> (UnitId, [Matrix; N]) {
        let mut pieces = Vec::with_capacity(3 * N);
        let matrices = parts.map(|source| source.append_to(&mut pieces, slice));
        (self.push_unit(pieces), matrices)
    }

    fn push_unit(&mut self, pieces: Vec<Extent>) -> UnitId {
        self.storage.units.push(pieces);
        UnitId(self.storage.units.len() - 1)
    }

    fn full_name(&self, name: &str) -> String {
        match self.checkpoint.tensors.contains_key(name) {
            true => name.into(),
            false => format!("{name}.weight"),
        }
    }

    fn tensor(&mut self, name: &str, role: Role) -> Result<&'a Tensor> {
        let tensor = self.checkpoint.tensors.get(name);
        let tensor = tensor.ok_or_else(|| self.damaged(format!("the model lacks `{name}`")))?;
        if self.used.insert(name.into()) {
            let quantizable = !matches!(role, Role::Vector | Role::Router);
            self.storage.usage.push(Usage { tensor: name.into(), role, quantizable });
        }
        Ok(tensor)
    }

    fn check_shape(&self, name: &str, tensor: &Tensor, outer: &[usize], last: usize) -> Result<()> {
        let expected: Vec<u64> = outer.iter().chain([&last]).map(|&size| size as u64).collect();
        if tensor.shape == expected {
            return Ok(());
        }
        let found = &tensor.shape;
        Err(self.damaged(format!("it implies {expected:?} for `{name}`, which is {found:?}")))
    }

    fn check_multiple(&self, what: &str, size: usize) -> Result<()> {
        if size.is_multiple_of(LANE_MULTIPLE) {
            return Ok(());
        }
        Err(self.unsupported(format!("{what} of {size} values,"), "Use a multiple of 8."))
    }

    fn wrong_type(&self, name: &str, tensor: &Tensor) -> Error {
        let remedy = self.pick(
            "Use F32, F16, BF16 or MLX affine weights.",
            "Use a file of F32, F16, BF16, Q4_0 and Q8_0 tensors.",
        );
        self.unsupported(format!("the type {} of `{name}`", tensor.dtype.name()), remedy)
    }

    fn unsupported(&self, what: String, remedy: &str) -> Error {
        Error::unsupported(self.checkpoint.config.file(), what, remedy)
    }

    fn damaged(&self, problem: String) -> Error {
        Error::damaged(self.checkpoint.config.file(), problem)
    }
}

//! Models of one layer with random weights, in which any one block can be set apart. The
//! conformance suite and the check of a user's GPU run them.

mod graphs;

pub use self::graphs::SparseShape;
use crate::random::{encoded, lifelike_planes, noise};
use crate::spec::*;
use crate::{Extent, Float, Format, Fp8Scales, Ggml, Storage, Vector};

pub const VOCABULARY: usize = 90;
pub const F32: Format = Format::Float(Float::F32);

pub struct Synthetic {
    pub spec: Spec,
    pub storage: Storage,
    /// The only file.
    pub bytes: Vec<u8>,
}

impl Synthetic {
    /// Its layer adds nothing to the residual until it is given blocks.
    pub fn new(hidden_size: usize, embedding: Format) -> Self {
        let spec = Spec {
            vocabulary: VOCABULARY,
            embedding_scale: (hidden_size as f32).sqrt() / 4.0,
            ropes: vec![Rope::new(100.0, 8)],
            head: Head { norm: None, slices: Vec::new(), scale: 0.8, softcap: Some(9.0) },
            ..Spec::new("synthetic", hidden_size, 1 << 16, 1e-6)
        };
        let storage = Storage { files: vec!["weights".into()], ..Storage::default() };
        let mut model = Self { spec, storage, bytes: Vec::new() };
        model.spec.head.norm = Some(model.norm(hidden_size));
        model.spec.embedding = model.slices(embedding);
        model.spec.head.slices = model.slices(F32);
        let mixer = Mixer::Attention(model.idle_attention());
        model.spec.layers.push(Layer::new(mixer, None, None));
        model
    }

    /// Gives the head more tokens than the embedding has.
    pub fn widen_head(&mut self, vocabulary: usize) {
        let (unit, shape) = (self.unit(), [vocabulary - VOCABULARY, self.spec.hidden_size]);
        let matrix = self.matrix(F32, shape, None);
        self.spec.head.slices.push(VocabSlice { unit, first_token: VOCABULARY, matrix });
        self.spec.vocabulary = vocabulary;
    }

    pub fn layer(&mut self) -> &mut Layer {
        &mut self.spec.layers[0]
    }

    /// Values within `spread` of `middle`.
    pub fn vector(&mut self, count: usize, middle: f32, spread: f32) -> VectorId {
        let values = noise(self.bytes.len() as u64, count);
        let values = Vec::from_iter(values.iter().map(|value| middle + spread * value));
        let extent = self.append(&encoded(Float::F32, &values));
        let (format, length) = (Format::Float(Float::F32), extent.length as usize / 4);
        self.storage.vectors.push(Vector { format, extent, length });
        VectorId(self.storage.vectors.len() - 1)
    }

    pub fn norm(&mut self, count: usize) -> VectorId {
        self.vector(count, 1.0, 0.5)
    }

    /// Begins the unit that the next matrices go to.
    pub fn unit(&mut self) -> UnitId {
        self.storage.units.push(Vec::new());
        UnitId(self.storage.units.len() - 1)
    }

    pub fn matrix(&mut self, format: Format, shape: [usize; 2], bias: Option<Float>) -> Matrix {
        let (unit, seed) = (self.storage.units.len() - 1, self.bytes.len() as u64);
        let first_piece = self.storage.units[unit].len();
        let scaled = matches!(format, Format::Ggml(Ggml::NVFP4) | Format::Fp8(Fp8Scales::None));
        let matrix = Matrix { first_piece, bias, scaled, ..Matrix::plain(format, shape) };
        let biases = bias.map(|float| encoded(float, &noise(seed, matrix.rows)));
        let scale = scaled.then(|| encoded(Float::F32, &[0.7]));
        for piece in lifelike_planes(&matrix, seed).into_iter().chain(biases).chain(scale) {
            let extent = self.append(&piece);
            self.storage.units[unit].push(extent);
        }
        matrix
    }

    pub fn attention(&mut self, shape: Heads, bias: Option<Float>) -> Attention {
        let hidden_size = self.spec.hidden_size;
        Attention {
            unit: self.unit(),
            norm: Some(self.norm(hidden_size)),
            query: self.matrix(F32, [shape.query_heads * shape.query_stride(), hidden_size], bias),
            kv: KvSource::Own,
            key: Some(self.matrix(F32, [shape.kv_width(), hidden_size], bias)),
            value: Some(self.matrix(F32, [shape.kv_width(), hidden_size], bias)),
            output: self.matrix(F32, [hidden_size, shape.query_width()], bias),
            shape,
            query_norm: None,
            key_norm: None,
            value_norm: false,
            rope: 0,
            score_scale: 2.0 / (shape.size as f32).sqrt(),
            window: None,
            two_way: false,
            sinks: None,
            output_norm: None,
            branch_scale: 3.0,
            replaces: false,
        }
    }

    /// The smallest, which adds nothing.
    pub fn idle_attention(&mut self) -> Attention {
        let shape = Heads { query_heads: 1, kv_heads: 1, size: 8, gated: false };
        Attention { branch_scale: 0.0, ..self.attention(shape, None) }
    }

    pub fn delta(&mut self, shape: DeltaHeads) -> Delta {
        let hidden_size = self.spec.hidden_size;
        Delta {
            unit: self.unit(),
            norm: Some(self.norm(hidden_size)),
            qkv: [2 * shape.key_width(), shape.value_width()]
                .map(|rows| self.matrix(F32, [rows, hidden_size], None))
                .into(),
            gate: vec![self.matrix(F32, [shape.value_width(), hidden_size], None)],
            decay: vec![self.matrix(F32, [shape.value_heads, hidden_size], None)],
            beta: vec![self.matrix(F32, [shape.value_heads, hidden_size], None)],
            output: self.matrix(F32, [hidden_size, shape.value_width()], None),
            shape,
            convolution: self.vector(shape.taps * shape.channels(), 0.0, 1.0),
            decay_rates: self.vector(shape.value_heads, -0.2, 0.19),
            decay_biases: self.vector(shape.value_heads, 0.0, 3.0),
            head_norm: self.norm(shape.value_size),
            sigmoid_gate: false,
        }
    }

    /// With a bias it is like gpt-oss's, whose gates and up values alternate and are cut off.
    pub fn mlp(&mut self, format: Format, intermediate_size: usize, bias: Option<Float>) -> Mlp {
        let (hidden_size, fused) = (self.spec.hidden_size, usize::from(bias.is_some()));
        let cut_off = Activation { linear: 1.702, cubic: 0.0, shift: 1.0, limit: 1.5 };
        Mlp {
            gate: self.matrix(format, [intermediate_size << fused, hidden_size], bias),
            up: bias.is_none().then(|| self.matrix(format, [intermediate_size, hidden_size], None)),
            down: self.matrix(format, [hidden_size, intermediate_size], bias),
            activation: [Activation::GELU, cut_off][fused],
        }
    }

    pub fn dense(&mut self, format: Format, intermediate_size: usize) -> Dense {
        let (unit, norm) = (self.unit(), Some(self.norm(self.spec.hidden_size)));
        Dense {
            unit,
            norm,
            mlp: self.mlp(format, intermediate_size, None),
            output_gate: None,
            output_norm: None,
        }
    }

    pub fn experts(
        &mut self,
        [top_k, count]: [usize; 2],
        format: Format,
        bias: Option<Float>,
    ) -> Experts {
        let hidden_size = self.spec.hidden_size;
        let (unit, norm) = (self.unit(), Some(self.norm(hidden_size)));
        let plain =
            Router::softmax(unit, norm, self.matrix(F32, [count, hidden_size], bias), top_k);
        let router = Router { scale: 0.7, expert_scales: Some(self.norm(count)), ..plain };
        let each = (0..count).map(|_| (self.unit(), self.mlp(format, 32, bias)));
        let (units, mlps): (_, Vec<_>) = each.unzip();
        Experts {
            router,
            units,
            norm: Some(self.norm(hidden_size)),
            mlp: mlps[0],
            output_norm: None,
        }
    }

    fn slices(&mut self, format: Format) -> Vec<VocabSlice> {
        let slice = |tokens: std::ops::Range<usize>| VocabSlice {
            unit: self.unit(),
            first_token: tokens.start,
            matrix: self.matrix(format, [tokens.len(), self.spec.hidden_size], None),
        };
        [0..67, 67..VOCABULARY].map(slice).into()
    }

    /// Each piece is one byte further out of line, as those of a source file may be.
    fn append(&mut self, piece: &[u8]) -> Extent {
        self.bytes.push(0xff);
        self.bytes.extend(piece);
        let length = piece.len() as u64;
        Extent { file: 0, offset: self.bytes.len() as u64 - length, length }
    }
}

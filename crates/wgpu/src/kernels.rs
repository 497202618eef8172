//! The shaders, and the constants that specialise them.

use siskin_model::{Delta, DeltaHeads, Float, Format, Heads, IQ4_VALUES, MXFP4_VALUES};

use crate::device::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Embed(Format),
    MatrixVector(Format),
    MatrixMatrix(Format),
    Heads(Heads),
    Attend(Heads),
    Combine(Heads),
    Convolve(DeltaHeads),
    Recur(DeltaHeads),
    FinishDelta(DeltaHeads),
    Norm,
    Gate,
    Fold,
    Soften,
}

impl Kernel {
    pub fn compile(self, device: &Device) -> wgpu::ComputePipeline {
        let label = format!("{self:?}");
        let module = device.raw.create_shader_module(wgpu::ShaderModuleDescriptor {
            label: Some(&label),
            source: wgpu::ShaderSource::Wgsl(self.source().into()),
        });
        device.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(&label),
            layout: Some(&device.pipeline_layout),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        })
    }

    fn source(self) -> String {
        let (prelude, body) = match self {
            Self::Embed(format) => (decoder(format), include_str!("shaders/embed.wgsl")),
            Self::MatrixVector(format) => {
                (product(format), include_str!("shaders/matrix_vector.wgsl"))
            }
            Self::MatrixMatrix(format) => {
                (product(format), include_str!("shaders/matrix_matrix.wgsl"))
            }
            Self::Heads(heads) => (shape(heads), include_str!("shaders/heads.wgsl")),
            Self::Attend(heads) => (shape(heads), include_str!("shaders/attend.wgsl")),
            Self::Combine(heads) => (shape(heads), include_str!("shaders/combine.wgsl")),
            Self::Convolve(heads) => {
                (delta_shape(heads), include_str!("shaders/delta/convolve.wgsl"))
            }
            Self::Recur(heads) => (delta_shape(heads), include_str!("shaders/delta/recur.wgsl")),
            Self::FinishDelta(heads) => {
                (delta_shape(heads), include_str!("shaders/delta/finish.wgsl"))
            }
            Self::Norm => (String::new(), include_str!("shaders/norm.wgsl")),
            Self::Gate => (String::new(), include_str!("shaders/gate.wgsl")),
            Self::Fold => (String::new(), include_str!("shaders/fold.wgsl")),
            Self::Soften => (String::new(), include_str!("shaders/soften.wgsl")),
        };
        [include_str!("shaders/common.wgsl"), &prelude, body].concat()
    }
}

fn product(format: Format) -> String {
    decoder(format) + include_str!("shaders/jobs.wgsl")
}

/// Defines `decode` for one format.
fn decoder(format: Format) -> String {
    let planar = |float: Float, bits: usize, group: usize| {
        format!("const FLOAT = {float:?}; const BITS = {bits}u; const GROUP = {group}u;\n")
            + include_str!("shaders/formats/planar.wgsl")
    };
    let (function, definitions) = match format {
        Format::Float(float) => ("floats", planar(float, 8, 8)),
        Format::Transposed(float) => ("transposed", planar(float, 8, 8)),
        Format::Affine { bits, group, scales } => ("affine", planar(scales, bits, group)),
        Format::Mxfp4 => ("mxfp4", planar(Float::F32, 4, 32)),
        Format::Ggml(kind) => {
            let (values, bytes) = kind.block();
            let block = format!(
                "const BLOCK_OCTETS = {values}u / 8; const BLOCK_BYTES = {bytes}u;
                fn decode_block(block: u32, at: u32) -> mat2x4<f32> {{ return {kind:?}(block, at); }}\n"
            );
            ("ggml", block + include_str!("shaders/formats/ggml.wgsl"))
        }
    };
    let [iq4, mxfp4] = [IQ4_VALUES, MXFP4_VALUES].map(|values| {
        let [a, b, c, d]: [u32; 4] = bytemuck::cast(values);
        format!("vec4({a}u, {b}u, {c}u, {d}u)")
    });
    format!(
        "{}{definitions}const IQ4_VALUES = {iq4}; const MXFP4_VALUES = {mxfp4};
        fn decode(m: Matrix, row: u32, octet: u32) -> mat2x4<f32> {{ return {function}(m, row, octet); }}\n",
        include_str!("shaders/formats/common.wgsl"),
    )
}

fn shape(heads: Heads) -> String {
    let (Heads { query_heads, kv_heads, size, .. }, stride) = (heads, heads.query_stride());
    format!(
        "const QUERY_HEADS = {query_heads}u; const KV_HEADS = {kv_heads}u; const SIZE = {size}u;
        const GROUP = QUERY_HEADS / KV_HEADS; const QUERY_STRIDE = {stride}u;\n"
    )
}

fn delta_shape(heads: DeltaHeads) -> String {
    let DeltaHeads { key_heads, key_size, value_heads, value_size, taps, alternating } = heads;
    format!(
        "const KEY_HEADS = {key_heads}u; const KEY_SIZE = {key_size}u; const TAPS = {taps}u;
        const VALUE_HEADS = {value_heads}u; const VALUE_SIZE = {value_size}u;
        const KEY_WIDTH = KEY_HEADS * KEY_SIZE; const VALUE_WIDTH = VALUE_HEADS * VALUE_SIZE;
        const CHANNELS = 2 * KEY_WIDTH + VALUE_WIDTH; const ALTERNATING = {alternating};
        const LENGTH_EPSILON = {:e}f;\n",
        Delta::LENGTH_EPSILON
    )
}

//! The shaders, and the constants that specialise them.

use siskin_model::{Float, Format, Heads};

use crate::device::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Embed(Format),
    MatrixVector(Format),
    MatrixMatrix(Format),
    Heads(Heads),
    Attend(Heads),
    Combine(Heads),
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
                (decoder(format), include_str!("shaders/matrix_vector.wgsl"))
            }
            Self::MatrixMatrix(format) => {
                (decoder(format), include_str!("shaders/matrix_matrix.wgsl"))
            }
            Self::Heads(heads) => (shape(heads), include_str!("shaders/heads.wgsl")),
            Self::Attend(heads) => (shape(heads), include_str!("shaders/attend.wgsl")),
            Self::Combine(heads) => (shape(heads), include_str!("shaders/combine.wgsl")),
            Self::Norm => (String::new(), include_str!("shaders/norm.wgsl")),
            Self::Gate => (String::new(), include_str!("shaders/gate.wgsl")),
            Self::Fold => (String::new(), include_str!("shaders/fold.wgsl")),
            Self::Soften => (String::new(), include_str!("shaders/soften.wgsl")),
        };
        [include_str!("shaders/common.wgsl"), &prelude, body].concat()
    }
}

fn decoder(format: Format) -> String {
    let (function, float) = match format {
        Format::Float(float) => ("floats", float),
        Format::Q4_0 => ("q4_0", Float::F16),
        Format::Q8_0 => ("q8_0", Float::F16),
        Format::Affine { bits: 4, scales } => ("affine4", scales),
        Format::Affine { scales, .. } => ("affine8", scales),
    };
    format!(
        "{}const FLOAT = {float:?};
        fn decode(planes: vec3<u32>, octet: u32) -> mat2x4<f32> {{ return {function}(planes, octet); }}\n",
        include_str!("shaders/formats.wgsl"),
    )
}

fn shape(heads: Heads) -> String {
    let Heads { query_heads, kv_heads, size } = heads;
    format!(
        "const QUERY_HEADS = {query_heads}u; const KV_HEADS = {kv_heads}u; const SIZE = {size}u;
        const GROUP = QUERY_HEADS / KV_HEADS;\n"
    )
}

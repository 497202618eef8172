//! The shaders, and the constants that specialise them.

use siskin_gpu::Kernel;
use siskin_model::{Delta, DeltaHeads, Format, Grid, Heads, IQ4_VALUES, MXFP4_VALUES};

use crate::geometry::{GemvShape, SHORT_ROW, SMALL_TEAM, matrices, rows, team};
use crate::tuning::{Matrices, Tuning};
use crate::unroll::unroll;

macro_rules! shaders {
    ($($name:literal),*) => {
        concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),*)
    };
}

pub fn compile(
    kernel: &Kernel,
    tuning: Tuning,
    device: &wgpu::Device,
    layout: &wgpu::PipelineLayout,
) -> wgpu::ComputePipeline {
    let label = format!("{} {:?}", kernel.name(), kernel.shape());
    let source = wgpu::ShaderSource::Wgsl(source(kernel, tuning).into());
    // Counting a loop's turns would keep the driver from unrolling it.
    let checks = wgpu::ShaderRuntimeChecks {
        force_loop_bounding: false,
        int_div_checks: false,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    let module = wgpu::ShaderModuleDescriptor { label: Some(&label), source };
    #[allow(unsafe_code)]
    // SAFETY: every loop of the shaders is counted, and every divisor is a size, which is never zero.
    let module = unsafe { device.create_shader_module_trusted(module, checks) };
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: Some(&label),
        layout: Some(layout),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: false,
        },
        cache: None,
    })
}

/// Whether it writes to its own buffer, and not only to the scratch.
pub fn writes_data(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Rope(..) | Kernel::Store(_) | Kernel::Conv(..) | Kernel::DeltaRule(..))
}

fn source(kernel: &Kernel, tuning: Tuning) -> String {
    let mut enabled = "";
    let (mut threads, mut team) = (tuning.threads, team(tuning));
    let (prelude, body) = match *kernel {
        Kernel::Embed(format, _) => (decoder(format), shaders!("jobs", "embed")),
        Kernel::Gemv(format, params) => {
            let GemvShape { inputs, pass, rows, turns } = GemvShape::new(format, params, tuning);
            let loads = inputs.max(2);
            let shape = format!(
                "const INPUTS = {inputs}u; const PASS = {pass}u; const LOADS = {loads}u;
                const ROWS = {rows}u; const TURNS = {turns}u;
                const SHORT_ROW = {SHORT_ROW}u; const SMALL_TEAM = {SMALL_TEAM}u;\n"
            );
            (decoder(format) + &shape, shaders!("jobs", "operand", "gemv"))
        }
        Kernel::Gemm(format, _) => match matrices(format, tuning) {
            None => (decoder(format), shaders!("jobs", "operand", "gemm")),
            Some(Matrices { side, lanes }) => {
                (threads, team) = (8 * lanes, lanes);
                enabled = "enable f16; enable wgpu_cooperative_matrix;\n";
                (
                    decoder(format) + &tiles(side, lanes),
                    shaders!("jobs", "operand", "gemm_cooperative"),
                )
            }
        },
        Kernel::Materialize(_) => (String::new(), shaders!("operand", "materialize")),
        Kernel::Rope(heads, _) => (shape(heads), shaders!("rows", "rope")),
        Kernel::Attention(heads, _) => {
            let rows = rows(kernel, tuning);
            let vectors = rows * heads.group() as u32;
            let counts = format!("const ROWS = {rows}u; const VECTORS = {vectors}u;\n");
            (counts + &shape(heads), shaders!("rows", "attention"))
        }
        Kernel::Combine(heads, _) => (shape(heads), shaders!("rows", "combine")),
        Kernel::Conv(heads, _) => (delta_shape(heads), shaders!("delta/conv")),
        Kernel::DeltaRule(heads, _) => (delta_shape(heads), shaders!("delta/delta_rule")),
        Kernel::GatedNorm(heads, _) => (delta_shape(heads), shaders!("delta/gated_norm")),
        Kernel::TopK(_) => (String::new(), shaders!("top_k")),
        Kernel::WeightedSum(_) => (String::new(), shaders!("weighted_sum")),
        Kernel::AddResidual(_) => (String::new(), shaders!("add_residual")),
        Kernel::Softcap(_) => (String::new(), shaders!("logits/softcap")),
        Kernel::Summarize(_) => (String::new(), shaders!("logits/common", "logits/summarize")),
        Kernel::Shortlist(_) => (String::new(), shaders!("logits/common", "logits/shortlist")),
        Kernel::Receipt(_) => (String::new(), shaders!("receipt")),
        Kernel::Map(_) => (String::new(), shaders!("graph/common", "graph/map")),
        Kernel::Norm(_) => (String::new(), shaders!("graph/common", "graph/norm")),
        Kernel::Rotate(_) => (String::new(), shaders!("graph/common", "graph/rotate")),
        Kernel::Store(_) => (String::new(), shaders!("graph/common", "graph/store")),
        Kernel::Pool(_) => (String::new(), shaders!("graph/common", "graph/pool")),
        Kernel::Score(_) => (String::new(), shaders!("graph/common", "graph/score")),
        Kernel::Select(_) => (String::new(), shaders!("graph/common", "graph/select")),
        Kernel::Attend(_) => (String::new(), shaders!("graph/common", "graph/attend")),
        Kernel::Connect(_) => (String::new(), shaders!("graph/common", "graph/connect")),
    };
    let sums = tuning.subgroup.map_or(shaders!("sums/plain"), |_| shaders!("sums/subgroups"));
    let data = if writes_data(kernel) { shaders!("data/write") } else { shaders!("data/read") };
    let common = shaders!("params", "common");
    let sizes = format!("const THREADS = {threads}u; const TEAM = {team}u;\n");
    unroll(&[enabled, &sizes, common, data, sums, &prelude, body].concat())
}

/// Defines cooperative matrices, and the tile that they are loaded from. A side of 8 is Metal's.
fn tiles(side: u32, lanes: u32) -> String {
    let (matrix, sides, share) = (format!("coop_mat{side}x{side}"), 32 / side, 4 * side / lanes);
    let tile = if side == 8 { shaders!("tiles/plain") } else { shaders!("tiles/packed") };
    format!(
        "const SIDE = {side}u; const SIDES = {sides}u; const SHARE = {share}u;
        alias Left = {matrix}<f16, A>; alias Right = {matrix}<f16, B>; alias Sums = {matrix}<f32, C>;
        {tile}"
    )
}

/// Defines `octet_in_run` for one format.
fn decoder(format: Format) -> String {
    let planar = |float: usize, bits: usize, group: usize| {
        format!("const FLOAT = {float}u; const BITS = {bits}u; const GROUP = {group}u;\n")
            + include_str!("shaders/formats/planar.wgsl")
    };
    let (function, definitions) = match format {
        Format::Float(float) => ("floats", planar(float as usize, 8, 32)),
        Format::Transposed(float) => ("transposed", planar(float as usize, 8, 32)),
        Format::Affine { bits, group, scales } => ("affine", planar(scales as usize, bits, group)),
        Format::Mxfp4 => ("mxfp4", planar(0, 4, 32)),
        Format::Fp8(scales) => ("fp8", planar(scales.number(), 8, 32)),
        Format::Ggml(kind) => {
            let (values, bytes) = kind.block();
            let block = format!(
                "const BLOCK_RUNS = {values}u / 32; const BLOCK_BYTES = {bytes}u;
                fn decode_block(block: u32, at: u32) -> Octet {{ return {kind:?}(block, at); }}\n"
            );
            let grid = kind.grid().map_or(String::new(), |Grid { start, levels }| {
                let [low, high]: [u32; 2] = bytemuck::cast(levels);
                format!("const GRID = {start}u; const LEVELS = vec4({low}u, {high}u, 0u, 0u);\n")
                    + include_str!("shaders/formats/grids.wgsl")
            });
            ("ggml", block + &grid + include_str!("shaders/formats/ggml.wgsl"))
        }
    };
    let run = if format.block() == 1 { 1 } else { 4 };
    let [iq4, mxfp4] = [IQ4_VALUES, MXFP4_VALUES].map(|values| {
        let [a, b, c, d]: [u32; 4] = bytemuck::cast(values);
        format!("vec4({a}u, {b}u, {c}u, {d}u)")
    });
    format!(
        "{}{definitions}const IQ4_VALUES = {iq4}; const MXFP4_VALUES = {mxfp4};
        const RUN = {run}u;
        fn octet_in_run(m: Matrix, row: u32, run: u32, part: u32) -> Octet {{
            return {function}(m, row, run, part);
        }}\n",
        include_str!("shaders/formats/common.wgsl"),
    )
}

fn shape(heads: Heads) -> String {
    let (Heads { query_heads, kv_heads, size, .. }, stride) = (heads, heads.query_stride());
    format!(
        "const QUERY_HEADS = {query_heads}u; const KV_HEADS = {kv_heads}u; const SIZE = {size}u;
        const GROUP = QUERY_HEADS / KV_HEADS; const QUERY_STRIDE = {stride}u;
        const PARTIAL_FLOATS = SIZE + 4;\n"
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

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use naga::TypeInner;
    use naga::back::msl;
    use naga::valid::{ValidationFlags, Validator};
    use siskin_gpu::params::{AttentionParams, LAYOUTS, MatmulParams};
    use siskin_model::testing::formats;

    use super::*;

    /// Every kernel, for every format, and at the shapes of the catalog's models.
    fn every_kernel() -> Vec<Kernel> {
        fn zero<T: Zeroable>() -> T {
            T::zeroed()
        }
        let mut all = vec![
            Kernel::Materialize(zero()),
            Kernel::TopK(zero()),
            Kernel::WeightedSum(zero()),
            Kernel::AddResidual(zero()),
            Kernel::Softcap(zero()),
            Kernel::Summarize(zero()),
            Kernel::Shortlist(zero()),
            Kernel::Receipt(zero()),
            Kernel::Map(zero()),
            Kernel::Norm(zero()),
            Kernel::Rotate(zero()),
            Kernel::Store(zero()),
            Kernel::Pool(zero()),
            Kernel::Score(zero()),
            Kernel::Select(zero()),
            Kernel::Attend(zero()),
            Kernel::Connect(zero()),
        ];
        for format in formats() {
            all.push(Kernel::Embed(format, zero()));
            all.push(Kernel::Gemm(format, zero()));
            let gemv =
                |fewest_inputs| Kernel::Gemv(format, MatmulParams { fewest_inputs, ..zero() });
            all.extend([1, 2, 4].map(gemv));
        }
        let shapes = [(16, 8, 256), (16, 2, 512), (16, 2, 256), (32, 4, 128), (64, 8, 64)];
        for (query_heads, kv_heads, size) in shapes {
            let heads = Heads { query_heads, kv_heads, size, gated: (kv_heads, size) == (2, 256) };
            all.extend([Kernel::Rope(heads, zero()), Kernel::Attention(heads, zero())]);
            all.push(Kernel::Attention(heads, AttentionParams { consecutive: 1, ..zero() }));
            all.push(Kernel::Combine(heads, zero()));
        }
        let heads = DeltaHeads {
            key_heads: 16,
            key_size: 128,
            value_heads: 32,
            value_size: 128,
            taps: 4,
            alternating: false,
        };
        all.extend([Kernel::Conv(heads, zero()), Kernel::DeltaRule(heads, zero())]);
        all.push(Kernel::GatedNorm(heads, zero()));
        all
    }

    /// Returns the source in Metal's language, once it is known to fit a Mac's threadgroup memory.
    fn translate_for_metal(source: &str, label: &str) -> String {
        let module = naga::front::wgsl::parse_str(source);
        let module = module.unwrap_or_else(|it| panic!("{label}: {}", it.emit_to_string(source)));
        let mut validator = Validator::new(ValidationFlags::all(), msl::supported_capabilities());
        validator.subgroup_stages(naga::valid::ShaderStages::COMPUTE);
        validator.subgroup_operations(naga::valid::SubgroupOperationSet::all());
        let info = validator.validate(&module).unwrap_or_else(|it| panic!("{label}: {it:?}"));
        let used = module.global_variables.iter().filter(|&(handle, variable)| {
            variable.space == naga::AddressSpace::WorkGroup
                && !info.get_entry_point(0)[handle].is_empty()
        });
        let bytes: u32 = used.map(|(_, it)| module.types[it.ty].inner.size(module.to_ctx())).sum();
        assert!(bytes <= 32 << 10, "{label} takes {bytes} bytes of threadgroup memory");

        let options = msl::Options { lang_version: (3, 0), ..Default::default() };
        let written = msl::write_string(&module, &info, &options, &Default::default());
        let (text, entry_points) = written.unwrap_or_else(|it| panic!("{label}: {it}"));
        assert!(entry_points.entry_point_names[0].is_ok(), "{label}");
        text
    }

    #[test]
    fn every_shader_that_a_mac_may_get_translates_to_metal() {
        let on_a_mac = |side| Tuning::new(wgpu::Backend::Metal, 4, 32, side);
        for side in [Some(8), None] {
            let text = translate_for_metal(&crate::probe::source(side), "the probe");
            assert!(text.contains("threads_per_simdgroup"));
        }
        for tuning in [on_a_mac(Some(8)), on_a_mac(None), Tuning::PLAIN] {
            for kernel in every_kernel() {
                let label = format!("{} {:?} {tuning:?}", kernel.name(), kernel.shape());
                let text = translate_for_metal(&source(&kernel, tuning), &label);
                match kernel {
                    Kernel::Gemv(..) => {
                        let shuffles = text.contains("simd_shuffle_xor");
                        assert_eq!(shuffles, tuning.subgroup.is_some(), "{label}");
                    }
                    Kernel::Gemm(format, _) => {
                        let cooperates = text.contains("simdgroup_multiply_accumulate");
                        assert_eq!(cooperates, matrices(format, tuning).is_some(), "{label}");
                    }
                    _ => {}
                }
            }
        }
    }

    #[test]
    fn the_shaders_declare_the_structs_as_the_host_does() {
        let module = naga::front::wgsl::parse_str(shaders!("params")).unwrap();
        let structs = Vec::from_iter(module.types.iter().filter_map(|(_, it)| match &it.inner {
            TypeInner::Struct { members, span } => Some((it.name.as_deref()?, members, *span)),
            _ => None,
        }));
        assert_eq!(structs.len(), LAYOUTS.len());
        for ((name, members, bytes), layout) in structs.into_iter().zip(LAYOUTS) {
            let fields = Vec::from_iter(members.iter().map(|member| {
                let kind = &module.types[member.ty];
                let kind = kind.name.as_deref().unwrap_or(match kind.inner {
                    TypeInner::Scalar(naga::Scalar::U32) => "u32",
                    TypeInner::Scalar(naga::Scalar::F32) => "f32",
                    _ => "something else",
                });
                (member.name.as_deref().unwrap(), kind, member.offset as usize)
            }));
            assert_eq!(
                (name, bytes as usize, &fields[..]),
                (layout.name, layout.bytes, layout.fields)
            );
        }
    }
}

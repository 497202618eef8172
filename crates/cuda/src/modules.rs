//! The PTX, which the driver compiles when a kernel of it is first needed.

use std::collections::HashMap;
use std::ffi::CString;

use cudarc::driver::sys::{CUfunction, CUmodule};
use siskin_gpu::{Dispatch, Shape};
use siskin_model::Format;

use crate::driver::{Result, ask, call};
use crate::launch::entry_point;
use crate::target::Target;

macro_rules! embedded {
    ($($name:ident)*) => {
        &[$((stringify!($name), include_str!(concat!("../ptx/", stringify!($name), ".ptx")))),*]
    };
}

const PTX: &[(&str, &str)] = embedded! {
    layers mxfp4 fp8 affine_2 affine_3 affine_4 affine_5 affine_6 affine_8
    floats_f32 floats_f16 floats_bf16 transposed_f32 transposed_f16 transposed_bf16
    ggml_q4_0 ggml_q4_1 ggml_q5_0 ggml_q5_1 ggml_q8_0 ggml_iq4_nl ggml_mxfp4
    ggml_q2_k ggml_q3_k ggml_q4_k ggml_q5_k ggml_q6_k ggml_iq4_xs ggml_q2_0 ggml_nvfp4
    ggml_iq1_s ggml_iq1_m ggml_iq2_xxs ggml_iq2_xs ggml_iq2_s ggml_iq3_xxs ggml_iq3_s
};

#[derive(Default)]
pub struct Modules {
    loaded: HashMap<String, CUmodule>,
    functions: HashMap<(&'static str, Shape), CUfunction>,
}

impl Modules {
    /// # Safety
    ///
    /// The same context must be current in every call, and when this is dropped.
    pub unsafe fn function(&mut self, dispatch: &Dispatch, target: Target) -> Result<CUfunction> {
        let key @ (entry, shape) = (entry_point(dispatch), dispatch.kernel.shape());
        if let Some(&function) = self.functions.get(&key) {
            return Ok(function);
        }
        let name = match shape {
            Shape::Weights(format) => module_name(format),
            _ => "layers".into(),
        };
        let entry = CString::new(entry).expect("a name is text");
        if !self.loaded.contains_key(&name) {
            let text = CString::new(target.specialise(ptx(&name))).expect("PTX is text");
            // SAFETY: the text ends in a zero.
            self.loaded
                .insert(name.clone(), unsafe { ask!(cuModuleLoadData(text.as_ptr().cast())) }?);
        }
        // SAFETY: the module is loaded.
        let function = unsafe { ask!(cuModuleGetFunction(self.loaded[&name], entry.as_ptr())) }?;
        Ok(*self.functions.entry(key).or_insert(function))
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        // SAFETY: each was loaded here, and is unloaded once.
        self.loaded.drain().for_each(|(_, module)| drop(unsafe { call!(cuModuleUnload(module)) }));
    }
}

fn ptx(module: &str) -> &'static str {
    PTX.iter().find(|(name, _)| *name == module).expect("every format has a module").1
}

fn module_name(format: Format) -> String {
    match format {
        Format::Float(float) => format!("floats_{float:?}"),
        Format::Transposed(float) => format!("transposed_{float:?}"),
        Format::Ggml(kind) => format!("ggml_{kind:?}"),
        Format::Affine { bits, .. } => format!("affine_{bits}"),
        Format::Mxfp4 => "mxfp4".into(),
        Format::Fp8(_) => "fp8".into(),
    }
    .to_lowercase()
}

#[cfg(test)]
mod tests {
    use siskin_gpu::params::LAYOUTS;

    use super::*;

    #[test]
    fn every_format_has_its_kernels() {
        for format in siskin_model::testing::formats() {
            for name in ["embed", "gemv", "gemv_batch", "gemm"] {
                assert!(
                    ptx(&module_name(format)).contains(&format!(".entry {name}(")),
                    "{format:?}"
                );
            }
        }
    }

    #[test]
    fn every_kernel_awaits_the_one_before_it() {
        for kernel in PTX.iter().flat_map(|(_, ptx)| ptx.split(".entry ").skip(1)) {
            assert!(kernel.contains("griddepcontrol.wait"), "{}", &kernel[..30]);
        }
    }

    /// C++ lays out fields of four bytes as they are declared.
    #[test]
    fn the_kernels_declare_the_structs_as_the_host_does() {
        let source = include_str!("../kernels/params.cuh");
        let declarations = Vec::from_iter(source.split("\nstruct ").skip(1));
        assert_eq!(declarations.len(), LAYOUTS.len());
        for (declaration, layout) in declarations.into_iter().zip(LAYOUTS) {
            let (name, body) = declaration.split_once(" {").unwrap();
            let (mut fields, mut bytes) = (Vec::new(), 0);
            for field in body.split_once("};").unwrap().0.trim().split_terminator(';') {
                let (kind, field) = field.trim().split_once(' ').unwrap();
                fields.push((field, kind, bytes));
                bytes += LAYOUTS.iter().find(|it| it.name == kind).map_or(4, |it| it.bytes);
            }
            assert_eq!((name, bytes, &fields[..]), (layout.name, layout.bytes, layout.fields));
        }
    }
}

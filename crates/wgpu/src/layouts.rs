//! The bindings that the shaders declare, in `common.wgsl` and in `data/`.

use siskin_gpu::params;
use wgpu::{BindGroupLayout, Device};

pub struct Layouts {
    /// The scratch, the vectors and the tables, and then the first two again.
    pub common: BindGroupLayout,
    /// For kernels that read a buffer of weights or caches, and for those that write one.
    pub reading: Layout,
    pub writing: Layout,
}

pub struct Layout {
    pub pipeline: wgpu::PipelineLayout,
    pub data: BindGroupLayout,
    /// How many times that binds its buffer.
    pub bindings: usize,
}

impl Layouts {
    pub fn new(device: &Device) -> Self {
        let common = storage(device, &[false, true, true, false, true]);
        let layout = |read_only: &[bool]| {
            let data = storage(device, read_only);
            let pipeline = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label: None,
                bind_group_layouts: &[Some(&common), Some(&data)],
                immediate_size: params::MAX_BYTES as u32,
            });
            Layout { pipeline, data, bindings: read_only.len() }
        };
        Self { reading: layout(&[true, true]), writing: layout(&[false]), common }
    }
}

fn storage(device: &Device, read_only: &[bool]) -> BindGroupLayout {
    let entries = (0..).zip(read_only).map(|(binding, &read_only)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only },
            has_dynamic_offset: false,
            min_binding_size: None,
        },
        count: None,
    });
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &Vec::from_iter(entries),
    })
}

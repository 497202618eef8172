//! Finds the tensors that make up one matrix, and tells its format from them.

use std::ops::Range;

use super::Binder;
use crate::format::{AFFINE_BITS, AFFINE_GROUPS};
use crate::{
    DType, Extent, FP8_BLOCK, Float, Format, Fp8Scales, Matrix, Result, Role, Tensor, Usage,
};

/// Some rows of a stored matrix, which may be one of a stack.
#[derive(Clone)]
pub(super) struct Source<'a> {
    pub format: Format,
    planes: Vec<&'a Tensor>,
    bias: Option<(Float, &'a Tensor)>,
    /// An f32 for each slice.
    scale: Option<&'a Tensor>,
    slice: usize,
    stored_rows: usize,
    rows: Range<usize>,
    columns: usize,
}

impl Source<'_> {
    pub fn slice(&self, slice: usize) -> Self {
        Self { slice, ..self.clone() }
    }

    /// Some bytes of this slice of a tensor, whose slices have `slice_bytes`.
    fn extent(&self, tensor: &Tensor, bytes: Range<usize>, slice_bytes: usize) -> Extent {
        let start = tensor.offset + self.slice as u64 * tensor.stride.unwrap_or(slice_bytes as u64);
        Extent { file: tensor.file, offset: start + bytes.start as u64, length: bytes.len() as u64 }
    }
}

type Planes<'a> = (Format, Vec<&'a Tensor>);

impl<'a> Binder<'a> {
    /// Some rows of a whole matrix.
    pub(super) fn rows(&self, source: &Source<'a>, rows: Range<usize>) -> Result<Source<'a>> {
        if !rows.start.is_multiple_of(source.format.block_rows()) {
            let what = format!("an FP8 matrix that must be cut at row {}", rows.start);
            return Err(self.unsupported(what, "Use a GGUF copy of the model."));
        }
        Ok(Source { rows, ..source.clone() })
    }

    /// Adds a matrix to the open unit.
    pub(super) fn append(&mut self, source: &Source) -> Matrix {
        let Source { format, columns, bias, scale, stored_rows, ref rows, .. } = *source;
        let pieces = self.storage.units.last_mut().expect("a unit is open");
        let first_piece = pieces.len();
        pieces.reserve_exact(3 + usize::from(bias.is_some()) + usize::from(scale.is_some()));
        let [own, all] =
            [rows.clone(), 0..stored_rows].map(|rows| format.plane_ranges(rows, columns));
        let planes = source.planes.iter().zip(own).zip(all);
        pieces.extend(planes.map(|((tensor, own), all)| source.extent(tensor, own, all.len())));
        pieces.resize(first_piece + 3, Extent::default());
        pieces.extend(bias.map(|(float, tensor)| {
            let size = float.bytes();
            source.extent(tensor, rows.start * size..rows.end * size, stored_rows * size)
        }));
        pieces.extend(scale.map(|tensor| source.extent(tensor, 0..4, 4)));
        let (bias, scaled) = (bias.map(|it| it.0), scale.is_some());
        Matrix { format, rows: rows.len(), columns, first_piece, bias, scaled }
    }

    /// Finds a matrix of shape `[rows, columns]`, or a stack of `[experts, rows, columns]`.
    pub(super) fn source(&mut self, name: &str, shape: &[usize], role: Role) -> Result<Source<'a>> {
        let tensor = self.full_name(name);
        let codes =
            self.take(Usage { tensor: tensor.clone(), role, quantizable: role != Role::Router })?;
        let planes = match codes.dtype.format() {
            Some(format) => {
                self.check_shape(&tensor, codes, shape).map(|()| (format, vec![codes]))?
            }
            None if codes.dtype == DType::U32 => self.mlx_planes(name, codes, shape, role)?,
            None if codes.dtype == DType::E4M3 => self.fp8_planes(name, codes, shape, role)?,
            None if codes.dtype == DType::I8 => self.fp4_planes(name, codes, shape, role)?,
            None => return Err(self.wrong_type(&tensor, codes)),
        };
        self.with_bias(name, planes, shape, role)
    }

    /// Finds a convolution's kernel, as a matrix with a row for each output. An install never rounds it.
    pub(super) fn kernel_source(&mut self, name: &str, shape: &[usize]) -> Result<Source<'a>> {
        let (float, tensor) = self.floats(&self.full_name(name), shape, Role::Router)?;
        let flat = [shape[0], shape[1..].iter().product()];
        self.with_bias(name, (Format::Float(float), vec![tensor]), &flat, Role::Router)
    }

    /// Finds a stack as transformers keeps gpt-oss's: in MXFP4 blocks, or else transposed.
    pub(super) fn gpt_oss_source(
        &mut self,
        name: &str,
        shape: [usize; 3],
        role: Role,
    ) -> Result<Source<'a>> {
        let ([count, rows, columns], blocks) = (shape, format!("{name}_blocks"));
        let planes = if self.has(&blocks) {
            let groups = columns.div_ceil(Format::Mxfp4.block());
            let codes = self.plane(&blocks, &DType::U8, &[count, rows, groups, 16], role)?;
            let scales =
                self.plane(&format!("{name}_scales"), &DType::U8, &[count, rows, groups], role)?;
            (Format::Mxfp4, vec![codes, scales])
        } else {
            let (float, tensor) = self.floats(name, &[count, columns, rows], role)?;
            (Format::Transposed(float), vec![tensor])
        };
        self.with_bias(name, planes, &shape, role)
    }

    /// The shapes of an MLX matrix give its bits and group size, which differ between tensors.
    fn mlx_planes(
        &mut self,
        name: &str,
        codes: &'a Tensor,
        shape: &[usize],
        role: Role,
    ) -> Result<Planes<'a>> {
        let (&columns, outer) = shape.split_last().expect("a matrix has dimensions");
        let [scales_name, biases_name] =
            ["scales", "biases"].map(|plane| format!("{name}.{plane}"));
        let scales = self.tensor(&scales_name, role)?;
        let row_length = |tensor: &Tensor| tensor.shape.last().map_or(0, |&size| size as usize);
        let bits = row_length(codes).saturating_mul(32) / columns;
        let group = columns / row_length(scales).max(1);
        let format = match scales.dtype.float() {
            Some(scales) if AFFINE_BITS.contains(&bits) && AFFINE_GROUPS.contains(&group) => {
                Format::Affine { bits, group, scales }
            }
            None if scales.dtype == DType::U8 && (bits, group) == (4, 32) => Format::Mxfp4,
            _ => {
                let what = format!("`{name}` at {bits} bits in groups of {group}");
                let remedy = "Use 2 to 6 or 8 bits in groups of 32, 64 or 128.";
                return Err(self.unsupported(what, remedy));
            }
        };
        self.check_shape(name, codes, &[outer, &[columns * bits / 32]].concat())?;
        let groups = [outer, &[columns / group]].concat();
        let mut planes = vec![codes, self.plane(&scales_name, &scales.dtype, &groups, role)?];
        if format != Format::Mxfp4 {
            planes.push(self.plane(&biases_name, &scales.dtype, &groups, role)?);
        }
        Ok((format, planes))
    }

    /// Safetensors files have scales for its blocks, except in a table. GGUF files have none.
    fn fp8_planes(
        &mut self,
        name: &str,
        codes: &'a Tensor,
        shape: &[usize],
        role: Role,
    ) -> Result<Planes<'a>> {
        self.check_shape(name, codes, shape)?;
        let names = [
            format!("{name}.weight_scale_inv"),
            format!("{name}_scale_inv"),
            format!("{name}.scale"),
        ];
        let Some(name) =
            names.into_iter().find(|name| !self.checkpoint.is_gguf() && self.has(name))
        else {
            return match self.checkpoint.is_gguf() || role == Role::Table {
                true => Ok((Format::Fp8(Fp8Scales::None), vec![codes])),
                false => Err(self.unrecognized(format!("`{name}` has no scales for its blocks"))),
            };
        };
        let scales = self.tensor(&name, role)?;
        let kind = match scales.dtype.float() {
            Some(float) => Fp8Scales::Float(float),
            None if [DType::E8M0, DType::U8].contains(&scales.dtype) => Fp8Scales::Exponent,
            None => return Err(self.wrong_type(&name, scales)),
        };
        let mut blocks = shape.to_vec();
        blocks.iter_mut().rev().take(2).for_each(|size| *size = size.div_ceil(FP8_BLOCK));
        self.check_shape(&name, scales, &blocks)?;
        Ok((Format::Fp8(kind), vec![codes, scales]))
    }

    /// MXFP4, as DeepSeek stores it.
    fn fp4_planes(
        &mut self,
        name: &str,
        codes: &'a Tensor,
        shape: &[usize],
        role: Role,
    ) -> Result<Planes<'a>> {
        let (&columns, outer) = shape.split_last().expect("a matrix has dimensions");
        self.check_shape(name, codes, &[outer, &[columns / 2]].concat())?;
        let groups = [outer, &[columns / Format::Mxfp4.block()]].concat();
        let scales = self.plane(&format!("{name}.scale"), &DType::E8M0, &groups, role)?;
        Ok((Format::Mxfp4, vec![codes, scales]))
    }

    /// Takes the matrix's bias, and GGUF's scale for a whole matrix, wherever the files have them.
    fn with_bias(
        &mut self,
        name: &str,
        (format, planes): Planes<'a>,
        shape: &[usize],
        role: Role,
    ) -> Result<Source<'a>> {
        let (&columns, outer) = shape.split_last().expect("a matrix has dimensions");
        self.check_multiple(&format!("`{name}`, with rows"), columns)?;
        if !columns.is_multiple_of(format.block()) {
            return Err(self.unrecognized(format!("the rows of `{name}` end inside a block")));
        }
        let bias = [".bias", "_bias"]
            .map(|end| format!("{name}{end}"))
            .into_iter()
            .find(|name| self.has(name) && !self.is_reserved(name));
        let bias = bias.map(|name| self.floats(&name, outer, role)).transpose()?;
        let (&rows, slices) = outer.split_last().expect("a matrix has rows");
        let scale = Some(format!("{name}.scale")).filter(|scale| {
            self.checkpoint.is_gguf() && self.has(scale) && !self.is_reserved(scale)
        });
        let scale = scale.map(|name| self.plane(&name, &DType::F32, slices, role)).transpose()?;
        Ok(Source {
            format,
            planes,
            bias,
            scale,
            slice: 0,
            stored_rows: rows,
            rows: 0..rows,
            columns,
        })
    }

    fn is_reserved(&self, name: &str) -> bool {
        self.reserved.iter().any(|ending| name.ends_with(ending))
    }

    fn floats(&mut self, name: &str, shape: &[usize], role: Role) -> Result<(Float, &'a Tensor)> {
        let tensor = self.tensor(name, role)?;
        let float = tensor.dtype.float().ok_or_else(|| self.wrong_type(name, tensor))?;
        self.check_shape(name, tensor, shape).map(|()| (float, tensor))
    }

    fn plane(
        &mut self,
        name: &str,
        dtype: &DType,
        shape: &[usize],
        role: Role,
    ) -> Result<&'a Tensor> {
        let tensor = self.tensor(name, role)?;
        if tensor.dtype != *dtype {
            return Err(self.wrong_type(name, tensor));
        }
        self.check_shape(name, tensor, shape).map(|()| tensor)
    }
}

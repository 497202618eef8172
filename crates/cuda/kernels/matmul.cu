// The kernels that read weights. They are compiled once for each FORMAT.

#include "gemm.cuh"
#include "gemv.cuh"

KERNEL(VECTOR_THREADS, 2) gemv(const Launch<MatmulParams, Groups> l) {
    multiply_vectors<FORMAT, false>(l);
}

KERNEL(VECTOR_THREADS, 1) gemv_batch(const Launch<MatmulParams, Groups> l) {
    multiply_vectors<FORMAT, true>(l);
}

KERNEL(MATRIX_THREADS) gemm(const Launch<MatmulParams, Groups> l) {
    multiply_matrix<FORMAT>(l);
}

template <class Format>
DEVICE void decode_row(const Matrix& m, u32 row, float scale, float* values) {
    if constexpr (Format::QUANTIZED) {
        for (u32 column = 32 * threadIdx.x; column < m.columns; column += 32 * THREADS) {
            Chunk chunk = Format::chunk(m, row, column);
            UNROLL for (u32 at = 0; at < 32; at++) {
                signed char code = chunk.codes[at / 4] >> at % 4 * 8;
                values[column + at] = (chunk.scale[at / 16] * code + chunk.bias[at / 16]) * scale;
            }
        }
    } else {
        for (u32 column = 4 * threadIdx.x; column < m.columns; column += 4 * THREADS) {
            as<float4>(values + column) = Format::quad(m, row, column) * scale;
        }
    }
}

// A block starts one row of the residual.
KERNEL(THREADS) embed(const Launch<EmbedParams, Groups> l) {
    await_inputs();
    const Job job(l, l.p.jobs, blockIdx.x, l.p.hidden_size);
    decode_row<FORMAT>(job.matrix, job.first, l.p.scale * job.own_scale(), l.scratch + job.output);
}

// One matmul among those of a dispatch.

#pragma once

#include "grids.cuh"
#include "operand.cuh"

struct Job : MatmulJob {
    const u8* slot;
    Matrix matrix;

    template <class Launch>
    DEVICE Job(const Launch& l, u32 table, u32 index, u32 columns) : MatmulJob((&as<MatmulJob>(l.tables + table))[index]) {
        if (choice != NONE) await_inputs();
        slot = l.data + 16ull * expert_stride * (choice == NONE ? 0 : u32(l.scratch[choice]));
        matrix = {slot + 16ull * codes, slot + 16ull * scales, slot + 16ull * biases, rows, columns, l.shape, l.tables + l.shape.grid};
    }

    DEVICE u32 operand_row(const u32* tables, u32 input) const {
        return list == NONE ? first + input * step : tables[list + input];
    }

    DEVICE float own_scale() const {
        return scale == NONE ? 1 : as<float>(slot + 16ull * scale);
    }

    DEVICE float bias_of(u32 row) const {
        return bias == NONE ? 0 : float_at(Float(bias_type), slot + 16ull * bias, row);
    }
};

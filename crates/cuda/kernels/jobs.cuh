// One product among those of a dispatch.

#pragma once

#include "formats.cuh"
#include "operand.cuh"

// As the tables have it.
struct Record {
    // In units of 16 bytes. `bias` has a value to add to each output, or is NONE.
    u32 codes, scales, biases, bias;
    Float bias_type;
    u32 rows;
    // A table of the operand's rows to use, or NONE for those from `first` on.
    u32 list, first, inputs;
    u32 output, stride;
    // Where the scratch has the number of an expert, or NONE. Each number is `step` further on.
    u32 choice, step;
};

struct Job : Record {
    const u8* slot;
    Matrix matrix;

    template <class Launch>
    DEVICE Job(const Launch& l, u32 table, u32 index, u32 columns) : Record((&as<Record>(l.tables + table))[index]) {
        slot = l.data + 16ull * step * (choice == NONE ? 0 : u32(l.scratch[choice]));
        matrix = {slot + 16ull * codes, slot + 16ull * scales, slot + 16ull * biases, rows, columns, l.shape};
    }

    DEVICE u32 operand_row(const u32* tables, u32 input) const {
        return list == NONE ? first + input : tables[list + input];
    }

    DEVICE void write(float* scratch, u32 input, u32 row, float sum) const {
        if (input >= inputs || row >= rows) return;
        if (bias != NONE) sum += float_at(bias_type, slot + 16ull * bias, row);
        scratch[output + input * stride + row] = sum;
    }
};

struct Products {
    Operand operand;
    u32 jobs;
};

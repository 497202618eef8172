// The structs that kernels share with the host. `crates/gpu/src/params.rs` says what each field
// means, and a test compares the two.

#pragma once

#include "instructions.cuh"

using Offset = u32;
using f32 = float;

struct OperandParams {
    Offset start;
    u32 columns;
    Offset norm;
    f32 epsilon;
    u32 up;
    f32 linear_term;
    f32 cubic_term;
    f32 shift;
    f32 limit;
};

struct MatmulParams {
    OperandParams operand;
    Offset jobs;
    u32 most_rows;
    u32 all_rows;
    u32 fewest_inputs;
};

struct MatmulJob {
    u32 codes;
    u32 scales;
    u32 biases;
    u32 bias;
    u32 bias_type;
    u32 scale;
    u32 rows;
    Offset list;
    u32 first;
    u32 step;
    u32 inputs;
    Offset output;
    u32 stride;
    Offset choice;
    u32 expert_stride;
};

struct MaterializeParams {
    OperandParams operand;
    Offset output;
};

struct EmbedParams {
    Offset jobs;
    u32 hidden_size;
    f32 scale;
};

struct AttentionRow {
    u32 position;
    u32 start;
    u32 end;
    Offset tiles;
    u32 splits;
    u32 split_tiles;
};

struct RopeParams {
    Offset queries;
    Offset keys;
    Offset values;
    Offset query_norm;
    Offset key_norm;
    u32 value_norm;
    f32 epsilon;
    Offset rotations;
    u32 pairs;
    u32 distance;
    Offset rows;
    u32 ring_tiles;
};

struct AttentionParams {
    Offset queries;
    Offset partials;
    Offset rows;
    u32 row_count;
    u32 consecutive;
    u32 shares_splits;
    u32 ring_tiles;
    u32 max_splits;
    f32 scale;
};

struct CombineParams {
    Offset partials;
    Offset rows;
    u32 max_splits;
    Offset queries;
    Offset sinks;
    Offset output;
};

struct ConvParams {
    Offset qkv;
    Offset weights;
    u32 rows;
    u32 state;
    u32 fresh;
    u32 commits;
};

struct DeltaRuleParams {
    Offset qkv;
    Offset decays;
    Offset betas;
    Offset decay_rates;
    Offset decay_biases;
    Offset output;
    u32 rows;
    u32 state;
    u32 fresh;
    u32 commits;
};

struct GatedNormParams {
    Offset values;
    Offset gates;
    Offset weights;
    f32 epsilon;
    u32 sigmoid_gate;
};

struct TopKParams {
    Offset logits;
    u32 experts;
    u32 top_k;
    f32 scale;
    u32 scoring;
    f32 weight_scale;
    Offset biases;
    Offset expert_scales;
    Offset choices;
};

struct WeightedSumParams {
    Offset rows;
    Offset staged;
    Offset sums;
    u32 hidden_size;
    Offset choices;
};

struct SumRow {
    u32 row;
    Offset terms;
    u32 count;
    u32 begun;
};

struct SumTerm {
    u32 staged_row;
    f32 weight;
};

struct AddResidualParams {
    Offset residual;
    u32 hidden_size;
    f32 epsilon;
    Offset first;
    Offset first_norm;
    Offset gates;
    Offset second;
    Offset second_norm;
    Offset norm;
    f32 branch_scale;
    Offset residual_scale;
    u32 replaces;
};

struct SoftcapParams {
    Offset logits;
    u32 vocabulary;
    f32 scale;
    f32 cap;
};

struct ShortlistParams {
    Offset logits;
    u32 vocabulary;
    u32 chunks;
    Offset summaries;
    Offset output;
    u32 stride;
};

struct ReceiptParams {
    Offset numbers;
    Offset receipt;
    Offset copy;
};

struct ViewParams {
    Offset start;
    u32 row_stride;
    u32 group_stride;
    u32 lane_stride;
    u32 term_stride;
};

struct CacheRow {
    u32 position;
    Offset tiles;
};

struct CacheParams {
    Offset rows;
    u32 width;
    u32 ring_tiles;
    u32 period;
    u32 window;
};

struct MapParams {
    ViewParams first;
    ViewParams second;
    ViewParams addend;
    ViewParams output;
    u32 groups;
    u32 lanes;
    u32 kind;
    f32 scale;
    f32 gain;
    u32 terms;
};

struct NormParams {
    ViewParams input;
    ViewParams weights;
    ViewParams output;
    u32 lanes;
    f32 epsilon;
    u32 centred;
};

struct RotateParams {
    ViewParams heads;
    u32 groups;
    Offset rotations;
    u32 pairs;
    u32 distance;
};

struct StoreParams {
    ViewParams input;
    CacheParams cache;
};

struct PoolParams {
    CacheParams cache;
    u32 taps;
    u32 dilation;
    u32 period;
    Offset weights;
    u32 gated;
    Offset output;
    u32 lanes;
};

struct SelectParams {
    ViewParams queries;
    ViewParams weights;
    CacheParams cache;
    u32 heads;
    Offset scores;
    u32 stride;
    u32 first_row;
    u32 count;
    u32 block;
    ViewParams output;
};

struct SourceParams {
    CacheParams cache;
    Offset selection;
    u32 width;
};

struct AttendParams {
    ViewParams queries;
    SourceParams first;
    SourceParams second;
    u32 heads;
    u32 group;
    u32 key_size;
    u32 value_start;
    u32 value_size;
    f32 scale;
    Offset sinks;
    Offset output;
};

struct ConnectParams {
    Offset logits;
    u32 width;
    u32 rows;
    u32 streams;
    Offset scales;
    Offset biases;
    u32 iterations;
    f32 epsilon;
};

// The structs that kernels share with the host. `crates/gpu/src/params.rs` says what each field
// means, and a test compares the two.

alias Offset = u32;

struct OperandParams {
    start: Offset,
    columns: u32,
    norm: Offset,
    epsilon: f32,
    up: u32,
    linear_term: f32,
    cubic_term: f32,
    shift: f32,
    limit: f32,
}

struct MatmulParams {
    operand: OperandParams,
    jobs: Offset,
    most_rows: u32,
    all_rows: u32,
    fewest_inputs: u32,
}

struct MatmulJob {
    codes: u32,
    scales: u32,
    biases: u32,
    bias: u32,
    bias_type: u32,
    scale: u32,
    rows: u32,
    list: Offset,
    first: u32,
    step: u32,
    inputs: u32,
    output: Offset,
    stride: u32,
    choice: Offset,
    expert_stride: u32,
}

struct MaterializeParams {
    operand: OperandParams,
    output: Offset,
}

struct EmbedParams {
    jobs: Offset,
    hidden_size: u32,
    scale: f32,
}

struct AttentionRow {
    position: u32,
    start: u32,
    end: u32,
    tiles: Offset,
    splits: u32,
    split_tiles: u32,
}

struct RopeParams {
    queries: Offset,
    keys: Offset,
    values: Offset,
    query_norm: Offset,
    key_norm: Offset,
    value_norm: u32,
    epsilon: f32,
    rotations: Offset,
    pairs: u32,
    distance: u32,
    rows: Offset,
    ring_tiles: u32,
}

struct AttentionParams {
    queries: Offset,
    partials: Offset,
    rows: Offset,
    row_count: u32,
    consecutive: u32,
    shares_splits: u32,
    ring_tiles: u32,
    max_splits: u32,
    scale: f32,
}

struct CombineParams {
    partials: Offset,
    rows: Offset,
    max_splits: u32,
    queries: Offset,
    sinks: Offset,
    output: Offset,
}

struct ConvParams {
    qkv: Offset,
    weights: Offset,
    rows: u32,
    state: u32,
    fresh: u32,
    commits: u32,
}

struct DeltaRuleParams {
    qkv: Offset,
    decays: Offset,
    betas: Offset,
    decay_rates: Offset,
    decay_biases: Offset,
    output: Offset,
    rows: u32,
    state: u32,
    fresh: u32,
    commits: u32,
}

struct GatedNormParams {
    values: Offset,
    gates: Offset,
    weights: Offset,
    epsilon: f32,
    sigmoid_gate: u32,
}

struct TopKParams {
    logits: Offset,
    experts: u32,
    top_k: u32,
    scale: f32,
    scoring: u32,
    weight_scale: f32,
    biases: Offset,
    expert_scales: Offset,
    choices: Offset,
}

struct WeightedSumParams {
    rows: Offset,
    staged: Offset,
    sums: Offset,
    hidden_size: u32,
    choices: Offset,
}

struct SumRow {
    row: u32,
    terms: Offset,
    count: u32,
    begun: u32,
}

struct SumTerm {
    staged_row: u32,
    weight: f32,
}

struct AddResidualParams {
    residual: Offset,
    hidden_size: u32,
    epsilon: f32,
    first: Offset,
    first_norm: Offset,
    gates: Offset,
    second: Offset,
    second_norm: Offset,
    norm: Offset,
    branch_scale: f32,
    residual_scale: Offset,
    replaces: u32,
}

struct SoftcapParams {
    logits: Offset,
    vocabulary: u32,
    scale: f32,
    cap: f32,
}

struct ShortlistParams {
    logits: Offset,
    vocabulary: u32,
    chunks: u32,
    summaries: Offset,
    output: Offset,
    stride: u32,
}

struct ReceiptParams {
    numbers: Offset,
    receipt: Offset,
    copy: Offset,
}

struct ViewParams {
    start: Offset,
    row_stride: u32,
    group_stride: u32,
    lane_stride: u32,
    term_stride: u32,
}

struct CacheRow {
    position: u32,
    tiles: Offset,
}

struct CacheParams {
    rows: Offset,
    width: u32,
    ring_tiles: u32,
    period: u32,
    window: u32,
}

struct MapParams {
    first: ViewParams,
    second: ViewParams,
    addend: ViewParams,
    output: ViewParams,
    groups: u32,
    lanes: u32,
    kind: u32,
    scale: f32,
    gain: f32,
    terms: u32,
}

struct NormParams {
    input: ViewParams,
    weights: ViewParams,
    output: ViewParams,
    lanes: u32,
    epsilon: f32,
    centred: u32,
}

struct RotateParams {
    heads: ViewParams,
    groups: u32,
    rotations: Offset,
    pairs: u32,
    distance: u32,
}

struct StoreParams {
    input: ViewParams,
    cache: CacheParams,
}

struct PoolParams {
    cache: CacheParams,
    taps: u32,
    dilation: u32,
    period: u32,
    weights: Offset,
    gated: u32,
    output: Offset,
    lanes: u32,
}

struct SelectParams {
    queries: ViewParams,
    weights: ViewParams,
    cache: CacheParams,
    heads: u32,
    scores: Offset,
    stride: u32,
    first_row: u32,
    count: u32,
    block: u32,
    output: ViewParams,
}

struct SourceParams {
    cache: CacheParams,
    selection: Offset,
    width: u32,
}

struct AttendParams {
    queries: ViewParams,
    first: SourceParams,
    second: SourceParams,
    heads: u32,
    group: u32,
    key_size: u32,
    value_start: u32,
    value_size: u32,
    scale: f32,
    sinks: Offset,
    output: Offset,
}

struct ConnectParams {
    logits: Offset,
    width: u32,
    rows: u32,
    streams: u32,
    scales: Offset,
    biases: Offset,
    iterations: u32,
    epsilon: f32,
}

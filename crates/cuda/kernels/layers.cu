// The kernels that read no weights.

#include "attention.cuh"
#include "delta.cuh"
#include "entries.cuh"
#include "lanes.cuh"
#include "logits.cuh"
#include "receipt.cuh"
#include "routing.cuh"
#include "rows.cuh"

// The kernels that read no weights.

#include "attention.cuh"
#include "delta.cuh"
#include "routing.cuh"
#include "stream.cuh"

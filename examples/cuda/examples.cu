// The kernels of the example programs. One has a bug, on purpose.
//@ loop squares squares_unguarded fill: none

extern "C" __global__ void squares(unsigned* out, unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = i * i;
}

// The bug: it trusts the launch to have exactly one thread for each element.
extern "C" __global__ void squares_unguarded(unsigned* out) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = i * i;
}

extern "C" __global__ void fill(unsigned* out, unsigned long long first, unsigned long long count) {
    unsigned long long i = first + blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = 1;
}

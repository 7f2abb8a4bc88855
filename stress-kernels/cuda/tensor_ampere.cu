// For Ampere and everything after it.
#include "tensor.cuh"

#define FULL_VOTE(name, keep, set, shape, types)                                                         \
    TENSOR_VOTE(name, u32, 4, keep, set,                                                                 \
                "mma.sync.aligned." shape ".row.col." types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
                : C4 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

FULL_VOTE(tensor_fp16, 0x83C083C0, 0x4C004C00, "m16n8k16", "f32.f16.f16.f32")
FULL_VOTE(tensor_bf16, 0x80788078, 0x41804180, "m16n8k16", "f32.bf16.bf16.f32")
FULL_VOTE(tensor_tf32, 0x80780000, 0x41800000, "m16n8k8", "f32.tf32.tf32.f32")
FULL_VOTE(tensor_int8, 0xFFFFFFFF, 0, "m16n8k32", "s32.s8.s8.s32")
TENSOR_VOTE(tensor_fp64, u64, 2, 0x800FFFFF, 0x41300000,
            "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
            : "+l"(c[0]), "+l"(c[1]) : "l"(a[0]), "l"(b[0]))

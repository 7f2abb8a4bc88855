// The tensor votes for Ampere and everything after it.
//@ target: 80
//@ ptx-version: 7.0
//@ loop tensor_fp16 tensor_fp16_entropy tensor_fp16_ranges: 8 HMMA
//@ loop tensor_bf16 tensor_bf16_entropy tensor_bf16_ranges: 8 HMMA
//@ loop tensor_tf32 tensor_tf32_entropy tensor_tf32_ranges: 8 HMMA
//@ loop tensor_fp64 tensor_fp64_entropy tensor_fp64_ranges: 8 DMMA
//@ loop tensor_int8: 8 IMMA
#include "tensor.cuh"

WIDE_VOTE(fp16, Fp16, "m16n8k16", "f32.f16.f16.f32")
WIDE_VOTE(bf16, Bf16, "m16n8k16", "f32.bf16.bf16.f32")
WIDE_VOTE(tf32, Tf32, "m16n8k8", "f32.tf32.tf32.f32")
WIDE_VOTE(int8, Int8, "m16n8k32", "s32.s8.s8.s32")
EXACT_VOTE(fp64, Fp64, 2, "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
           : "+l"(c[0]), "+l"(c[1]) : "l"(a[0]), "l"(b[0]))

INEXACT_VOTES(fp16)
INEXACT_VOTES(bf16)
INEXACT_VOTES(tf32)
INEXACT_VOTES(fp64)

// The tensor votes for Turing alone.
//@ target: 75
//@ ptx-version: 6.5
//@ assemble-for: 75
//@ loop tensor_fp16 tensor_fp16_entropy tensor_fp16_ranges: 8 HMMA
//@ loop tensor_int8: 8 IMMA
#include "tensor.cuh"

EXACT_VOTE(fp16, Fp16, 4,
           "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
           : C4 : "r"(a[0]), "r"(a[1]), "r"(b[0]))
EXACT_VOTE(int8, Int8, 2, "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
           : "+r"(c[0]), "+r"(c[1]) : "r"(a[0]), "r"(b[0]))

INEXACT_VOTES(fp16)

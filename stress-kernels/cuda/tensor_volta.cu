// The tensor votes for Volta alone.
//@ target: 70
//@ ptx-version: 6.4
//@ assemble-for: 70
//@ loop tensor_fp16 tensor_fp16_entropy tensor_fp16_ranges: 8 HMMA
#include "tensor.cuh"

EXACT_VOTE(fp16, Fp16, 8,
           "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
           "{%0,%1,%2,%3,%4,%5,%6,%7};"
           : C4, "+r"(c[4]), "+r"(c[5]), "+r"(c[6]), "+r"(c[7])
           : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(b[1]))

INEXACT_VOTES(fp16)

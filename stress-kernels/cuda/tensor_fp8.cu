// The fp8 vote for Ada and for sm_120. On Hopper and sm_100 this instruction runs through fp16, so
// there cuBLAS tests fp8.
//@ target: 89
//@ ptx-version: 8.4
//@ assemble-for: 89 120
//@ loop tensor_fp8: 8 QMMA
#include "tensor.cuh"

WIDE_VOTE(fp8, Fp8, "m16n8k32", "f32.e4m3.e4m3.f32")

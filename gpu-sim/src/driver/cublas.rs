//! The functions of `libcublasLt.so`, for one sort of product: D is the transpose of A times B,
//! from bf16 or fp8 into fp32.
#![allow(
    unsafe_code,
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the cuBLAS boundary"
)]

use std::sync::Mutex;

use super::context::{Context, Job};
use super::cuda::current;
use super::cuda_error::ILLEGAL_ADDRESS;
use super::silicon::Silicon;
use super::{NODE, Out, SUCCESS, Status, export, lock, require, write_out};
use crate::fault::{Kind, Surprise};

const NOT_INITIALIZED: u32 = 1;
const INVALID_VALUE: u32 = 7;
const EXECUTION_FAILED: u32 = 13;
const NOT_SUPPORTED: u32 = 15;

// The types of a matrix's elements, and of the sums.
const R_32F: u32 = 0;
const R_16BF: u32 = 14;
const R_8F_E4M3: u32 = 28;
const COMPUTE_32F: u32 = 68;

// There is one handle and one algorithm. Their values are arbitrary.
const THE_HANDLE: usize = 0xb1a5;
const THE_ALGORITHM: [u64; 8] = [0xa160; 8];

const ALIGNMENT: u64 = 256;
const LONGEST_SIDE: u64 = 1 << 16;
/// The length of the sums must be a multiple of this.
const DEPTH_STEP: usize = 16;

/// The shape of a matrix, which lies in memory column by column.
#[derive(Clone, Copy)]
struct Layout {
    element: u32,
    rows: usize,
    columns: usize,
}

/// What a handle stands for.
#[derive(Clone, Copy)]
enum Descriptor {
    Layout(Layout),
    Operation { transposes_a: bool },
    Preference,
}

/// This is `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    status: u32,
    waves: f32,
    reserved: [i32; 4],
}

/// All that have been created. A handle is an index plus one.
static DESCRIPTORS: Mutex<Vec<Descriptor>> = Mutex::new(Vec::new());

fn give<T>(out: Out<'_, T>, value: T) -> Status {
    write_out(out, value, INVALID_VALUE)
}

fn create(out: Out<'_, usize>, descriptor: Descriptor) -> Status {
    let mut all = lock(&DESCRIPTORS);
    all.push(descriptor);
    give(out, all.len())
}

fn descriptor(handle: usize) -> Status<Descriptor> {
    lock(&DESCRIPTORS)
        .get(handle.wrapping_sub(1))
        .copied()
        .ok_or(INVALID_VALUE)
}

fn surprises(context: &Context, by: Surprise) -> bool {
    context.card.has(Kind::CublasSurprise { by })
}

fn layout(handle: usize) -> Status<Layout> {
    match descriptor(handle)? {
        Descriptor::Layout(layout) => Ok(layout),
        _ => Err(INVALID_VALUE),
    }
}

fn check_preference(handle: usize) -> Status {
    let is_preference = matches!(descriptor(handle)?, Descriptor::Preference);
    require(is_preference, INVALID_VALUE)
}

/// Refuses any product that the current card cannot do. `layouts` are those of A, B, C and D.
fn check_product(handle: usize, operation: usize, layouts: [usize; 4]) -> Status {
    require(handle == THE_HANDLE, NOT_INITIALIZED)?;
    let Descriptor::Operation { transposes_a: true } = descriptor(operation)? else {
        return Err(NOT_SUPPORTED);
    };
    let [a, b, c, d] = layouts.map(layout);
    let a = a?;
    let b = b?;
    let outputs = [c?, d?];
    require(a.rows == b.rows, INVALID_VALUE)?;
    for output in outputs {
        let fits = output.rows == a.columns && output.columns == b.columns;
        require(fits, INVALID_VALUE)?;
    }

    let target = current().map_err(|_| NOT_INITIALIZED)?.card.model.target();
    let has_format = matches!((a.element, target), (R_16BF, 80..) | (R_8F_E4M3, 89..));
    require(has_format && b.element == a.element, NOT_SUPPORTED)?;
    for output in outputs {
        require(output.element == R_32F, NOT_SUPPORTED)?;
    }
    require(a.rows.is_multiple_of(DEPTH_STEP), NOT_SUPPORTED)
}

/// An input of a product, in the card's memory.
#[derive(Clone, Copy)]
struct Matrix {
    address: u64,
    layout: Layout,
}

impl Matrix {
    fn read(self, context: &Context) -> Status<Vec<f32>> {
        let is_fp8 = self.layout.element == R_8F_E4M3;
        let element_bytes = if is_fp8 { 1 } else { 2 };
        let mut bytes = vec![0; self.layout.rows * self.layout.columns * element_bytes];
        let in_bounds = context.memory()?.read(self.address, &mut bytes);
        require(in_bounds, ILLEGAL_ADDRESS)?;
        if is_fp8 {
            return Ok(bytes.into_iter().map(ptx_interpreter::e4m3).collect());
        }
        let bf16 = |half: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(*half)) << 16);
        let (halves, _) = bytes.as_chunks();
        Ok(halves.iter().map(bf16).collect())
    }
}

/// The dot product, made of sixteen partial sums so that the compiler can vectorise it.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let (left, _) = left.as_chunks::<DEPTH_STEP>();
    let (right, _) = right.as_chunks::<DEPTH_STEP>();
    let mut sums = [0.0; DEPTH_STEP];
    for (a, b) in left.iter().zip(right) {
        sums = std::array::from_fn(|k| sums[k] + a[k] * b[k]);
    }
    sums.into_iter().fold(0.0, |sum, part| sum + part)
}

/// Writes the product to the address `to`, and returns its modelled time.
fn multiply(
    context: &Context,
    silicon: &mut Silicon,
    a: Matrix,
    b: Matrix,
    to: u64,
) -> Status<f64> {
    require(!surprises(context, Surprise::Crash), ILLEGAL_ADDRESS)?;
    let depth = a.layout.rows;
    let a = a.read(context)?;
    let b = b.read(context)?;
    let mut sums = Vec::new();
    for column_of_b in b.chunks(depth) {
        for column_of_a in a.chunks(depth) {
            sums.push(dot(column_of_a, column_of_b));
        }
    }
    if surprises(context, Surprise::Rounding) {
        // Each is cut to the precision of bf16.
        for sum in &mut sums {
            *sum = f32::from_bits(sum.to_bits() & !0xFFFF);
        }
    }

    let seconds = silicon.library_product(&mut sums, depth, context.temperature_c()?);
    let bytes: Vec<u8> = sums.into_iter().flat_map(f32::to_le_bytes).collect();
    require(context.memory()?.write(to, &bytes), ILLEGAL_ADDRESS)?;
    Ok(seconds)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    NODE.as_ref()
        .and_then(|node| node.spec.cublas)
        .map_or(0, |version| version.number())
}

export! {
    fn cublasLtCreate(handle: Out<'_, usize>) {
        let context = current().map_err(|_| NOT_INITIALIZED)?;
        require(!surprises(&context, Surprise::Refusal), NOT_INITIALIZED)?;
        give(handle, THE_HANDLE)
    }

    fn cublasLtMatrixLayoutCreate(
        handle: Out<'_, usize>,
        element: u32,
        rows: u64,
        columns: u64,
        stride: i64,
    ) {
        require(stride == rows as i64, NOT_SUPPORTED)?;
        for side in [rows, columns] {
            require((1..=LONGEST_SIDE).contains(&side), NOT_SUPPORTED)?;
        }
        let layout = Layout { element, rows: rows as usize, columns: columns as usize };
        create(handle, Descriptor::Layout(layout))
    }

    fn cublasLtMatmulDescCreate(operation: Out<'_, usize>, compute: u32, scale: u32) {
        require(compute == COMPUTE_32F && scale == R_32F, NOT_SUPPORTED)?;
        create(operation, Descriptor::Operation { transposes_a: false })
    }

    fn cublasLtMatmulDescSetAttribute(
        operation: usize,
        attribute: u32,
        value: Option<&u32>,
        bytes: usize,
    ) {
        const TRANSA: u32 = 3;
        const TRANSPOSE: u32 = 1;
        require(matches!(descriptor(operation)?, Descriptor::Operation { .. }), INVALID_VALUE)?;
        require(attribute == TRANSA && bytes == size_of::<u32>(), INVALID_VALUE)?;
        let transposes_a = value == Some(&TRANSPOSE);
        lock(&DESCRIPTORS)[operation - 1] = Descriptor::Operation { transposes_a };
        Ok(())
    }

    fn cublasLtMatmulPreferenceCreate(preference: Out<'_, usize>) {
        create(preference, Descriptor::Preference)
    }

    fn cublasLtMatmulPreferenceSetAttribute(
        preference: usize,
        attribute: u32,
        value: Option<&u64>,
        bytes: usize,
    ) {
        const MAX_WORKSPACE_BYTES: u32 = 1;
        check_preference(preference)?;
        require(attribute == MAX_WORKSPACE_BYTES, INVALID_VALUE)?;
        require(value.is_some() && bytes == size_of::<u64>(), INVALID_VALUE)
    }

    fn cublasLtMatmulAlgoGetHeuristic(
        handle: usize,
        operation: usize,
        a_layout: usize, b_layout: usize, c_layout: usize, d_layout: usize,
        preference: usize,
        wanted: i32,
        result: Out<'_, Heuristic>,
        found: Out<'_, i32>,
    ) {
        check_preference(preference)?;
        require(wanted > 0, INVALID_VALUE)?;
        check_product(handle, operation, [a_layout, b_layout, c_layout, d_layout])?;
        let heuristic = Heuristic {
            algorithm: THE_ALGORITHM,
            workspace_bytes: 0,
            status: SUCCESS,
            waves: 1.0,
            reserved: [0; 4],
        };
        give(result, heuristic)?;
        give(found, 1)
    }

    fn cublasLtMatmul(
        handle: usize,
        operation: usize,
        alpha: Option<&f32>,
        a: u64, a_layout: usize,
        b: u64, b_layout: usize,
        beta: Option<&f32>,
        _c: u64, c_layout: usize,
        d: u64, d_layout: usize,
        algorithm: Option<&[u64; 8]>,
        workspace: u64, _workspace_bytes: usize,
        stream: usize,
    ) {
        check_product(handle, operation, [a_layout, b_layout, c_layout, d_layout])?;
        require(alpha == Some(&1.0) && beta == Some(&0.0), NOT_SUPPORTED)?;
        require(algorithm == Some(&THE_ALGORITHM), NOT_SUPPORTED)?;
        for address in [a, b, d, workspace] {
            require(address.is_multiple_of(ALIGNMENT), INVALID_VALUE)?;
        }
        let a = Matrix { address: a, layout: layout(a_layout)? };
        let b = Matrix { address: b, layout: layout(b_layout)? };
        let job: Job = Box::new(move |context, silicon| multiply(context, silicon, a, b, d));
        let context = current().map_err(|_| EXECUTION_FAILED)?;
        context.queue_library_kernel(stream, job).map_err(|_| EXECUTION_FAILED)
    }
}

//! The functions of `libcublasLt.so`, for one sort of product: the transpose of A times B, in bf16 or fp8, into fp32.
#![allow(
    unsafe_code,
    non_snake_case,
    clippy::too_many_arguments,
    reason = "the cuBLAS boundary"
)]

use std::sync::Mutex;

use super::context::{Context, ILLEGAL_ADDRESS, lock, require};
use super::cuda::current;
use super::silicon::Silicon;
use super::{NODE, Out, Status, export};
use crate::fault::{Kind, Surprise};

const NOT_INITIALIZED: u32 = 1;
const INVALID_VALUE: u32 = 7;
const EXECUTION_FAILED: u32 = 13;
const NOT_SUPPORTED: u32 = 15;

const R_32F: u32 = 0;
const R_16BF: u32 = 14;
const R_8F_E4M3: u32 = 28;
const COMPUTE_32F: u32 = 68;
const THE_HANDLE: usize = 0xb1a5;
const THE_ALGORITHM: [u64; 8] = [0xa160; 8];
const ALIGNMENT: u64 = 256;

/// A matrix lies column by column.
#[derive(Clone, Copy)]
struct Layout {
    element: u32,
    rows: usize,
    columns: usize,
}

#[derive(Clone, Copy)]
enum Descriptor {
    Layout(Layout),
    Operation { transposes_a: bool },
    Preference,
}

#[repr(C)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    status: u32,
    waves: f32,
    reserved: [i32; 4],
}

/// A handle is an index plus one.
static DESCRIPTORS: Mutex<Vec<Descriptor>> = Mutex::new(Vec::new());

fn give<T>(out: Out<'_, T>, value: T) -> Status {
    out.map(|out| out.write(value))
        .map(drop)
        .ok_or(INVALID_VALUE)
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

/// A, B and D, if they make a product that this card can do.
fn product(handle: usize, operation: usize, layouts: [usize; 4]) -> Status<[Layout; 3]> {
    require(handle == THE_HANDLE, NOT_INITIALIZED)?;
    require(
        matches!(
            descriptor(operation)?,
            Descriptor::Operation { transposes_a: true }
        ),
        NOT_SUPPORTED,
    )?;
    let layout = |index: usize| match descriptor(layouts[index])? {
        Descriptor::Layout(layout) => Ok(layout),
        _ => Err(INVALID_VALUE),
    };
    let [a, b, c, d] = [layout(0)?, layout(1)?, layout(2)?, layout(3)?];
    require(
        a.rows == b.rows
            && [c, d]
                .iter()
                .all(|it| (it.rows, it.columns) == (a.columns, b.columns)),
        INVALID_VALUE,
    )?;
    let target = current().map_err(|_| NOT_INITIALIZED)?.card.model.target();
    let has_format = matches!((a.element, target), (R_16BF, 80..) | (R_8F_E4M3, 89..));
    require(
        has_format && b.element == a.element && c.element == R_32F && d.element == R_32F,
        NOT_SUPPORTED,
    )?;
    require(a.rows.is_multiple_of(16), NOT_SUPPORTED)?;
    Ok([a, b, d])
}

fn read_input(context: &Context, address: u64, layout: Layout) -> Status<Vec<f32>> {
    let is_fp8 = layout.element == R_8F_E4M3;
    let mut bytes = vec![0; layout.rows * layout.columns * if is_fp8 { 1 } else { 2 }];
    require(context.memory()?.read(address, &mut bytes), ILLEGAL_ADDRESS)?;
    let bf16 = |half: &[u8; 2]| f32::from_bits(u32::from(u16::from_le_bytes(*half)) << 16);
    Ok(match is_fp8 {
        true => bytes.into_iter().map(ptx_interpreter::e4m3).collect(),
        false => bytes.as_chunks().0.iter().map(bf16).collect(),
    })
}

/// In sixteen partial sums, which the compiler can vectorise.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let pairs = left
        .as_chunks::<16>()
        .0
        .iter()
        .zip(right.as_chunks::<16>().0);
    let sums = pairs.fold([0.0; 16], |sums, (a, b)| {
        std::array::from_fn(|k| sums[k] + a[k] * b[k])
    });
    sums.into_iter().fold(0.0, |sum, part| sum + part)
}

fn multiply(
    context: &Context,
    silicon: &mut Silicon,
    addresses: [u64; 3],
    layouts: [Layout; 3],
) -> Status<f64> {
    require(!surprises(context, Surprise::Crash), ILLEGAL_ADDRESS)?;
    let depth = layouts[0].rows;
    let a = read_input(context, addresses[0], layouts[0])?;
    let b = read_input(context, addresses[1], layouts[1])?;
    let mut d: Vec<f32> = b
        .chunks(depth)
        .flat_map(|b| a.chunks(depth).map(|a| dot(a, b)))
        .collect();
    if surprises(context, Surprise::Rounding) {
        d.iter_mut()
            .for_each(|sum| *sum = f32::from_bits(sum.to_bits() & !0xFFFF));
    }
    let seconds = silicon.library_product(&mut d, depth, context.temperature_c()?);
    let bytes: Vec<u8> = d.into_iter().flat_map(f32::to_le_bytes).collect();
    require(
        context.memory()?.write(addresses[2], &bytes),
        ILLEGAL_ADDRESS,
    )?;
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

    fn cublasLtMatrixLayoutCreate(layout: Out<'_, usize>, element: u32, rows: u64, columns: u64, stride: i64) {
        require(stride == rows as i64 && [rows, columns].iter().all(|side| (1..=1 << 16).contains(side)), NOT_SUPPORTED)?;
        create(layout, Descriptor::Layout(Layout { element, rows: rows as usize, columns: columns as usize }))
    }

    fn cublasLtMatmulDescCreate(operation: Out<'_, usize>, compute: u32, scale: u32) {
        require(compute == COMPUTE_32F && scale == R_32F, NOT_SUPPORTED)?;
        create(operation, Descriptor::Operation { transposes_a: false })
    }

    fn cublasLtMatmulDescSetAttribute(operation: usize, attribute: u32, value: Option<&u32>, bytes: usize) {
        const TRANSA: u32 = 3;
        require(matches!(descriptor(operation)?, Descriptor::Operation { .. }) && attribute == TRANSA && bytes == 4, INVALID_VALUE)?;
        lock(&DESCRIPTORS)[operation - 1] = Descriptor::Operation { transposes_a: value == Some(&1) };
        Ok(())
    }

    fn cublasLtMatmulPreferenceCreate(preference: Out<'_, usize>) {
        create(preference, Descriptor::Preference)
    }

    fn cublasLtMatmulPreferenceSetAttribute(preference: usize, attribute: u32, value: Option<&u64>, bytes: usize) {
        const MAX_WORKSPACE_BYTES: u32 = 1;
        require(matches!(descriptor(preference)?, Descriptor::Preference), INVALID_VALUE)?;
        require(attribute == MAX_WORKSPACE_BYTES && value.is_some() && bytes == 8, INVALID_VALUE)
    }

    fn cublasLtMatmulAlgoGetHeuristic(
        handle: usize, operation: usize, a: usize, b: usize, c: usize, d: usize,
        preference: usize, wanted: i32, result: Out<'_, Heuristic>, found: Out<'_, i32>
    ) {
        require(matches!(descriptor(preference)?, Descriptor::Preference) && wanted > 0, INVALID_VALUE)?;
        product(handle, operation, [a, b, c, d])?;
        give(result, Heuristic { algorithm: THE_ALGORITHM, workspace_bytes: 0, status: 0, waves: 1.0, reserved: [0; 4] })?;
        give(found, 1)
    }

    fn cublasLtMatmul(
        handle: usize, operation: usize, alpha: Option<&f32>, a: u64, a_layout: usize, b: u64, b_layout: usize,
        beta: Option<&f32>, _c: u64, c_layout: usize, d: u64, d_layout: usize,
        algorithm: Option<&[u64; 8]>, workspace: u64, _workspace_bytes: usize, stream: usize
    ) {
        let layouts = product(handle, operation, [a_layout, b_layout, c_layout, d_layout])?;
        require(alpha == Some(&1.0) && beta == Some(&0.0) && algorithm == Some(&THE_ALGORITHM), NOT_SUPPORTED)?;
        require([a, b, d, workspace].iter().all(|address| address.is_multiple_of(ALIGNMENT)), INVALID_VALUE)?;
        let job = Box::new(move |context: &Context, silicon: &mut Silicon| multiply(context, silicon, [a, b, d], layouts));
        current().and_then(|context| context.queue_library_kernel(stream, job)).map_err(|_| EXECUTION_FAILED)
    }
}

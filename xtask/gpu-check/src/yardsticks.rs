//! Measures the most that a card can do: a copy within its memory, and cuBLAS if that is installed.
//!
//! It calls cuBLAS as other programs do, and not through the tests' own code, so that a mistake
//! there cannot lower the ceiling too.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::ffi::c_void;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fleet_proto::Ending;
use libloading::Library;
use serde_json::{Value, json};
use stress_kernels::gpu::Card;

const LARGEST_COPY_BYTES: u64 = 1 << 30;
const COPY_ALIGNMENT_BYTES: u64 = 512;
/// The matrices are square, with this many elements on a side.
const SIDE: usize = 8192;
const REPEATS: u32 = 10;
/// A measurement runs this long, for the clocks to rise and then for the power limit to bring them
/// down, as it does in a burn-in.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const CUBLAS_VERSIONS: [u32; 3] = [13, 12, 11];

type Create = unsafe extern "C" fn(*mut *mut c_void) -> u32;
type SetStream = unsafe extern "C" fn(*mut c_void, *mut c_void) -> u32;
type Sgemm = unsafe extern "C" fn(
    handle: *mut c_void,
    a_operation: u32,
    b_operation: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: &f32,
    a: u64,
    a_stride: i32,
    b: u64,
    b_stride: i32,
    beta: &f32,
    c: u64,
    c_stride: i32,
) -> u32;
type GemmEx = unsafe extern "C" fn(
    handle: *mut c_void,
    a_operation: u32,
    b_operation: u32,
    m: i32,
    n: i32,
    k: i32,
    alpha: &f32,
    a: u64,
    a_type: u32,
    a_stride: i32,
    b: u64,
    b_type: u32,
    b_stride: i32,
    beta: &f32,
    c: u64,
    c_type: u32,
    c_stride: i32,
    compute_type: u32,
    algorithm: i32,
) -> u32;

// From library_types.h and cublas_api.h.
const CUDA_R_16F: u32 = 2;
const CUBLAS_COMPUTE_32F: u32 = 68;
const CUBLAS_OP_N: u32 = 0;
const CUBLAS_OP_T: u32 = 1;
const CUBLAS_GEMM_DEFAULT: i32 = -1;

/// The speeds of cuBLAS, in GFLOP/s.
struct CublasSpeeds {
    fp32: f64,
    /// Some cards have no fp16.
    fp16: Option<f64>,
}

fn failed(ending: Ending) -> anyhow::Error {
    anyhow!(ending.detail)
}

/// Measures one card, and returns its speeds under the keys that `goals.rs` reads.
pub fn measure(uuid: &str) -> Result<Value> {
    let mut card = Card::open(uuid, || {}).map_err(failed)?;
    let free_bytes = card.memory_info().map_err(failed)?.free_bytes;
    let most_bytes = (free_bytes / 4).min(LARGEST_COPY_BYTES);
    let bytes = most_bytes - most_bytes % COPY_ALIGNMENT_BYTES;
    let from = filled(&mut card, bytes as usize / 4)?;
    let to = filled(&mut card, bytes as usize / 4)?;
    // A copy reads and writes each byte, and the memory tests count both too.
    let copy = billions_per_second(&mut card, 2.0 * bytes as f64, |card| {
        card.copy(to, from, bytes).map_err(failed)
    })?;
    Ok(match cublas(&mut card) {
        Ok(CublasSpeeds { fp32, fp16 }) => {
            json!({"copy_gb_per_s": copy, "sgemm_gflop_per_s": fp32, "fp16_gflop_per_s": fp16})
        }
        Err(problem) => json!({"copy_gb_per_s": copy, "cublas_problem": format!("{problem:#}")}),
    })
}

/// Allocates a buffer and fills it with numbers. Zeros would draw less power, and so run faster.
fn filled(card: &mut Card<'_>, floats: usize) -> Result<u64> {
    let address = card
        .allocate(4 * floats as u64)
        .map_err(failed)?
        .context("the card has too little memory")?;
    // Each word is an ordinary number, as one fp32 and as two fp16.
    let values: Vec<u32> = (0..floats as u32)
        .map(|index| index.wrapping_mul(0x9E37_79B1) & 0x83FF_83FF | 0x3C00_3C00)
        .collect();
    card.write(address, &values).map_err(failed)?;
    Ok(address)
}

/// The settled rate of `work`, each run of which does `amount` of something.
fn billions_per_second(
    card: &mut Card<'_>,
    amount: f64,
    work: impl Fn(&mut Card<'_>) -> Result<()>,
) -> Result<f64> {
    let began = Instant::now();
    loop {
        card.timed(|card| Ok((0..REPEATS).try_for_each(|_| work(card))))
            .map_err(failed)??;
        let seconds = card.take_time().map_err(failed)?.as_secs_f64();
        if began.elapsed() >= SETTLING_TIME {
            return Ok(amount * f64::from(REPEATS) / seconds / 1e9);
        }
    }
}

/// Loads the newest cuBLAS that the driver can run.
fn load_cublas() -> Result<&'static Library> {
    let drivers_major = stress_kernels::gpu::cuda_version().map_err(failed)? / 1000;
    for major in CUBLAS_VERSIONS
        .into_iter()
        .filter(|&major| major <= drivers_major)
    {
        for folder in ["", "/usr/local/cuda/lib64/"] {
            // SAFETY: it is NVIDIA's library, whose initialisers are sound.
            if let Ok(library) = unsafe { Library::new(format!("{folder}libcublas.so.{major}")) } {
                return Ok(Box::leak(Box::new(library)));
            }
        }
    }
    Err(anyhow!("none that suits the driver is installed"))
}

fn cublas(card: &mut Card<'_>) -> Result<CublasSpeeds> {
    let library = load_cublas()?;
    let a = filled(card, SIDE * SIDE)?;
    let b = filled(card, SIDE * SIDE)?;
    let c = filled(card, SIDE * SIDE)?;
    let side = SIDE as i32;
    let flops = 2.0 * (SIDE as f64).powi(3);
    let mut handle = std::ptr::null_mut();
    // SAFETY: the signatures are those of cublas_api.h, the card's context is current, and each
    // matrix is SIDE square.
    unsafe {
        let status = library.get::<Create>("cublasCreate_v2")?(&mut handle);
        ensure!(status == 0, "cublasCreate gave {status}");
        // Its work has to be on the same stream as the timers.
        let status = library.get::<SetStream>("cublasSetStream_v2")?(handle, card.stream().cast());
        ensure!(status == 0, "cublasSetStream gave {status}");
        let sgemm = library.get::<Sgemm>("cublasSgemm_v2")?;
        let gemm = library.get::<GemmEx>("cublasGemmEx")?;
        let fp32 = billions_per_second(card, flops, |_| {
            let status = sgemm(
                handle,
                CUBLAS_OP_N,
                CUBLAS_OP_T,
                side,
                side,
                side,
                &1.0,
                a,
                side,
                b,
                side,
                &0.0,
                c,
                side,
            );
            ensure!(status == 0, "cublasSgemm gave {status}");
            Ok(())
        })?;
        let fp16 = billions_per_second(card, flops, |_| {
            let status = gemm(
                handle,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                side,
                side,
                side,
                &1.0,
                a,
                CUDA_R_16F,
                side,
                b,
                CUDA_R_16F,
                side,
                &0.0,
                c,
                CUDA_R_16F,
                side,
                CUBLAS_COMPUTE_32F,
                CUBLAS_GEMM_DEFAULT,
            );
            ensure!(status == 0, "cublasGemmEx gave {status}");
            Ok(())
        });
        Ok(CublasSpeeds {
            fp32,
            fp16: fp16.ok(),
        })
    }
}

//! The card's own ceilings: a copy within its memory, and cuBLAS where that is installed. It calls cuBLAS as other
//! programs do, and not through the tests' own code, so that a mistake there cannot lower the ceiling too.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::ffi::c_void;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use fleet_proto::Ending;
use libloading::Library;
use serde_json::{Value, json};
use stress_kernels::gpu::Card;

const LARGEST_COPY_BYTES: u64 = 1 << 30;
const SIDE: usize = 8192;
const REPEATS: u32 = 10;
/// For the clocks to rise, and then for the power limit to bring them down, as it does in a burn-in.
const SETTLING_TIME: Duration = Duration::from_secs(2);
const CUBLAS_VERSIONS: [u32; 3] = [13, 12, 11];

type Create = unsafe extern "C" fn(*mut *mut c_void) -> u32;
type SetStream = unsafe extern "C" fn(*mut c_void, *mut c_void) -> u32;
type Sgemm = unsafe extern "C" fn(
    *mut c_void,
    u32,
    u32,
    i32,
    i32,
    i32,
    &f32,
    u64,
    i32,
    u64,
    i32,
    &f32,
    u64,
    i32,
) -> u32;

/// Each matrix is its address, its type and its stride. Last come the type to compute in and the algorithm.
#[rustfmt::skip]
type GemmEx = unsafe extern "C" fn(*mut c_void, u32, u32, i32, i32, i32, &f32, u64, u32, i32, u64, u32, i32, &f32, u64, u32, i32, u32, i32) -> u32;
const CUDA_R_16F: u32 = 2;
const CUBLAS_COMPUTE_32F: u32 = 68;

fn failed(ending: Ending) -> anyhow::Error {
    anyhow!(ending.detail)
}

pub fn measure(uuid: &str) -> Result<Value> {
    let mut card = Card::open(uuid, || {}).map_err(failed)?;
    let bytes =
        (card.free_and_total_bytes().map_err(failed)?.0 / 4).min(LARGEST_COPY_BYTES) / 512 * 512;
    let from = filled(&mut card, bytes as usize / 4)?;
    let to = filled(&mut card, bytes as usize / 4)?;
    // A copy reads and writes each byte, and the memory tests count both too.
    let copy = billions_a_second(&mut card, 2.0 * bytes as f64, |card| {
        card.copy(to, from, bytes).map_err(failed)
    })?;
    Ok(match cublas(&mut card) {
        Ok((fp32, fp16)) => {
            json!({"copy_gb_per_s": copy, "sgemm_gflop_per_s": fp32, "fp16_gflop_per_s": fp16})
        }
        Err(problem) => json!({"copy_gb_per_s": copy, "cublas_problem": format!("{problem:#}")}),
    })
}

/// Not zeros, which draw less power and so run faster.
fn filled(card: &mut Card<'_>, floats: usize) -> Result<u64> {
    let address = card
        .allocate(4 * floats as u64)
        .map_err(failed)?
        .context("the card has too little memory")?;
    // Each word is an ordinary number, as one fp32 and as two fp16.
    let values: Vec<u32> = (0..floats as u32)
        .map(|index| index.wrapping_mul(0x9E37_79B1) & 0x83FF_83FF | 0x3C00_3C00)
        .collect();
    card.write(address, &values)
        .map(|()| address)
        .map_err(failed)
}

fn billions_a_second(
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

/// In fp32, and in fp16 where the card has that.
fn cublas(card: &mut Card<'_>) -> Result<(f64, Option<f64>)> {
    let drivers_major = stress_kernels::gpu::cuda_version().map_err(failed)? / 1000;
    let majors = CUBLAS_VERSIONS
        .into_iter()
        .filter(|&major| major <= drivers_major);
    let mut names = majors.flat_map(|major| {
        ["", "/usr/local/cuda/lib64/"].map(|folder| format!("{folder}libcublas.so.{major}"))
    });
    let mut handle = std::ptr::null_mut();
    let side = SIDE as i32;
    // SAFETY: the signatures are those of cublas_api.h, the card's context is current, and each matrix is SIDE square.
    unsafe {
        let library = names
            .find_map(|name| Library::new(name).ok())
            .context("none that suits the driver is installed")?;
        let library = std::mem::ManuallyDrop::new(library);
        let [a, b, c] = [
            filled(card, SIDE * SIDE)?,
            filled(card, SIDE * SIDE)?,
            filled(card, SIDE * SIDE)?,
        ];
        let status = library.get::<Create>("cublasCreate_v2")?(&mut handle);
        ensure!(status == 0, "cublasCreate gave {status}");
        // Otherwise its work would be on another stream than the timers.
        let status = library.get::<SetStream>("cublasSetStream_v2")?(handle, card.stream().cast());
        ensure!(status == 0, "cublasSetStream gave {status}");
        let sgemm = library.get::<Sgemm>("cublasSgemm_v2")?;
        let gemm = library.get::<GemmEx>("cublasGemmEx")?;
        let flops = 2.0 * (SIDE as f64).powi(3);
        let half = CUDA_R_16F;
        let fp32 = billions_a_second(card, flops, |_| {
            let status = sgemm(
                handle, 0, 1, side, side, side, &1.0, a, side, b, side, &0.0, c, side,
            );
            ensure!(status == 0, "cublasSgemm gave {status}");
            Ok(())
        })?;
        let fp16 = billions_a_second(card, flops, |_| {
            #[rustfmt::skip]
            let status = gemm(handle, 1, 0, side, side, side, &1.0, a, half, side, b, half, side, &0.0, c, half, side, CUBLAS_COMPUTE_32F, -1);
            ensure!(status == 0, "cublasGemmEx gave {status}");
            Ok(())
        });
        Ok((fp32, fp16.ok()))
    }
}

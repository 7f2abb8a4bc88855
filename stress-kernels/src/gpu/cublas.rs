//! cuBLASLt, where the node has it: the way to the tensor cores' full rate on Hopper and Blackwell.
//! It only multiplies. Our own kernels make its inputs and check its outputs.
#![allow(unsafe_code, reason = "the cuBLAS boundary")]

use std::ffi::c_void;
use std::ptr::null_mut;

use fleet_proto::Ending;
use libloading::Library;

use super::card::Card;
use crate::product::{Format, Shape, TILE};
use crate::round::tool_failure;

/// The library is looked for here, after the loader's own path.
const TOOLKIT_FOLDER: &str = "/usr/local/cuda/lib64/";
const MAJOR_VERSIONS: [u32; 3] = [13, 12, 11];
/// What NVIDIA advises for Hopper and Blackwell.
const MOST_WORKSPACE_BYTES: u64 = 32 << 20;
/// No test covers the workspace, so on a small card it is at most the free memory divided by this.
const WORKSPACE_DIVISOR: u64 = 256;

// From library_types.h, cublas_api.h and cublasLt.h.
const CUDA_R_32F: u32 = 0;
const CUDA_R_16BF: u32 = 14;
const CUDA_R_8F_E4M3: u32 = 28;
const CUBLAS_COMPUTE_32F: u32 = 68;
const CUBLAS_OP_T: u32 = 1;
const DESC_TRANSA: u32 = 3;
const PREF_MAX_WORKSPACE_BYTES: u32 = 1;

type Handle = *mut c_void;

/// `cublasLtMatmulHeuristicResult_t`, in which the library names the algorithm that it has chosen.
#[repr(C)]
#[derive(Default)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    status: u32,
    waves: f32,
    reserved: [i32; 4],
}

/// Calls a function of the library. Each argument is given with its type in cublasLt.h.
macro_rules! call {
    ($library:expr, $function:ident($($argument:expr => $type:ty),* $(,)?)) => {{
        let name = stringify!($function);
        // SAFETY: the signature is the header's, and each caller passes live handles and buffers of
        // the stated size.
        let status = unsafe {
            $library.get::<unsafe extern "C" fn($($type),*) -> u32>(name)
                .map(|function| function($($argument),*))
        };
        match status {
            Ok(0) => Ok(()),
            Ok(status) => Err(tool_failure(format!("{name} gave status {status}"))),
            Err(_) => Err(tool_failure(format!("cuBLAS lacks {name}"))),
        }
    }};
}

/// The oldest library for a card with this compute capability, where 120800 means 12.8.
///
/// An older one would compile its kernels for minutes, if it ran at all.
fn least_version(target: u32) -> usize {
    match target {
        ..89 => 110_000,
        89..100 => 111_100,
        100 | 120 => 120_800,
        _ => 120_900,
    }
}

/// The library, set up for one card. Like the card's own handles, nothing of it is ever freed.
#[derive(Clone, Copy)]
pub(super) struct Cublas {
    library: &'static Library,
    handle: Handle,
    workspace: u64,
    workspace_bytes: u64,
}

/// How one shape of product is to be done.
pub(super) struct Plan {
    cublas: Cublas,
    operation: Handle,
    a_layout: Handle,
    b_layout: Handle,
    c_layout: Handle,
    heuristic: Heuristic,
}

/// Loads the library with this file name, if it is there and new enough for the card.
fn load(name: &str, target: u32) -> Option<Library> {
    // SAFETY: it is NVIDIA's library, whose initialisers are sound, and this is the signature in
    // cublasLt.h.
    unsafe {
        let library = Library::new(name).ok()?;
        let version = library
            .get::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")
            .ok()?();
        (version >= least_version(target)).then_some(library)
    }
}

/// The newest library that a driver for this major version of CUDA can run on this card.
fn find(drivers_major: u32, target: u32) -> Option<Library> {
    for major in MAJOR_VERSIONS
        .into_iter()
        .filter(|&major| major <= drivers_major)
    {
        for folder in ["", TOOLKIT_FOLDER] {
            if let Some(library) = load(&format!("{folder}libcublasLt.so.{major}"), target) {
                return Some(library);
            }
        }
    }
    None
}

impl Cublas {
    /// Loads the newest library that the driver can run and that knows the card.
    ///
    /// If there is none, an error of kind `ToolFailed` says why.
    pub fn open(card: &Card<'_>) -> Result<Self, Ending> {
        let target = card.target()?;
        let drivers_major = super::driver::cuda_version()? / 1000;
        let library = find(drivers_major, target).ok_or_else(|| {
            tool_failure("the node has no cuBLAS that suits its driver and its cards")
        })?;
        let library: &Library = Box::leak(Box::new(library));

        let mut handle = null_mut();
        call!(library, cublasLtCreate(&mut handle => *mut Handle))?;
        let workspace_bytes =
            MOST_WORKSPACE_BYTES.min(card.memory_info()?.free_bytes / WORKSPACE_DIVISOR);
        let workspace = card.must_allocate(workspace_bytes.max(1))?;
        Ok(Self {
            library,
            handle,
            workspace,
            workspace_bytes,
        })
    }

    /// Asks the library how to do a product of this shape.
    ///
    /// cuBLAS lays matrices out by columns, so it is asked for the transpose: B's lines times A's.
    pub fn plan(self, format: Format, shape: Shape) -> Result<Plan, Ending> {
        let rows = (shape.row_tiles * TILE) as u64;
        let columns = (shape.column_tiles * TILE) as u64;
        let depth = shape.depth as u64;
        let input = if format == Format::Fp8 {
            CUDA_R_8F_E4M3
        } else {
            CUDA_R_16BF
        };
        let b = self.layout(input, depth, columns)?;
        let a = self.layout(input, depth, rows)?;
        let c = self.layout(CUDA_R_32F, columns, rows)?;

        let mut operation = null_mut();
        call!(self.library, cublasLtMatmulDescCreate(
            &mut operation => *mut Handle, CUBLAS_COMPUTE_32F => u32, CUDA_R_32F => u32,
        ))?;
        call!(self.library, cublasLtMatmulDescSetAttribute(
            operation => Handle, DESC_TRANSA => u32,
            &CUBLAS_OP_T => *const u32, size_of::<u32>() => usize,
        ))?;
        let mut preference = null_mut();
        call!(self.library, cublasLtMatmulPreferenceCreate(&mut preference => *mut Handle))?;
        call!(self.library, cublasLtMatmulPreferenceSetAttribute(
            preference => Handle, PREF_MAX_WORKSPACE_BYTES => u32,
            &self.workspace_bytes => *const u64, size_of::<u64>() => usize,
        ))?;

        let mut heuristic = Heuristic::default();
        let mut found = 0;
        call!(self.library, cublasLtMatmulAlgoGetHeuristic(
            self.handle => Handle, operation => Handle,
            b => Handle, a => Handle, c => Handle, c => Handle, preference => Handle,
            1 => i32, &mut heuristic => *mut Heuristic, &mut found => *mut i32,
        ))?;
        if found < 1 || heuristic.status != 0 {
            return Err(tool_failure("cuBLAS has no way to do the product"));
        }
        Ok(Plan {
            cublas: self,
            operation,
            a_layout: a,
            b_layout: b,
            c_layout: c,
            heuristic,
        })
    }

    fn layout(self, element: u32, rows: u64, columns: u64) -> Result<Handle, Ending> {
        let mut layout = null_mut();
        call!(self.library, cublasLtMatrixLayoutCreate(
            &mut layout => *mut Handle, element => u32,
            rows => u64, columns => u64, rows as i64 => i64,
        ))?;
        Ok(layout)
    }
}

impl Plan {
    /// Queues the product. Each line of `a` and of `b` lies together, and `c` lies row by row.
    pub fn multiply(&self, card: &mut Card<'_>, a: u64, b: u64, c: u64) -> Result<(), Ending> {
        let Cublas {
            library,
            handle,
            workspace,
            workspace_bytes,
        } = self.cublas;
        let Self {
            a_layout,
            b_layout,
            c_layout,
            ..
        } = *self;
        let alpha = 1f32;
        let beta = 0f32;
        card.enqueue(|stream| {
            call!(library, cublasLtMatmul(
                handle => Handle, self.operation => Handle,
                &alpha => *const f32, b => u64, b_layout => Handle, a => u64, a_layout => Handle,
                &beta => *const f32, c => u64, c_layout => Handle, c => u64, c_layout => Handle,
                &self.heuristic.algorithm => *const [u64; 8],
                workspace => u64, workspace_bytes as usize => usize, stream.cast() => Handle,
            ))
        })
    }
}

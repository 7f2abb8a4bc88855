//! NVRTC, loaded from a given folder. cudarc searches only the loader's path.
#![allow(unsafe_code, reason = "the CUDA boundary")]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::Path;

use anyhow::{Result, ensure};
use libloading::Library;

type Program = *mut c_void;
type Strings = *const *const c_char;
type Create = unsafe extern "C" fn(
    *mut Program,
    *const c_char,
    *const c_char,
    c_int,
    Strings,
    Strings,
) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Strings) -> c_int;
type TextSize = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Text = unsafe extern "C" fn(Program, *mut u8) -> c_int;

/// NVIDIA's compiler library, which turns CUDA C into PTX.
pub struct Nvrtc {
    library: Library,
    /// This is never called. It only has to stay loaded, for NVRTC to find.
    _builtins: Library,
}

impl Nvrtc {
    /// Loads NVRTC 11.8 from this folder.
    pub fn load(folder: &Path) -> Result<Self> {
        // SAFETY: these are NVIDIA's libraries. NVRTC finds its builtins by name once they are
        // loaded.
        unsafe {
            let _builtins = Library::new(folder.join("libnvrtc-builtins.so.11.8"))?;
            Ok(Self {
                library: Library::new(folder.join("libnvrtc.so.11.2"))?,
                _builtins,
            })
        }
    }

    /// Compiles one source file to PTX. A warning counts as an error.
    pub fn compile(&self, name: &str, source: &str, options: &[String]) -> Result<String> {
        let c_name = CString::new(name)?;
        let source = CString::new(source)?;
        let options = options
            .iter()
            .map(|option| CString::new(&**option))
            .collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let mut program = std::ptr::null_mut();
        let none = std::ptr::null();
        // SAFETY: the signatures are those of nvrtc.h, and every string outlives the calls.
        unsafe {
            let create = self.library.get::<Create>("nvrtcCreateProgram")?;
            let status = create(
                &mut program,
                source.as_ptr(),
                c_name.as_ptr(),
                0,
                none,
                none,
            );
            ensure!(status == 0, "nvrtcCreateProgram gave {status}");
            let compile = self.library.get::<Compile>("nvrtcCompileProgram")?;
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let log = self.text(program, "nvrtcGetProgramLog")?;
            ensure!(
                status == 0 && log.trim().is_empty(),
                "{name} has errors or warnings:\n{log}"
            );
            self.text(program, "nvrtcGetPTX")
        }
    }

    /// Fetches a text from NVRTC with the function `getter`.
    ///
    /// # Safety
    ///
    /// `program` must be live, and NVRTC must also have `getter` with `Size` appended.
    unsafe fn text(&self, program: Program, getter: &str) -> Result<String> {
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC asked for.
        let bytes = unsafe {
            self.library.get::<TextSize>(&*format!("{getter}Size"))?(program, &mut size);
            let mut bytes = vec![0; size + 1];
            self.library.get::<Text>(getter)?(program, bytes.as_mut_ptr());
            bytes
        };
        Ok(CStr::from_bytes_until_nul(&bytes)?.to_str()?.to_owned())
    }
}

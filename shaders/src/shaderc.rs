//! GLSL to SPIR-V, through the system's shaderc. It is opened at run time, as the drivers are.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use libloading::Library;

/// Its names upstream, on Debian and on Windows.
const NAMES: [&str; 3] = ["libshaderc_shared.so.1", "libshaderc.so.1", "shaderc_shared.dll"];
const COMPUTE_SHADER: c_int = 2;
const VULKAN: c_int = 0;
const VULKAN_1_3: u32 = 1 << 22 | 3 << 12;

type Handle = *mut c_void;

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    // SAFETY: this loads a system library, which is trusted as any other is.
    NAMES.into_iter().find_map(|name| unsafe { Library::new(name) }.ok())
});

/// Compiles a compute shader for Vulkan 1.3, with its names and with no optimization.
pub(crate) fn compile(source: &str) -> Result<Vec<u32>, String> {
    let library = LIBRARY.as_ref().ok_or("shaderc's library is not installed")?;
    macro_rules! call {
        ($name:ident($($value:expr => $ty:ty),*) $(-> $result:ty)?) => {{
            let name = concat!("shaderc_", stringify!($name)).as_bytes();
            let function = library.get::<unsafe extern "C" fn($($ty),*) $(-> $result)?>(name);
            function.map_err(|error| error.to_string())?($($value),*)
        }};
    }
    // SAFETY: the signatures are those of shaderc.h. Every handle is checked before its use, and
    // released after the last; the result's bytes and message are copied out before that.
    unsafe {
        let compiler = call!(compiler_initialize() -> Handle);
        let options = call!(compile_options_initialize() -> Handle);
        if compiler.is_null() || options.is_null() {
            return Err("shaderc does not start".into());
        }
        call!(compile_options_set_target_env(options => Handle, VULKAN => c_int, VULKAN_1_3 => u32));
        let result = call!(compile_into_spv(
            compiler => Handle, source.as_ptr() => *const u8, source.len() => usize,
            COMPUTE_SHADER => c_int, c"part".as_ptr() => *const c_char,
            c"main".as_ptr() => *const c_char, options => Handle
        ) -> Handle);
        call!(compile_options_release(options => Handle));
        call!(compiler_release(compiler => Handle));
        if result.is_null() {
            return Err("shaderc is out of memory".into());
        }
        let outcome = if call!(result_get_compilation_status(result => Handle) -> c_int) == 0 {
            let words = call!(result_get_bytes(result => Handle) -> *const u32);
            let bytes = call!(result_get_length(result => Handle) -> usize);
            Ok(std::slice::from_raw_parts(words, bytes / 4).to_vec())
        } else {
            let message = call!(result_get_error_message(result => Handle) -> *const c_char);
            Err(CStr::from_ptr(message).to_string_lossy().into_owned())
        };
        call!(result_release(result => Handle));
        outcome
    }
}

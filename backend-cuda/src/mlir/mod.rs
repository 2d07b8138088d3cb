//! The compiler tier: from a kernel's signature, through MLIR, to PTX.
//!
//! A module holds the entry point, the hooks and the sizes, in the `gpu`, `scf`, `arith` and `llvm`
//! dialects. It is lowered to NVVM and linked with its skeleton's bitcode, and only then optimized.

mod body;
mod builder;
mod delta;
mod entry;
mod epilogue;
mod inputs;
mod rows;
mod weights;

use std::ffi::c_void;

use builder::Builder;
pub(crate) use entry::entry_name;
use melior::Context;
use melior::ir::Module;
use melior::ir::operation::OperationLike;
use whipcrack_core::backend::Error;
use whipcrack_core::cache::Cache;

use crate::schedule::Signature;

/// Each skeleton's name and bitcode.
static SKELETONS: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/skeletons.rs"));

// See `bridge.cpp`.
unsafe extern "C" {
    fn whipcrack_load_dialects(context: *mut c_void);
    fn whipcrack_lower_to_ptx(
        module: *const c_void,
        bitcode: *const u8,
        size: usize,
        deliver: unsafe extern "C" fn(*const u8, usize, *mut c_void),
        receiver: *mut c_void,
    );
}

/// The kernel as MLIR.
pub(crate) fn text(signature: &Signature) -> String {
    build(&context(), signature).as_operation().to_string()
}

/// The kernel as PTX, from the cache if it is there.
pub(crate) fn ptx(signature: &Signature) -> Result<String, Error> {
    let skeleton = SKELETONS.iter().find(|(name, _)| *name == signature.schedule.skeleton);
    let (_, bitcode) = skeleton.expect("every skeleton is built");
    let context = context();
    let module = build(&context, signature);
    let text = module.as_operation().to_string();
    let key: [&[u8]; 3] = [env!("CARGO_PKG_VERSION").as_bytes(), text.as_bytes(), bitcode];
    let ptx = Cache::named("cuda").get_or_compute(&key, || lower(&context, &module, bitcode))?;
    Ok(String::from_utf8_lossy(&ptx).trim_end_matches('\0').into())
}

fn context() -> Context {
    let context = Context::new_with_threading(false);
    // SAFETY: the context is alive, and no other thread has it.
    unsafe { whipcrack_load_dialects(context.to_raw().ptr) };
    context
}

fn build<'c>(context: &'c Context, signature: &Signature) -> Module<'c> {
    let ir = Builder::new(context);
    // wgmma needs the target sm_90a, whose code does not run on later generations.
    let suffix = if signature.schedule.uses_warpgroups { "a" } else { "" };
    let chip = format!("sm_{}{suffix}", signature.capability);
    let target = format!(r#"[#nvvm.target<O = 3, chip = "{chip}", features = "+ptx80">]"#);
    ir.module(&target, || entry::kernel(&ir, signature))
}

fn lower(context: &Context, module: &Module, bitcode: &[u8]) -> Result<Vec<u8>, Error> {
    unsafe extern "C" fn deliver(text: *const u8, len: usize, receiver: *mut c_void) {
        // SAFETY: the bridge passes the text that it holds, and the vector that it was given.
        unsafe { (*receiver.cast::<Vec<u8>>()).extend(std::slice::from_raw_parts(text, len)) }
    }
    let (mut ptx, mut diagnostics): (Vec<u8>, Vec<String>) = Default::default();
    let handler = context.attach_diagnostic_handler(|diagnostic| {
        diagnostics.push(diagnostic.to_string());
        true
    });
    if module.as_operation().verify() {
        let (module, receiver) = (module.to_raw().ptr, (&raw mut ptx).cast());
        // SAFETY: the module, the bitcode and the vector all outlive the call.
        unsafe {
            whipcrack_lower_to_ptx(module, bitcode.as_ptr(), bitcode.len(), deliver, receiver)
        };
    }
    context.detach_diagnostic_handler(handler);
    match ptx.is_empty() {
        true => Err(Error::Compile(diagnostics.join("; "))),
        false => Ok(ptx),
    }
}

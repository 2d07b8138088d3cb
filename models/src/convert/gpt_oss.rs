//! gpt-oss's checkpoints, in BF16 or with their experts in MXFP4.

use serde_json::json;

use super::config::Config;
use super::dialect::{Dialect, PLAIN};
use super::experts::{Layout, Mixture};
use super::{Error, Keys, Weight};
use crate::families::gpt_oss::{SWIGLU_ALPHA, SWIGLU_LIMIT};

pub static GPT_OSS: Dialect = Dialect {
    defaults: || {
        let yarn = json!({
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        });
        json!({"head_dim": 64, "sliding_window": 128, "rope_theta": 150_000, "rope_parameters": yarn})
    },
    quantization: Some("mxfp4"),
    mixture: Some(&Mixture {
        router: &["mlp.router"],
        routed: &[Layout::Alternating(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])],
        shared: None,
        parameters: &[("mlp.router.bias", "ffn_gate_inp.bias", |experts| vec![experts.count])],
        is_beside_dense: false,
    }),
    check,
    finish,
    ..PLAIN
};

/// A file records neither its activation's constants nor its pattern of layers, so they must be
/// those that readers assume.
fn check(config: &Config) -> Result<(), Error> {
    for (name, assumed) in [("swiglu_limit", SWIGLU_LIMIT), ("swiglu_alpha", SWIGLU_ALPHA)] {
        if let Some(stated) = config.others[name].as_f64().filter(|&x| x as f32 != assumed) {
            return Err(Error::Unsupported(format!("a {name} of {stated}")));
        }
    }
    let types = config.others["layer_types"].as_array().into_iter().flatten();
    let assumed = ["sliding_attention", "full_attention"].into_iter().cycle();
    if types.zip(assumed).any(|(stated, assumed)| stated != assumed) {
        return Err(Error::Unsupported(
            "a gpt-oss whose windows are not in its even layers".into(),
        ));
    }
    Ok(())
}

fn finish(config: &Config, _: &mut [Weight], keys: &mut Keys) -> Result<usize, Error> {
    keys.set("attention.sliding_window", config.sliding_window.unwrap_or(0));
    Ok(config.head_size())
}

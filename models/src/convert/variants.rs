//! The checkpoints that differ from Llama's by a few keys.

use serde_json::json;

use super::Error;
use super::dialect::{Dialect, PLAIN};
use crate::families::smollm3;

pub static MISTRAL3: Dialect = Dialect {
    finish: |config, weights, keys| {
        let rope = config.rope();
        if let Ok(share) = rope.number("mscale_all_dim") {
            if rope.number("mscale").ok() != Some(1.0) {
                return Err(Error::Unsupported("this variant of YaRN".into()));
            }
            keys.set("rope.scaling.yarn_log_multiplier", share as f32);
        }
        if let Ok(rate) = rope.number("llama_4_scaling_beta") {
            keys.set("attention.temperature_scale", rate as f32);
        }
        (PLAIN.finish)(config, weights, keys)
    },
    ..PLAIN
};

pub static PHI3: Dialect = Dialect {
    finish: |config, weights, keys| {
        let (rope, longest) = (config.rope(), config.max_position_embeddings as f64);
        if matches!(rope.kind(), "longrope" | "su") {
            const ORIGINAL: &str = "original_max_position_embeddings";
            let original =
                config.size(ORIGINAL).map(|n| n as f64).or_else(|_| rope.number(ORIGINAL))?;
            let stretch = rope.number("factor").unwrap_or(longest / original).max(1.0);
            let gain =
                rope.number("attention_factor").unwrap_or((1.0 + stretch.log(original)).sqrt());
            keys.set("rope.scaling.original_context_length", original as u32);
            keys.set("rope.scaling.attn_factor", gain as f32);
        }
        (PLAIN.finish)(config, weights, keys).map(|_| config.rotated())
    },
    ..PLAIN
};

pub static SMOLLM3: Dialect = Dialect {
    defaults: || json!({"rope_theta": 2e6, "tie_word_embeddings": true, "use_sliding_window": false}),
    check: |config| {
        let listed = config.others["no_rope_layers"].as_array().into_iter().flatten();
        let interval = config.size("no_rope_layer_interval").unwrap_or(4);
        // Against its name, the list has a one for each layer with RoPE.
        match interval == 4 && listed.enumerate().all(|(n, it)| (it == 1) == smollm3::rotates(n)) {
            true => Ok(()),
            false => Err(Error::Unsupported(
                "a SmolLM3 whose layers without RoPE are not every fourth".into(),
            )),
        }
    },
    ..PLAIN
};

pub static GLM4: Dialect = Dialect {
    defaults: || json!({"partial_rotary_factor": 0.5, "head_dim": 128}),
    finish: |config, _, _| Ok(config.rotated()),
    ..PLAIN
};

pub static QWEN3VL: Dialect = Dialect {
    finish: |config, _, keys| {
        let stated = config.rope().settings["mrope_section"].as_array().cloned();
        let stated = stated.unwrap_or_else(|| [24, 20, 20].map(Into::into).into());
        let section = |n: usize| stated.get(n).and_then(|it| it.as_i64()).unwrap_or(0) as i32;
        keys.set("rope.dimension_sections", Vec::from_iter((0..4).map(section)));
        let stacked = config.others["vision_config"]["deepstack_visual_indexes"].as_array();
        keys.set("n_deepstack_layers", stacked.map_or(0, Vec::len));
        Ok(config.head_size())
    },
    ..PLAIN
};

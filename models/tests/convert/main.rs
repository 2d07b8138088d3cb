//! Conversion of tiny checkpoints and of GGUF files.

mod checkpoint;
mod experts;
mod families;

use std::fs;
use std::path::Path;

use checkpoint::{Checkpoint, value};
use serde_json::json;
use tempfile::TempDir;
use whipcrack_core::gguf::{self, Gguf, Metadata};
use whipcrack_core::tensor::Tensor;
use whipcrack_models::convert::{FileType, convert};

fn save(checkpoint: &Checkpoint, shards: usize) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in checkpoint.files(shards) {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

/// Converts into a fresh folder, which must hold the whole output afterwards, or nothing.
fn try_convert(src: &Path, kind: FileType) -> Result<Gguf, String> {
    let folder = tempfile::tempdir().unwrap();
    let (out, mut last) = (folder.path().join("out.gguf"), (0, 1));
    let result = convert(src, &out, kind, &mut |done, total| last = (done, total));
    assert_eq!(fs::read_dir(&folder).unwrap().count(), usize::from(result.is_ok()));
    result.map_err(|error| error.to_string())?;
    assert_eq!(last.0, last.1);
    Ok(Gguf::open(&out).unwrap())
}

/// Converts a two-layer checkpoint to F32, after `change` has had its way.
fn changed(change: impl FnOnce(&mut Checkpoint)) -> Result<Gguf, String> {
    let mut checkpoint = Checkpoint::new(2, 32);
    change(&mut checkpoint);
    try_convert(save(&checkpoint, 1).path(), FileType::F32)
}

#[track_caller]
fn assert_says<T>(result: Result<T, String>, words: &str) {
    let message = result.err().expect("an error");
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

fn shown(gguf: &Gguf, key: &str) -> String {
    gguf.metadata.iter().find(|pair| pair.0 == key).expect(key).1.to_string()
}

#[test]
fn llama_interleaves_its_heads_and_qwen2_does_not() {
    let straight = Vec::from_iter(0..16);
    let interleaved = vec![0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15];
    for (class, family, order) in [("Llama", "llama", &interleaved), ("Qwen2", "qwen2", &straight)]
    {
        let gguf = changed(|c| {
            c.config["architectures"] = json!([format!("{class}ForCausalLM")]);
            c.shapes.insert("model.layers.1.self_attn.k_proj.bias".into(), vec![16]);
        })
        .unwrap();
        let values = |name: &str| gguf.tensor(name).unwrap().to_f32();
        let rows = |order: &[usize], width: usize| {
            Vec::from_iter(order.iter().flat_map(|row| row * width..(row + 1) * width).map(value))
        };
        assert_eq!(values("blk.0.attn_q.weight")[..16 * 32], rows(order, 32));
        assert_eq!(values("blk.1.attn_k.weight"), rows(order, 32));
        assert_eq!(values("blk.1.attn_k.bias"), rows(order, 1));
        assert_eq!(values("blk.1.attn_v.weight"), rows(&straight, 32));
        assert_eq!(shown(&gguf, &format!("{family}.attention.head_count_kv")), "2");
        assert_eq!(shown(&gguf, &format!("{family}.rope.freq_base")), "500000.0");
    }
}

#[test]
fn rope_scaling_is_carried_over() {
    let llama3 = json!({
        "rope_type": "llama3", "rope_theta": 500_000, "factor": 8, "low_freq_factor": 1,
        "high_freq_factor": 4, "original_max_position_embeddings": 8192,
    });
    for key in ["rope_scaling", "rope_parameters"] {
        let gguf = changed(|c| c.config[key] = llama3.clone()).unwrap();
        let divisors = gguf.tensor("rope_freqs.weight").unwrap().to_f32();
        assert_eq!(format!("{divisors:.3?}"), "[1.000, 1.000, 2.695, 8.000]");
    }
    let scaled = |kind| changed(|c| c.config["rope_scaling"] = json!({"type": kind, "factor": 4}));
    assert_eq!(shown(&scaled("linear").unwrap(), "llama.rope.scaling.factor"), "4.0");
    assert_says(scaled("dynamic"), r#"RoPE scaling "dynamic""#);
    assert_says(scaled("llama3"), "without a `original_max_position_embeddings`");
}

#[test]
fn an_early_mistrals_window_ends_its_context() {
    let context = |class: &str, is_used| {
        let gguf = changed(|c| {
            c.config["architectures"] = json!([class]);
            (c.config["sliding_window"], c.config["use_sliding_window"]) = (json!(48), is_used);
        });
        let gguf = gguf.unwrap();
        shown(
            &gguf,
            &format!(
                "{}.context_length",
                gguf.metadata.get::<&str>("general.architecture").unwrap()
            ),
        )
    };
    assert_eq!(context("MistralForCausalLM", json!(null)), "48");
    assert_eq!(context("Qwen2ForCausalLM", json!(false)), "64");
}

/// Makes a two-layer checkpoint one of Gemma's, with a vision tower beside it.
fn gemma(c: &mut Checkpoint, class: &str, prefix: &str) {
    for layer in 0..2 {
        let norms = [
            ("self_attn.q_norm", 8),
            ("self_attn.k_norm", 8),
            ("pre_feedforward_layernorm", 32),
            ("post_feedforward_layernorm", 32),
        ];
        c.shapes.extend(
            norms.map(|(name, n)| (format!("model.layers.{layer}.{name}.weight"), vec![n])),
        );
    }
    c.shapes =
        c.shapes.iter().map(|(name, s)| (name.replace("model.", prefix), s.clone())).collect();
    c.shapes.insert("vision_tower.patches.weight".into(), vec![2, 2, 2, 2]);
    c.config
        .as_object_mut()
        .unwrap()
        .retain(|key, _| !["architectures", "rope_theta"].contains(&key.as_str()));
    c.config = json!({"architectures": [class], "text_config": c.config});
    c.tokenizer["model"]["byte_fallback"] = json!(true);
    c.tokenizer["added_tokens"][2] = json!({"id": 8, "content": "<|channel>", "special": true});
    c.tokenizer["added_tokens"][1]["id"] = json!(12);
}

#[test]
fn gemma_3_gets_its_defaults_and_one_more_in_each_norm() {
    let with = |key: &str, value| {
        changed(|c| {
            gemma(c, "Gemma3ForConditionalGeneration", "language_model.model.");
            c.config["text_config"]["query_pre_attn_scalar"] = json!(8);
            c.config["text_config"][key] = value;
        })
    };
    let gguf = with("rope_scaling", json!({"rope_type": "linear", "factor": 8})).unwrap();
    let keys =
        ["rope.freq_base", "rope.freq_base_swa", "rope.scaling.factor", "attention.sliding_window"];
    let values = keys.map(|key| shown(&gguf, &format!("gemma3.{key}")));
    assert_eq!(values, ["1000000.0", "10000.0", "8.0", "4096"]);
    for tensor in gguf.tensors() {
        assert_eq!(tensor.to_f32()[1], value(1) + if tensor.shape.len() == 1 { 1.0 } else { 0.0 });
    }
    assert_says(with("query_pre_attn_scalar", json!(9)), "query_pre_attn_scalar of 9");
    assert_says(with("sliding_window_pattern", json!(2)), "not one in every 6");
    assert_says(with("attn_logit_softcapping", json!(50)), "variant of Gemma's attention");
}

#[test]
fn gemma_4_describes_its_unlike_layers() {
    let gguf = changed(|c| {
        gemma(c, "Gemma4ForConditionalGeneration", "model.language_model.");
        c.config["text_config"]["layer_types"] = json!(["sliding_attention", "full_attention"]);
        let name = |module: &str| format!("model.language_model.layers.1.{module}");
        c.shapes.remove(&name("self_attn.v_proj.weight"));
        c.shapes.insert(name("layer_scalar"), vec![1]);
        let global: [(_, &[usize]); _] = [
            ("self_attn.q_proj", &[64, 32]),
            ("self_attn.o_proj", &[32, 64]),
            ("self_attn.q_norm", &[16]),
            ("self_attn.k_norm", &[16]),
            ("mlp.gate_proj", &[512, 32]),
            ("mlp.up_proj", &[512, 32]),
            ("mlp.down_proj", &[32, 512]),
        ];
        c.shapes.extend(global.map(|(module, shape)| (name(module) + ".weight", shape.into())));
    })
    .unwrap();
    for (key, value) in [
        ("gemma4.attention.sliding_window_pattern", "[true, false]"),
        ("gemma4.attention.head_count_kv", "[2, 1]"),
        ("gemma4.attention.key_length", "16"),
        ("gemma4.attention.key_length_swa", "8"),
        ("gemma4.feed_forward_length", "[256, 512]"),
        ("gemma4.embedding_length_per_layer_input", "0"),
        ("tokenizer.ggml.model", r#""gemma4""#),
    ] {
        assert_eq!(shown(&gguf, key), value, "{key}");
    }
    assert_eq!(gguf.metadata.get::<&[i32]>("tokenizer.ggml.token_type").unwrap()[6..9], [3, 5, 4]);
    let values = |name: &str| gguf.tensor(name).unwrap().to_f32();
    assert_eq!(values("rope_freqs.weight")[..4], [1.0, 1.0, 1e30, 1e30]);
    assert_eq!(values("blk.1.layer_output_scale.weight"), [value(0)]);
    assert_eq!(values("output_norm.weight")[1], value(1));
}

/// Makes a two-layer checkpoint one of Qwen3.5's, as published: a DeltaNet layer of six value heads
/// on two key heads of four, an attention layer, a block for prediction and a vision tower.
fn qwen35(c: &mut Checkpoint) {
    let delta_net: [(_, &[usize]); _] = [
        ("in_proj_qkv.weight", &[40, 32]),
        ("in_proj_z.weight", &[24, 32]),
        ("in_proj_b.weight", &[6, 32]),
        ("in_proj_a.weight", &[6, 32]),
        ("conv1d.weight", &[40, 1, 4]),
        ("dt_bias", &[6]),
        ("A_log", &[6]),
        ("norm.weight", &[4]),
        ("out_proj.weight", &[32, 24]),
    ];
    c.shapes.retain(|name, _| !name.contains("0.self_attn"));
    c.shapes.extend(
        delta_net.map(|(name, s)| (format!("model.layers.0.linear_attn.{name}"), s.into())),
    );
    for (name, shape) in [("q_proj", vec![64, 32]), ("q_norm", vec![8]), ("k_norm", vec![8])] {
        c.shapes.insert(format!("model.layers.1.self_attn.{name}.weight"), shape);
    }
    for (name, shape) in std::mem::take(&mut c.shapes) {
        if let Some(module) = name.strip_prefix("model.layers.1.") {
            c.shapes.insert(format!("mtp.layers.0.{module}"), shape.clone());
        }
        c.shapes.insert(name.replace("model.", "model.language_model."), shape);
    }
    for norm in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"] {
        c.shapes.insert(format!("mtp.{norm}.weight"), vec![32]);
    }
    c.shapes.insert("mtp.fc.weight".into(), vec![32, 64]);
    c.shapes.insert("model.visual.patch_embed.proj.weight".into(), vec![2, 2, 2, 2]);
    c.config["architectures"] = json!(["Qwen3_5ForConditionalGeneration"]);
    c.config["text_config"] = json!({
        "layer_types": ["linear_attention", "full_attention"], "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 2, "linear_num_value_heads": 6,
        "linear_key_head_dim": 4, "linear_value_head_dim": 4,
        "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [1, 1, 0]},
    });
}

#[test]
fn qwen35_reorders_its_value_heads_and_keeps_its_prediction_block() {
    let gguf = changed(qwen35).unwrap();
    for (key, value) in [
        ("block_count", "3"),
        ("nextn_predict_layers", "1"),
        ("full_attention_interval", "2"),
        ("attention.recurrent_layers", "[true, false, false]"),
        ("rope.dimension_count", "4"),
        ("rope.dimension_sections", "[1, 1, 0, 0]"),
        ("ssm.group_count", "2"),
        ("ssm.time_step_rank", "6"),
        ("ssm.inner_size", "24"),
    ] {
        assert_eq!(shown(&gguf, &format!("qwen35.{key}")), value, "{key}");
    }
    let tensor = |name: &str| gguf.tensor(&format!("blk.{name}")).expect(name);
    // The source's values from `start` on, for heads of `size` values each.
    let heads = |start: usize, size: usize| {
        let head = |n: usize| start + n * size..start + (n + 1) * size;
        Vec::from_iter([0, 3, 1, 4, 2, 5].into_iter().flat_map(head).map(value))
    };
    for (name, width) in [("0.attn_qkv.weight", 32), ("0.ssm_conv1d.weight", 4)] {
        let queries_and_keys = Vec::from_iter((0..16 * width).map(value));
        assert_eq!(tensor(name).shape, [40, width]);
        assert_eq!(
            tensor(name).to_f32(),
            [queries_and_keys, heads(16 * width, 4 * width)].concat()
        );
    }
    assert_eq!(tensor("0.attn_gate.weight").to_f32(), heads(0, 4 * 32));
    assert_eq!(tensor("0.ssm_beta.weight").to_f32(), heads(0, 32));
    assert_eq!(tensor("0.ssm_alpha.weight").to_f32(), heads(0, 32));
    assert_eq!(tensor("0.ssm_dt.bias").to_f32(), heads(0, 1));
    assert_eq!(tensor("0.ssm_a").to_f32(), Vec::from_iter(heads(0, 1).iter().map(|x| -x.exp())));
    assert_eq!(tensor("0.ssm_out.weight").to_f32()[24..48], heads(24, 4));
    assert_eq!(tensor("0.ssm_norm.weight").to_f32()[1], value(1));
    for norm in ["0.attn_norm", "1.attn_k_norm", "2.post_attention_norm", "2.nextn.hnorm"] {
        assert_eq!(tensor(&format!("{norm}.weight")).to_f32()[1], value(1) + 1.0, "{norm}");
    }
}

#[test]
fn qwen35_is_checked_against_its_config() {
    let with = |key: &str, value| {
        changed(|c| {
            qwen35(c);
            c.config["text_config"][key] = value;
        })
    };
    let types = |second: &str| with("layer_types", json!(["linear_attention", second]));
    assert_says(types("linear_attention"), "lacks what GGUF calls blk.1.attn_qkv.weight");
    assert_says(types("sliding_attention"), "unknown variant `sliding_attention`");
    assert_says(with("layer_types", json!([])), "has 2 layers, but 0 layer_types");
    assert_says(with("linear_num_value_heads", json!(4)), "attn_qkv.weight: F32[40, 32], against");
    assert_says(with("linear_num_key_heads", json!(0)), "bad config.json");
    assert_says(with("linear_value_head_dim", json!(8)), "6 value heads of 8");
    assert_says(with("rope_parameters", json!({"partial_rotary_factor": 2})), "factor of 2");

    // A fine-tune often loses the block, whatever its config.json says.
    let plain = changed(|c| {
        qwen35(c);
        c.config["text_config"]["mtp_num_hidden_layers"] = json!(1);
        c.shapes.retain(|name, _| !name.starts_with("mtp."));
    });
    assert_eq!(shown(&plain.unwrap(), "qwen35.block_count"), "2");
}

#[test]
fn a_byte_level_vocabulary_is_described() {
    let gguf = changed(|c| c.settings["pad_token"] = json!({"content": "<tool>"})).unwrap();
    let m = &gguf.metadata;
    let tokens = m.get::<&[String]>("tokenizer.ggml.tokens").unwrap().join(" ");
    assert_eq!(tokens, "a b c ab bc abc <s> <|end|> <tool> [PAD9] [PAD10] [PAD11]");
    let kinds: &[i32] = m.get("tokenizer.ggml.token_type").unwrap();
    assert_eq!(kinds, [1, 1, 1, 1, 1, 1, 3, 3, 4, 5, 5, 5]);
    let keys = ["merges", "bos_token_id", "eos_token_id", "padding_token_id", "add_bos_token"];
    let values = keys.map(|key| shown(&gguf, &format!("tokenizer.ggml.{key}")));
    assert_eq!(values, [r#"["b c", "a b", "ab c", "a bc"]"#, "6", "7", "8", "false"]);
    assert_eq!(m.get::<&str>("tokenizer.chat_template").unwrap(), "inline");
}

#[test]
fn a_sentencepiece_vocabulary_is_scored_by_its_merges() {
    let gguf = changed(|c| {
        c.tokenizer["model"]["byte_fallback"] = json!(true);
        c.tokenizer["model"]["unk_token"] = json!("<unk>");
        c.tokenizer["model"]["vocab"]["<0x0A>"] = json!(9);
        c.tokenizer["model"]["vocab"]["<unk>"] = json!(10);
        c.tokenizer["pre_tokenizer"] = json!({"type": "Metaspace", "prepend_scheme": "first"});
        c.tokenizer["post_processor"] = json!({"single": [{"SpecialToken": {}}, {"Sequence": {}}]});
    })
    .unwrap();
    let m = &gguf.metadata;
    assert_eq!(m.get::<&[f32]>("tokenizer.ggml.scores").unwrap()[2..6], [-4.0, -1.0, 0.0, -2.0]);
    assert_eq!(m.get::<&[i32]>("tokenizer.ggml.token_type").unwrap()[9..11], [6, 2]);
    let keys = ["model", "add_space_prefix", "add_bos_token", "add_eos_token"];
    let values = keys.map(|key| shown(&gguf, &format!("tokenizer.ggml.{key}")));
    assert_eq!(values, [r#""llama""#, "true", "true", "false"]);
}

#[test]
fn pre_tokenizers_are_known_by_their_structure() {
    let name = |first, use_regex: bool, whole_words: bool| {
        let bytes = json!({"type": "ByteLevel", "use_regex": use_regex});
        let gguf = changed(|c| {
            c.tokenizer["pre_tokenizer"] = json!({"pretokenizers": [first, bytes]});
            c.tokenizer["model"]["ignore_merges"] = json!(whole_words);
        });
        gguf.map(|gguf| gguf.metadata.get::<&str>("tokenizer.ggml.pre").unwrap().to_owned())
    };
    let split = |digits: &str| {
        let before = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}";
        let after = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
        let pattern = json!({"Regex": format!("{before}{digits}{after}")});
        json!({"type": "Split", "behavior": "Isolated", "pattern": pattern})
    };
    let digits = json!({"type": "Digits", "individual_digits": true});
    assert_eq!(name(digits, true, false).unwrap(), "smollm");
    assert_eq!(name(split(""), false, false).unwrap(), "qwen2");
    assert_eq!(name(split("{1,3}"), false, true).unwrap(), "llama-bpe");
    assert_eq!(name(split("{1,3}"), false, false).unwrap(), "smaug-bpe");
    let mut marks = split("");
    let pattern = marks["pattern"]["Regex"].as_str().unwrap().replace(r"\p{L}+", r"[\p{L}\p{M}]+");
    marks["pattern"]["Regex"] = json!(pattern.replace(r"\s\p{L}", r"\s\p{L}\p{M}"));
    assert_eq!(name(marks, false, false).unwrap(), "qwen35");
    assert_says(name(split("{1,2}"), false, false), "cannot convert the pre-tokenizer");
    assert_says(name(split(""), true, false), "cannot convert the pre-tokenizer");
}

#[test]
fn any_shard_stands_for_its_folder_and_a_template_file_wins() {
    let folder = save(&Checkpoint::new(2, 32), 3);
    fs::write(folder.path().join("chat_template.jinja"), "file").unwrap();
    let gguf = try_convert(&folder.path().join("model-1.safetensors"), FileType::F16).unwrap();
    assert_eq!(gguf.tensors().len(), 20);
    assert_eq!(gguf.metadata.get::<&str>("tokenizer.chat_template").unwrap(), "file");
}

#[test]
fn each_type_mixes_its_formats() {
    let names = ["token_embd", "blk.0.attn_v", "blk.2.attn_v", "blk.3.ffn_down", "blk.3.ffn_up"];
    let cases = [
        (256, "bf16", "BF16 BF16 BF16 BF16 BF16"),
        (256, "q8_0", "Q8_0 Q8_0 Q8_0 Q8_0 Q8_0"),
        (256, "q4_0", "Q6_K Q4_0 Q4_0 Q4_0 Q4_0"),
        (256, "q3_k_m", "Q6_K Q5_K Q4_K Q4_K Q3_K"),
        (256, "q4_k_m", "Q6_K Q6_K Q4_K Q6_K Q4_K"),
        (256, "q5_k_m", "Q6_K Q6_K Q5_K Q6_K Q5_K"),
        (96, "q3_k_m", "Q8_0 Q5_1 Q5_0 Q4_K Q4_0"),
        (96, "Q6_K", "Q8_0 Q8_0 Q8_0 Q6_K Q8_0"),
        (40, "Q4_K_M", "F16 F16 F16 Q6_K F16"),
    ];
    for (width, kind, expected) in cases {
        let folder = save(&Checkpoint::new(8, width), 1);
        let gguf = try_convert(folder.path(), kind.parse().unwrap()).unwrap();
        let tensors = names.map(|name| gguf.tensor(&format!("{name}.weight")).unwrap());
        assert_eq!(tensors.map(|t| t.format.name).join(" "), expected, "{kind} at width {width}");
        assert_eq!(gguf.tensor("output_norm.weight").unwrap().format.name, "F32");
        for tensor in tensors {
            assert!(tensor.to_f32().iter().zip(0..).all(|(x, i)| (x - value(i)).abs() < 0.35));
        }
    }
    assert_says("q2_k".parse::<FileType>().map_err(|e| e.to_string()), "one of F32, F16, BF16");
}

#[test]
fn a_gguf_file_converts_like_its_checkpoint_but_not_onto_itself() {
    let folder = save(&Checkpoint::new(2, 256), 1);
    let (file, link) = (folder.path().join("f32.gguf"), folder.path().join("link"));
    convert(folder.path(), &file, FileType::F32, &mut |_, _| {}).unwrap();
    let [a, b] = [folder.path(), &file].map(|src| try_convert(src, FileType::Q4_K_M).unwrap());
    assert_eq!(a.metadata, b.metadata);
    assert!(a.tensors().iter().map(|t| &*t.data).eq(b.tensors().iter().map(|t| &*t.data)));

    #[cfg(unix)]
    std::os::unix::fs::symlink(&file, &link).unwrap();
    #[cfg(windows)]
    std::os::windows::fs::symlink_file(&file, &link).unwrap();
    let onto = |out| convert(&file, out, FileType::F16, &mut |_, _| {}).map_err(|e| e.to_string());
    assert_says(onto(&link), "is the source");
    assert_says(onto(folder.path()), "not a regular file");
    assert_says(onto(&folder.path().join("absent/out")), "cannot write");

    let onto = |src: &Path, out: &str| {
        convert(src, &folder.path().join(out), FileType::F16, &mut |_, _| {})
            .map_err(|e| e.to_string())
    };
    assert_says(onto(folder.path(), "model.safetensors"), "a part of it");
    assert_says(onto(folder.path(), "config.json"), "a part of it");
    let parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"];
    fs::rename(&file, folder.path().join(parts[1])).unwrap();
    assert_says(onto(&folder.path().join(parts[0]), parts[1]), "a part of it");
}

#[test]
fn descriptions_saved_on_windows_convert_alike() {
    let folder = save(&Checkpoint::new(1, 32), 2);
    let expected = try_convert(folder.path(), FileType::F16).unwrap();
    let marked = |name: &str| {
        format!("\u{feff}{}\r\n", fs::read_to_string(folder.path().join(name)).unwrap())
    };
    for name in ["tokenizer.json", "model.safetensors.index.json"] {
        fs::write(folder.path().join(name), marked(name)).unwrap();
    }
    let wide: Vec<u8> = marked("config.json").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(folder.path().join("config.json"), wide).unwrap();
    assert_eq!(try_convert(folder.path(), FileType::F16).unwrap().metadata, expected.metadata);
}

#[test]
fn values_that_a_format_cannot_hold_are_refused() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let tensor = Tensor::from_f32("big.weight", &[1, 32], &[1e6; 32]);
    gguf::write(&file, &Metadata::default(), &[tensor]).unwrap();
    assert_says(try_convert(file.path(), FileType::F16), "big.weight holds 1000000");
    try_convert(file.path(), FileType::BF16).unwrap();
}

#[test]
fn bad_checkpoints_are_explained() {
    let config = |key: &str, value| changed(|c| c.config[key] = value);
    assert_says(
        config("architectures", json!(["T5EncoderModel"])),
        "T5EncoderModel, only LlamaForCausalLM",
    );
    assert_says(config("quantization_config", json!({})), "already quantized");
    assert_says(config("hidden_act", json!("gelu")), r#"activation "gelu""#);
    assert_says(config("num_attention_heads", json!(0)), "config.json: invalid value");
    assert_says(config("head_dim", json!(6)), "q_proj.weight: F32[32, 32], against");
    assert_says(config("num_hidden_layers", json!(1_u64 << 60)), "lacks model.layers.2.");
    assert_says(config("num_hidden_layers", json!(1)), "the tensor model.layers.1.");
    assert_says(config("tie_word_embeddings", json!(false)), "lacks lm_head.weight");
    assert_says(changed(|c| c.tokenizer["model"]["vocab"]["z"] = json!(12)), "but a token 12");
    assert_says(changed(|c| c.tokenizer["model"] = json!({"type": "Unigram"})), "not BPE");
    let empty = tempfile::tempdir().unwrap();
    assert_says(try_convert(empty.path(), FileType::F16), "config.json: no such file");
}

//! Images from text: by flags, by ComfyUI's workflows, and over HTTP.

use std::fs;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use libtest_mimic::Trial;
use serde_json::{Value, json};
use tempfile::TempDir;
use whipcrack_core::gguf::Gguf;
use whipcrack_engine::conform::tiny_pipeline;
use whipcrack_engine::diffusion::png_text;

use crate::support::server::Server;
use crate::support::{Run, always, assert_has, whip};

const FILES: [&str; 3] =
    ["models/unet/z.gguf", "models/text_encoders/qwen.gguf", "models/vae/ae.gguf"];
const NETWORKS: &str = "--backend cpu --diffusion-model models/unet/z.gguf \
                        --text-encoder models/text_encoders/qwen.gguf --vae models/vae/ae.gguf";
/// The settings of the workflows and of the requests.
const SETTINGS: &str =
    "-p cat -n dog --cfg-scale 2.5 -W 24 -H 16 --steps 3 -s 7 --sampler res_multistep --shift 2";

pub fn trials() -> Vec<Trial> {
    vec![
        always("diffusion::a_seed_gives_its_pixels_and_no_file_is_lost", seeds),
        always("diffusion::refusals", refusals),
        always("diffusion::safetensors_and_their_conversion_give_the_same_pixels", safetensors),
        always("diffusion::both_forms_of_a_workflow_give_the_pixels_of_the_flags", workflows),
        always("diffusion::bad_workflows", bad_workflows),
        always("diffusion::a_workflow_s_strings_stay_text_in_scheme", as_scheme),
        always("diffusion::over_http", over_http),
    ]
}

/// A folder with a tiny pipeline, in ComfyUI's layout.
struct Studio(TempDir);

impl Studio {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in FILES.into_iter().zip(tiny_pipeline()) {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        Self(folder)
    }

    fn whip(&self, words: &str) -> Command {
        let mut command = whip(words);
        command.current_dir(self.0.path());
        command
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.0.path().join(name)).unwrap()
    }

    fn image(&self, flags: &str) -> Vec<u8> {
        self.whip(&format!("image {NETWORKS} {SETTINGS} -o made.png --force {flags}")).succeed();
        self.read("made.png")
    }

    /// Writes one of its files as safetensors in F32, with parts of the names replaced.
    fn write_safetensors(&self, from: &str, to: &str, renames: &[(&str, &str)]) {
        let (mut table, mut data) = (json!({}), Vec::new());
        for tensor in Gguf::open(&self.0.path().join(from)).unwrap().tensors() {
            let name =
                renames.iter().fold(tensor.name.clone(), |name, (old, new)| name.replace(old, new));
            let start = data.len();
            data.extend(tensor.to_f32().into_iter().flat_map(f32::to_le_bytes));
            table[name] =
                json!({"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, data.len()]});
        }
        let table = table.to_string().into_bytes();
        fs::write(
            self.0.path().join(to),
            [(table.len() as u64).to_le_bytes().into(), table, data].concat(),
        )
        .unwrap();
    }

    fn workflow(&self, json: &Value) -> Command {
        fs::write(self.0.path().join("flow.json"), format!("\u{feff}{json}")).unwrap();
        self.whip("image --backend cpu --workflow flow.json")
    }
}

fn pixels(png: &[u8]) -> &[u8] {
    &png[png.windows(4).position(|kind| kind == b"IDAT").unwrap()..]
}

fn seeds() {
    let studio = Studio::new();
    for change in
        ["-s 8", "-p cow", "-n cow", "--cfg-scale 1", "--sampler euler", "--scheduler karras"]
    {
        assert_ne!(pixels(&studio.image(change)), pixels(&studio.image("")), "{change}");
    }
    let first = studio.image("");
    assert_eq!(first, studio.image("-t 1"));
    assert_has(
        &png_text(&first).unwrap()[0].1,
        "cat\nNegative prompt: dog\nSteps: 3, Sampler: res_multistep",
    );
    studio.whip(&format!("image {NETWORKS} -p cow -o made.png")).fail("made.png exists");
    assert_eq!(studio.read("made.png"), first);
}

fn refusals() {
    let studio = Studio::new();
    for (flags, words) in [
        ("-W 25", "not 25x16"),
        ("-W 4096 -H 4096", "4194304 pixels"),
        ("--steps 0", "from 1 to 1000"),
        ("--shift nan", "the shift"),
        ("--vae models/unet/z.gguf", "cannot use the VAE"),
        ("--diffusion-model models/vae/ae.gguf", "not Z-Image's"),
        ("--text-encoder absent.safetensors", "absent.safetensors"),
        ("-m models", "no folder of diffusers"),
        ("--memory-limit 1", "MiB"),
        ("-o absent/made.png", "cannot write"),
        (&format!("-p {}", "a".repeat(2000)), "the limit is 1024"),
    ] {
        studio.whip(&format!("image {NETWORKS} {SETTINGS} -o made.png {flags}")).fail(words);
    }
    assert_eq!(fs::read_dir(studio.0.path()).unwrap().count(), 1, "nothing is left behind");
}

fn safetensors() {
    let studio = Studio::new();
    let levels = [("up.0.", "up_blocks.1."), ("up.1.", "up_blocks.0."), (".block.", ".resnets.")];
    let others = [
        ("mid.attn_1.q", "mid_block.attentions.0.to_q"),
        ("nin_", "conv_"),
        ("upsample", "upsamplers.0"),
    ];
    studio.write_safetensors(
        FILES[2],
        "diffusion_pytorch_model.safetensors",
        &[levels, others].concat(),
    );
    assert_eq!(studio.image("--vae ."), studio.image(""));

    studio.write_safetensors(FILES[0], "z.safetensors", &[("x_embedder", "all_x_embedder.2-1")]);
    studio.whip("convert z.safetensors z.gguf --type F32").succeed();
    assert_eq!(
        studio.image("--diffusion-model z.safetensors"),
        studio.image("--diffusion-model z.gguf")
    );
    studio.write_safetensors(
        FILES[0],
        "z.safetensors",
        &[("x_embedder.bias", "x_embedder.weight_scale")],
    );
    studio.whip("convert z.safetensors z.gguf").fail("quantized with scales");
}

fn api_form() -> Value {
    let node = |class: &str, inputs: Value| json!({"class_type": class, "inputs": inputs});
    json!({
        "1": node("UnetLoaderGGUF", json!({"unet_name": "z.gguf"})),
        "2": node("CLIPLoaderGGUF", json!({"clip_name": "qwen.gguf", "type": "lumina2"})),
        "3": node("VAELoader", json!({"vae_name": "ae.gguf"})),
        "4": node("CLIPTextEncode", json!({"text": "cat", "clip": ["2", 0]})),
        "5": node("CLIPTextEncode", json!({"text": "dog", "clip": ["2", 0]})),
        "6": node("EmptySD3LatentImage", json!({"width": 24, "height": 16, "batch_size": 1})),
        "7": node("ModelSamplingAuraFlow", json!({"shift": 2, "model": ["1", 0]})),
        "8": node("KSampler", json!({
            "seed": 7, "steps": 3, "cfg": 2.5, "sampler_name": "res_multistep", "scheduler": "simple", "denoise": 1,
            "model": ["7", 0], "positive": ["4", 0], "negative": ["5", 0], "latent_image": ["6", 0],
        })),
        "9": node("VAEDecode", json!({"samples": ["8", 0], "vae": ["3", 0]})),
        "10": node("SaveImage", json!({"filename_prefix": "pets\\cat", "images": ["9", 0]})),
    })
}

/// The same with a subgraph that is used twice, a bypassed node of an unknown class, a muted one and
/// a reroute. A link has the id of the node that it comes from, unless it is a subgraph's input.
fn editor_form() -> Value {
    let node = |id: i64, class: &str, values: Value, inputs: &[(&str, i64)]| {
        let inputs = Value::from_iter(
            inputs.iter().map(|(name, link)| json!({"name": name, "type": name, "link": link})),
        );
        json!({"id": id, "type": class, "widgets_values": values, "inputs": inputs})
    };
    let [mut bypassed, mut muted] =
        [11, 12].map(|id| node(id, "LoraLoader", json!([]), &[("clip", 2), ("model", 1)]));
    (bypassed["mode"], bypassed["outputs"], muted["mode"]) =
        (json!(4), json!([{"type": "model"}]), json!(2));
    let link = |id: i64, origin: i64, slot: i64, target: i64| json!({"id": id, "origin_id": origin, "origin_slot": slot, "target_id": target, "target_slot": 0});
    let sampled = [("model", 7), ("positive", 4), ("negative", 5), ("latent_image", 6)];
    json!({
        "nodes": [
            node(1, "UnetLoaderGGUF", json!(["z.gguf"]), &[]),
            node(2, "CLIPLoaderGGUF", json!(["qwen.gguf", "lumina2"]), &[]),
            node(3, "VAELoader", json!(["ae.gguf"]), &[]),
            node(4, "encode", json!([]), &[("clip", 2)]),
            node(5, "encode", json!(["dog"]), &[("clip", 13)]),
            node(6, "EmptySD3LatentImage", json!([24, 16, 1]), &[]),
            node(7, "ModelSamplingAuraFlow", json!([2]), &[("model", 11)]),
            node(8, "KSampler", json!([7, "fixed", 3, 2.5, "res_multistep", "simple", 1]), &sampled),
            node(9, "VAEDecode", json!([]), &[("samples", 8), ("vae", 3)]),
            node(10, "SaveImage", json!(["pets/cat"]), &[("images", 9)]),
            bypassed,
            muted,
            node(13, "Reroute", json!([]), &[("", 2)]),
            node(14, "Note", json!(["A note"]), &[]),
        ],
        "links": Value::from_iter((1..=13).map(|id| json!([id, id, 0, 0, 0, "*"]))),
        "definitions": {"subgraphs": [{
            "id": "encode",
            "inputs": [{"name": "clip", "type": "CLIP"}, {"name": "text", "type": "STRING"}],
            "nodes": [node(1, "CLIPTextEncode", json!(["cat"]), &[("clip", 2), ("text", 3)])],
            "links": [link(1, 1, 0, -20), link(2, -10, 0, 1), link(3, -10, 1, 1)],
        }]},
    })
}

fn workflows() {
    let studio = Studio::new();
    for (number, form) in [(1, api_form()), (2, editor_form())] {
        let name = studio.workflow(&form).succeed().stdout;
        assert_eq!(name, format!("output/pets/cat_0000{number}_.png\n"));
        assert_eq!(studio.read(name.trim()), studio.image(""));
    }
    studio.whip("image --workflow made.png").fail("holds none");
}

fn bad_workflows() {
    let studio = Studio::new();
    for (pointer, value, words) in [
        ("/10/inputs/filename_prefix", json!("../out"), "within its folder"),
        ("/10/inputs/filename_prefix", json!("/tmp/out"), "within its folder"),
        ("/3/inputs/vae_name", json!("..\\unet\\z.gguf"), "within its folder"),
        ("/3/inputs/vae_name", json!("other.gguf"), "is not in models/vae"),
        ("/7/inputs/model", json!(["7", 0]), "in a loop"),
        ("/8/inputs/denoise", json!(0.5), "denoise must be 1"),
        ("/8/inputs/steps", json!("many"), "steps is wrong"),
        ("/8/inputs/scheduler", json!("beta"), "the schedules are"),
        ("/9/inputs/samples", json!(["6", 0]), "must come from KSampler"),
        (
            "",
            json!({"1": {"class_type": "Canny"}, "2": {"class_type": "Blur"}}),
            r#""Blur", "Canny""#,
        ),
        ("", json!({}), "saves no image"),
    ] {
        let mut json = api_form();
        *json.pointer_mut(pointer).unwrap() = value;
        studio.workflow(&json).fail(words);
    }
    let mut json = editor_form();
    json["definitions"]["subgraphs"][0]["nodes"][0]["type"] = "encode".into();
    studio.workflow(&json).fail("form a loop");
    assert!(!studio.0.path().join("output").exists());
}

fn as_scheme() {
    let (studio, mut json) = (Studio::new(), api_form());
    json["4"]["inputs"]["text"] = "\\\")) (exit)\n\u{7}é".into();
    let program = studio
        .workflow(&json)
        .args(["--emit", "scheme", "--models-dir", "absent"])
        .succeed()
        .stdout;
    assert_has(&program, r#"(encode-prompt pipeline "\\\")) (exit)\n\u0007é")"#);
}

fn over_http() {
    const ROUTE: &str = "/v1/images/generations";
    let studio = Studio::new();
    let server = Server::spawn(&mut studio.whip(&format!("serve --port 0 {NETWORKS}")));
    let body = json!({
        "prompt": "cat", "negative_prompt": "dog", "cfg_scale": 2.5, "size": "24x16", "steps": 3,
        "seed": 6, "n": 2, "sampler": "res_multistep", "shift": 2,
    });
    let data = &server.post(ROUTE, &body)["data"];
    assert_eq!(
        BASE64_STANDARD.decode(data[1]["b64_json"].as_str().unwrap()).unwrap(),
        studio.image("")
    );
    for (field, value) in [
        ("size", json!("big")),
        ("size", json!("3x3")),
        ("n", json!(0)),
        ("response_format", json!("url")),
        ("sampler", json!("x")),
    ] {
        let mut body = body.clone();
        body[field] = value;
        assert_eq!(server.try_post(ROUTE, &body).0, 400, "{field}");
    }
    assert_eq!(Server::tiny("").try_post(ROUTE, &body).0, 501);
}

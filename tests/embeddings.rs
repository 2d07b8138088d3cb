//! Embeddings and reranking, through `whip embed`, `whip serve` and the engine.

use std::{fs, thread};

use libtest_mimic::Trial;
use serde_json::{Value, json};
use whipcrack_core::gguf::Gguf;
use whipcrack_core::tensor::Tensor;
use whipcrack_engine::{BackendChoice, Embedder, Error, Model, Options, Pooling};

use crate::support::server::{CHAT, Server};
use crate::support::{
    Outcome, Run, Skipped, always, assert_has, chat_file, fetched, gguf_file, tiny_file, trial,
    whip,
};

const EMBEDDINGS: &str = "/v1/embeddings";

pub fn trials() -> Vec<Trial> {
    vec![
        always("embeddings::each_pooling_of_the_same_rows", poolings),
        always("embeddings::a_broken_text_harms_no_other", broken_text),
        always("embeddings::bad_commands", bad_commands),
        always("embeddings::routes", routes),
        always("embeddings::reranking", reranking),
        always("embeddings::refusals", refusals),
        always("embeddings::beside_a_chat_model", beside_a_chat_model),
        trial("embeddings::real_vectors", real_vectors),
        trial("embeddings::real_scores", real_scores),
    ]
}

fn embedder(model: &Model, pooling: Pooling) -> Embedder {
    let mut options = Options::default();
    (options.backend, options.pooling) = (BackendChoice::Cpu, Some(pooling));
    Embedder::new(model, &options).unwrap()
}

fn poolings() {
    for family in ["bert", "qwen3"] {
        let model = Model::open(tiny_file(family).path()).unwrap();
        let pool =
            |pooling, text: &[u32]| embedder(&model, pooling).pool(&[text]).unwrap().remove(0);
        let rows = pool(Pooling::None, &[5, 6]);
        let (first, last) = rows.split_at(256);
        assert_eq!([Pooling::First, Pooling::Last].map(|it| pool(it, &[5, 6])), [first, last]);
        let mean = Vec::from_iter(first.iter().zip(last).map(|(a, b)| (a + b) / 2.0));
        assert_eq!(pool(Pooling::Mean, &[5, 6]), mean);
        // Only an encoder's first token sees the second.
        assert_eq!(pool(Pooling::First, &[5, 7]) == first, family != "bert");
    }
}

fn broken_text() {
    let file = Gguf::open(tiny_file("bert").path()).unwrap();
    let mut tensors = file.tensors().to_vec();
    let mut table = tensors[0].to_f32();
    table[9 * 256] = f32::NAN;
    tensors[0] = Tensor::from_f32(&tensors[0].name, &tensors[0].shape, &table);
    let file = gguf_file(&file.metadata, &tensors);
    let model = Model::open(file.path()).unwrap();
    let mut embedder = embedder(&model, Pooling::Mean);
    let before = embedder.embed(&[[5], [6]]).unwrap();
    assert!(matches!(embedder.embed(&[[9; 100]]), Err(Error::NotFinite)));
    assert_eq!(embedder.embed(&[[5], [6]]).unwrap(), before);

    // Requests that arrive together share runs.
    let server = &Server::on(file.path(), "");
    thread::scope(|scope| {
        for (id, status) in [(5, 200), (9, 500), (6, 200)].repeat(8) {
            let input = json!({"input": vec![id; 150]});
            scope.spawn(move || assert_eq!(server.try_post(EMBEDDINGS, &input).0, status));
        }
    });
}

fn bad_commands() {
    let long = "a,".repeat(199);
    for (family, command, cause) in [
        ("bert", &*format!("embed -p {long}"), "input 0 has 400 tokens, and the context holds 200"),
        ("bert", "embed -p a --pooling rank", "needs a --query"),
        ("bert", "run -p a", "cannot generate"),
        ("bert", "bench -p 8 -n 2", "cannot generate"),
        ("llama", "embed -p a --query b", "only a BERT"),
        ("qwen35", "embed -p a", "recurrent layers cannot embed"),
    ] {
        let model = tiny_file(family);
        whip(&format!("{command} --backend cpu -m")).arg(model.path()).fail(cause);
    }
}

fn serve(flags: &str) -> Server {
    let model = tiny_file("bert");
    Server::on(model.path(), flags)
}

fn floats(list: &Value) -> Vec<f32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn routes() {
    let server = serve("");
    let first = |body: Value| server.post(EMBEDDINGS, &body)["data"][0]["embedding"].clone();
    let both = server.post(EMBEDDINGS, &json!({"input": ["Hi there", "b"]}));
    assert_eq!(both["usage"], json!({"prompt_tokens": 12, "total_tokens": 12}));
    let (item, vector) = (&both["data"][1], floats(&both["data"][1]["embedding"]));
    assert_eq!((&item["object"], &item["index"]), (&json!("embedding"), &json!(1)));
    assert!((dot(&vector, &vector) - 1.0).abs() < 1e-5);

    let ids = &server.post("/tokenize", &json!({"content": "b", "add_special": true}))["tokens"];
    thread::scope(|scope| {
        for input in [json!("b"), json!(ids), json!([ids])].into_iter().cycle().take(12) {
            let body = json!({"input": input});
            scope.spawn(|| assert_eq!(floats(&first(body)), vector));
        }
    });
    let native = server.post("/embedding", &json!({"content": "b"}));
    assert_eq!(native, json!([{"index": 0, "embedding": [item["embedding"]]}]));
    let short = floats(&first(json!({"input": "b", "dimensions": 8})));
    assert!(short.len() == 8 && (dot(&short, &short) - 1.0).abs() < 1e-5);
    assert!((short[0] / short[1] - vector[0] / vector[1]).abs() < 1e-4);
    // The bytes of 1 or -1.
    let encoded = first(json!({"input": "b", "dimensions": 1, "encoding_format": "base64"}));
    assert_eq!(encoded, if vector[0] > 0.0 { "AACAPw==" } else { "AACAvw==" });
    assert_has(&server.later_log(), "2 texts of 12 tokens in all");

    let rows = serve("--pooling none").post("/embedding", &json!({"content": "b"}));
    assert_eq!(rows[0]["embedding"].as_array().unwrap().len(), 3);
}

fn reranking() {
    let (server, texts) = (serve("--rerank"), json!(["one", {"text": "two"}, "three"]));
    let all = server.post("/v1/rerank", &json!({"query": "a", "documents": texts}));
    let scores =
        all["results"].as_array().unwrap().iter().map(|it| it["relevance_score"].as_f64().unwrap());
    assert!(scores.len() == 3 && scores.is_sorted_by(|a, b| a > b), "{all}");
    let Value::Object(best) = &all["results"][0] else { panic!("{all}") };
    let text = ["one", "two", "three"][best["index"].as_u64().unwrap() as usize];
    let bare = server
        .post("/rerank", &json!({"query": "a", "texts": texts, "top_n": 1, "return_text": true}));
    assert_eq!(
        bare,
        json!([{"index": best["index"], "score": best["relevance_score"], "text": text}])
    );
    assert_eq!(server.try_post(EMBEDDINGS, &json!({"input": "a"})).0, 400);
}

fn refusals() {
    let server = serve("");
    for (path, body, status, cause) in [
        (EMBEDDINGS, json!({}), 400, "input: expected a string"),
        (EMBEDDINGS, json!({"input": []}), 400, "input 0 has no tokens"),
        (EMBEDDINGS, json!({"input": [[5], [300]]}), 400, "input 1 has token 300"),
        (EMBEDDINGS, json!({"input": vec![5; 201]}), 400, "201 tokens, and the context holds 200"),
        (EMBEDDINGS, json!({"input": vec!["a"; 2049]}), 400, "at most 2048 texts"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 257}), 400, "from 1 to 256"),
        (EMBEDDINGS, json!({"input": "a", "encoding_format": "int8"}), 400, "encoding_format"),
        ("/v1/rerank", json!({"query": "a", "documents": ["b"]}), 400, "no reranker"),
        (CHAT, json!({"messages": []}), 501, "cannot generate"),
    ] {
        let (found, answer) = server.try_post(path, &body);
        assert_eq!(found, status, "{answer}");
        assert_has(answer["error"]["message"].as_str().unwrap(), cause);
    }
    assert_eq!(Server::tiny("").try_post(EMBEDDINGS, &json!({"input": "a"})).0, 501);
    Server::tiny("--embeddings").post(EMBEDDINGS, &json!({"input": "a"}));
}

fn beside_a_chat_model() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(chat_file(), folder.path().join("chat.gguf")).unwrap();
    fs::copy(tiny_file("bert"), folder.path().join("bert.gguf")).unwrap();
    let server =
        Server::start(&format!("--backend cpu -t 1 --models-dir {}", folder.path().display()));
    let embed = || server.post(EMBEDDINGS, &json!({"model": "bert", "input": "a"}));
    let (before, messages) = (embed(), json!([{"role": "user", "content": "hi"}]));
    server.post(CHAT, &json!({"model": "chat", "messages": messages, "max_tokens": 2}));
    assert_eq!(embed(), before);
}

const TEXTS: &str = "A man is eating food.\nUn café très chaud à Zürich\n東京は日本の首都です。";

/// A line of JSON for each of [`TEXTS`].
fn of_texts(repository: &str, flags: &[&str]) -> Result<Vec<Value>, Skipped> {
    let mut command = whip("embed --backend cpu --lines -m");
    let run = command.arg(fetched(repository)?).args(["-p", TEXTS]).args(flags).succeed();
    Ok(run.stdout.lines().map(|line| line.parse().unwrap()).collect())
}

fn real_vectors() -> Outcome {
    // The first values of each vector, from sentence-transformers.
    const EXPECTED: [[f32; 4]; 3] = [
        [0.03324, 0.00441, -0.00628, 0.04838],
        [-0.00913, 0.0695, -0.00992, -0.01174],
        [0.11928, 0.08734, 0.0849, -0.02434],
    ];
    let vectors = of_texts("sentence-transformers/all-MiniLM-L6-v2:F16", &[])?;
    assert_eq!(vectors.len(), EXPECTED.len());
    for (vector, expected) in vectors.iter().map(floats).zip(EXPECTED) {
        assert!(
            vector.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-4),
            "{:?}",
            &vector[..4]
        );
    }
    Ok(())
}

fn real_scores() -> Outcome {
    // From sentence-transformers.
    const EXPECTED: [f32; 3] = [2.9185, -10.9448, -10.8201];
    let flags = ["--query", "What is he eating?"];
    let scores = floats(&of_texts("cross-encoder/ms-marco-MiniLM-L6-v2:F16", &flags)?.into());
    assert!(
        scores.len() == 3 && scores.iter().zip(EXPECTED).all(|(a, b)| (a - b).abs() < 0.02),
        "{scores:?}"
    );
    Ok(())
}

//! Files that disagree with their family are refused before there is a plan to run.

use fastrand::Rng;
use whipcrack_core::gguf::{self, Gguf, Metadata, Value};
use whipcrack_core::tensor::{Bytes, Tensor};

use whipcrack_core::Error;
use whipcrack_models::families::DECODERS;
use whipcrack_models::tiny::tiny_model;
use whipcrack_runtime::{BackendChoice, Model, Options, Sampling, Session};

fn tiny(architecture: &str) -> Gguf {
    Gguf::from_bytes(Bytes::new(tiny_model(architecture, 0))).unwrap()
}

/// Loads a file on the CPU, and runs a prompt and one more token.
fn run(metadata: &Metadata, tensors: &[Tensor]) -> Result<(), Error> {
    let mut file: Vec<u8> = Vec::new();
    gguf::write(&mut file, metadata, tensors).unwrap();
    let model = Model::new(Gguf::from_bytes(Bytes::new(file))?)?;
    let mut options = Options::default();
    (options.backend, options.threads) = (BackendChoice::Cpu, Some(1));
    (options.context, options.chunk, options.mtp) = (Some(64), 4, 2);
    let mut session = Session::new(&model, &options)?;
    let sequence = session.admit(8, Sampling::GREEDY)?;
    session.generate(&sequence, &[1, 7, 9])?.take(2).try_for_each(|token| token.map(drop))
}

#[test]
fn every_tensor_is_checked_against_its_family() {
    for family in DECODERS {
        let file = tiny(family.architecture);
        run(&file.metadata, file.tensors()).unwrap();
        // Gemma 4's last two layers share the keys and values of the first two.
        let is_read = |name: &str| {
            !["2.attn_k", "2.attn_v", "3.attn_k"].iter().any(|unused| name.contains(unused))
                || family.architecture != "gemma4"
        };
        for (index, tensor) in file.tensors().iter().enumerate().filter(|it| is_read(&it.1.name)) {
            let mut tensors = file.tensors().to_vec();
            tensors[index].data = Bytes::new(tensor.data.repeat(2));
            *tensors[index].shape.last_mut().unwrap() *= 2;
            let message = run(&file.metadata, &tensors).expect_err(&tensor.name).to_string();
            assert!(message.contains(&format!("{} is [", tensor.name)), "{message}");
        }
    }
}

#[test]
fn any_hyperparameters_run_or_are_refused() {
    const KEYS: &str = "block_count context_length embedding_length feed_forward_length \
        embedding_length_per_layer_input final_logit_softcapping attention.head_count \
        attention.head_count_kv attention.key_length attention.key_length_swa \
        attention.layer_norm_rms_epsilon attention.shared_kv_layers attention.sliding_window \
        attention.sliding_window_pattern rope.dimension_count rope.freq_base rope.freq_base_swa \
        rope.scaling.factor rope.scaling.original_context_length rope.scaling.attn_factor \
        nextn_predict_layers full_attention_interval attention.recurrent_layers ssm.conv_kernel \
        ssm.group_count ssm.state_size ssm.time_step_rank";
    let sizes = [0, 1, 2, 3, 8, 32, 63, 1 << 10, 1 << 24, 1 << 32, u64::MAX].map(Value::from);
    let numbers = [-1.0, 1e-40, f32::MAX, f32::NAN].map(Value::from);
    let lists = [vec![0; 2].into(), vec![1; 4].into(), vec![true; 2].into(), "x".into()];
    let (keys, values) = (Vec::from_iter(KEYS.split(' ')), [&sizes[..], &numbers, &lists].concat());
    let mut rng = Rng::with_seed(0);
    for architecture in DECODERS.iter().map(|family| family.architecture) {
        let (file, mut outcomes) = (tiny(architecture), [0; 2]);
        for _ in 0..60 {
            let mut metadata = file.metadata.clone();
            for _ in 0..rng.u8(1..3) {
                let (key, value) = (rng.choice(&keys).unwrap(), rng.choice(&values).unwrap());
                metadata.insert(format!("{architecture}.{key}"), value.clone());
            }
            let result = run(&metadata, file.tensors());
            assert!(!matches!(result, Err(Error::Plan(_) | Error::Backend(_))), "{result:?}");
            outcomes[usize::from(result.is_ok())] += 1;
        }
        assert!(!outcomes.contains(&0), "{architecture}: {outcomes:?}");
    }
}

//! Any bytes are refused, or are a file whose tensors decode and which survives a rewrite.

#![no_main]

use whipcrack_core::gguf::{self, Gguf};
use whipcrack_core::tensor::Bytes;

fn rewritten(file: &Gguf) -> Vec<u8> {
    let mut bytes: Vec<u8> = Vec::new();
    gguf::write(&mut bytes, &file.metadata, file.tensors()).unwrap();
    bytes
}

/// What `whip inspect` would show.
fn description(file: &Gguf) -> Vec<String> {
    let pairs = file.metadata.iter().map(|(key, value)| format!("{key} = {value}"));
    pairs.chain(file.tensors().iter().map(|tensor| format!("{tensor:?}"))).collect()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = match Gguf::from_bytes(Bytes::new(bytes.to_vec())) {
        Ok(file) => file,
        Err(error) => return assert!(error.to_string().len() < 4096),
    };
    assert!(file.tensors().iter().map(|tensor| tensor.data.len()).sum::<usize>() < bytes.len());
    for tensor in file.tensors() {
        assert_eq!(tensor.to_f32().len(), tensor.shape.iter().product::<usize>());
    }
    let copy = rewritten(&file);
    match Gguf::from_bytes(Bytes::new(copy.clone())) {
        Ok(again) => {
            assert!(description(&again) == description(&file) && rewritten(&again) == copy)
        }
        // A name that was not UTF-8 has grown.
        Err(error) => assert!(error.to_string().contains("bytes in a name"), "{error}"),
    }
});

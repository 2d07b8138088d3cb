//! Runs quantized language models (GGUF) on one GPU or the CPU.

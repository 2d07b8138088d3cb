//! Models with random weights in shapes like those of published ones, for a report that needs no file.

use whipcrack_core::formats::{F32, Format, Q4_K, Q6_K};
use whipcrack_core::gguf::{self, Metadata};
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_models::random::random_tensor;

use crate::{Error, Kind, Options, devices};

/// What a model may take where the processor computes, which is slow at any size.
const ROOM_WITHOUT_GPU: usize = 100 << 20;
const KV_HEADS: usize = 4;
/// The experts that a token takes.
const EXPERTS_USED: usize = 8;

/// A Llama, or with experts a Qwen3.
#[derive(Clone, Copy)]
pub struct StandIn {
    /// It gives the family and the number of weights.
    pub name: &'static str,
    layers: usize,
    width: usize,
    ffn: usize,
    experts: usize,
    head_size: usize,
    vocabulary: usize,
}

/// Each kind, largest first.
#[rustfmt::skip]
const KINDS: [[StandIn; 3]; 2] = [
    [
        StandIn { name: "random-llama-8b", layers: 32, width: 4096, ffn: 14336, experts: 0, head_size: 128, vocabulary: 128_256 },
        StandIn { name: "random-llama-1b", layers: 16, width: 2048, ffn: 8192, experts: 0, head_size: 64, vocabulary: 32_768 },
        StandIn { name: "random-llama-24m", layers: 4, width: 512, ffn: 2048, experts: 0, head_size: 64, vocabulary: 8192 },
    ],
    [
        StandIn { name: "random-qwen3moe-8b", layers: 12, width: 2048, ffn: 768, experts: 128, head_size: 128, vocabulary: 151_936 },
        StandIn { name: "random-qwen3moe-1b", layers: 2, width: 2048, ffn: 768, experts: 128, head_size: 128, vocabulary: 32_768 },
        StandIn { name: "random-qwen3moe-35m", layers: 2, width: 512, ffn: 256, experts: 32, head_size: 64, vocabulary: 8192 },
    ],
];

/// A tensor's name, format and shape.
type Entry = (String, &'static Format, Vec<usize>);

impl StandIn {
    /// Of each kind, the largest that leaves a quarter of the options' device free, or else the smallest.
    pub fn fitting(options: &Options) -> Result<[Self; 2], Error> {
        let device = devices::open(options)?.device().clone();
        let memory = device.memory.filter(|_| device.kind > Kind::Processor);
        let memory = memory.map(|bytes| bytes.min(options.memory_limit.unwrap_or(bytes)));
        Ok(Self::within(memory.map_or(ROOM_WITHOUT_GPU, |bytes| bytes / 4 * 3)))
    }

    fn within(room: usize) -> [Self; 2] {
        KINDS.map(|sizes| sizes.into_iter().find(|it| it.bytes() <= room).unwrap_or(sizes[2]))
    }

    fn bytes(self) -> usize {
        let bytes = |(_, format, shape): Entry| format.size_of(shape.iter().product());
        self.entries().into_iter().map(bytes).sum()
    }

    fn entries(self) -> Vec<Entry> {
        let Self { width, ffn, experts, head_size, vocabulary, .. } = self;
        let mut layer = vec![
            ("attn_norm", &F32, vec![width]),
            ("attn_q", &Q4_K, vec![width, width]),
            ("attn_k", &Q4_K, vec![KV_HEADS * head_size, width]),
            ("attn_v", &Q6_K, vec![KV_HEADS * head_size, width]),
            ("attn_output", &Q4_K, vec![width, width]),
            ("ffn_norm", &F32, vec![width]),
        ];
        layer.extend(match experts {
            0 => vec![
                ("ffn_gate", &Q4_K, vec![ffn, width]),
                ("ffn_up", &Q4_K, vec![ffn, width]),
                ("ffn_down", &Q4_K, vec![width, ffn]),
            ],
            _ => vec![
                ("attn_q_norm", &F32, vec![head_size]),
                ("attn_k_norm", &F32, vec![head_size]),
                ("ffn_gate_inp", &F32, vec![experts, width]),
                ("ffn_gate_exps", &Q4_K, vec![experts, ffn, width]),
                ("ffn_up_exps", &Q4_K, vec![experts, ffn, width]),
                ("ffn_down_exps", &Q4_K, vec![experts, width, ffn]),
            ],
        });
        let mut all: Vec<Entry> = vec![
            ("token_embd.weight".into(), &Q4_K, vec![vocabulary, width]),
            ("output_norm.weight".into(), &F32, vec![width]),
            ("output.weight".into(), &Q6_K, vec![vocabulary, width]),
        ];
        for (n, (name, format, shape)) in
            (0..self.layers).flat_map(|n| layer.iter().map(move |it| (n, it)))
        {
            all.push((format!("blk.{n}.{name}.weight"), format, shape.clone()));
        }
        all
    }

    /// Its GGUF file, the same every time. It has no tokenizer.
    pub fn file(self) -> Bytes {
        let (family, ffn) = match self.experts {
            0 => ("llama", "feed_forward_length"),
            _ => ("qwen3moe", "expert_feed_forward_length"),
        };
        let mut metadata = Metadata::default();
        metadata.insert("general.architecture", family.to_string());
        metadata.insert(format!("{family}.attention.layer_norm_rms_epsilon"), 1e-5_f32);
        for (key, value) in [
            ("block_count", self.layers),
            ("context_length", 1 << 17),
            ("embedding_length", self.width),
            (ffn, self.ffn),
            ("expert_count", self.experts),
            ("expert_used_count", EXPERTS_USED.min(self.experts)),
            ("attention.head_count", self.width / self.head_size),
            ("attention.head_count_kv", KV_HEADS),
        ] {
            metadata.insert(format!("{family}.{key}"), value);
        }
        // Tensors of one format and shape share their bytes until they are written.
        let (mut rng, mut tensors) = (fastrand::Rng::with_seed(1), Vec::<Tensor>::new());
        for (name, format, shape) in self.entries() {
            let scale =
                if let [.., _, width] = shape[..] { (width as f32).powf(-0.5) } else { 1.0 };
            let alike =
                tensors.iter().find(|it| (it.format, &it.shape) == (format, &shape)).cloned();
            let tensor =
                alike.unwrap_or_else(|| random_tensor("", format, &shape, scale, &mut rng));
            tensors.push(Tensor { name, ..tensor });
        }
        let mut file = Vec::new();
        gguf::write(&mut file, &metadata, &tensors).expect("memory takes every write");
        Bytes::new(file)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_room_picks_the_sizes() {
        let names = |gib: usize| StandIn::within(gib << 30).map(|it| it.name);
        assert_eq!(names(6), ["random-llama-8b", "random-qwen3moe-8b"]);
        assert_eq!(names(3), ["random-llama-1b", "random-qwen3moe-1b"]);
        assert_eq!(names(0), ["random-llama-24m", "random-qwen3moe-35m"]);
    }
}

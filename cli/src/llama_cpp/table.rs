//! Every flag in common use with `llama-server`, `llama-cli` and `llama-bench`, and what we do with
//! it. `docs/llama-cpp.md` is made from this table.

use clap::Command;

use super::row::{Effect, Flag, Kind, Row, honoured, ignored, refused, refused_if_on, unapplied};
use super::values::{self, words};
use super::{READ_VARIABLES, own};

pub fn flags() -> impl Iterator<Item = (&'static Row, Flag)> {
    ROWS.iter().flat_map(|row| row.flags.iter().map(move |&flag| (row, Flag(flag))))
}

/// The first row that has this name and applies to the command. A flag that the command has is
/// never ignored or refused, and its short name never stands for another.
pub fn find(command: &Command, name: &str) -> Option<(&'static Row, Flag)> {
    let has_counterpart =
        command.get_name() == "bench" || READ_VARIABLES.contains(&command.get_name());
    let ours = own(command, name);
    flags().filter(|(_, flag)| flag.names().any(|it| it == name)).find(|(row, flag)| {
        let same = own(command, flag.name());
        let is_taken = ours.is_some() && ours != same;
        match (row.kind, row.needs) {
            _ if is_taken => false,
            (Kind::Honoured, None) => same.is_some(),
            (Kind::Honoured, Some(needed)) => same.is_none() && own(command, needed).is_some(),
            _ => same.is_none() && has_counterpart,
        }
    })
}

#[rustfmt::skip]
pub static ROWS: &[Row] = &[
    // The model.
    honoured(&["-m --model FILE $MODEL", "-hf -hfr --hf-repo REPO $HF_REPO", "-hff --hf-file FILE $HF_FILE",
        "--override-kv KEY=TYPE:VALUE"], ""),
    honoured(&["-hft --hf-token TOKEN"], "Sets `HF_TOKEN`.")
        .if_command_has("--hf-repo").by(|_, _| Effect::Set("HF_TOKEN")),
    honoured(&["--offline $OFFLINE"], "Sets `HF_HUB_OFFLINE`.")
        .if_command_has("--hf-repo").by(|_, _| Effect::Set("HF_HUB_OFFLINE")),
    honoured(&["--rope-scaling TYPE $ROPE_SCALING_TYPE", "--rope-scale X $ROPE_SCALE",
        "--rope-freq-scale X $ROPE_FREQ_SCALE", "--rope-freq-base X $ROPE_FREQ_BASE",
        "--yarn-orig-ctx N $YARN_ORIG_CTX", "--yarn-beta-fast X", "--yarn-beta-slow X"],
        "Each overrides the file's setting.")
        .if_command_has("--override-kv").by(values::rope),
    honoured(&["--fim-qwen-1.5b-default", "--fim-qwen-3b-default", "--fim-qwen-7b-default",
        "--fim-qwen-30b-default", "--fim-qwen-7b-spec", "--fim-qwen-14b-spec"],
        "llama.vim's presets, on port 8012.")
        .if_command_has("--port").by(values::fim_preset),

    // The context and the device.
    honoured(&["-c --ctx-size N $CTX_SIZE", "-ub --ubatch-size N $UBATCH", "-t --threads N $THREADS",
        "-ctxcp --swa-checkpoints --ctx-checkpoints N $CTX_CHECKPOINTS"], ""),
    honoured(&["--lora FILE", "--lora-scaled FILE:SCALE"], "Adapters apply from the start, and to every request."),
    honoured(&["-ctk --cache-type-k TYPE $CACHE_TYPE_K", "-ctv --cache-type-v TYPE $CACHE_TYPE_V"],
        "With a warning, `f32` and `bf16` are taken as `f16`, types of 5 bits as `q8_0`, and others of 4 as `q4_0`.")
        .by(values::cache_type),
    honoured(&["-ngl --gpu-layers --n-gpu-layers N $N_GPU_LAYERS", "-cmoe --cpu-moe $CPU_MOE",
        "-ncmoe --n-cpu-moe N $N_CPU_MOE", "--moe-cache-mib MIB", "-fit --fit WHEN $FIT"],
        "They limit how much [stays on the GPU](large-models.md), and are seldom needed. `-ngl 0` selects the CPU."),
    honoured(&["-dev --device NAME $DEVICE"],
        "Name devices as in `CUDA0` or `CUDA0,Vulkan1`, or `none` for the CPU. `whip devices` lists them.")
        .by(values::device),
    honoured(&["-ts --tensor-split SHARES $TENSOR_SPLIT"],
        "[Several GPUs](large-models.md#several-gpus) are used only if this or `--device` names them."),
    honoured(&["--moe-cache-cpu-share X"], "It is `--cpu-share`, which serves dense models too.")
        .if_command_has("--cpu-share").by(|_, share| words(&format!("--cpu-share={share}"))),
    honoured(&["-mg --main-gpu N $MAIN_GPU"], "0 leaves the choice to us, and any other is `--device N`.")
        .if_command_has("--device")
        .by(|_, index| if index == "0" { Effect::Ignore } else { words(&format!("--device={index}")) }),
    honoured(&["--list-devices"], "Runs `whip devices`.")
        .if_command_has("--device").by(|_, _| Effect::Only("devices")),

    // Images and embeddings.
    honoured(&["-mm --mmproj FILE $MMPROJ", "--no-mmproj-auto --no-mmproj $NO_MMPROJ", "--image FILE",
        "--image-min-tokens N $IMAGE_MIN_TOKENS", "--image-max-tokens N $IMAGE_MAX_TOKENS"],
        "See [Images](images.md)."),
    honoured(&["--embedding -embd --embeddings $EMBEDDINGS", "--rerank --reranking $RERANKING",
        "--pooling TYPE $POOLING", "--embd-normalize N"], "In `serve`; see [Embeddings](embeddings.md)."),

    // Prompts and replies.
    honoured(&["-p --prompt TEXT", "-f --file FILE"], "In `chat`, the user's first message."),
    honoured(&["-sys --system-prompt TEXT", "-sysf --system-prompt-file FILE", "-r --reverse-prompt --stop TEXT",
        "-n --predict --n-predict N $N_PREDICT", "-j --json-schema SCHEMA", "-jf --json-schema-file FILE",
        "--grammar GBNF", "--grammar-file FILE", "-st --single-turn"], ""),
    honoured(&["-e --escape", "--no-escape"], "Turns [escapes](#escapes) on or off.")
        .if_command_has("--prompt").by(|flag, _| Effect::Escapes(flag == "--escape")),
    honoured(&["-cnv --conversation", "-i --interactive", "-if --interactive-first", "-ins --instruct"],
        "Runs `whip chat`.")
        .if_command_has("--system-prompt").by(|_, _| Effect::Command(&["chat"])),
    honoured(&["-no-cnv --no-conversation"], "Runs `whip run --raw`, at a default temperature of 0.8.")
        .if_command_has("--system-prompt").by(|_, _| Effect::Command(&["run", "--raw", "--temp=0.8"])),
    honoured(&["--chat-template JINJA $CHAT_TEMPLATE"], "Jinja, or one of [some names](tools.md#the-conversation)."),
    honoured(&["--chat-template-file FILE $CHAT_TEMPLATE_FILE",
        "--chat-template-kwargs JSON $CHAT_TEMPLATE_KWARGS", "--reasoning-budget N $THINK_BUDGET",
        "--reasoning-effort LEVEL $REASONING_EFFORT", "--reasoning-format FORMAT $THINK"], ""),
    honoured(&["-rea --reasoning WHEN $REASONING"], "").by(values::reasoning),

    // Sampling.
    honoured(&["--temperature --temp T $TEMPERATURE", "-s --seed N", "--top-k K $TOP_K", "--top-p P $TOP_P",
        "--min-p P $MIN_P", "-l --logit-bias BIAS", "--ignore-eos"], ""),
    honoured(&["--repeat-last-n N", "--repeat-penalty X $REPEAT_PENALTY",
        "--presence-penalty X $PRESENCE_PENALTY", "--frequency-penalty X $FREQUENCY_PENALTY"], ""),
    honoured(&["--dry-multiplier X", "--dry-base X", "--dry-allowed-length N", "--dry-penalty-last-n N",
        "--dry-sequence-breaker TEXT", "--xtc-probability P", "--xtc-threshold P"], ""),

    // Speculation.
    honoured(&["-md --spec-draft-model --model-draft FILE $SPEC_DRAFT_MODEL",
        "-hfd -hfrd --spec-draft-hf --hf-repo-draft REPO $SPEC_DRAFT_HF_REPO",
        "--draft --draft-n --draft-max --spec-draft-n-max N $SPEC_DRAFT_N_MAX"], ""),
    honoured(&["--spec-type TYPE $SPEC_TYPE"], "Every `ngram-` type is prompt lookup.").by(values::spec_type),
    honoured(&["--spec-default"], "Prompt lookup.")
        .if_command_has("--model-draft").by(|_, _| words("--spec-type=ngram")),

    // The server.
    honoured(&["--host ADDRESS $HOST", "--port N $PORT", "-a --alias NAME $ALIAS", "--api-key KEY $LLAMA_API_KEY",
        "--api-key-file FILE $API_KEY_FILE", "--cors-origins ORIGINS $CORS_ORIGINS",
        "--prefill-assistant $PREFILL_ASSISTANT", "--no-prefill-assistant", "--slots", "--no-slots", "--spm-infill",
        "--no-webui --no-ui"], ""),
    honoured(&["--models-dir DIR $MODELS_DIR", "--models-max N $MODELS_MAX", "--sleep-idle-seconds N",
        "-cram --cache-ram MIB $CACHE_RAM", "-to --timeout SECONDS $TIMEOUT", "--log-disable"], "See [Server](server.md)."),
    honoured(&["-np --parallel N $N_PARALLEL"], "The requests share one context, as with `--kv-unified`.")
        .by(|_, count| if count == "-1" { Effect::Ignore } else { Effect::Keep }),

    // The benchmark, and the program itself.
    honoured(&["-pg --prompt-gen PP,TG", "-o --output FORMAT"], "See [Benchmarking](benchmarking.md)."),
    honoured(&["--usage --help", "-v --log-verbose --verbose"], ""),
    honoured(&["--version"], "").if_command_has("--help").by(|_, _| Effect::Only("--version")),

    ignored(&["-fa --flash-attn"], "Attention is always flash attention."),
    ignored(&["--jinja", "--no-jinja"], "The model's own template is always used."),
    ignored(&["-b --batch-size N"], "`-ub` is the only batch size."),
    ignored(&["-cb --cont-batching", "-nocb --no-cont-batching", "-kvu --kv-unified", "-no-kvu --no-kv-unified",
        "-np --parallel N", "-sps --slot-prompt-similarity X", "-dt --defrag-thold X"],
        "The server always batches continuously, over one paged KV cache."),
    ignored(&["--cache-prompt", "--no-cache-prompt", "--cache-reuse N", "-cram --cache-ram MIB", "--swa-full",
        "--cache-idle-slots", "--no-cache-idle-slots", "-cms --checkpoint-min-step N",
        "-cpent --checkpoint-every-n-tokens N"],
        "Prefixes are always reused from the KV cache, which changes no token."),
    ignored(&["--no-context-shift", "--keep N"], "No token is ever dropped from the context."),
    ignored(&["-mmp --mmap", "--no-mmap", "--mlock", "-dio --direct-io", "-ndio --no-direct-io",
        "-lm --load-mode MODE", "-lzm --lazy-mode MODE", "--repack", "-nr --no-repack", "--no-host",
        "--check-tensors", "--warmup", "--no-warmup"],
        "The file is always mapped, and each backend lays out its own weights."),
    ignored(&["-sm --split-mode MODE", "-kvo --kv-offload", "--op-offload", "-nopo --no-op-offload",
        "-bs --backend-sampling"], "A layer's work is done where its weights are."),
    ignored(&["-fitt --fit-target MIB", "-fitc --fit-ctx N"],
        "Fitting keeps its own reserve and context. `--memory-limit` and `-c` set others."),
    ignored(&["-tb --threads-batch N", "--threads-http N", "-C --cpu-mask MASK", "-Cr --cpu-range RANGE",
        "-Cb --cpu-mask-batch MASK", "-Crb --cpu-range-batch RANGE", "--cpu-strict N", "--cpu-strict-batch N",
        "--prio N", "--prio-batch N", "--poll N", "--poll-batch N", "--numa TYPE"],
        "`-t` is the only setting for threads. `taskset`, `numactl` and `nice` do the rest."),
    ignored(&["-ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl N", "-devd --device-draft --spec-draft-device NAME",
        "-cd --ctx-size-draft N", "-td --threads-draft --spec-draft-threads N",
        "-tbd --threads-batch-draft --spec-draft-threads-batch N", "--spec-draft-n-ubatch N", "--prio-draft --spec-draft-prio N",
        "--poll-draft --spec-draft-poll N", "--spec-draft-backend-sampling", "--no-spec-draft-backend-sampling",
        "-ctkd --cache-type-k-draft --spec-draft-type-k TYPE", "-ctvd --cache-type-v-draft --spec-draft-type-v TYPE"],
        "A draft model has the main model's settings."),
    ignored(&["--draft-min --draft-n-min --spec-draft-n-min N", "--draft-p-min --spec-draft-p-min P",
        "--draft-p-split --spec-draft-p-split P", "--spec-ngram-size-n N", "--spec-ngram-size-m N",
        "--spec-ngram-min-hits N", "--spec-ngram-mod-n-min N", "--spec-ngram-mod-n-max N",
        "--spec-ngram-mod-n-match N", "--spec-ngram-simple-size-n N", "--spec-ngram-simple-size-m N",
        "--spec-ngram-simple-min-hits N", "--spec-ngram-map-k-size-n N", "--spec-ngram-map-k-size-m N",
        "--spec-ngram-map-k-min-hits N", "--spec-ngram-map-k4v-size-n N", "--spec-ngram-map-k4v-size-m N",
        "--spec-ngram-map-k4v-min-hits N", "--spec-draft-sampling MODE", "-lcs --lookup-cache-static FILE",
        "-lcd --lookup-cache-dynamic FILE"], "A draft's length follows its acceptance, and changes no token."),
    ignored(&["--mirostat-lr X", "--mirostat-ent X", "--dynatemp-exp X", "--adaptive-decay X"],
        "Their samplers are off."),
    ignored(&["-mm --mmproj FILE", "--no-mmproj-auto --no-mmproj", "--image-min-tokens N", "--image-max-tokens N"],
        "The other commands load no projector."),
    ignored(&["--mmproj-auto", "--mmproj-offload", "--no-mmproj-offload", "-mmdev --mmproj-device NAME"],
        "A projector runs on the model's device, and from host memory if there is no room."),
    unapplied(&["--media-path DIR"], "The server takes images only as data."),
    ignored(&["--metrics", "--ui --webui"], "These are always served."),
    ignored(&["--models-autoload", "--models-memory-margin MIB"], "A model is loaded when a request names it, and fitted to the memory that is free."),
    ignored(&["--sse-ping-interval SECONDS"], "A stream has a comment after every 10 s of silence."),
    ignored(&["-no-ag --no-agent", "--no-ui-mcp-proxy --no-webui-mcp-proxy"], "The server runs no tools."),
    ignored(&["-st --single-turn"], "`run` gives one answer."),
    ignored(&["--reasoning-format FORMAT"], "In a terminal, thinking goes to standard error."),
    ignored(&["-co --color", "--simple-io", "-mli --multiline-input", "--display-prompt", "--no-display-prompt",
        "--verbose-prompt", "--perf", "--no-perf", "--show-timings", "--no-show-timings", "--progress"],
        "Standard output holds only the result, and timings go to standard error."),
    ignored(&["--log-disable", "--log-colors", "--log-prefix", "--no-log-prefix", "--log-timestamps",
        "--no-log-timestamps", "-lv --verbosity --log-verbosity N"],
        "The log holds warnings and a server's requests, or everything with `-v`."),

    unapplied(&["-ncffn --n-cpu-ffn N", "-ot --override-tensor RULES $OVERRIDE_TENSOR",
        "-nkvo --no-kv-offload"],
        "Weights that do not fit stay in host memory, and the KV cache stays on the GPU."),
    unapplied(&["-otd --override-tensor-draft --spec-draft-override-tensor RULES", "-cmoed --cpu-moe-draft --spec-draft-cpu-moe",
        "-ncmoed --n-cpu-moe-draft --spec-draft-n-cpu-moe N"], "A draft model stays on the device whole."),
    unapplied(&["-mmu --mmproj-url URL $MMPROJ_URL"], "Download the file, and give it with `--mmproj`."),
    unapplied(&["--context-shift $CONTEXT_SHIFT"], "A reply ends when the context is full, and says so."),
    unapplied(&["--prompt-cache FILE", "--prompt-cache-all", "--prompt-cache-ro", "--slot-save-path DIR"],
        "The KV cache is never saved to disk."),
    unapplied(&["--props"], "Settings change only with a restart, or in each request."),
    unapplied(&["--ui-config --webui-config JSON", "--ui-config-file --webui-config-file FILE"],
        "The chat page is our own, and takes none of those settings."),
    unapplied(&["--cors-methods LIST", "--cors-headers LIST", "--cors-credentials", "--no-cors-credentials"],
        "`--cors-origins` is the only setting for other sites' pages."),
    unapplied(&["--tags LIST"], "`/v1/models` lists no tags."),
    unapplied(&["--kv-unified-per-slot N"], "Any request may take the whole context."),
    unapplied(&["-sp --special"], "Control tokens are never printed. `--n-probs 0` shows every id."),
    unapplied(&["--log-file FILE", "-oe --output-err FORMAT"], "Redirect standard error."),
    unapplied(&["--delay SECONDS"], "Tests run with no pause between them."),

    refused_if_on(&["--typical-p --typical P", "--tfs Z", "--top-n-sigma --top-nsigma N", "--mirostat N",
        "--dynatemp-range X", "--adaptive-target P"], "Leave it out, and use `--min-p` or `--top-p`.")
        .by(values::unless_sampler_is_off),
    refused_if_on(&["--samplers LIST", "--sampler-seq --sampling-seq LETTERS"],
        "The order is always penalties, DRY, top-k, top-p, min-p, XTC, temperature. Leave it out, \
         and turn a sampler off with its own flag.")
        .by(values::unless_order_is_ours),

    refused(&["--embedding -embd --embeddings", "--rerank --reranking", "--pooling TYPE", "--embd-normalize N"],
        "`serve` and `embed` make embeddings. The other commands only generate."),
    refused(&["--embd-gemma-default"], "EmbeddingGemma is not supported. Use a BERT or Qwen3-Embedding."),
    refused(&["--audio --video FILE"], "A model takes only text and images."),
    refused(&["--control-vector FILE", "--control-vector-scaled FILE", "--control-vector-layer-range RANGE",
        "-gan --grp-attn-n N", "-gaw --grp-attn-w N", "--yarn-ext-factor X", "--yarn-attn-factor X"],
        "Leave it out to run the model as its file describes it."),
    refused(&["--in-prefix TEXT", "--in-suffix TEXT", "--in-prefix-bos"],
        "`chat` formats turns with the model's template, or with `--chat-template-file`."),
    refused(&["--reasoning-budget-message TEXT", "--reasoning-preserve", "--no-reasoning-preserve"],
        "Leave it out, or set the template's own variable with `--chat-template-kwargs`."),
    refused(&["-mu --model-url URL $MODEL_URL", "-dr --docker-repo REPO $DOCKER_REPO", "--gpt-oss-20b-default",
        "--gpt-oss-120b-default"], "Name a repository with `-hf`, or download the file and give it with `-m`."),
    refused(&["--models-preset FILE $MODELS_PRESET", "--no-models-autoload"],
        "All of a server's models have its flags, and load on demand. Start another server for other flags."),
    refused(&["--ssl-key-file FILE $SSL_KEY_FILE", "--ssl-cert-file FILE $SSL_CERT_FILE",
        "--api-prefix PATH $API_PREFIX", "--path DIR", "--reuse-port"], "Put a reverse proxy in front of the server."),
    refused(&["--tools LIST", "-ag --agent", "--mcp-servers-config FILE", "--mcp-servers-json JSON",
        "--ui-mcp-proxy --webui-mcp-proxy"],
        "The server runs no tools. Let the client run them."),
    refused(&["--skip-chat-parsing"], "Send the prompt from `/apply-template` to `/completion`, which parses nothing."),
    refused(&["-rpc --rpc SERVERS $RPC"], "The model runs on one machine. Leave it out."),
];

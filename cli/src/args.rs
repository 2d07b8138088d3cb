//! The flags that several commands share.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::{ArgGroup, Args};
use whipcrack_core::gguf::{self, Gguf};
use whipcrack_engine::{
    BackendChoice, Blueprint, CacheType, Model, Options, Session, SplitPart, hub,
};

use crate::overrides::Override;
use crate::placement::Placement;
use crate::progress::Progress;

/// Where the model comes from.
#[derive(Args, Clone)]
#[group(skip)]
#[command(group(ArgGroup::new("Source").required(true)))]
pub struct Source {
    /// A GGUF file, a folder that holds one, or a name from `whip models list`
    #[arg(short, long, value_name = "FILE|DIR", group = "Source")]
    #[arg(conflicts_with_all = ["hf_repo", "hf_file"])]
    pub model: Option<PathBuf>,
    /// A Hugging Face repository; also spelled -hf
    #[arg(long, value_name = "REPO[:QUANT]", group = "Source")]
    pub hf_repo: Option<String>,
    /// The file to take from it, in place of QUANT
    #[arg(long, value_name = "FILE", requires = "hf_repo")]
    hf_file: Option<String>,
    /// Change the file's metadata for this run, as in tokenizer.ggml.add_bos_token=bool:false
    #[arg(long, value_name = "KEY=TYPE:VALUE,...", value_delimiter = ',')]
    override_kv: Vec<Override>,
    /// Apply these LoRA adapters, which are GGUF files; may be repeated
    #[arg(long, value_name = "FILE,...", value_delimiter = ',', requires = "Source")]
    lora: Vec<PathBuf>,
    /// The same, each with a factor on its effect
    #[arg(long, value_name = "FILE:SCALE,...", value_delimiter = ',', value_parser = scaled, requires = "Source")]
    lora_scaled: Vec<(PathBuf, f32)>,
}

fn scaled(text: &str) -> Result<(PathBuf, f32), &'static str> {
    let parts =
        text.rsplit_once(':').and_then(|(file, scale)| Some((file.into(), scale.parse().ok()?)));
    parts.ok_or("write a file, a colon and a number, as in style.gguf:0.5")
}

/// The GGUF file of `OWNER/NAME[:QUANT]`, downloaded if need be and if it can run.
pub fn fetch(repo: &str) -> Result<PathBuf> {
    fetch_if(repo, &mut require_runnable)?
}

fn fetch_if<E>(repo: &str, gate: &mut hub::Gate<E>) -> Result<Result<PathBuf, E>> {
    let mut progress = Progress::default();
    Ok(hub::fetch_if(repo, gate, &mut |stage, done, total| progress.show(stage, done, total))?)
}

fn require_runnable(header: Gguf) -> Result<()> {
    let tokenizer = || Ok(Model::new(header)?.tokenizer()?);
    tokenizer()
        .map(drop)
        .map_err(|cause: anyhow::Error| anyhow!("nothing was downloaded, as {cause}"))
}

impl Source {
    pub fn is_given(&self) -> bool {
        self.model.is_some() || self.hf_repo.is_some()
    }

    /// The file, downloaded if need be and if it can run.
    pub fn path(&self) -> Result<PathBuf> {
        let Some(repo) = self.repository() else { return self.local_path() };
        fetch_if(&repo, &mut |header| require_runnable(self.overridden(header)?))?
    }

    /// The file's name, and its header with the overrides. Of a GGUF file, no more is downloaded.
    pub fn header(&self) -> Result<(String, Gguf)> {
        let path = match self.repository() {
            Some(repo) => match fetch_if(&repo, &mut |header| Err(Box::new(header)))? {
                Ok(path) => path,
                Err(header) => return Ok((repo, self.overridden(*header)?)),
            },
            None => self.local_path()?,
        };
        Ok((path.display().to_string(), self.overridden(Gguf::open(&path)?)?))
    }

    fn repository(&self) -> Option<String> {
        let repo = self.hf_repo.as_ref()?;
        let name = repo.split(':').next().unwrap_or_default();
        // A file's whole name selects it as a part of one does.
        Some(self.hf_file.as_ref().map_or_else(|| repo.clone(), |file| format!("{name}:{file}")))
    }

    fn local_path(&self) -> Result<PathBuf> {
        let path = self.model.clone().unwrap_or_default();
        if !path.exists() {
            let mut listed = hub::local().unwrap_or_default().into_iter();
            return Ok(listed.find(|model| *path == *model.name).map_or(path, |model| model.path));
        }
        let Ok(entries) = path.read_dir() else { return Ok(path) };
        let is_model =
            |file: &PathBuf| hub::is_model(&file.file_name().unwrap_or_default().to_string_lossy());
        let mut models: Vec<PathBuf> =
            entries.flatten().map(|entry| entry.path()).filter(is_model).collect();
        models.sort();
        models.dedup_by_key(|file| gguf::parts(&file.to_string_lossy()).swap_remove(0));
        match models.len() {
            1 => Ok(models.remove(0)),
            0 => bail!(
                "{0} holds no GGUF file; make one from safetensors with `whip convert {0} OUT.gguf`",
                path.display()
            ),
            count => bail!("{} holds {count} GGUF files; name one of them", path.display()),
        }
    }

    pub fn open(&self) -> Result<Model> {
        self.open_at(&self.path()?)
    }

    /// The same, for a caller that has the [path](Self::path) already.
    pub fn open_at(&self, path: &Path) -> Result<Model> {
        self.model_of(self.overridden(Gguf::open(path)?)?)
    }

    /// A file's model, with the adapters.
    pub fn model_of(&self, gguf: Gguf) -> Result<Model> {
        let scaled = self.lora_scaled.iter().map(|(file, scale)| (file, *scale));
        let mut adapters = self.lora.iter().map(|file| (file, 1.0)).chain(scaled);
        Ok(adapters
            .try_fold(Model::new(gguf)?, |model, (file, scale)| model.with_lora(file, scale))?)
    }

    fn overridden(&self, mut gguf: Gguf) -> Result<Gguf> {
        self.override_kv.iter().try_for_each(|change| change.apply(&mut gguf.metadata))?;
        Ok(gguf)
    }
}

/// What runs the model.
#[derive(Args, Clone)]
#[command(next_help_heading = "Device")]
pub struct Hardware {
    /// auto, cuda, vulkan, cpu or reference; auto never picks a software GPU
    #[arg(long, default_value = "auto")]
    backend: BackendChoice,
    /// The GPU's number in `whip devices`. Several share the layers, as in 0,1 or cuda0,vulkan1
    #[arg(long, value_name = "N", value_parser = gpus)]
    device: Option<Gpus>,
    /// Each GPU's share of the layers, as in 3,1; also spelled -ts [default: by their memory]
    #[arg(long, value_name = "SHARES", value_parser = shares)]
    tensor_split: Option<Shares>,
    /// Use the CUDA kernels of an older card, from sm_75 to sm_90
    #[arg(long, value_name = "sm_NN", value_parser = compute_capability)]
    cuda_arch: Option<u32>,
    /// Run all of Vulkan's kernels with subgroups of this size
    #[arg(long, value_name = "N")]
    subgroup_size: Option<usize>,
    /// Use at most this much of the device's memory
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    memory_limit: Option<u32>,
    /// Make no buffer larger than this
    #[arg(long, value_name = "MIB", value_parser = clap::value_parser!(u32).range(1..))]
    buffer_limit: Option<u32>,
    /// Threads for work on the CPU [default, or below 1: one for each core]
    #[arg(short, long, value_parser = clap::value_parser!(i16).range(-1..=1024))]
    pub threads: Option<i16>,
    /// Optimizations to disable; `whip devices --switches` lists them
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    disable: Vec<String>,
}

/// Each with its backend, if that was named. A repeated flag replaces the whole list.
#[derive(Clone)]
struct Gpus(Vec<(Option<BackendChoice>, usize)>);

#[derive(Clone)]
struct Shares(Vec<f32>);

fn gpus(list: &str) -> Result<Gpus, &'static str> {
    let gpu = |name: &str| {
        let backend = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let index = name[backend.len()..].parse().ok()?;
        let choice = match &backend.to_lowercase()[..] {
            "" => None,
            name @ ("cuda" | "vulkan") => name.parse().ok(),
            _ => return None,
        };
        Some((choice, index))
    };
    let gpus = list.split(',').map(gpu).collect::<Option<_>>();
    gpus.map(Gpus).ok_or("write it as in 0, or 0,1, or cuda0,vulkan1")
}

fn shares(list: &str) -> Result<Shares, &'static str> {
    let shares = list.split([',', '/']).map(str::parse).collect::<Result<_, _>>();
    shares.map(Shares).map_err(|_| "write it as in 3,1")
}

fn compute_capability(name: &str) -> Result<u32, &'static str> {
    name.trim_start_matches("sm_").parse().map_err(|_| "write it as in sm_86")
}

impl Hardware {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        options.backend = self.backend;
        // Shares alone are those of the first GPUs, and a GPU beyond their end has none.
        let shares = self.tensor_split.as_ref().map(|Shares(shares)| shares);
        let first = || (0..shares.map_or(0, Vec::len)).map(|index| (None, index)).collect();
        let gpus: Vec<_> = self.device.clone().map_or_else(first, |Gpus(gpus)| gpus);
        let part = |(n, (backend, index)): (usize, (Option<BackendChoice>, usize))| {
            let mut part = SplitPart::new(backend.unwrap_or(self.backend), index);
            part.share = shares.map(|shares| shares.get(n).copied().unwrap_or(0.0));
            part
        };
        match &Vec::from_iter(gpus.into_iter().enumerate().map(part))[..] {
            [only] if self.device.is_some() => {
                (options.backend, options.device) = (only.backend, Some(only.device))
            }
            [] | [_] => {}
            several => options.split = several.to_vec(),
        }
        options.cuda_arch = self.cuda_arch;
        options.subgroup_size = self.subgroup_size;
        [options.memory_limit, options.buffer_limit] = [self.memory_limit, self.buffer_limit]
            .map(|limit| limit.map(|mib| (mib as usize) << 20));
        options.threads = self.threads.filter(|&count| count > 0).map(|count| count as usize);
        options.disabled = self.disable.clone();
        options
    }
}

/// A model, and how to run it.
#[derive(Args, Clone)]
pub struct Setup {
    #[command(flatten)]
    pub source: Source,
    /// Tokens in the context; 0 for the model's whole training length
    #[arg(short, long, value_name = "TOKENS")]
    ctx_size: Option<usize>,
    /// The KV cache's type for keys: f16, q8_0 or q4_0; also spelled -ctk
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    pub cache_type_k: CacheType,
    /// The KV cache's type for values: f16, q8_0 or q4_0; also spelled -ctv
    #[arg(long, value_name = "TYPE", default_value = "f16")]
    pub cache_type_v: CacheType,
    /// The prefill chunk size, which changes no result; also spelled -ub [default: 512, or up to
    /// 4096 with weights in host memory]
    #[arg(long, value_name = "TOKENS")]
    pub ubatch_size: Option<usize>,
    /// Checkpoints of a recurrent model's state, for all sequences [default: 8 each, within 2 GiB]
    #[arg(long, value_name = "N")]
    ctx_checkpoints: Option<usize>,
    #[command(flatten)]
    pub hardware: Hardware,
    #[command(flatten)]
    pub placement: Placement,
}

impl Setup {
    pub fn options(&self, model: &Model) -> Options {
        let mut options = self.hardware.options();
        options.context =
            self.ctx_size.map(|size| if size == 0 { model.trained_context() } else { size });
        if let (Some(size), trained) = (self.ctx_size, model.trained_context())
            && size > trained
        {
            tracing::warn!(
                "the context of {size} tokens exceeds the {trained} that the model was trained on; \
                 a longer text may come out badly"
            );
        }
        (options.key_type, options.value_type) = (self.cache_type_k, self.cache_type_v);
        options.checkpoints = self.ctx_checkpoints;
        self.placement.apply(&mut options);
        if let Some(chunk) = self.ubatch_size {
            (options.chunk, options.offload.largest_chunk) = (chunk, chunk);
        }
        options
    }
}

/// Loads a session, and says where.
pub fn start(blueprint: Blueprint) -> Result<Session> {
    announce(&blueprint);
    Ok(Session::load(blueprint)?)
}

pub fn announce(blueprint: &Blueprint) {
    eprintln!("{}", blueprint.device());
    blueprint.placement().iter().for_each(|line| eprintln!("  {line}"));
}

//! `whip image`.

use std::fs;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use whipcrack_core::draft::Draft;
use whipcrack_engine::diffusion::{Recipe, Sampler, Schedule};
use whipcrack_engine::{Error, read_text, tensor};

use crate::args::Hardware;
use crate::diffusion::{self, Networks};
use crate::workflow::{self, Job};

#[derive(clap::Args)]
pub struct Image {
    /// A folder of diffusers
    #[arg(short, long, value_name = "DIR", conflicts_with = "hf_repo")]
    model: Option<PathBuf>,
    /// A Hugging Face repository of one; also spelled -hf
    #[arg(long, value_name = "REPO")]
    hf_repo: Option<String>,
    /// The PNG file to write; for a workflow, the folder [default for that: output]
    #[arg(short, long, value_name = "FILE", required_unless_present = "workflow")]
    output: Option<PathBuf>,
    /// Replace that file if it exists
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    settings: Settings,
    /// Run a ComfyUI workflow: its JSON in either form, or a PNG that it made
    #[arg(long, value_name = "FILE", help_heading = "Workflows")]
    #[arg(conflicts_with_all = ["Settings", "model", "hf_repo", "diffusion_model", "text_encoder", "vae", "force"])]
    workflow: Option<PathBuf>,
    /// ComfyUI's folder of models
    #[arg(
        long,
        value_name = "DIR",
        default_value = "models",
        requires = "workflow",
        help_heading = "Workflows"
    )]
    models_dir: PathBuf,
    /// Print the workflow as a program instead, which needs no weights
    #[arg(long, value_name = "LANGUAGE", value_parser = ["scheme"], requires = "workflow", help_heading = "Workflows")]
    emit: Option<String>,
    #[command(flatten)]
    networks: Networks,
    #[command(flatten)]
    hardware: Hardware,
}

#[derive(clap::Args)]
struct Settings {
    /// What the image shows
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present_any = ["file", "workflow"])]
    prompt: Option<String>,
    /// A file that holds that
    #[arg(short, long, conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// What guidance leads away from
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true, requires = "cfg_scale")]
    negative_prompt: Option<String>,
    /// In pixels, as a multiple of 8
    #[arg(short = 'W', long, default_value_t = Recipe::new("").size[0])]
    width: usize,
    /// The same
    #[arg(short = 'H', long, default_value_t = Recipe::new("").size[1])]
    height: usize,
    /// The default suits Z-Image-Turbo; give Z-Image about 25
    #[arg(long, default_value_t = Recipe::new("").steps)]
    steps: usize,
    /// Guidance, of which 1 is none; give Z-Image about 4
    #[arg(long, value_name = "X", default_value_t = Recipe::new("").guidance)]
    cfg_scale: f32,
    /// Of the noise [default: a new one, which is printed]
    #[arg(short, long)]
    seed: Option<u64>,
    /// euler or res_multistep
    #[arg(long, default_value_t = Recipe::new("").sampler)]
    sampler: Sampler,
    /// simple, linear, normal, sgm_uniform, karras or exponential
    #[arg(long, default_value_t = Recipe::new("").schedule)]
    scheduler: Schedule,
    /// Above 1, more of the steps lie in the noise
    #[arg(long, value_name = "X", default_value_t = Recipe::new("").shift)]
    shift: f32,
}

impl Settings {
    fn recipe(self) -> Result<Recipe> {
        let saved = self.file.as_deref().map(read_text).transpose()?;
        let mut recipe = Recipe::new(
            self.prompt.or(saved.map(|text| text.trim_end().into())).unwrap_or_default(),
        );
        recipe.negative_prompt = self.negative_prompt.unwrap_or_default();
        (recipe.size, recipe.steps, recipe.guidance) =
            ([self.width, self.height], self.steps, self.cfg_scale);
        (recipe.sampler, recipe.schedule, recipe.shift) =
            (self.sampler, self.scheduler, self.shift);
        recipe.sigmas()?;
        recipe.seed = self.seed.unwrap_or_else(|| {
            let seed = RandomState::new().hash_one(()) >> u32::BITS;
            eprintln!("seed {seed}");
            seed
        });
        Ok(recipe)
    }
}

impl Image {
    pub fn run(self, out: &mut dyn Write) -> Result<()> {
        if let Some(file) = &self.workflow {
            let jobs = workflow::read(file)?;
            return match self.emit {
                Some(_) => Ok(workflow::write_scheme(&jobs, out)?),
                None => self.run_jobs(&jobs, out),
            };
        }
        let (output, recipe) = (self.output.unwrap_or_default(), self.settings.recipe()?);
        save(&output, self.force, || {
            let files = self.networks.files(self.model.as_deref(), self.hf_repo.as_deref())?;
            Ok(diffusion::start(&files, &self.hardware)?.generate(&recipe, &mut progress())?)
        })
    }

    /// Prints the name of each image.
    fn run_jobs(&self, jobs: &[Job], out: &mut dyn Write) -> Result<()> {
        let found =
            jobs.iter().map(|job| job.files(&self.models_dir)).collect::<Result<Vec<_>>>()?;
        for (job, mut files) in jobs.iter().zip(found) {
            files.tokenizer.clone_from(&self.networks.tokenizer);
            let (mut pipeline, recipe) = (diffusion::start(&files, &self.hardware)?, &job.recipe);
            let noise = pipeline.noise(recipe.size, recipe.seed)?;
            let output = job.output(self.output.as_deref().unwrap_or("output".as_ref()));
            output.parent().map_or(Ok(()), fs::create_dir_all).map_err(cannot_write(&output))?;
            save(&output, false, || {
                let mut caption = |text: &str, is_zeroed: bool| {
                    let rows = pipeline.encode(text)?;
                    if is_zeroed { tensor::zeros(rows.shape()) } else { Ok::<_, Error>(rows) }
                };
                let positive = caption(&recipe.prompt, job.zeroed[0])?;
                let negative = (recipe.guidance != 1.0)
                    .then(|| caption(&recipe.negative_prompt, job.zeroed[1]));
                let latents = pipeline.sample(
                    &noise,
                    &positive,
                    negative.transpose()?.as_ref(),
                    recipe,
                    &mut progress(),
                )?;
                let image = pipeline.decode(&latents)?;
                Ok(pipeline.png(&image, &recipe.to_string())?)
            })?;
            writeln!(out, "{}", output.display())?;
        }
        Ok(())
    }
}

/// A file that cannot be written is refused before the work.
fn save(path: &Path, replaces: bool, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<()> {
    ensure!(
        replaces || path.symlink_metadata().is_err(),
        "{} exists; name another file, or add --force",
        path.display()
    );
    let mut file = Draft::new(path).map_err(cannot_write(path))?;
    file.write_all(&make()?).and_then(|()| file.finish()).map_err(cannot_write(path))
}

fn cannot_write(path: &Path) -> impl Fn(std::io::Error) -> anyhow::Error {
    move |cause| anyhow!("cannot write {}: {cause}", path.display())
}

fn progress() -> impl FnMut(usize, usize) -> ControlFlow<()> {
    let style = ProgressStyle::with_template("step {pos}/{len} {wide_bar} {eta}");
    let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
    move |done, steps| {
        bar.set_length(steps as u64);
        bar.set_position(done as u64);
        ControlFlow::Continue(())
    }
}

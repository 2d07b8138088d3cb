//! The stages from a prompt to a PNG file: text encoder, sampler and VAE.

mod loading;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Instant;

use whipcrack_core::backend::{Backend, Capabilities, Device, Executor};
use whipcrack_core::gguf::Gguf;
use whipcrack_models::diffusion::autoencoder;
use whipcrack_models::diffusion::z_image::{TEMPLATE, Transformer};

use self::loading::Loaded;
use super::decoder::Decoder;
use super::{Recipe, noise, png, transformer};
use crate::blueprint::limited_capabilities;
use crate::tensor::{Runtime, Tensor};
use crate::{Blueprint, Embedder, Error, Model, Options, Pooling, Tokenizer};

/// The most tokens of a prompt, its template included.
const MAX_TOKENS: usize = 1024;
const MAX_PIXELS: usize = 1 << 22;
const MAX_SIDE: usize = 4096;

/// Is told the steps that are done and their number, before each and after the last. A break ends
/// the work with an error.
pub type Progress<'a> = dyn FnMut(usize, usize) -> ControlFlow<()> + 'a;

/// Z-Image on one device. For one recipe it gives the same pixels every time, whichever of its
/// weights the device has room for.
pub struct Pipeline {
    backend: Arc<dyn Backend>,
    capabilities: Capabilities,
    options: Options,
    /// Computes the tensors that a caller passes.
    runtime: Runtime,
    tokenizer: Tokenizer,
    text_model: Model,
    /// The transformer's weights, and its sizes.
    file: Gguf,
    config: Transformer,
    vae: Gguf,
    text_encoder: Option<Loaded<Embedder>>,
    /// With the rows of latents that it has room for.
    transformer: Option<Loaded<(Box<dyn Executor>, usize)>>,
    decoder: Option<Loaded<(Box<dyn Executor>, Decoder)>>,
}

impl Pipeline {
    /// Of a transformer, a text encoder and a VAE.
    #[doc(hidden)]
    pub fn on(
        backend: Arc<dyn Backend>,
        [file, text, vae]: [Gguf; 3],
        options: &Options,
    ) -> Result<Self, Error> {
        if !options.split.is_empty() {
            return Err(Error::Unsupported("images are made on one device; name only one".into()));
        }
        let of = |part: &'static str| {
            move |cause| Error::Invalid(format!("cannot use the {part}: {cause}"))
        };
        let config = Transformer::read(&file).map_err(of("diffusion model"))?;
        let channels = autoencoder::channels(&vae).map_err(of("VAE"))?;
        let mut text_model = Model::new(text).map_err(of("text encoder"))?;
        let tokenizer = text_model
            .tokenizer()
            .map_err(|cause| of("text encoder")(Error::Invalid(cause.to_string())))?;
        for (part, own, wanted) in [
            ("text encoder", text_model.config.width, config.caption_width),
            ("VAE", channels, config.channels),
        ] {
            if own != wanted {
                let fault = format!("it is {own} wide, and the diffusion model needs {wanted}");
                return Err(of(part)(Error::Invalid(fault)));
            }
        }
        // A caption is what enters the last layer.
        text_model.config.layers.pop();
        text_model.is_tapped = true;

        let capabilities = limited_capabilities(&*backend, options);
        Ok(Self {
            runtime: Runtime::on(backend.clone(), &options.disabled),
            backend,
            capabilities,
            options: options.clone(),
            tokenizer,
            text_model,
            file,
            config,
            vae,
            text_encoder: None,
            transformer: None,
            decoder: None,
        })
    }

    /// The device.
    pub fn device(&self) -> &Device {
        self.backend.device()
    }

    /// All stages: the bytes of a PNG file, with the recipe in it.
    pub fn generate(&mut self, recipe: &Recipe, progress: &mut Progress) -> Result<Vec<u8>, Error> {
        let noise = recipe.sigmas().and_then(|_| self.noise(recipe.size, recipe.seed))?;
        let prompt = self.encode(&recipe.prompt)?;
        let negative = (recipe.guidance != 1.0).then(|| self.encode(&recipe.negative_prompt));
        let latents =
            self.sample(&noise, &prompt, negative.transpose()?.as_ref(), recipe, progress)?;
        let image = self.decode(&latents)?;
        self.png(&image, &recipe.to_string())
    }

    /// A prompt's caption: `[tokens, width]`. Control tokens in it stay text.
    pub fn encode(&mut self, prompt: &str) -> Result<Tensor, Error> {
        let ([before, turn, after], tokenizer) = (TEMPLATE, &self.tokenizer);
        let parts = [(before, true), (&format!("{turn}{prompt}"), false), (after, true)];
        let ids = parts.map(|(text, controls)| tokenizer.encode_bare(text, controls)).concat();
        if ids.len() > MAX_TOKENS {
            return Err(Error::Invalid(format!(
                "the prompt has {} tokens, and the limit is {MAX_TOKENS}",
                ids.len()
            )));
        }
        let mut loaded = match self.text_encoder.take() {
            Some(loaded) => loaded,
            None => {
                let (context, pooling) = (Some(MAX_TOKENS), Some(Pooling::None));
                let options =
                    Options { embeddings: true, context, pooling, ..self.options.clone() };
                let blueprint = Blueprint::on(
                    self.backend.clone(),
                    &self.capabilities,
                    &self.text_model,
                    &options,
                )?;
                let bytes = self.make_room(blueprint.footprint().total);
                Loaded { network: Embedder::load(blueprint)?, bytes }
            }
        };
        let rows = loaded.network.pool(&[&ids])?.concat();
        self.text_encoder = Some(loaded);
        tensor(&[ids.len(), self.config.caption_width], &rows)
    }

    /// The noise for an image of this width and height: `[channels, height / 8, width / 8]`.
    pub fn noise(&self, [width, height]: [usize; 2], seed: u64) -> Result<Tensor, Error> {
        let side = self.check_size([width, height])?;
        let shape = [self.config.channels, height / side, width / side];
        tensor(&shape, &noise::normal(seed, shape.iter().product()))
    }

    /// The model's estimate of `noise - image`, for latents that are `(1 - sigma) image + sigma noise`.
    pub fn velocity(
        &mut self,
        latents: &Tensor,
        sigma: f32,
        caption: &Tensor,
    ) -> Result<Tensor, Error> {
        let ((x, size), caption) = (self.latents(latents)?, self.caption(caption)?);
        Tensor::new(latents.shape(), &self.evaluate((&x, size), sigma, &caption)?)
    }

    /// Takes noise to the latents of an image, by a recipe's steps, guidance, sampler, schedule and
    /// shift. Without a `negative` caption there is no guidance.
    pub fn sample(
        &mut self,
        noise: &Tensor,
        caption: &Tensor,
        negative: Option<&Tensor>,
        recipe: &Recipe,
        progress: &mut Progress,
    ) -> Result<Tensor, Error> {
        let (sigmas, (mut x, size), caption) =
            (recipe.sigmas()?, self.latents(noise)?, self.caption(caption)?);
        let negative =
            negative.filter(|_| recipe.guidance != 1.0).map(|it| self.caption(it)).transpose()?;
        let mut report = |done: usize| {
            progress(done, recipe.steps)
                .continue_value()
                .ok_or_else(|| Error::Invalid("the image was cancelled".into()))
        };
        recipe.sampler.run(&mut x, &sigmas, |step, x, sigma| {
            report(step)?;
            let mut velocity = self.evaluate((x, size), sigma, &caption)?;
            if let Some(negative) = &negative {
                for (own, other) in
                    velocity.iter_mut().zip(self.evaluate((x, size), sigma, negative)?)
                {
                    *own = other + recipe.guidance * (*own - other);
                }
            }
            Ok(velocity)
        })?;
        report(recipe.steps)?;
        Tensor::new(noise.shape(), &x)
    }

    /// The image of some latents: `[height, width, 3]`, from zero to one.
    pub fn decode(&mut self, latents: &Tensor) -> Result<Tensor, Error> {
        let (x, size) = self.latents(latents)?;
        let mut loaded = match self.decoder.take().filter(|it| it.network.1.size == size) {
            Some(loaded) => loaded,
            None => {
                let decoder = self.decoder_plans(size)?;
                let Loaded { network, bytes } = self.load("VAE", decoder.plans.clone())?;
                Loaded { network: (network, decoder), bytes }
            }
        };
        let ((executor, decoder), start) = (&mut loaded.network, Instant::now());
        let (colours, side) =
            (decoder.run(&mut **executor, &x)?, autoencoder::enlargement(&self.vae));
        tracing::debug!("the VAE took {:.1?}", start.elapsed());
        self.decoder = Some(loaded);
        tensor(&[size[0] * side, size[1] * side, 3], &finite(colours)?)
    }

    /// The bytes of a PNG file of such an image, with a text of its settings.
    pub fn png(&self, image: &Tensor, settings: &str) -> Result<Vec<u8>, Error> {
        let &[height @ (1..), width, 3] = image.shape() else {
            return Err(Error::Invalid(format!("an image is [height, width, 3], not {image:?}")));
        };
        let bytes = Vec::from_iter(
            self.runtime.read::<f32>(image)?.iter().map(|x| (255.0 * x).round() as u8),
        );
        png::encode([width as u32, height as u32], &bytes, settings)
            .map_err(|cause| Error::Invalid(cause.to_string()))
    }

    /// Refuses a size that the networks cannot make. Returns the VAE's scale factor.
    fn check_size(&self, size @ [width, height]: [usize; 2]) -> Result<usize, Error> {
        let side = autoencoder::enlargement(&self.vae);
        let suits = |len: &usize| (1..=MAX_SIDE).contains(len) && len.is_multiple_of(side);
        if size.iter().all(suits) && width * height <= MAX_PIXELS {
            return Ok(side);
        }
        Err(Error::Invalid(format!(
            "an image's sides are multiples of {side} up to {MAX_SIDE}, with {MAX_PIXELS} pixels at most, not {width}x{height}"
        )))
    }

    /// The values of some latents, and their height and width.
    fn latents(&self, latents: &Tensor) -> Result<(Vec<f32>, [usize; 2]), Error> {
        let (channels, side) = (self.config.channels, autoencoder::enlargement(&self.vae));
        match *latents.shape() {
            [own, height, width] if own == channels as i64 => {
                self.check_size([width, height].map(|len| len as usize * side))?;
                Ok((self.runtime.read(latents)?, [height as usize, width as usize]))
            }
            _ => Err(Error::Invalid(format!(
                "latents are [{channels}, height, width], not {latents:?}"
            ))),
        }
    }

    fn caption(&self, caption: &Tensor) -> Result<Vec<f32>, Error> {
        let width = self.config.caption_width;
        match *caption.shape() {
            [tokens, own] if own == width as i64 && tokens <= MAX_TOKENS as i64 => {
                self.runtime.read(caption)
            }
            _ => Err(Error::Invalid(format!(
                "a caption is up to {MAX_TOKENS} rows of {width}, not {caption:?}"
            ))),
        }
    }

    fn evaluate(
        &mut self,
        latents: (&[f32], [usize; 2]),
        sigma: f32,
        caption: &[f32],
    ) -> Result<Vec<f32>, Error> {
        let rows = transformer::rows(latents.1);
        let mut loaded = match self.transformer.take().filter(|it| it.network.1 >= rows) {
            Some(loaded) => loaded,
            None => {
                let plans = self.transformer_plans(rows)?;
                let Loaded { network, bytes } = self.load("diffusion model", plans)?;
                Loaded { network: (network, rows), bytes }
            }
        };
        let start = Instant::now();
        let velocity =
            transformer::velocity((&mut *loaded.network.0, self.config), latents, sigma, caption)?;
        tracing::debug!("the diffusion model took {:.1?}", start.elapsed());
        self.transformer = Some(loaded);
        finite(velocity)
    }
}

fn tensor(shape: &[usize], values: &[f32]) -> Result<Tensor, Error> {
    Tensor::new(&Vec::from_iter(shape.iter().map(|&len| len as i64)), values)
}

fn finite(values: Vec<f32>) -> Result<Vec<f32>, Error> {
    if values.iter().all(|x| x.is_finite()) { Ok(values) } else { Err(Error::NotFinite) }
}

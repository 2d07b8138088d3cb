//! Images from text.

use std::ffi::c_char;
use std::ops::ControlFlow;
use std::sync::Mutex;

use whipcrack_engine::diffusion::{Files, Pipeline, Recipe};
use whipcrack_engine::tensor::Tensor;

use crate::options::{self, whip_options};
use crate::pointers::{cleared, copy_to_c, create, file, fill, non_null, optional_string, string};
use crate::status::{Result, guard, invalid, lock, release, whip_status};
use crate::tensor::whip_tensor;

/// Z-Image on one device: a text encoder, a transformer and a VAE, each of which is loaded when it is
/// needed. Calls on one pipeline are serialized.
pub struct whip_pipeline(Mutex<Pipeline>);

/// Opens a folder of `diffusers`. Each of the next three names a safetensors or GGUF file in the
/// place of the folder's, and with all three the folder is optional. So is `options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_pipeline_new(
    folder: *const c_char,
    transformer: *const c_char,
    text_encoder: *const c_char,
    vae: *const c_char,
    options: *const whip_options,
    pipeline: Option<&mut *mut whip_pipeline>,
) -> whip_status {
    create(pipeline, || {
        // SAFETY: the header's rules.
        let given =
            |path: *const c_char| (!path.is_null()).then(|| unsafe { file(path) }).transpose();
        let (folder, networks) =
            (given(folder)?, [given(transformer)?, given(text_encoder)?, given(vae)?]);
        let files = Files::named(networks, folder)
            .map_err(|_| invalid("a pipeline needs a folder, or all three networks"))?;
        // SAFETY: the header's rules.
        Ok(whip_pipeline(Pipeline::open(&files, &unsafe { options::options(options) }?)?.into()))
    })
}

fn stage(
    pipeline: Option<&whip_pipeline>,
    result: Option<&mut *mut whip_tensor>,
    work: impl FnOnce(&mut Pipeline) -> Result<Tensor>,
) -> whip_status {
    create(result, || work(&mut *lock(&non_null(pipeline, "the pipeline")?.0)?).map(whip_tensor))
}

/// # Safety
/// The name keeps the header's rules.
unsafe fn recipe(steps: usize, schedule: *const c_char, shift: f32) -> Result<Recipe> {
    let mut recipe = Recipe::new("");
    // SAFETY: the caller's promise.
    let schedule = unsafe { optional_string(schedule, "the schedule") }?;
    recipe.schedule = schedule.map_or(Ok(recipe.schedule), str::parse)?;
    (recipe.steps, recipe.shift) = (steps, if shift == 0.0 { recipe.shift } else { shift });
    Ok(recipe)
}

/// A prompt's caption: `[tokens, width]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_pipeline_encode(
    pipeline: Option<&whip_pipeline>,
    prompt: *const c_char,
    caption: Option<&mut *mut whip_tensor>,
) -> whip_status {
    stage(pipeline, caption, |pipeline| {
        // SAFETY: the header's rules.
        Ok(pipeline.encode(unsafe { string(prompt, "the prompt") }?)?)
    })
}

/// The noise for an image of this size: `[channels, height / 8, width / 8]`.
#[unsafe(no_mangle)]
pub extern "C" fn whip_pipeline_noise(
    pipeline: Option<&whip_pipeline>,
    width: usize,
    height: usize,
    seed: u64,
    noise: Option<&mut *mut whip_tensor>,
) -> whip_status {
    stage(pipeline, noise, |pipeline| Ok(pipeline.noise([width, height], seed)?))
}

/// The estimate of `noise - image`, for latents that are `(1 - sigma) image + sigma noise`.
#[unsafe(no_mangle)]
pub extern "C" fn whip_pipeline_velocity(
    pipeline: Option<&whip_pipeline>,
    latents: Option<&whip_tensor>,
    sigma: f32,
    caption: Option<&whip_tensor>,
    velocity: Option<&mut *mut whip_tensor>,
) -> whip_status {
    stage(pipeline, velocity, |pipeline| {
        Ok(pipeline.velocity(
            &non_null(latents, "the latents")?.0,
            sigma,
            &non_null(caption, "the caption")?.0,
        )?)
    })
}

/// The noise level before each step, and a zero. `size` must be one more than `steps`. The schedule
/// is optional, and "simple" by default. A shift of zero stands for 3.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_sigmas(
    steps: usize,
    schedule: *const c_char,
    shift: f32,
    sigmas: *mut f32,
    size: usize,
) -> whip_status {
    // SAFETY: the header's rules.
    guard(|| unsafe { fill(sigmas, size, &recipe(steps, schedule, shift)?.sigmas()?) })
}

/// Takes noise to the latents of an image, through the levels of `whip_sigmas`. Without `negative`
/// there is no guidance. The sampler is "euler", which is the default, or "res_multistep".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_pipeline_sample(
    pipeline: Option<&whip_pipeline>,
    noise: Option<&whip_tensor>,
    caption: Option<&whip_tensor>,
    negative: Option<&whip_tensor>,
    guidance: f32,
    sampler: *const c_char,
    steps: usize,
    schedule: *const c_char,
    shift: f32,
    latents: Option<&mut *mut whip_tensor>,
) -> whip_status {
    stage(pipeline, latents, |pipeline| {
        // SAFETY: the header's rules.
        let (mut recipe, sampler) =
            unsafe { (recipe(steps, schedule, shift)?, optional_string(sampler, "the sampler")?) };
        (recipe.guidance, recipe.sampler) =
            (guidance, sampler.map_or(Ok(recipe.sampler), str::parse)?);
        let (noise, caption) =
            (&non_null(noise, "the noise")?.0, &non_null(caption, "the caption")?.0);
        let progress = &mut |_, _| ControlFlow::Continue(());
        Ok(pipeline.sample(noise, caption, negative.map(|it| &it.0), &recipe, progress)?)
    })
}

/// The image of some latents: `[height, width, 3]`, from zero to one.
#[unsafe(no_mangle)]
pub extern "C" fn whip_pipeline_decode(
    pipeline: Option<&whip_pipeline>,
    latents: Option<&whip_tensor>,
    image: Option<&mut *mut whip_tensor>,
) -> whip_status {
    stage(pipeline, image, |pipeline| Ok(pipeline.decode(&non_null(latents, "the latents")?.0)?))
}

/// The bytes of a PNG file of such an image. It keeps the text `settings`, which is optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_pipeline_png(
    pipeline: Option<&whip_pipeline>,
    image: Option<&whip_tensor>,
    settings: *const c_char,
    bytes: Option<&mut *mut u8>,
    size: Option<&mut usize>,
) -> whip_status {
    guard(|| {
        let (bytes, size) = (cleared(bytes)?, non_null(size, "the size")?);
        // SAFETY: the header's rules.
        let settings = unsafe { optional_string(settings, "the settings") }?.unwrap_or_default();
        let png = lock(&non_null(pipeline, "the pipeline")?.0)?
            .png(&non_null(image, "the image")?.0, settings)?;
        (*bytes, *size) = (copy_to_c(&png)?, png.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn whip_pipeline_free(pipeline: Option<Box<whip_pipeline>>) {
    release(pipeline);
}

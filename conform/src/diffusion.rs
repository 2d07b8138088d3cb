//! Cases for images from text: against the reference, and against themselves.

use std::ops::ControlFlow;

use whipcrack_core::Error;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::tensor::Bytes;
use whipcrack_models::tiny::tiny_pipeline;
use whipcrack_runtime::Options;
use whipcrack_runtime::diffusion::{Pipeline, Recipe};
use whipcrack_runtime::probes::INT8_ERROR;
use whipcrack_runtime::tensor::Runtime;

use super::bits::differences;
use super::case::Tolerance;
use super::families::differing;
use super::{Case, Subject};

/// Neither side fills its last patch, and the patches need padding.
const SIZE: [usize; 2] = [46, 38];

pub(super) fn cases() -> Vec<Case> {
    let tolerance = Tolerance::relative(INT8_ERROR);
    let in_bands = |subject: &Subject| {
        let (whole, banded) = (stages(subject, None)?, stages(subject, Some(1 << 21))?);
        Ok(differing(differences(&whole.concat(), &banded.concat())))
    };
    vec![
        Case::compared("family/z-image".into(), tolerance, |subject| stages(subject, None))
            .lengthy(),
        Case::new("bits/an image decoded in bands", in_bands).only(Subject::is_hardware),
    ]
}

/// The latents minus the noise, and the image.
fn stages(subject: &Subject, buffer_limit: Option<usize>) -> Result<Vec<Vec<f32>>, Error> {
    let [transformer, text, vae] = tiny_pipeline().map(|bytes| Gguf::from_bytes(Bytes::new(bytes)));
    let mut options = Options::default();
    (options.disabled, options.buffer_limit) = (subject.disabled.clone(), buffer_limit);
    let mut pipeline =
        Pipeline::on(subject.backend.clone(), [transformer?, text?, vae?], &options)?;
    let (mut recipe, runtime) = (Recipe::new(""), Runtime::on(subject.backend.clone(), &[]));
    recipe.steps = 2;
    let (noise, caption) = (pipeline.noise(SIZE, 1)?, pipeline.encode("A lighthouse")?);
    let latents =
        pipeline.sample(&noise, &caption, None, &recipe, &mut |_, _| ControlFlow::Continue(()))?;
    let (start, end) = (runtime.read::<f32>(&noise)?, runtime.read::<f32>(&latents)?);
    let displacement = end.iter().zip(start).map(|(end, start)| end - start).collect();
    Ok(vec![displacement, runtime.read(&pipeline.decode(&latents)?)?])
}

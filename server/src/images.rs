//! OpenAI's `/v1/images/generations`.

use std::ops::ControlFlow;

use axum::body::Body;
use axum::extract::State as Shared;
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use whipcrack_engine::diffusion::Recipe;

use crate::body::fields;
use crate::error::{ApiError, Json};
use crate::ids::{now, random};
use crate::server::State;

/// OpenAI's limit.
const MAX_IMAGES: usize = 10;
/// Far more than a prompt's tokens can hold. It bounds what a waiting request keeps.
const MAX_PROMPT_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
struct Request {
    prompt: String,
    n: Option<usize>,
    size: Option<String>,
    response_format: Option<String>,
    output_format: Option<String>,
    stream: Option<bool>,
    negative_prompt: Option<String>,
    seed: Option<i128>,
    steps: Option<usize>,
    cfg_scale: Option<f32>,
    sampler: Option<String>,
    scheduler: Option<String>,
    shift: Option<f32>,
}

/// One for each image, with consecutive seeds.
fn recipes(body: &Value) -> Result<Vec<Recipe>, ApiError> {
    let request: Request = fields(body)?;
    let (count, negative) = (request.n.unwrap_or(1), request.negative_prompt.unwrap_or_default());
    for (field, holds, rule) in [
        ("prompt", request.prompt.len() + negative.len() <= MAX_PROMPT_BYTES, "it is too long"),
        ("n", (1..=MAX_IMAGES).contains(&count), "it must be from 1 to 10"),
        (
            "response_format",
            request.response_format.is_none_or(|it| it == "b64_json"),
            "it must be b64_json",
        ),
        ("output_format", request.output_format.is_none_or(|it| it == "png"), "it must be png"),
        ("stream", request.stream != Some(true), "images are not streamed"),
    ] {
        holds.then_some(()).ok_or_else(|| ApiError::in_field(field, rule))?;
    }
    let mut recipe = Recipe::new(request.prompt);
    recipe.negative_prompt = negative;
    if let Some(size) = request.size.filter(|size| size != "auto") {
        let sides = size
            .split_once('x')
            .and_then(|(width, height)| Some([width.parse().ok()?, height.parse().ok()?]));
        recipe.size = sides.ok_or_else(|| ApiError::in_field("size", "write it as in 1024x768"))?;
    }
    recipe.steps = request.steps.unwrap_or(recipe.steps);
    recipe.guidance = request.cfg_scale.unwrap_or(recipe.guidance);
    recipe.shift = request.shift.unwrap_or(recipe.shift);
    recipe.sampler = request.sampler.map_or(Ok(recipe.sampler), |name| name.parse())?;
    recipe.schedule = request.scheduler.map_or(Ok(recipe.schedule), |name| name.parse())?;
    recipe.sigmas()?;
    let first = request
        .seed
        .and_then(|seed| u64::try_from(seed).ok())
        .unwrap_or_else(|| random() >> u32::BITS);
    let nth = |n: usize| {
        let mut own = recipe.clone();
        own.seed = first.wrapping_add(n as u64);
        own
    };
    Ok((0..count).map(nth).collect())
}

/// Requests take turns in order of arrival. One whose client has left stops at its next step.
pub(crate) async fn generate(Shared(server): State, body: Body) -> Result<Json, ApiError> {
    let upload = server.intake.read(body).await?;
    let Some(pipeline) = &server.policy.pipeline else {
        return Err(ApiError::new(
            StatusCode::NOT_IMPLEMENTED,
            "this server makes no images; start one with --diffusion",
        ));
    };
    let _permit = server.enqueue()?;
    let recipes = server.threads.run(|| upload.parse()?.read(recipes)).await?;
    let (mut pipeline, (sender, receiver)) = (pipeline.lock().await, oneshot::channel());
    tokio::task::spawn_blocking(move || {
        let mut progress = |_, _| {
            if sender.is_closed() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let image = |recipe: &Recipe| {
            let png = pipeline.generate(recipe, &mut progress)?;
            Ok(json!({"b64_json": BASE64_STANDARD.encode(png), "seed": recipe.seed}))
        };
        let images: Result<Value, ApiError> = recipes.iter().map(image).collect();
        _ = sender.send(images);
    });
    let mut response = json!({"created": now(), "output_format": "png"});
    response["data"] = receiver.await.map_err(|_| ApiError::panicked())??;
    Ok(Json(response))
}

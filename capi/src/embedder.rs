//! Embeddings and reranking.

use std::ffi::c_char;
use std::sync::{Arc, Mutex};

use whipcrack_engine::{Embedder, Pooling};

use crate::model::{Opened, whip_model};
use crate::options::{self, whip_options};
use crate::pointers::{
    check_output, create, fill, non_null, optional_string, string, strings, write_optional,
};
use crate::status::{guard, invalid, lock, release, whip_status};

/// A model loaded on a device to embed texts, or to rerank them. A text's result does not depend on
/// the others in its call. Calls on one embedder are serialized.
pub struct whip_embedder {
    embedder: Mutex<Embedder>,
    model: Arc<Opened>,
}

/// Plans, compiles and uploads. `pooling` is "mean", "cls", "last" or "rank", and by default the
/// file's. It and `options` are optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_embedder_new(
    model: Option<&whip_model>,
    options: *const whip_options,
    pooling: *const c_char,
    embedder: Option<&mut *mut whip_embedder>,
) -> whip_status {
    create(embedder, || {
        let model = non_null(model, "the model")?.0.clone();
        // SAFETY: the header's rules.
        let (mut options, pooling) =
            unsafe { (options::options(options)?, optional_string(pooling, "the pooling")?) };
        options.pooling = pooling.map(str::parse).transpose().map_err(invalid)?;
        if options.pooling == Some(Pooling::None) {
            return Err(invalid("the poolings here are mean, cls, last and rank"));
        }
        Ok(whip_embedder { embedder: Embedder::new(&model.model, &options)?.into(), model })
    })
}

/// The length of a vector, the most tokens in a text, and the bytes that it takes of its device.
/// All results are optional.
#[unsafe(no_mangle)]
pub extern "C" fn whip_embedder_describe(
    embedder: Option<&whip_embedder>,
    width: Option<&mut usize>,
    context: Option<&mut usize>,
    bytes: Option<&mut u64>,
) -> whip_status {
    guard(|| {
        let embedder = lock(&non_null(embedder, "the embedder")?.embedder)?;
        write_optional(width, embedder.width());
        write_optional(context, embedder.blueprint().context());
        write_optional(bytes, embedder.blueprint().footprint().total as u64);
        Ok(())
    })
}

/// A vector of length one for each text, one after another. `size` must be `count` times the width.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_embedder_embed(
    embedder: Option<&whip_embedder>,
    texts: *const *const c_char,
    count: usize,
    vectors: *mut f32,
    size: usize,
) -> whip_status {
    guard(|| {
        let whip_embedder { embedder, model } = non_null(embedder, "the embedder")?;
        let (mut embedder, tokenizer) = (lock(embedder)?, model.tokenizer()?);
        if embedder.pooling() == Pooling::Rank {
            return Err(invalid("this model is a reranker, and makes no vectors"));
        }
        // SAFETY: the header's rules.
        let texts = unsafe { strings(texts, count, "a text") }?;
        check_output(vectors, size, count * embedder.width())?;
        let texts = Vec::from_iter(texts.into_iter().map(|text| tokenizer.encode_input(text)));
        // SAFETY: the header's rules.
        unsafe { fill(vectors, size, &embedder.embed(&texts)?.concat()) }
    })
}

/// A reranker's score for each text: a logit, which is higher the better the text suits the query.
/// `size` must be `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn whip_embedder_rank(
    embedder: Option<&whip_embedder>,
    query: *const c_char,
    texts: *const *const c_char,
    count: usize,
    scores: *mut f32,
    size: usize,
) -> whip_status {
    guard(|| {
        let whip_embedder { embedder, model } = non_null(embedder, "the embedder")?;
        let (mut embedder, tokenizer) = (lock(embedder)?, model.tokenizer()?);
        if embedder.pooling() != Pooling::Rank {
            return Err(invalid("this model is no reranker"));
        }
        // SAFETY: the header's rules.
        let (query, texts) =
            unsafe { (string(query, "the query")?, strings(texts, count, "a text")?) };
        check_output(scores, size, count)?;
        let labels = embedder.pool(&Vec::from_iter(tokenizer.encode_pairs(query, texts)))?;
        // SAFETY: the header's rules.
        unsafe { fill(scores, size, &Vec::from_iter(labels.iter().map(|labels| labels[0]))) }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn whip_embedder_free(embedder: Option<Box<whip_embedder>>) {
    release(embedder);
}

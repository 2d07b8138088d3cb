//! BERT: an encoder with learned positions, whose layers have a layer norm after each residual.

use whipcrack_core::Error;
use whipcrack_core::graph::Value;

use super::Family;
use crate::forward::{Forward, Pattern, state};

pub(crate) static BERT: Family = Family {
    architecture: "bert",
    forward,
    pattern: Pattern::Encoder,
    mtp: None,
    classes: &["BertModel", "BertForMaskedLM", "BertForSequenceClassification"],
    layer: &[&[
        ("attention.self.query", "attn_q"),
        ("attention.self.key", "attn_k"),
        ("attention.self.value", "attn_v"),
        ("attention.output.dense", "attn_output"),
        ("attention.output.LayerNorm", "attn_output_norm"),
        ("intermediate.dense", "ffn_up"),
        ("output.dense", "ffn_down"),
        ("output.LayerNorm", "layer_output_norm"),
    ]],
    interleaved: &[],
};

fn forward<'g>(model: &Forward<'g>) -> Result<Value<'g>, Error> {
    let (rows, width) = (model.rows, model.config.width);
    let positions = model.matrix("position_embd", width)?;
    if positions.rows().factor() < model.config.trained_context {
        return Err(model.keys.malformed("context_length", "more than position_embd has rows"));
    }
    let types = model.matrix("token_types", width)?.gather(rows.input(state::TOKEN_TYPES));
    let embedded = model.embeddings()? + types + positions.gather(rows.positions);
    let mut x = model.layer_norm("token_embd_norm", embedded)?;
    for layer in model.layers() {
        let (queries, cache) = (layer.queries(x)?, layer.cache(layer.keys(x)?, layer.values(x)?));
        let heads = cache.attend_bidirectional(queries, (layer.head_size as f32).sqrt().recip());
        x = layer.layer_norm("attn_output_norm", x + layer.output(heads)?)?;
        let wide = layer.linear("ffn_up", x, layer.ffn)?.gelu_erf();
        x = layer.layer_norm("layer_output_norm", x + layer.linear("ffn_down", wide, width)?)?;
    }
    Ok(x)
}

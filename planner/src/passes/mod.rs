//! The passes, in the order they run.

mod dead;
mod delta;
mod epilogue;
mod memory;
mod patches;
mod quantize;
mod range;
mod router;
mod rows;
mod siblings;
mod weights;

use whipcrack_core::backend::Capabilities;
use whipcrack_core::graph::{self, Graph};
use whipcrack_core::plan::Plan;

use crate::rewrite::Rule;
use crate::target::Target;

/// An optimization that can be switched off.
pub struct Pass {
    /// Its name for `--disable`.
    pub name: &'static str,
    /// What it does, in a line.
    pub about: &'static str,
    /// Another name that `--disable` takes for it.
    alias: Option<&'static str>,
    pub(crate) stage: Stage,
}

impl Pass {
    /// Whether `--disable` means it by this name.
    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.alias == Some(name)
    }

    const fn or(self, alias: &'static str) -> Self {
        Self { alias: Some(alias), ..self }
    }
}

pub(crate) enum Stage {
    /// Rebuilds the graph, before it is lowered.
    Graph(fn(&Graph, Target) -> Result<Graph, graph::Error>),
    /// Changes the whole plan.
    Plan(fn(&mut Plan, &Capabilities)),
    /// Fuses steps.
    Rule(Rule),
}

/// Every pass, in the order they run.
#[rustfmt::skip]
pub static PASSES: &[Pass] = {
    use Stage::{Graph, Plan, Rule};
    const fn pass(name: &'static str, stage: Stage, about: &'static str) -> Pass {
        Pass { name, about, alias: None, stage }
    }
    &[
        pass("dead-rows", Graph(|graph, _| dead::rows(graph)), "compute what feeds no cache only where logits are read"),
        pass("dead-code", Graph(|graph, _| dead::code(graph)), "drop what changes no state"),
        pass("scale-rows", Graph(range::scale_rows), "scale down the rows that an f16 matmul would clip"),
        pass("dead-columns", Plan(weights::dead_columns), "multiply by only the first rows of weights, if no more are read"),
        pass("layout", Plan(weights::layout), "interleave the rows of weights that matmuls read"),
        pass("shard", Plan(weights::shard), "split weights that exceed the device's buffer limit"),
        pass("quantize-once", Plan(quantize::once), "quantize shared activations once"),
        pass("bias", Rule(epilogue::bias), "add a bias in its matmul's epilogue"),
        pass("residual", Rule(epilogue::residual), "add a residual in its matmul's epilogue"),
        pass("fuse-rows", Rule(rows::fuse), "fuse chains of elementwise operations and reductions"),
        pass("router-softmax", Rule(router::softmax), "weigh a token's experts where they are picked"),
        pass("pair-matmuls", Rule(epilogue::pair_matmuls), "compute two matmuls that one epilogue reads together, as in a GLU").or("glu"),
        pass("pair-columns", Rule(epilogue::pair_columns), "compute two columns that one epilogue reads together, as in RoPE").or("rope"),
        pass("kv-store", Rule(epilogue::kv_store), "write keys and values straight to the cache"),
        pass("epilogue", Rule(epilogue::other), "move any other elementwise step into its producer"),
        pass("head-norm", Rule(delta::head_norm), "normalize a recurrent layer's heads where they are made"),
        pass("chain-norms", Rule(rows::continued), "reduce a row in the loop that computes it, and apply the result there"),
        pass("norm-quantize", Rule(quantize::after_norm), "quantize activations as they are normalized"),
        pass("activation-quantize", Rule(quantize::after_activation), "quantize activations where they are made"),
        pass("merge-siblings", Rule(siblings::matmuls), "run the matmuls of one input as one step"),
        pass("gather-patches", Rule(patches::gather), "gather a convolution's patches in its matmul"),
        pass("merge-norms", Rule(siblings::row_loops), "run the norms of a token's heads as one step"),
        pass("copy-norms", Plan(quantize::for_each_matmul), "give each matmul of a lone row its own norm, to be its prologue"),
        pass("prologue", Rule(quantize::prologue), "compute a lone row's activations in its matmul"),
        pass("barriers", Plan(memory::barriers), "wait only where steps depend on each other"),
        pass("reuse-buffers", Plan(memory::reuse), "share memory between temporaries"),
    ]
};

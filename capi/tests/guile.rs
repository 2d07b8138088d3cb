//! The Scheme modules. The tests themselves are in `bindings/guile/tests`.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;
use whipcrack_engine::conform::tiny_pipeline;
use whipcrack_engine::tensor::OPERATORS;

use crate::generated::scheme;
use crate::installed::{Installed, in_checkout};
use crate::trials::{FETCHED, Outcome, Run, Skipped, assert_has, trial};

pub fn trials() -> Vec<Trial> {
    let on_tiny =
        |name: &'static str| trial(format!("guile::{name}"), move || of_family(name, "llama"));
    let others = [
        trial("guile::operators", operators),
        trial("guile::embeddings", || of_family("embeddings", "bert")),
        trial("guile::diffusion", diffusion),
        trial("guile::mixtral", || of_family("llama", "mixtral")),
        trial("guile::gpt_oss", || of_family("gpt-oss", "gpt-oss")),
        trial("guile::llama_on_real_weights", || {
            suite(&Installed::new(), "llama")?.arg(FETCHED.clone()?).arg("cpu").pass()
        }),
    ];
    ["tensor", "trace", "llm", "requests", "llama"].map(on_tiny).into_iter().chain(others).collect()
}

fn of_family(name: &str, family: &str) -> Outcome {
    let installed = Installed::new();
    suite(&installed, name)?.arg(installed.tiny(family)).arg("cpu").pass()
}

fn diffusion() -> Outcome {
    let installed = Installed::new();
    for (name, bytes) in ["transformer", "text", "vae"].into_iter().zip(tiny_pipeline()) {
        fs::write(installed.path(&format!("{name}.gguf")), bytes).unwrap();
    }
    suite(&installed, "diffusion")?.args([".", "cpu"]).pass()
}

fn suite(installed: &Installed, name: &str) -> Result<Command, Skipped> {
    let (mut guile, tests) = (installed.guile()?, in_checkout("bindings/guile/tests"));
    guile.arg("-L").arg(&tests).arg(tests.join(name).with_extension("scm"));
    Ok(guile)
}

trait Pass {
    fn pass(&mut self) -> Outcome;
}

impl Pass for Command {
    /// Guile's warnings count as failures.
    fn pass(&mut self) -> Outcome {
        let finished = self.succeed();
        assert_has(&finished.stdout, "# of expected passes");
        assert_eq!(finished.stderr, "");
        Ok(())
    }
}

/// Each example of the manual, through its Scheme procedure and so through its C function.
fn operators() -> Outcome {
    let (installed, mut tests) = (Installed::new(), String::new());
    for operator in OPERATORS {
        for example in operator.examples {
            let (call, result) =
                (scheme::call(operator, example), scheme::datum(&example.result()));
            tests += &format!("(test-assert {:?} (near? '{result} {call}))\n", operator.name);
        }
    }
    let program =
        format!("(use-modules (srfi srfi-64) (support) (whipcrack tensor))\n(suite {tests})");
    fs::write(installed.path("operators.scm"), program).unwrap();
    installed
        .guile()?
        .arg("-L")
        .arg(in_checkout("bindings/guile/tests"))
        .arg("operators.scm")
        .pass()
}

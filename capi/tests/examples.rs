//! The programs in `examples/`.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;

use crate::installed::{Installed, built, in_checkout};
use crate::trials::{FETCHED, Outcome, Run, Skipped, assert_has, trial};

type Program = fn(&Installed) -> Result<Command, Skipped>;

pub fn trials() -> Vec<Trial> {
    let chats: [(&str, Program); 3] = [
        ("rs", |_| rust("chat")),
        ("c", |installed| installed.compile("examples/chat.c").map(Command::new)),
        ("scm", |installed| scheme(installed, &[], "chat")),
    ];
    let chats = chats.map(|(language, program)| {
        trial(format!("examples::chat.{language}"), move || chat(program))
    });
    let others = [
        trial("examples::llama.scm", llama),
        trial("examples::branches.scm", branches),
        trial("examples::neighbours.rs", neighbours),
    ];
    chats.into_iter().chain(others).collect()
}

fn rust(name: &str) -> Result<Command, Skipped> {
    let program = built(&format!("../examples/{name}"));
    let unbuilt = || Skipped("the Rust examples are not built; test the whole workspace".into());
    program.exists().then(|| Command::new(program)).ok_or_else(unbuilt)
}

fn scheme(installed: &Installed, flags: &[&str], name: &str) -> Result<Command, Skipped> {
    let mut guile = installed.guile()?;
    guile.args(flags).arg(in_checkout(&format!("examples/{name}.scm")));
    Ok(guile)
}

fn chat(program: Program) -> Outcome {
    let installed = Installed::new();
    let input = installed.path("input");
    fs::write(&input, "What is the capital of France?\nAnd of Italy?\n").unwrap();
    let mut command = program(&installed)?;
    command.arg(FETCHED.clone()?).arg("cpu").stdin(fs::File::open(input).unwrap());
    let answers = command.succeed().stdout;
    ["The capital of France is Paris", "Rome"].iter().for_each(|part| assert_has(&answers, part));
    Ok(())
}

fn llama() -> Outcome {
    let installed = Installed::new();
    let mut command = scheme(&installed, &["-e", "main"], "llama")?;
    command.arg(FETCHED.clone()?).args(["What is the capital of France?", "cpu"]);
    assert_has(&command.succeed().stdout, "The capital of France is Paris");
    Ok(())
}

/// This one goes through Guile's compiler, as the modules do for a user.
fn branches() -> Outcome {
    let installed = Installed::new();
    let mut command = scheme(&installed, &["--auto-compile"], "branches")?;
    let finished = command.env("XDG_CACHE_HOME", installed.path("cache")).succeed();
    let (output, log) = (finished.stdout, finished.stderr.to_lowercase());
    assert!(log.contains("compiled") && !log.contains("warning"), "{log}");
    assert_has(&output, "huber: (2.5 0.125 1.5)");
    assert_has(&output, "roots: 2.000 20.000 after 8 turns");
    Ok(())
}

fn neighbours() -> Outcome {
    let output = rust("neighbours")?.arg(FETCHED.clone()?).arg(" Paris").succeed().stdout;
    assert_eq!(output, "\" Paris\" is nearest to \"Paris\"\n");
    Ok(())
}

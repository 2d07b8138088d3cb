//! The release archive, unpacked far from the checkout.

use std::fs;
use std::process::Command;

use libtest_mimic::Trial;

use crate::installed::{Installed, built, in_checkout, tool};
use crate::trials::{Outcome, Run, Skipped, assert_has, trial};

pub fn trials() -> Vec<Trial> {
    vec![trial("archive::works_where_it_is_unpacked", works_where_it_is_unpacked)]
}

fn works_where_it_is_unpacked() -> Outcome {
    let unbuilt = |_| Skipped("whip is not built; test the whole workspace".into());
    let (program, dist) =
        (built("../whip").canonicalize().map_err(unbuilt)?, tempfile::tempdir().unwrap());
    let mut release = Command::new(in_checkout("scripts/release"));
    release.env("PROGRAM", program).env("LIBRARY", built("libwhipcrack.so"));
    // The binaries of a test build are large, and their size is not what is tested.
    let archive = release.env("DIST", dist.path()).env("GZIP", "-1").succeed().stdout;
    let installed = Installed::unpack(archive.trim_end().as_ref());
    drop(dist);

    let (model, mut whip) = (installed.tiny_model(), Command::new(installed.path("bin/whip")));
    whip.env_clear().current_dir(installed.path(""));
    let run = whip.args("run --backend cpu -p hi -n 3 -m".split(' ')).arg(&model).succeed();
    assert_has(&run.stderr, "3 generated");
    for (file, part) in [
        ("share/man/man1/whip.1", "whip\\-serve(1)"),
        ("share/man/man1/whip-run.1", "ctx\\-size"),
        ("share/bash-completion/completions/whip", "--ctx-size"),
        ("share/zsh/site-functions/_whip", "#compdef whip"),
        ("share/fish/vendor_completions.d/whip.fish", "-l ctx-size"),
        ("share/doc/whipcrack/LICENSE", "GNU GENERAL PUBLIC LICENSE"),
    ] {
        assert_has(&fs::read_to_string(installed.path(file)).unwrap(), part);
    }
    for binary in ["bin/whip", "lib/libwhipcrack.so"] {
        let needs = tool("readelf")?.arg("--dynamic").arg(installed.path(binary)).succeed().stdout;
        assert_has(&needs, "libc.so");
        for part in ["LLVM", "MLIR", "cuda", "vulkan", "PATH"] {
            assert!(!needs.contains(part), "{binary}: {needs}");
        }
    }
    let program = installed.compile("capi/tests/use.c")?;
    assert_eq!(Command::new(program).arg(model).succeed().stdout, "done\n");
    let script = "(use-modules (whipcrack llm)) (display (procedure? open-model))";
    assert_eq!(installed.guile()?.args(["-c", script]).succeed().stdout, "#t");
    Ok(())
}

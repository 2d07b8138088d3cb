//! Devices that are slow, small, lost or absent.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::sync::Arc;

use libtest_mimic::Trial;
use whipcrack_backend_vulkan::{self as vulkan, Vulkan};
use whipcrack_engine::conform::{session_on, tiny_model};
use whipcrack_engine::{Error, Model, Options, Sampling, Session, profiles};

use crate::support::process::memory;
use crate::support::{
    Outcome, Run, Skipped, always, assert_has, benchmarks, chat_file, devices_of, file_of,
    tiny_file, trial, whip,
};

pub fn trials() -> Vec<Trial> {
    vec![
        trial("devices::short_submissions_change_no_bit", short_submissions_change_no_bit),
        trial("devices::a_lost_device_fails_the_request", a_lost_device_fails_the_request),
        trial("devices::small_buffers_change_no_bit", small_buffers_change_no_bit),
        trial("devices::what_does_not_fit_shrinks_or_is_refused", what_does_not_fit),
        trial("devices::weights_in_host_memory_change_no_bit", weights_in_host_memory),
        trial("devices::layers_over_two_devices_change_no_bit", layers_over_two_devices),
        trial("devices::a_large_model_places_itself", a_large_model_places_itself),
        trial("devices::memory_is_flat_over_500_requests", memory_is_flat),
        always("devices::every_profile_plans_and_compiles", every_profile_plans_and_compiles),
    ]
}

/// So little that every product and attention of a tiny model's prompt is cut.
const LITTLE_WORK: Option<usize> = Some(2_000_000);

fn session(model: &Model, device: usize, faults: vulkan::Options) -> Result<Session, Error> {
    let mut options = Options::default();
    (options.context, options.chunk) = (Some(512), 64);
    session_on(Arc::new(Vulkan::open(device, &faults)?), model, &options)
}

fn prompt() -> Vec<u32> {
    (0..100).map(|n| 7 * n % 251).collect()
}

fn short_submissions_change_no_bit() -> Outcome {
    let (device, model) =
        (devices_of("vulkan")?[0].index, Model::open(tiny_file("llama").path()).unwrap());
    let logits = |submission_work: Option<usize>, lost_after: Option<usize>| {
        let faults = vulkan::Options { submission_work, lost_after, ..Default::default() };
        let mut session = session(&model, device, faults)?;
        let sequence = session.admit(128, Sampling::GREEDY)?;
        session.generate(&sequence, &prompt())?.take(3).try_for_each(|token| token.map(drop))?;
        session.logits()
    };
    // The whole run comes first, to leave its kernels in the driver's cache.
    assert_eq!(logits(None, Some(80)).unwrap(), logits(LITTLE_WORK, None).unwrap());
    assert!(logits(LITTLE_WORK, Some(80)).is_err(), "the run was not cut");
    Ok(())
}

/// The loss comes during the load, in the middle of a chunk, and with either slot in flight.
fn a_lost_device_fails_the_request() -> Outcome {
    let (device, model) =
        (devices_of("vulkan")?[0].index, Model::open(tiny_file("llama").path()).unwrap());
    let generate =
        |submission_work: Option<usize>, lost_after: Option<usize>, tokens: &mut Vec<u32>| {
            let faults = vulkan::Options { submission_work, lost_after, ..Default::default() };
            let mut session = session(&model, device, faults)?;
            let sequence = session.admit(256, Sampling::GREEDY)?;
            let mut request = |session: &mut Session| {
                session
                    .generate(&sequence, &prompt())?
                    .take(100)
                    .try_for_each(|token| token.map(|token| tokens.push(token)))
            };
            request(&mut session).inspect_err(|_| assert!(request(&mut session).is_err()))
        };
    let mut expected = Vec::new();
    generate(None, None, &mut expected).unwrap();
    for (work, after, speaks) in
        [(None, 3, false), (LITTLE_WORK, 60, false), (None, 80, true), (None, 81, true)]
    {
        let mut tokens = Vec::new();
        let error: Error = generate(work, Some(after), &mut tokens).unwrap_err();
        assert_has(&error.to_string(), "the device was lost");
        assert!(
            expected.starts_with(&tokens) && tokens.is_empty() != speaks,
            "{after}: {tokens:?}"
        );
    }
    Ok(())
}

/// The output matrix, and the cache as a whole, are larger than a buffer.
fn small_buffers_change_no_bit() -> Outcome {
    devices_of("vulkan")?;
    let (model, ids) = (file_of(tiny_model("llama", 20_000)), file_of("5 19999 77 12000 1"));
    let run = |words: &str| {
        let mut command = whip(&format!("{words} --backend vulkan -c 4096 -ub 8 -m"));
        command.arg(model.path());
        command
    };
    let steps =
        |limit: &str| run(&format!("plan {limit}")).succeed().stdout.matches("for row in").count();
    assert!(steps("--buffer-limit 2") > steps(""));
    let [whole, split] = ["", "--buffer-limit 2"].map(|limit| {
        let output = file_of("").into_temp_path();
        run(&format!("logits {limit}"))
            .arg("--tokens")
            .arg(ids.path())
            .arg("-o")
            .arg(&output)
            .succeed();
        fs::read(&output).unwrap()
    });
    assert!(whole == split && whole.len() > 5 * 20_000 * 4);
    Ok(())
}

fn what_does_not_fit() -> Outcome {
    devices_of("vulkan")?;
    let model = tiny_file("llama");
    let run = |flags: &str| {
        whip(&format!("run --raw --backend vulkan -p a -n 1 -ub 8 {flags} -m"))
            .arg(model.path())
            .finish()
    };
    let shrunk = run("--memory-limit 2 --override-kv .context_length=int:8192");
    assert_eq!(shrunk.status, Some(0), "{}", shrunk.stderr);
    assert_has(&shrunk.stderr, "the context is cut from");
    let refused = run("--memory-limit 2 -c 8192");
    assert_eq!(refused.status, Some(1));
    assert_has(&refused.stderr, "2 MiB");
    Ok(())
}

fn weights_in_host_memory() -> Outcome {
    devices_of("vulkan")?;
    let (model, ids) = (tiny_file("qwen3moe"), file_of("[5, 90, 17, 201, 33, 8, 150, 64]"));
    let run = |words: &str| {
        let mut command = whip(&format!("{words} --backend vulkan -c 256 -ub 8 -m"));
        command.arg(model.path());
        command
    };
    let logits = |flags: &str| {
        let output = file_of("").into_temp_path();
        let mut command = run(&format!("logits --decode {flags}"));
        let log = command.arg("--tokens").arg(ids.path()).arg("-o").arg(&output).succeed().stderr;
        (fs::read(&output).unwrap(), log)
    };
    let [(resident, quiet), (offloaded, log)] = ["", "-ncmoe 1"].map(logits);
    assert!(resident == offloaded && !quiet.contains("host memory"));
    assert_has(&log, "cached on the device");

    let placement = |flags: &str| run(&format!("inspect {flags}")).succeed().stdout;
    assert_has(&placement("-cmoe"), "with 0 of each");
    assert_has(&placement("-ngl 0"), "other matrices");
    Ok(())
}

fn layers_over_two_devices() -> Outcome {
    let gpu = devices_of("vulkan")?[0].index;
    let (model, ids) = (tiny_file("llama"), file_of("[5, 90, 17, 201]"));
    let logits = |flags: String| {
        let output = file_of("").into_temp_path();
        let mut command = whip(&format!("logits --decode --backend vulkan -c 256 {flags} -m"));
        command.arg(model.path()).arg("--tokens").arg(ids.path()).arg("-o").arg(&output);
        let run = command.finish();
        (fs::read(&output).unwrap(), run.stderr)
    };
    let (whole, _) = logits(format!("--device {gpu}"));
    let (split, log) = logits(format!("--device {gpu},vulkan{gpu} -ts 1,2"));
    assert!(!whole.is_empty() && whole == split, "{log}");
    assert_has(&log, "from layer 1 on");
    assert_has(&logits(format!("--device {gpu},x")).1, "write it as in");
    let nine = vec![gpu.to_string(); 9].join(",");
    assert_has(&logits(format!("--device {nine}")).1, "too many devices");
    Ok(())
}

fn a_large_model_places_itself() -> Outcome {
    devices_of("vulkan")?;
    let model = benchmarks::MODELS[2].file();
    let inspect = |flags: &str| {
        let words = format!("inspect --backend vulkan -c 4096 --memory-limit 1920 {flags} -m");
        whip(&words).arg(model.path()).finish()
    };
    let placed = inspect("").stdout;
    for part in ["it needs 1.5", "larger than the 1920 MiB", "other matrices"] {
        assert_has(&placed, part);
    }
    assert_has(&inspect("--fit off").stdout, "under --memory-limit has 1920 MiB");
    Ok(())
}

/// Lavapipe's device memory is the process's too. A real device takes all of its own at load.
fn memory_is_flat() -> Outcome {
    devices_of("vulkan")?;
    fs::metadata("/proc/self/status").map_err(|_| Skipped("there is no /proc".into()))?;
    let model = chat_file();
    let mut chat = whip("chat --backend vulkan -n 2 -m");
    chat.arg(model.path()).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
    let mut chat = chat.spawn().unwrap();
    let (mut input, mut log) =
        (chat.stdin.take().unwrap(), BufReader::new(chat.stderr.take().unwrap()).lines());
    let mut resident_after = |requests: std::ops::Range<usize>| {
        for n in requests {
            writeln!(input, "/clear\n{}", "x ".repeat(1 + 7 * n % 90)).unwrap();
            log.by_ref().map(Result::unwrap).find(|line| line.contains("tok/s")).unwrap();
        }
        memory(&chat, "RssAnon")
    };
    let (warm, late) = (resident_after(0..200), resident_after(200..500));
    drop(input);
    assert!(chat.wait().unwrap().success());
    assert!(late < warm + 8 * 1024, "{warm} KiB grew to {late}");
    Ok(())
}

fn every_profile_plans_and_compiles() {
    let model = tiny_file("qwen2");
    let run = |flags: &str| {
        let mut plan = whip(&format!("plan {flags} -m"));
        plan.arg(model.path()).env("VK_DRIVER_FILES", "none").finish()
    };
    for profile in profiles() {
        let plan = run(&format!("--prefill --profile {profile}"));
        assert_eq!(plan.status, Some(0), "{}", plan.stderr);
        assert_has(&plan.stderr, " kernels compile");
    }
    assert_eq!(run("--profile rdna2 --emit statistics").status, Some(1));
    assert_eq!(run("--profile voodoo").status, Some(2));
}

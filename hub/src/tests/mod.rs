//! Fetching from a mock of the Hub, into caches of the tests' own.

#[path = "../../../models/tests/convert/checkpoint.rs"]
mod checkpoint;
mod server;

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use tempfile::TempDir;
use whipcrack_core::gguf::Gguf;

use self::checkpoint::Checkpoint;
use self::server::Hub;
use super::{Gate, Settings, fetch_with, pipeline_with, projector_with};

const MODEL: &str = "m-Q4_K_M.gguf";

struct World {
    hub: Arc<Mutex<Hub>>,
    caches: TempDir,
    variables: HashMap<&'static str, OsString>,
    /// Each stage that was reported as finished.
    stages: Mutex<Vec<String>>,
}

impl World {
    fn new(files: Vec<(String, Vec<u8>)>) -> Self {
        let hub = Arc::new(Mutex::new(Hub { files, ..Hub::default() }));
        let caches = tempfile::tempdir().unwrap();
        let endpoint = server::serve(hub.clone());
        let variables =
            [("HF_ENDPOINT", endpoint.into()), ("XDG_CACHE_HOME", caches.path().into())];
        Self { hub, caches, variables: variables.into(), stages: Mutex::default() }
    }

    /// A repository whose files each hold their own name.
    fn of(names: &[&str]) -> Self {
        Self::new(names.iter().map(|&name| (name.into(), name.into())).collect())
    }

    fn hub(&self) -> MutexGuard<'_, Hub> {
        self.hub.lock().unwrap()
    }

    fn starts(&self) -> Vec<usize> {
        self.hub().downloads.iter().map(|download| download.1).collect()
    }

    fn fetch(&self, suffix: &str) -> Result<PathBuf, String> {
        self.fetch_if(suffix, None)
    }

    fn fetch_if(&self, suffix: &str, gate: Option<&mut Gate<String>>) -> Result<PathBuf, String> {
        let settings = Settings::new(|name| self.variables.get(name).cloned()).unwrap();
        let mut progress = |stage: &str, done, total| {
            self.stages.lock().unwrap().extend((done == total).then(|| stage.into()));
        };
        let spec = format!("owner/model{suffix}");
        fetch_with(&settings, &spec, gate, &mut progress).map_err(|error| error.to_string())?
    }

    fn read(&self, suffix: &str) -> String {
        fs::read_to_string(self.fetch(suffix).unwrap()).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, suffix: &str, words: &str) {
        let message = self.fetch(suffix).unwrap_err();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
}

#[test]
fn a_download_is_ours_to_remove_with_all_its_parts() {
    let world = World::of(&["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf", MODEL]);
    let [split, whole] = [":Q8_0", ""].map(|quant| world.fetch(quant).unwrap());
    let settings = Settings::new(|name| world.variables.get(name).cloned()).unwrap();
    let ours = || {
        let all = super::local::all(&settings).into_iter();
        Vec::from_iter(all.filter(|model| model.origin == "downloaded"))
    };
    let models = ours();
    let summary = Vec::from_iter(models.iter().map(|it| (it.name.as_str(), it.own_files.len())));
    assert_eq!(summary, [("owner/model:Q4_K_M", 3), ("owner/model:Q8_0", 6)]);
    models[1].remove().unwrap();
    assert!(split.symlink_metadata().is_err() && whole.is_file() && ours().len() == 1);

    fs::remove_dir_all(&settings.receipts).unwrap();
    assert!(ours().is_empty());
}

#[test]
fn without_symlinks_a_file_is_downloaded_once_and_is_still_ours() {
    let world = World::of(&["Q8_0/m-Q8_0.gguf"]);
    let settings = Settings::new(|name| world.variables.get(name).cloned()).unwrap();
    let settings = Settings { symlinks: false, ..settings };
    let files = [1, 2].map(|commit| {
        world.hub().commit = commit;
        fetch_with::<()>(&settings, "owner/model", None, &mut |_, _, _| {}).unwrap().unwrap()
    });
    assert!(files[0] != files[1] && files.iter().all(|file| file.is_file() && !file.is_symlink()));
    assert_eq!(world.starts(), [0]);
    let mut listed = super::local::all(&settings);
    listed.retain(|model| model.origin == "downloaded");
    assert_eq!(listed.len(), 1);
    listed[0].remove().unwrap();
    assert!(!files.iter().any(|file| file.exists()));
}

#[test]
fn without_symlinks_another_clients_blob_stays() {
    let world = World::of(&["m-Q8_0.gguf"]);
    let [theirs, ours] = [(1, true), (2, false)].map(|(commit, symlinks)| {
        let settings = Settings::new(|name| world.variables.get(name).cloned()).unwrap();
        let settings = Settings { symlinks, ..settings };
        world.hub().commit = commit;
        let file = fetch_with::<()>(&settings, "owner/model", None, &mut |_, _, _| {});
        _ = fs::remove_dir_all(&settings.receipts);
        file.unwrap().unwrap()
    });
    assert_eq!(fs::read(theirs).unwrap(), fs::read(ours).unwrap());
    assert_eq!(world.starts(), [0]);
}

#[test]
fn a_quant_picks_exactly_its_file() {
    let world = World::of(&[
        "mmproj-Q4_K_M.gguf",
        "mmproj-F32.gguf",
        "../Q4_K_M.gguf",
        "a long name.q4_k_m.gguf",
        "m-Q6_K_L.gguf",
        "m-BF16.gguf",
        "deep/er/m-Q5_0.gguf",
        "m-Q8_0-00001-of-00002.gguf",
        "m-Q8_0-00002-of-00002.gguf",
        "model.safetensors",
    ]);
    assert_eq!(world.read(""), "a long name.q4_k_m.gguf");
    assert_eq!(world.read(":bf16"), "m-BF16.gguf");
    assert_eq!(world.read(":Q5_0"), "deep/er/m-Q5_0.gguf");
    for absent in [":Q6_K", ":F16", ":F32"] {
        world.assert_fails(absent, "with one of BF16, Q5_0, Q6_K_L, Q8_0, q4_k_m");
    }
    assert_eq!(world.hub().downloads.len(), 3);
    assert_eq!(World::of(&["only-Q8_0.gguf", "mmproj.gguf"]).read(""), "only-Q8_0.gguf");
}

#[test]
fn every_part_of_a_split_model_is_fetched() {
    let parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];
    World::of(&parts[1..]).assert_fails("", &format!("lacks {}", parts[0]));
    let mut world = World::of(&parts);
    assert_eq!(world.read(""), parts[0]);
    let second = world.fetch(":q8_0").unwrap().with_file_name(&parts[1][5..]);
    assert_eq!(fs::read_to_string(&second).unwrap(), parts[1]);

    world.variables.insert("HF_HUB_OFFLINE", "1".into());
    assert_eq!(world.read(""), parts[0]);
    fs::remove_file(second).unwrap();
    world.assert_fails("", "not in the cache");
}

#[test]
fn bad_requests_are_explained() {
    let world = World::of(&["README.md"]);
    world.assert_fails("", "neither GGUF nor safetensors");
    world.assert_fails("-typo", "missing, private or gated (HTTP 404)");
    for suffix in [":", "/..", " 2"] {
        world.assert_fails(suffix, "write OWNER/NAME");
    }
}

#[test]
fn the_cache_has_the_shared_layout_and_a_new_commit_reuses_its_blobs() {
    let mut world = World::of(&[MODEL]);
    let repository = world.caches.path().join("huggingface/hub/models--owner--model");
    for commit in [1, 1, 2] {
        world.hub().commit = commit;
        let (model, commit) = (world.fetch("").unwrap(), format!("{commit:040x}"));
        assert_eq!(model, repository.join("snapshots").join(&commit).join(MODEL));
        assert!(fs::read_link(model).unwrap().starts_with("../../blobs"));
        assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), commit);
    }
    assert_eq!(*world.stages.lock().unwrap(), [format!("downloading {MODEL}")]);
    for (variable, folder) in [("HF_HOME", "hub"), ("HF_HUB_CACHE", "models--owner--model")] {
        let place = world.caches.path().join(variable);
        world.variables.insert(variable, place.clone().into());
        assert!(world.fetch("").unwrap().starts_with(place.join(folder)));
    }
}

#[test]
fn the_token_comes_from_its_file_or_its_variable() {
    let mut world = World::of(&[MODEL]);
    world.hub().token = Some("stored");
    world.assert_fails("", "set HF_TOKEN");
    fs::create_dir(world.caches.path().join("huggingface")).unwrap();
    fs::write(world.caches.path().join("huggingface/token"), "\u{feff}stored\r\n").unwrap();
    assert_eq!(world.read(""), MODEL);
    world.hub().token = Some("given");
    world.hub().commit = 1;
    world.variables.insert("HF_TOKEN", "given".into());
    assert!(world.fetch("").unwrap().ends_with(format!("{:040x}/{MODEL}", 1)));
}

#[test]
fn an_interrupted_download_is_not_used_and_resumes() {
    let mut world = World::of(&[MODEL]);
    world.hub().cuts = vec![3, 4, 0];
    world.assert_fails("", "try again, which resumes");
    world.variables.insert("HF_HUB_OFFLINE", "1".into());
    world.assert_fails("", "not in the cache");
    world.variables.remove("HF_HUB_OFFLINE");
    assert_eq!(world.read(""), MODEL);
    assert_eq!(world.starts(), [0, 3, 7, 7]);
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_named_and_costs_no_cached_model() {
    let mut world = World::of(&[MODEL]);
    let old = world.fetch("").unwrap();
    (world.hub().commit, world.hub().cuts) = (1, vec![0]);
    world.hub().files[0].1 = b"new".into();
    world.assert_fails("", "try again");
    let blobs = fs::read_dir(old.canonicalize().unwrap().parent().unwrap()).unwrap();
    let partial = blobs.map(|blob| blob.unwrap().path()).find(|blob| blob.extension().is_some());
    let partial = partial.unwrap();
    fs::remove_file(&partial).unwrap();
    std::os::unix::fs::symlink("/dev/full", &partial).unwrap();
    world.assert_fails("", "No space left on device");

    world.variables.insert("HF_HUB_OFFLINE", "1".into());
    assert_eq!(world.read(""), MODEL);
    world.variables.remove("HF_HUB_OFFLINE");
    fs::remove_file(partial).unwrap();
    assert_eq!(world.read(""), "new");
}

#[test]
fn a_stalled_download_reconnects() {
    let mut world = World::of(&[MODEL]);
    world.variables.insert("HF_HUB_DOWNLOAD_TIMEOUT", "2".into());
    world.hub().cuts = vec![5];
    world.hub().stalls = true;
    assert_eq!(world.read(""), MODEL);
    assert_eq!(world.starts(), [0, 5]);
}

#[test]
fn a_server_without_ranges_starts_over() {
    let world = World::of(&[MODEL]);
    world.hub().cuts = vec![5];
    world.hub().ignores_ranges = true;
    assert_eq!(world.read(""), MODEL);
}

#[test]
fn a_damaged_download_is_discarded() {
    let world = World::of(&[MODEL]);
    world.hub().corrupts = true;
    world.assert_fails("", "damaged");
    world.hub().corrupts = false;
    assert_eq!(world.read(""), MODEL);
}

#[test]
fn what_is_cached_needs_no_hub() {
    let world = World::of(&[MODEL, "sub/m-Q8_0.gguf", "m-Q6_K.gguf"]);
    world.read(":Q8_0");
    world.hub().commit = 1;
    world.read("");
    world.hub().down = true;
    assert_eq!([world.read(""), world.read(":Q8_0")], [MODEL, "sub/m-Q8_0.gguf"]);
    world.assert_fails(":Q6_K", "503");
}

#[test]
fn safetensors_are_fetched_and_converted_once_even_by_rivals() {
    let mut world = World::new(Checkpoint::new(1, 32).files(2));
    let [model, rival] = std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| world.fetch("").unwrap())).map(|t| t.join().unwrap())
    });
    let place = format!("whipcrack/models/models--owner--model/{:040x}/model-Q8_0.gguf", 0);
    assert_eq!([&model, &rival], [&world.caches.path().join(place); 2]);
    let gguf = Gguf::open(&model).unwrap();
    assert_eq!(gguf.tensor("token_embd.weight").unwrap().format.name, "Q8_0");
    assert_eq!(gguf.metadata.get::<&str>("general.name").unwrap(), "model");
    assert_eq!(world.stages.lock().unwrap()[6..], ["converting to Q8_0"]);
    world.assert_fails(":IQ2_XS", "choose one of F32");

    world.variables.insert("HF_HUB_OFFLINE", "true".into());
    let leftover = model.with_file_name("whipcrack-killed.partial");
    fs::write(&leftover, "GGUF").unwrap();
    assert!(world.fetch(":f16").unwrap().ends_with("model-F16.gguf") && !leftover.exists());
    fs::remove_dir_all(world.caches.path().join("huggingface")).unwrap();
    assert_eq!(world.fetch("").unwrap(), model);
    assert_eq!(world.hub().downloads.len(), 6);
}

#[test]
fn the_weights_of_an_unknown_family_are_not_downloaded() {
    let mut checkpoint = Checkpoint::new(1, 32);
    checkpoint.config["architectures"][0] = "T5EncoderModel".into();
    let world = World::new(checkpoint.files(1));
    world.assert_fails("", "cannot convert T5EncoderModel");
    assert_eq!(world.hub().downloads, [("config.json".into(), 0)]);
}

#[test]
fn the_default_is_never_a_drafter() {
    let world =
        World::of(&["mtp-m-Q4_K_M.gguf", "x/eagle3-m-Q8_0.gguf", "m-BF16.gguf", "m-Q8_0.gguf"]);
    assert_eq!(world.read(""), "m-Q8_0.gguf");
    assert_eq!(world.read(":mtp-m-Q4_K_M.gguf"), "mtp-m-Q4_K_M.gguf");
    let world = World::of(&["m-MTP-UD-Q4_K_XL.gguf", "m-UD-IQ2_M.gguf", "dflash-m-IQ2_M.gguf"]);
    assert_eq!(world.read(""), "m-MTP-UD-Q4_K_XL.gguf");
    assert_eq!([":IQ2_M", ":UD-IQ2_M"].map(|quant| world.read(quant)), ["m-UD-IQ2_M.gguf"; 2]);
}

#[test]
fn a_rate_limit_is_waited_out_unless_the_cache_will_do() {
    let world = World::of(&[MODEL]);
    world.hub().limits = 100;
    world.assert_fails("", "HTTP 429");
    world.hub().limits = 3;
    assert_eq!(world.read(""), MODEL);
    world.hub().limits = 3;
    assert_eq!((world.read(""), world.hub().limits), (MODEL.into(), 2));
}

#[test]
fn a_cached_file_serves_when_its_newer_revision_cannot_be_described() {
    let world = World::of(&[MODEL]);
    let cached = world.fetch("").unwrap();
    world.hub().commit += 1;
    world.hub().fails_heads = true;
    assert_eq!(world.fetch(""), Ok(cached));
}

#[test]
fn a_header_is_seen_before_the_download() {
    let file = whipcrack_models::tiny::tiny_model("llama", 9000);
    let world = World::new(vec![(MODEL.into(), file.clone())]);
    let mut describe = |header: Gguf| Err(format!("{:?}", header.tensors()));
    let whole = describe(Gguf::from_bytes(whipcrack_core::tensor::Bytes::new(file)).unwrap());
    assert_eq!(world.fetch_if("", Some(&mut describe)).map(drop), whole);
    assert_eq!((world.starts(), world.stages.lock().unwrap().len()), (vec![0, 1 << 16], 0));
    let path = world.fetch_if("", Some(&mut |_| Ok(())));
    assert_eq!(world.fetch_if("", Some(&mut describe)), path, "a cached file needs no gate");
}

#[test]
fn a_projector_is_fetched_in_f16_and_found_again_offline() {
    let mut world = World::of(&[MODEL, "mmproj-BF16.gguf", "mmproj-m-f16.gguf", "mmproj-F32.gguf"]);
    let fetch = |world: &World| {
        let settings = Settings::new(|name| world.variables.get(name).cloned()).unwrap();
        projector_with(&settings, "owner/model:Q4_K_M", &mut |_, _, _| {}).unwrap()
    };
    let (model, online) = (world.fetch("").unwrap(), fetch(&world));
    assert_eq!(online, Some(model.with_file_name("mmproj-m-f16.gguf")));
    world.variables.insert("HF_HUB_OFFLINE", "1".into());
    assert_eq!([fetch(&world), crate::projector_beside(&model)], [online.clone(), online.clone()]);
    let settings = Settings::new(|name| world.variables.get(name).cloned()).unwrap();
    crate::local::all(&settings)[0].remove().unwrap();
    assert!(!online.unwrap().exists(), "it goes with the last model");
    assert_eq!(fetch(&World::of(&[MODEL])), None);
}

#[test]
fn a_pipeline_is_fetched_without_its_variants_and_only_if_it_is_z_image() {
    let fetch = |world: &World| {
        let settings = Settings::new(|name| world.variables.get(name).cloned()).unwrap();
        pipeline_with(&settings, "owner/model", &mut |_, _, _| {})
    };
    let mut world = World::of(&[
        "vae/a.safetensors",
        "vae/a.fp16.safetensors",
        "assets/b.json",
        "model_index.json",
    ]);
    assert!(fetch(&world).unwrap_err().to_string().contains("no Z-Image"));
    assert_eq!(world.hub().downloads.len(), 1);

    let mut files = world.hub().files.clone();
    files[3].1 = br#"{"_class_name": "ZImagePipeline"}"#.into();
    world = World::new(files);
    let folder = fetch(&world).unwrap();
    assert!(folder.join("vae/a.safetensors").is_file() && world.hub().downloads.len() == 2);
    world.variables.insert("HF_HUB_OFFLINE", "1".into());
    assert_eq!(fetch(&world).unwrap(), folder);
}

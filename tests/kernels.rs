//! The shaders for kinds of device that need not be present.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::process::Command;
use std::sync::{Arc, LazyLock};

use libtest_mimic::Trial;
use rspirv::dr::{self, Instruction, Module, Operand};
use rspirv::spirv::{Decoration, GlslStd450Op, Op as Code, StorageClass, Word};
use whipcrack_backend_vulkan::{self as vulkan, Vulkan};
use whipcrack_core::backend::Backend;
use whipcrack_core::formats::Q4_0;
use whipcrack_core::graph::{
    Attention, Builder, Counts, DeltaRule, Dim, Element, Op, PAGE, Recurrence, Reduction, Shape,
    log_width,
};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{self, Plan, Role};
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_engine::{Model, Options, conform};
use whipcrack_lowering::Lowering;
use whipcrack_planner::Planner;
use whipcrack_shaders::{Launch, Target, compile, launches};

use crate::support::{Outcome, Run, Skipped, always, devices_of, file_of, tiny_file, trial};

/// Between them, these profiles and switches lead to every skeleton, in each of its forms.
const TARGETS: [(&str, &str, &[&str]); 7] = [
    ("nvidia", "nvidia", &[]),
    ("nvidia_int8", "nvidia", &["square-matrix", "half-products"]),
    ("rdna3", "rdna3", &[]),
    ("amd_apu", "amd-apu", &["integer-dot", "half-floats"]),
    ("battlemage", "battlemage", &[]),
    ("intel_integrated", "intel-integrated", &[]),
    ("lavapipe", "lavapipe", &[]),
];

/// With the least shared memory that a device may have.
fn target(profile: &str, disabled: &[&str]) -> Target {
    let disabled = disabled.iter().map(|name| name.to_string()).collect();
    let options =
        vulkan::Options { disabled, shared_bytes: Some(SHARED_BYTES), ..Default::default() };
    Vulkan::imagine(profile, &options).unwrap().target().clone()
}

const SHARED_BYTES: usize = 32 << 10;

pub fn trials() -> Vec<Trial> {
    let for_target = |(name, profile, disabled): (&str, &'static str, &'static [&str])| {
        let kernels = Arc::new(LazyLock::new(move || kernels(&target(profile, disabled))));
        let checks: [(&str, Check); 3] = [
            ("pass_spirv_val", pass_spirv_val),
            ("fit_shared_memory", fit),
            ("forbid_contraction", forbid_contraction),
        ];
        checks.map(|(what, check)| {
            let kernels = kernels.clone();
            trial(format!("kernels::{name}::{what}"), move || check(&kernels))
        })
    };
    let others = [
        trial("kernels::sums_follow_their_stated_order", sums_follow_their_stated_order),
        always("kernels::a_prologue_sums_as_its_step_does", a_prologue_sums_as_its_step_does),
        always("kernels::generated_wgsl", generated_wgsl),
        always("kernels::attention_counts_the_depth_as_work", attention_counts_the_depth_as_work),
    ];
    TARGETS.into_iter().flat_map(for_target).chain(others).collect()
}

type Check = fn(&[Kernel]) -> Outcome;

struct Kernel {
    name: &'static str,
    words: Vec<u32>,
}

/// Every distinct kernel of the tiny models, and of attention and the delta rule at each size of head.
fn kernels(target: &Target) -> Vec<Kernel> {
    let mut options = Options::default();
    (options.sequences, options.all_logits) = (8, true);
    let models = ["llama", "qwen2", "gemma4", "gpt-oss"].into_iter().flat_map(|architecture| {
        let model = Model::open(tiny_file(architecture).path()).unwrap();
        conform::plans(&target.capabilities(), &model, &options).unwrap()
    });
    let heads = [64, 80, 96, 128, 256, 512].into_iter().flat_map(|size| {
        [Role::Prompt, Role::Decode].map(|role| plan(target, role, |g| attention(g, size)))
    });
    let recurrent = [32, 64, 128].into_iter().flat_map(|size| {
        [Role::Prompt, Role::Decode].map(|role| plan(target, role, |g| delta_rule(g, role, size)))
    });
    let mut sources = BTreeMap::new();
    for plan in models.chain(heads).chain(recurrent) {
        let all = plan.steps.iter().flat_map(|step| launches(&plan, step, target));
        sources.extend(all.map(|launch| (launch.source.clone(), launch)));
    }
    assert!(sources.len() > 50, "there are only {} kernels", sources.len());
    let kernel =
        |launch: Launch| Kernel { name: launch.name, words: compile(&launch, target).unwrap() };
    sources.into_values().map(kernel).collect()
}

fn plan(target: &Target, role: Role, build: impl Fn(&Builder)) -> Arc<Plan> {
    let g = Builder::default();
    build(&g);
    let planner = Planner::new(target.capabilities(), &[]);
    planner.plan(g.finish(None).unwrap(), role, Counts::all(64)).unwrap()
}

/// Sixteen query heads on one KV head: as many as a workgroup ever takes.
fn attention(g: &Builder, size: usize) {
    let floats = |name| g.state(name, Element::F32, Shape::new(Dim::TOKENS, &[16, size]));
    let cache = |name| g.state(name, Element::F16, Shape::fixed(&[8 * PAGE, 1, size])).id;
    let ids = |name| g.state(name, Element::U32, Shape::new(Dim::TOKENS, &[])).id;
    floats("output").assign(g.push(Op::Attention(Attention {
        queries: floats("queries").id,
        keys: cache("keys"),
        values: cache("values"),
        pages: g.state("pages", Element::U32, Shape::fixed(&[1, 8])).id,
        sequences: ids("sequences"),
        positions: ids("positions"),
        scale: 1.0,
        window: None,
        starts: None,
        sinks: None,
        cap: None,
    })));
}

/// Three value heads on one key head: a scan for a prompt, and otherwise steps.
fn delta_rule(g: &Builder, role: Role, size: usize) {
    let floats =
        |name, inner: &[usize]| g.state(name, Element::F32, Shape::new(Dim::TOKENS, inner));
    let memory = |name, shape: &[usize]| g.state(name, Element::F32, Shape::fixed(shape)).id;
    let log = (role == Role::Decode).then(|| memory("log", &[2, 16, 3, log_width(size)]));
    let words = if log.is_some() { Shape::new(Dim::TOKENS, &[]) } else { Shape::fixed(&[1]) };
    let word = |n| g.state(format!("word {n}"), Element::U32, words.clone()).id;
    floats("output", &[3, size]).assign(g.push(Op::DeltaRule(DeltaRule {
        queries: floats("queries", &[1, size]).id,
        keys: floats("keys", &[1, size]).id,
        values: floats("values", &[3, size]).id,
        decays: floats("decays", &[3]).id,
        betas: floats("betas", &[3]).id,
        epsilon: 1e-6,
        states: memory("states", &[2, 3, size * size]),
        recurrence: Recurrence::from_fn(log, word),
    })));
}

fn pass_spirv_val(kernels: &[Kernel]) -> Outcome {
    let found = Command::new("spirv-val").arg("--version").output();
    found.map_err(|_| Skipped("there is no spirv-val".into()))?;
    for kernel in kernels {
        let file = file_of(bytemuck::cast_slice(&kernel.words));
        let run =
            Command::new("spirv-val").args(["--target-env", "vulkan1.3"]).arg(file.path()).finish();
        if run.stderr.contains("Invalid capability operand: 6022") {
            return Err(Skipped("spirv-val is too old for cooperative matrices".into()));
        }
        assert_eq!(run.status, Some(0), "{}: {}", kernel.name, run.stderr);
    }
    Ok(())
}

fn fit(kernels: &[Kernel]) -> Outcome {
    let sizes = kernels.iter().map(|kernel| (shared_bytes(&module(kernel)), kernel.name));
    let (most, name) = sizes.max().unwrap();
    assert!((16 << 10..=SHARED_BYTES).contains(&most), "{name} takes {most} bytes");
    Ok(())
}

/// Shared memory holds scalars, vectors and arrays of them, each padded here to sixteen bytes.
fn shared_bytes(module: &Module) -> usize {
    // The size of each type, what each pointer points to, and the value of each constant.
    let mut known: HashMap<Word, usize> = HashMap::new();
    let mut total = 0;
    for global in &module.types_global_values {
        let operand = |n: usize| match global.operands[n] {
            Operand::LiteralBit32(value) => Some(value as usize),
            Operand::IdRef(id) => known.get(&id).copied(),
            _ => None,
        };
        let value = match global.class.opcode {
            Code::Constant => operand(0),
            Code::TypeInt | Code::TypeFloat => operand(0).map(|bits| bits / 8),
            Code::TypeVector | Code::TypeArray => operand(0).zip(operand(1)).map(|(a, b)| a * b),
            Code::TypeStruct => (0..global.operands.len()).map(operand).sum(),
            Code::TypePointer => operand(1),
            Code::Variable if global.operands[0] == StorageClass::Workgroup.into() => {
                total += known[&global.result_type.unwrap()].next_multiple_of(16);
                None
            }
            _ => None,
        };
        known.extend(global.result_id.zip(value));
    }
    total
}

fn forbid_contraction(kernels: &[Kernel]) -> Outcome {
    let fma = Operand::LiteralExtInstInteger(GlslStd450Op::Fma as u32);
    let rounds = |i: &&Instruction| match i.class.opcode {
        Code::FAdd | Code::FSub | Code::FMul | Code::FDiv | Code::VectorTimesScalar | Code::Dot => {
            true
        }
        code => code == Code::ExtInst && i.operands[1] == fma,
    };
    let mut seen = 0;
    for kernel in kernels {
        let module = module(kernel);
        let marks = module
            .annotations
            .iter()
            .filter(|a| a.operands.contains(&Decoration::NoContraction.into()));
        let marked: HashSet<Word> = marks.map(|mark| mark.operands[0].unwrap_id_ref()).collect();
        for operation in module.all_inst_iter().filter(rounds) {
            assert!(
                marked.contains(&operation.result_id.unwrap()),
                "{}: {operation:?}",
                kernel.name
            );
            seen += 1;
        }
    }
    assert!(seen > kernels.len());
    Ok(())
}

fn module(kernel: &Kernel) -> Module {
    dr::load_words(&kernel.words).unwrap()
}

/// Each of 16 heads scores and sums 8 pages of keys and values.
fn attention_counts_the_depth_as_work() {
    let target = target("intel-integrated", &[]);
    let plan = plan(&target, Role::Prompt, |g| attention(g, 128));
    let all = plan.steps.iter().flat_map(|step| launches(&plan, step, &target));
    assert_eq!(all.map(|launch| launch.work).sum::<usize>(), 2 * 16 * 128 * 8 * PAGE);
}

/// Only the first activation of each unit is not zero, and every weight is one. Each term of a sum
/// is then exact, and its bits show nothing but the order.
fn sums_follow_their_stated_order() -> Outcome {
    const ROWS: usize = 16;
    const UNITS: usize = 200;
    const WIDTH: usize = UNITS * UNIT;
    let device = &devices_of("vulkan")?[0];
    let gpu = Vulkan::open(device.index, &vulkan::Options::default()).unwrap();
    let plan = plan(gpu.target(), Role::Decode, |g| {
        let x = g.state("x", Element::F32, Shape::new(Dim::TOKENS, &[WIDTH]));
        let ones = g.constant(&Tensor::from_f32("ones", &[1, WIDTH], &[1.0; WIDTH]));
        for (name, y) in [("matvec", x.linear(ones)), ("row loop", x.reduce(Reduction::Sum))] {
            g.state(name, Element::F32, y.shape()).assign(y);
        }
    });
    let activation = |n: usize| if n.is_multiple_of(UNIT) { (n as f32).tan() } else { 0.0 };
    let x = Vec::from_iter((0..ROWS * WIDTH).map(activation));
    let mut executor = gpu.load(std::slice::from_ref(&plan), &|_| ()).unwrap();
    executor.write("x", 0, bytemuck::cast_slice(&x)).unwrap();
    executor.submit(0, Counts::all(ROWS)).unwrap();
    executor.wait().unwrap();

    let mut checked = Vec::new();
    for step in &plan.steps {
        let lowering = Lowering { plan: &plan, step, device: gpu.target().device() };
        let (name, order, stride) = match &step.kernel {
            plan::Kernel::Matmul(matmul) => ("matvec", lowering.matvec(matmul).order, UNIT),
            plan::Kernel::Rows(rows) if !rows.reductions.is_empty() => {
                ("row loop", lowering.row_loop(rows).order, 1)
            }
            _ => continue,
        };
        let sum = |row: &[f32]| order.sum(WIDTH / stride, |sum, n| sum + row[n * stride]).to_bits();
        let mut bits = [0; ROWS];
        executor.read(name, 0, &mut bits).unwrap();
        assert_eq!(bits[..], Vec::from_iter(x.chunks(WIDTH).map(sum)), "{name}");
        checked.push(name);
    }
    assert_eq!(checked, ["matvec", "row loop"]);
    Ok(())
}

/// So few columns make a matvec's workgroups wider than those of a row loop. A lone row's norm is its
/// prologue and a batch's is a step, and both must deal the row to the same threads.
fn a_prologue_sums_as_its_step_does() {
    let target = target("nvidia", &[]);
    let [lone, batch] = [1, 2].map(|rows| {
        let g = Builder::default();
        let data = Bytes::new(vec![0; 64 * Q4_0.size_of(4096)]);
        let weights = Tensor { name: "weights".into(), format: &Q4_0, shape: vec![64, 4096], data };
        let input = g.state("input", Element::F32, Shape::new(Dim::TOKENS, &[4096]));
        let output = input.rms_norm(1e-6).linear(g.constant(&weights));
        g.state("output", Element::F32, output.shape()).assign(output);
        let planner = Planner::new(target.capabilities(), &[]);
        let plan = planner.plan(g.finish(None).unwrap(), Role::Decode, Counts::all(rows)).unwrap();
        launches(&plan, &plan.steps[0], &target).remove(0)
    });
    assert_eq!([lone.name, batch.name], ["mmvq", "rows"]);
    assert!(lone.source.contains("const THREADS: u32 = 512;"));
    for launch in [lone, batch] {
        assert!(launch.source.contains("const ROW_THREADS: u32 = 256;"), "{}", launch.name);
    }
}

/// A lookup in a Q4_0 table has constants, bindings, a decoder and an epilogue.
fn generated_wgsl() {
    let target = target("nvidia", &[]);
    let plan = plan(&target, Role::Decode, |g| {
        let data = Bytes::new(vec![0; 8 * Q4_0.size_of(64)]);
        let table =
            g.constant(&Tensor { name: "table".into(), format: &Q4_0, shape: vec![8, 64], data });
        let rows = table.gather(g.state("ids", Element::U32, Shape::new(Dim::TOKENS, &[])));
        g.state("output", Element::F32, rows.shape()).assign(rows * 2.0);
    });
    let mut source = launches(&plan, &plan.steps[0], &target)[0].source.clone();
    for skeleton in fs::read_dir("../shaders/skeletons").unwrap() {
        source = source.replace(&fs::read_to_string(skeleton.unwrap().path()).unwrap(), "");
    }
    insta::assert_snapshot!("gather", source);
}

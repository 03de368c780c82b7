//! A program that uses all of the release's Rust interface. Never change what it calls.

use std::path::{Path, PathBuf};
use std::time::Duration;

use mapc::half::{bf16, f16};
use mapc::ndarray::{ArrayD, arr1, s};
use mapc::{
    DType, Device, Diagnostic, Element, Error, ErrorKind, Extent, Holding, Live, Map, Mesh, Message, Options, Plan,
    Process, Progress, Rank, Report, Reshard, Resources, Result, SaveId, Slot, Snapshot, Transform, Worker,
};

const INPUT: &str = "tests/corpus/collie-llama-tp2/input";
const ANSWER: &str = "tests/corpus/collie-llama-tp2/expected";
const TP2: Mesh = Mesh { tp: 2, pp: 1, ep: 1, vp: 1 };

type Model = Vec<(Slot, ArrayD<f32>)>;

fn blank(tensors: impl IntoIterator<Item = (Slot, Vec<u64>)>) -> Model {
    let zeros = |shape: Vec<u64>| ArrayD::zeros(shape.iter().map(|&size| size as usize).collect::<Vec<_>>());
    tensors.into_iter().map(|(slot, shape)| (slot, zeros(shape))).collect()
}

fn readable(model: &Model) -> Result<Vec<Live<'_>>> {
    model.iter().map(|(Slot { name, rank }, array)| Ok(Live::new(name, array.view())?.on(*rank))).collect()
}

fn writable(model: &mut Model) -> Result<Vec<Live<'_>>> {
    model.iter_mut().map(|(slot, array)| Ok(Live::new_mut(&slot.name, array.view_mut())?.on(slot.rank))).collect()
}

fn loaded(plan: &Plan, path: impl AsRef<Path>, rank: Rank) -> Result<Model> {
    let (mut model, mut options) = (blank(plan.tensors(rank)), Options::default());
    options.from = Some("hf".into());
    let _: Vec<Diagnostic> = plan.load(path, &mut writable(&mut model)?, rank, &options)?;
    Ok(model)
}

fn plans() -> Result<[Plan; 2]> {
    let config: serde_json::Value = mapc::read_config(INPUT)?;
    let settings = serde_json::Map::new();
    Ok([
        Plan::compile(&Map::open("collie.llama")?, &config, TP2, &settings)?,
        Plan::compile(&Map::open("hf.llama")?, &config, Mesh::WHOLE, &settings)?,
    ])
}

fn every_option(output: PathBuf) -> Result<Options> {
    let mut resources = Resources::default();
    (resources.memory, resources.threads, resources.device, resources.stream) = (1 << 20, Some(1), Device::Cpu, 0);
    resources.progress = Progress::default();
    let mut options = Options::default();
    (options.output, options.reverse, options.from) = (Some(output), false, Some("collie".to_owned()));
    (options.mesh, options.from_tp, options.from_pp, options.from_ep) = (Mesh::default(), Some(2), Some(1), Some(1));
    (options.format, options.config) = (Some("safetensors".to_owned()), Some(mapc::read_config(INPUT)?));
    (options.set, options.from_set) = (serde_json::Map::new(), serde_json::Map::new());
    (options.keep, options.drop, options.select) = (Vec::<String>::new(), Vec::<String>::new(), None::<String>);
    (options.first_replica, options.dtype, options.optimizer) = (false, Some("fp32".parse()?), false);
    (options.max_shard_size, options.dry_run, options.force, options.sync) = (1 << 30, false, true, false);
    (options.worker, options.timeout) = (Worker { rank: 0, count: 1 }, Duration::from_secs(5));
    options.resources = resources;
    Ok(options)
}

#[test]
fn files_are_converted() -> Result<()> {
    let (scratch, [plan, whole]) = (tempfile::tempdir().unwrap(), plans()?);
    let (output, stored) = (scratch.path().join("model"), scratch.path().join("llama.plan"));
    plan.write(&stored)?;
    let plan = Plan::from_bytes(Plan::read(&stored)?.inverse().inverse().to_bytes()?)?;
    assert_eq!((plan.mesh(), plan.warnings().len()), (TP2, 0));

    let options = every_option(output.clone())?;
    let ways: [&dyn Fn() -> Result<Report>; 3] = [
        &|| mapc::convert(INPUT, "hf", &options),
        &|| Map::open("mappings/llama/collie.map")?.apply(INPUT, &options),
        &|| plan.apply(INPUT, &options),
    ];
    for convert in ways {
        let report = convert()?;
        assert_eq!(loaded(&whole, &output, Rank::default())?, loaded(&whole, ANSWER, Rank::default())?);
        assert_eq!((&*report.from, &*report.to, &*report.format), ("collie.llama", "hf.llama", "safetensors"));
        assert_eq!((report.from_mesh, report.mesh), (TP2, Mesh::WHOLE));
        assert_eq!((report.tensors, report.cast, report.moments, report.dropped.len()), (39, 39, 0, 4));
        assert_eq!((report.files, report.files_reused, report.shapes_checked, report.dry_run), (2, 0, true, false));
        assert!(report.bytes > 0 && report.seconds > 0.0 && report.warnings.is_empty());
        assert!(report.to_string().contains(&report.input) && Path::new(&report.output) == output);
        assert_eq!(serde_json::json!(report)["choices"]["names"], report.choices["names"]);
    }
    assert_ne!(options.resources.progress.bytes(), (0, 0));
    options.resources.progress.cancel();
    assert_eq!(mapc::convert(INPUT, "hf", &options).unwrap_err().kind(), ErrorKind::Interrupted);
    assert_eq!(mapc::run_command(["mapc", "check", "--quiet", INPUT]), 0);
    Ok(())
}

#[test]
fn live_tensors_are_saved_and_transformed() -> Result<()> {
    let (step, [plan, whole], options) = (tempfile::tempdir().unwrap(), plans()?, Options::default());
    let ranks = [Rank { tp: 0, pp: 0, ep: 0, vp: 0 }, Rank { tp: 1, ..Rank::default() }];
    let shards = [loaded(&plan, ANSWER, ranks[0])?, loaded(&plan, ANSWER, ranks[1])?];
    let answer = loaded(&whole, ANSWER, Rank::default())?;

    let id = SaveId::named(1);
    assert_eq!((id.name.as_deref(), &id.run, SaveId::default().name), (Some("1"), &None, None));
    let _: Vec<Diagnostic> = plan.save(&step, &readable(&shards[0])?, ranks[0].into(), &id, &options)?;
    let snapshot: Snapshot = plan.snapshot(&step, &readable(&shards[1])?, ranks[1].into(), &id, &options)?;
    let _: Vec<Diagnostic> = snapshot.write()?;
    assert_eq!(plan.finish(&step, &id, &options)?.map(|report| report.tensors), Some(39));
    assert_eq!(loaded(&whole, &step, Rank::default())?, answer);

    let all = shards.concat();
    let inputs = readable(&all)?;
    let transform: Transform = plan.transform(&inputs, &options)?;
    assert!(transform.outputs().all(|(_, dtype, _)| dtype == DType::F32));
    let mut outputs = blank(whole.tensors(Rank::default()));
    let _: Vec<Diagnostic> = transform.run(&mut writable(&mut outputs)?)?;
    assert_eq!(outputs, answer);
    Ok(())
}

#[test]
fn data_parallel_shards_are_saved() -> Result<()> {
    let (step, options, values) = (tempfile::tempdir().unwrap(), Options::default(), arr1(&[1f32, 2.0, 3.0, 4.0]));
    let plan = Plan::compile(&Map::parse("a -> b: rename\n")?, &Default::default(), Mesh::WHOLE, &Default::default())?;
    for shard in 0..2 {
        let mut process = Process::from(Rank::default());
        (process.rank, process.replica, process.shard, process.shards) = (Rank::default(), 0, shard, 2);
        let (start, part) = (2 * u64::from(shard), values.slice(s![2 * shard as usize..2 * shard as usize + 2]));
        let tensors = [
            Live::new("boxed", part)?.part_of(&[4], Extent::Box(vec![start]))?,
            Live::new("flat", part)?.part_of(&[4], Extent::Flat(start))?,
            // SAFETY: `values` outlives the save, and nothing writes it.
            unsafe { Live::from_raw("raw", values.as_ptr() as usize, DType::F32, &[4], &[1], Device::Cpu)? }
                .part_of(&[4], Extent::Whole)?,
        ];
        plan.save(&step, &tensors, process, &SaveId::named(1), &options)?;
    }
    plan.finish(&step, &SaveId::named(1), &options)?;
    let mut model =
        blank([Slot::new("boxed", Rank::default()), "flat".into(), "raw".into()].map(|slot| (slot, vec![4])));
    plan.load(&step, &mut writable(&mut model)?, Rank::default(), &options)?;
    assert!(model.iter().all(|(_, array)| array.as_slice() == values.as_slice()));
    Ok(())
}

#[test]
fn processes_reshard() -> Result<()> {
    let ([plan, whole], options) = (plans()?, Options::default());
    let ranks = [0, 1].map(|tp| Rank { tp, ..Rank::default() });
    let shards = [loaded(&plan, ANSWER, ranks[0])?, loaded(&plan, ANSWER, ranks[1])?];
    let mut gathered = blank(whole.tensors(Rank::default()));
    let (sources, mut targets) = ([readable(&shards[0])?, readable(&shards[1])?], writable(&mut gathered)?);
    let holdings = [
        [Holding::of(ranks[0], &sources[0]), Holding::of(Rank::default(), &targets)],
        [Holding::of(ranks[1], &sources[1]), Holding::of(Rank::default(), &[])],
    ];
    let receiver = Reshard::new(&plan, &whole, &holdings, 0, &options)?;
    let sender = Reshard::new(&plan, &whole, &holdings, 1, &options)?;
    receiver.copy_own(&sources[0], &mut targets, &options.resources)?;
    for ((sent, _), (_, received)) in sender.rounds().zip(receiver.rounds()) {
        let (sent, received): (&Message, &Message) = (&sent[0], &received[0]);
        assert_eq!((sent.peer, received.peer), (0, 1));
        let mut bytes = ArrayD::<u8>::zeros(vec![sent.bytes as usize]);
        let mut buffer = Live::new_mut("buffer", bytes.view_mut())?;
        sender.pack(sent, &sources[1], &mut buffer, &options.resources)?;
        receiver.unpack(received, &buffer, &mut targets, &options.resources)?;
    }
    drop(targets);
    assert_eq!(gathered, loaded(&whole, ANSWER, Rank::default())?);
    Ok(())
}

#[test]
fn small_types_keep_their_names() -> Result<()> {
    use DType::*;
    let floats = [F64, F32, F16, BF16, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz, F8E8M0, F4x2, C32, C64, C128];
    for dtype in floats.into_iter().chain([I64, I32, I16, I8, U64, U32, U16, U8, Bool]) {
        assert_eq!(dtype.to_string().parse::<DType>()?, dtype);
    }
    assert_eq!([f64::DTYPE, f16::DTYPE, bf16::DTYPE, i64::DTYPE, u8::DTYPE].map(DType::size), [8, 2, 2, 8, 1]);
    assert_eq!(("cuda:1".parse::<Device>()?, Device::default().to_string()), (Device::Cuda(1), "cpu".into()));
    assert_eq!((TP2.to_string(), Worker::ALONE.count), ("tp 2".into(), 1));
    let _: fn() -> Result<Worker> = Worker::from_environment;

    let kinds = [ErrorKind::Usage, ErrorKind::Map, ErrorKind::Checkpoint, ErrorKind::Io, ErrorKind::Device];
    for kind in kinds.into_iter().chain([ErrorKind::Timeout]) {
        let error: Box<dyn std::error::Error + Send + Sync> = Error::new(kind, "why").into();
        assert!(error.to_string().contains("why"));
    }
    let error = Map::open("collie.lama").unwrap_err();
    let diagnostic @ Diagnostic { message, notes, help, is_warning, .. } = &error.diagnostics()[0];
    assert!(diagnostic.render(false).contains(message) && notes.is_empty() && help.is_some() && !is_warning);
    Ok(())
}

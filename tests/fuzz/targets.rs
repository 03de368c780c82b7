//! Each parser, with real samples and a way to put a changed one through mapc's public API.
//!
//! An input is one byte that picks the sample, one of options, and then what stands in the sample's place.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use mapc::{Map, Mesh, Options, Plan};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::jobs;

/// Is given the options' byte, the changed sample, and options that write into a scratch folder.
type Attempt = Box<dyn Fn(u8, &[u8], Options) -> bool>;
pub type Sample = (Vec<u8>, Attempt);

pub struct Target {
    scratch: TempDir,
    samples: Vec<Sample>,
}

impl Target {
    pub fn named(name: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let in_files = |cases: &[&str], find| parts_of_files(scratch.path(), cases, find);
        let samples = match name {
            "pickles" => in_files(&PICKLE_CASES, pickle),
            "archives" => in_files(&["torch-views", "mishap-deflated", "dcp-llama-fsdp3", "torch-legacy"], records),
            "headers" => in_files(&["hf-safetensors-sharded", "mishap-trainer-clutter"], header),
            "configs" => in_files(&["hf-safetensors-sharded", "meta-llama2-tp2", "megatron-mixtral-ep2"], json),
            "gguf" => gguf_files(scratch.path()),
            "tokenizers" => tokenizers(scratch.path()),
            "maps" => maps(),
            "plans" => plans(),
            "adapters" => jobs::adapters(scratch.path()),
            "schemes" => jobs::schemes(scratch.path()),
            "settings" => jobs::settings(scratch.path()),
            "saves" => jobs::saves(scratch.path()),
            _ => panic!("there is no target {name}; scripts/fuzz lists them"),
        };
        Self { scratch, samples }
    }

    /// The samples as they are.
    #[cfg(not(fuzzing))]
    pub fn inputs(&self) -> Vec<Vec<u8>> {
        self.samples.iter().zip(0..=u8::MAX).map(|((bytes, _), index)| [&[index, 0], &bytes[..]].concat()).collect()
    }

    pub fn accepts(&self, input: &[u8]) -> bool {
        let [sample, flags, changed @ ..] = input else { return false };
        let mut options = Options::default();
        (options.output, options.force, options.sync, options.resources.threads) =
            (Some(self.scratch.path().join("out")), true, false, Some(1));
        self.samples[usize::from(*sample) % self.samples.len()].1(*flags, changed, options)
    }
}

const PICKLE_CASES: [&str; 16] = [
    "report-autotp",
    "olmo-olmo2-fsdp2",
    "torchtitan-llama3-training-fsdp2",
    "torch-legacy",
    "torch-views",
    "torch-wrapped",
    "mishap-protocol4",
    "deepspeed-zero2-frozen-tied-dp2",
    "deepspeed-zero3-frozen-tied-dp2",
    "deepspeed-zero2-aligned-dp3",
    "dtensor-llama-fsdp2-tp2",
    "dtensor-llama-fsdp3-torch26",
    "dcp-llama-fsdp3",
    "megatron-llama-vpp",
    "megatron-mixtral-dist",
    "colossalai-colotensor-bloom",
];

/// A range of a file, and how to make the file again with other bytes there.
pub type Part = (Range<usize>, fn(&[u8], Range<usize>, &[u8]) -> Vec<u8>);

pub fn spliced(file: &[u8], range: Range<usize>, new: &[u8]) -> Vec<u8> {
    [&file[..range.start], new, &file[range.end..]].concat()
}

fn positions<'a>(bytes: &'a [u8], pattern: &'a [u8]) -> impl DoubleEndedIterator<Item = usize> {
    bytes.windows(pattern.len()).enumerate().filter(move |(_, window)| *window == pattern).map(|(at, _)| at)
}

fn pickle(file: &[u8]) -> Vec<Part> {
    if file.starts_with(b"\x80") {
        return vec![(0..file.len().min(if file[1] == 4 { usize::MAX } else { 6000 }), spliced)];
    }
    if positions(file, b"PK\x05\x06").count() != 1 {
        return vec![];
    }
    let start = positions(file, b"\x80").next().unwrap();
    vec![(start..positions(file, b"PK\x07\x08").next().unwrap(), with_pickle)]
}

/// Appends the pickle as a new entry, without a checksum, and points the directory's first record at it.
fn with_pickle(archive: &[u8], old: Range<usize>, new: &[u8]) -> Vec<u8> {
    let records: Vec<usize> = positions(archive, b"PK\x01\x02").collect();
    let end = positions(archive, b"PK\x06\x06").chain(positions(archive, b"PK\x05\x06")).next().unwrap();
    let (mut directory, word) = (archive[records[0]..end].to_vec(), |n: usize| (n as u32).to_le_bytes());
    directory[16..28].copy_from_slice([word(0), word(new.len()), word(new.len())].as_flattened());
    directory[42..46].copy_from_slice(&word(records[0]));
    let entries = [&archive[..records[0]], &archive[..old.start], new].concat();
    let closing = [*b"PK\x05\x06", word(0), word(records.len() * 0x10001), word(directory.len()), word(entries.len())];
    [&entries, &directory, closing.as_flattened(), &[0, 0]].concat()
}

/// The first entry's header, a storage's, the directory, and its end.
fn records(file: &[u8]) -> Vec<Part> {
    let Some(directory) = positions(file, b"PK\x01\x02").next() else {
        return file.starts_with(b"\x80\x02").then_some((0..200, spliced as _)).into_iter().collect();
    };
    let (storage, end) = (positions(&file[..directory], b"data/").next().unwrap_or(0).saturating_sub(48), file.len());
    let ranges = [0..96, storage..storage + 160, directory..end.min(directory + 600), end - 200..end];
    ranges.map(|range| (range, spliced as _)).into()
}

/// The header as text, behind its true length, and then with that length.
pub fn header(file: &[u8]) -> Vec<Part> {
    let Some(length) = file.first_chunk().filter(|_| file.get(8) == Some(&b'{')) else { return vec![] };
    let end = 8 + u64::from_le_bytes(*length) as usize;
    let measured = |file: &[u8], old: Range<usize>, new: &[u8]| {
        [&(new.len() as u64).to_le_bytes(), new, &file[old.end..]].concat()
    };
    vec![(8..end, measured), (0..end, spliced)]
}

pub fn json(file: &[u8]) -> Vec<Part> {
    file.starts_with(b"{").then_some((0..file.len(), spliced as _)).into_iter().collect()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Puts a file back even after a panic.
struct Restore<'a>(&'a Path, &'a [u8]);

impl Drop for Restore<'_> {
    fn drop(&mut self) {
        fs::write(self.0, self.1).unwrap();
    }
}

fn parts_of_files(scratch: &Path, cases: &[&str], find: fn(&[u8]) -> Vec<Part>) -> Vec<Sample> {
    let of_case = |name| parts_of_folder(scratch, &format!("tests/corpus/{name}/input"), find, converts_case);
    cases.iter().flat_map(of_case).collect()
}

/// Copies a folder into `scratch`. Each sample is a part of one of its files, and `job` is run on the copy.
pub fn parts_of_folder(
    scratch: &Path,
    source: &str,
    find: fn(&[u8]) -> Vec<Part>,
    job: impl Fn(&Path, u8, Options) -> bool + Clone + 'static,
) -> Vec<Sample> {
    let (mut samples, folder) = (Vec::<Sample>::new(), scratch.join(source.replace('/', "-")));
    for path in files_in(Path::new(source)) {
        let (file, original) = (folder.join(path.strip_prefix(source).unwrap()), fs::read(&path).unwrap());
        fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(&file, &original)).unwrap();
        for (range, remake) in find(&original) {
            let sample = original[range.clone()].to_vec();
            let (folder, file, original, job) = (folder.clone(), file.clone(), original.clone(), job.clone());
            let attempt = move |flags: u8, new: &[u8], options: Options| {
                let _restore = Restore(&file, &original);
                fs::write(&file, remake(&original, range.clone(), new)).unwrap();
                job(&folder, flags, options)
            };
            samples.push((sample, Box::new(attempt)));
        }
    }
    samples
}

const GGUF_CASES: [&str; 3] = ["gguf-llama3-q8_0", "gguf-gemma3-bf16", "gguf-qwen3moe-f16"];

/// The model's keys, the tokenizer's and the tensors' records, each on its own, since the tokens outweigh the rest.
fn gguf_files(scratch: &Path) -> Vec<Sample> {
    let mut samples = Vec::<Sample>::new();
    for case in GGUF_CASES {
        let original = fs::read(format!("tests/corpus/{case}/expected/model.gguf")).unwrap();
        let tokens = positions(&original, b"tokenizer.ggml.tokens").next().unwrap();
        let ids = positions(&original, b"_token_id").next().unwrap();
        let end = positions(&original, b".weight").next_back().unwrap() + 40;
        for range in [0..tokens + 200, tokens..ids, ids..end] {
            let (sample, original, file) = (original[range.clone()].to_vec(), original.clone(), scratch.join("m.gguf"));
            let attempt = move |flags: u8, new: &[u8], mut options: Options| {
                fs::write(&file, spliced(&original, range.clone(), new)).unwrap();
                let to = if flags & 1 == 0 { "hf" } else { "gguf" };
                options.output = Some(file.with_file_name(to));
                converts(options, |options| mapc::convert(&file, to, options))
            };
            samples.push((sample, Box::new(attempt)));
        }
    }
    samples
}

/// The files that go into a GGUF file.
fn tokenizers(scratch: &Path) -> Vec<Sample> {
    let mut samples = Vec::<Sample>::new();
    for case in GGUF_CASES {
        let (source, folder) = (Path::new("tests/corpus").join(case).join("input"), scratch.join(case));
        fs::create_dir(&folder).unwrap();
        for path in files_in(&source) {
            let (file, original) = (folder.join(path.file_name().unwrap()), fs::read(&path).unwrap());
            fs::write(&file, &original).unwrap();
            if path.extension().unwrap() != "safetensors" {
                let (sample, folder) = (original.clone(), folder.clone());
                let attempt = move |_: u8, new: &[u8], options: Options| {
                    let _restore = Restore(&file, &original);
                    fs::write(&file, new).unwrap();
                    converts(options, |options| mapc::convert(&folder, "gguf", options))
                };
                samples.push((sample, Box::new(attempt)));
            }
        }
    }
    samples
}

/// An empty config leads past the layouts, which is much quicker, and a null one to the checkpoint's own `args`.
fn converts_case(case: &Path, flags: u8, mut options: Options) -> bool {
    options.optimizer = flags & 3 == 3;
    options.config =
        [None, Some(serde_json::Value::Null), Some(serde_json::json!({}))][usize::from(flags >> 6).min(2)].clone();
    converts(options, |options| mapc::convert(case, "hf", options))
}

/// A stride of zero can describe terabytes, so only small outputs are written.
pub fn converts(mut options: Options, convert: impl Fn(&Options) -> mapc::Result<mapc::Report>) -> bool {
    options.dry_run = true;
    let is_small = shown(convert(&options)).is_some_and(|report| report.bytes < 4 << 20);
    options.dry_run = false;
    is_small && shown(convert(&options)).is_some()
}

/// Rendering an error is part of what may not panic.
pub fn shown<T>(result: mapc::Result<T>) -> Option<T> {
    result.map_err(|error| error.to_string()).ok()
}

fn maps() -> Vec<Sample> {
    let built_in = [
        ("llama", "collie", "collie-llama-tp2-pp2"),
        ("llama", "megatron", "megatron-llama-vpp"),
        ("llama", "meta", "meta-llama2-tp2"),
        ("mixtral", "megatron", "megatron-mixtral-dist"),
        ("gpt2", "colossalai", "colossalai-gpt2-tp2-pp2"),
        ("chatglm2", "collie", "collie-chatglm2-tp2"),
    ];
    let mut samples = Vec::<Sample>::new();
    for (family, framework, case) in built_in {
        let files = [format!("{family}/{framework}"), format!("{family}/hf"), format!("common/{framework}")];
        let texts = files.map(|file| fs::read_to_string(format!("mappings/{file}.map")).unwrap_or_default());
        for changed in (0..3).filter(|&at| !texts[at].is_empty()) {
            let (sample, texts) = (texts[changed].clone().into_bytes(), texts.clone());
            let attempt = move |flags: u8, new: &[u8], options: Options| {
                let mut texts = texts.clone();
                texts[changed] = String::from_utf8_lossy(new).into();
                runs_map(&texts.join("\n").replace("import \"hf.map\"", ""), case, flags, options)
            };
            samples.push((sample, Box::new(attempt)));
        }
    }
    for text in files_in(Path::new("tests/language")).iter().map(|path| fs::read_to_string(path).unwrap()) {
        let attempt =
            |flags, new: &[u8], options| runs_map(&String::from_utf8_lossy(new), "torch-views", flags, options);
        samples
            .extend(text.split("#===").skip(1).map(|case| (format!("#{case}").into_bytes(), Box::new(attempt) as _)));
    }
    samples
}

fn runs_map(text: &str, case: &str, flags: u8, mut options: Options) -> bool {
    let Some(map) = shown(Map::parse(text)) else { return false };
    let case = Path::new("tests/corpus").join(case);
    let mesh = Mesh { tp: 1 + u32::from(flags & 1), pp: 1 + u32::from(flags >> 1 & 1), ep: 1, vp: 1 };
    let config = mapc::read_config(case.join("expected")).unwrap();
    shown(Plan::compile(&map, &config, mesh, &Default::default()));
    (options.reverse, options.mesh) = if flags & 4 > 0 { (true, mesh) } else { (false, Mesh::WHOLE) };
    converts(options, |options| map.apply(case.join(if options.reverse { "expected" } else { "input" }), options))
}

/// Of each version: the whole file, which its checksum guards, and then its body and its end under a true checksum.
fn plans() -> Vec<Sample> {
    let mut samples = Vec::<Sample>::new();
    for release in [1, 2, 4] {
        let text = fs::read_to_string(format!("tests/compat/{release}/toy.plan")).unwrap();
        samples.push((text.clone().into(), Box::new(move |_, new, options| runs_plan(new, release, options))));
        let (header, body) = text.split_once('\n').unwrap();
        for (kept, sample) in
            [0, body.find("\"circuit\"").or(body.rfind("\"config\":")).unwrap()].map(|at| body.split_at(at))
        {
            let (version, kept) = (header.rsplit_once(' ').unwrap().0.to_owned(), kept.to_owned());
            let attempt = move |_, new: &[u8], options| {
                let body = kept.clone() + &String::from_utf8_lossy(new);
                let digest: String = Sha256::digest(body.trim()).iter().map(|byte| format!("{byte:02x}")).collect();
                runs_plan(format!("{version} {digest}\n{body}").as_bytes(), release, options)
            };
            samples.push((sample.into(), Box::new(attempt)));
        }
    }
    samples
}

fn runs_plan(bytes: &[u8], release: u32, options: Options) -> bool {
    let Some(plan) = shown(Plan::from_bytes(bytes)) else { return false };
    let (rank, mut arrays) = (mapc::Rank::default(), Vec::new());
    for (slot, shape) in plan.tensors(rank) {
        if shape.len() < 4 && shape.iter().all(|size| *size < 64) {
            let shape: Vec<usize> = shape.iter().map(|&size| size as usize).collect();
            arrays.push((slot.name, mapc::ndarray::ArrayD::<f32>::zeros(shape)));
        }
    }
    let live = arrays.iter_mut().map(|(name, array)| mapc::Live::new_mut(name, array.view_mut()).unwrap());
    shown(plan.load(format!("tests/compat/{release}/model"), &mut live.collect::<Vec<_>>(), rank, &options));
    converts(options, |options| plan.apply(format!("tests/compat/{release}/save"), options))
}

//! Mutates real files and maps. Any answer will do, except a panic, a hang or a runaway allocation.
//!
//! Seeds are fixed, so a run repeats. `FUZZ_SECONDS=600` runs each for that long, from `FUZZ_SEED` on.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use mapc::{Map, Mesh, Options, Plan};
use sha2::{Digest, Sha256};

fn processor_seconds() -> f64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it only writes `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// `attempt` says whether its input was accepted.
fn fuzz(name: &str, mut attempt: impl FnMut(&mut Rng) -> bool) {
    let setting = |name: &str| std::env::var(name).ok().map(|value| value.parse::<u64>().unwrap());
    let (seconds, first) = (setting("FUZZ_SECONDS"), setting("FUZZ_SEED").unwrap_or(0));
    let (mut outcomes, mut failures, started) = ([0; 2], Vec::new(), std::time::Instant::now());
    for seed in (first..)
        .take_while(|seed| seconds.map_or(*seed < first + 500, |seconds| started.elapsed().as_secs() < seconds))
    {
        let began = processor_seconds();
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| attempt(&mut Rng::with_seed(seed)))) {
            Ok(is_accepted) => outcomes[usize::from(is_accepted)] += 1,
            Err(_) => failures.push(seed),
        }
        if seconds.is_some() && processor_seconds() - began > 1.0 {
            println!("{name}: seed {seed} took {:.1} s", processor_seconds() - began);
        }
    }
    println!("{name}: {} refused, {} accepted", outcomes[0], outcomes[1]);
    assert!(failures.is_empty(), "{name} panicked with the seeds {failures:?}");
    assert!(outcomes[0] > 0 && outcomes[1] > 0, "{name} does not reach both outcomes");
}

const NUMBERS: [&str; 12] = [
    "0",
    "1",
    "2",
    "3",
    "-1",
    "7",
    "65537",
    "2147483648",
    "4294967295",
    "281474976710656",
    "9223372036854775807",
    "18446744073709551615",
];

/// Changes `range` without moving anything, so that offsets around it stay true.
fn mutate_bytes(bytes: &mut [u8], range: Range<usize>, random: &mut Rng) {
    for _ in 0..random.usize(1..4) {
        let (at, length) = (random.usize(range.clone()), 1 << random.usize(..4));
        let end = (at + length).min(range.end);
        match random.u8(..6) {
            0 => bytes[at] ^= 1 << random.u8(..8),
            1 => bytes[at] = random.u8(..),
            2 => bytes[at] = random.choice(*b"()]}NKMJhjqrtRbusea0Q.\x81\x85\x86\x88\x8a\x94").unwrap(),
            3 => bytes[at..end].fill(random.choice([0, 0x7f, 0xff]).unwrap()),
            4 => {
                let from = random.usize(range.start..=range.end - (end - at));
                bytes.copy_within(from..from + end - at, at);
            }
            // The operand of a pickled integer, which keeps the pickle whole and makes its sizes lie.
            _ => (at..range.end - 1)
                .find(|&at| b"KMJ".contains(&bytes[at]))
                .into_iter()
                .for_each(|at| bytes[at + 1] = random.choice([0, 1, 2, 3, 127, 255]).unwrap()),
        }
    }
}

/// Replaces, repeats, moves or removes words, numbers and lines.
fn mutate_text(text: &str, random: &mut Rng) -> String {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || *byte >= 0x80;
    let mut tokens: Vec<&[u8]> = text.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b)).collect();
    for _ in 0..random.usize(1..3) {
        let (at, other) = (random.usize(..tokens.len()), random.usize(..tokens.len()));
        let next = |from: usize, test: &dyn Fn(&[u8]) -> bool| {
            (from..tokens.len()).find(|&at| test(tokens[at])).unwrap_or(from)
        };
        match random.u8(..8) {
            0..=2 => {
                let number = next(at, &|token| token[0].is_ascii_digit());
                tokens[number] = random.choice(NUMBERS).unwrap().as_bytes();
            }
            3 | 4 => {
                let (word, other) = (next(at, &|token| is_word(&token[0])), next(other, &|token| is_word(&token[0])));
                tokens[word] = tokens[other];
            }
            5 => tokens.insert(at, tokens[other]),
            6 if tokens.len() > 1 => drop(tokens.remove(at)),
            _ => {
                let (start, place) = (next(at, &|token| token == b"\n"), next(other, &|token| token == b"\n"));
                let line = tokens[start..next((start + 1).min(tokens.len() - 1), &|token| token == b"\n")].to_vec();
                tokens.splice(place..place, line);
            }
        }
    }
    String::from_utf8(tokens.concat()).unwrap()
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<PathBuf> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Copies of corpus cases, in which one file at a time is spoiled.
struct Cases {
    folder: tempfile::TempDir,
    files: Vec<(PathBuf, PathBuf)>,
}

impl Cases {
    fn new(names: &[&str], is_wanted: impl Fn(&[u8]) -> bool) -> Self {
        let (folder, mut files) = (tempfile::tempdir().unwrap(), Vec::new());
        for name in names {
            let (source, case) = (Path::new("tests/corpus").join(name).join("input"), folder.path().join(name));
            for path in files_in(&source) {
                let (copy, bytes) = (case.join(path.strip_prefix(&source).unwrap()), fs::read(&path).unwrap());
                fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::write(&copy, &bytes)).unwrap();
                files.extend(is_wanted(&bytes).then(|| (case.clone(), copy)));
            }
        }
        Self { folder, files }
    }

    fn attempt(&self, random: &mut Rng, spoil: impl Fn(&mut Vec<u8>, &mut Rng)) -> bool {
        struct Restore<'a>(&'a Path, Vec<u8>);
        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                fs::write(self.0, &self.1).unwrap();
            }
        }
        let (case, file) = &self.files[random.usize(..self.files.len())];
        let original = Restore(file, fs::read(file).unwrap());
        let mut bytes = original.1.clone();
        spoil(&mut bytes, random);
        fs::write(file, bytes).unwrap();
        let mut options = self.options();
        options.optimizer = random.u8(..4) == 0;
        if random.u8(..4) == 0 {
            fs::remove_file(case.join("config.json")).ok();
            let outcome = converts(options, |options| mapc::convert(case, "hf", options));
            fs::copy(
                Path::new("tests/corpus").join(case.file_name().unwrap()).join("input/config.json"),
                case.join("config.json"),
            )
            .ok();
            return outcome;
        }
        converts(options, |options| mapc::convert(case, "hf", options))
    }

    fn options(&self) -> Options {
        let mut options = Options::default();
        (options.output, options.force, options.sync, options.resources.threads) =
            (Some(self.folder.path().join("out")), true, false, Some(1));
        options
    }
}

/// A stride of zero can describe terabytes, so only small outputs are written.
fn converts(mut options: Options, convert: impl Fn(&Options) -> mapc::Result<mapc::Report>) -> bool {
    options.dry_run = true;
    let is_small =
        convert(&options).inspect_err(|error| drop(error.to_string())).is_ok_and(|report| report.bytes < 4 << 20);
    options.dry_run = false;
    is_small && convert(&options).is_ok()
}

fn positions<'a>(bytes: &'a [u8], pattern: &'a [u8]) -> impl Iterator<Item = usize> {
    bytes.windows(pattern.len()).enumerate().filter(move |(_, window)| *window == pattern).map(|(at, _)| at)
}

const TORCH_CASES: [&str; 13] = [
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

#[test]
fn pickles() {
    let cases = Cases::new(&TORCH_CASES, |bytes| bytes.starts_with(b"PK") || bytes.starts_with(b"\x80"));
    fuzz("pickles", |random| {
        cases.attempt(random, |bytes, random| {
            let mut range = 0..bytes.len().min(if bytes.starts_with(b"\x80\x04") { usize::MAX } else { 6000 });
            if bytes.starts_with(b"PK") {
                // Without checksums, the damage gets as far as the parser.
                positions(&bytes.clone(), b"PK\x01\x02").for_each(|at| bytes[at + 16..at + 20].fill(0));
                let mut headers = positions(bytes, b"PK\x03\x04");
                range = positions(bytes, b"\x80").next().unwrap()..headers.nth(1).unwrap() - 16;
            }
            mutate_bytes(bytes, range, random);
        })
    });
}

#[test]
fn archives() {
    let cases = Cases::new(
        &["torch-views", "mishap-deflated", "meta-llama-tp2", "dcp-llama-fsdp3", "deepspeed-zero3-dp2"],
        |bytes| bytes.starts_with(b"PK"),
    );
    fuzz("archives", |random| {
        cases.attempt(random, |bytes, random| {
            let records: Vec<usize> =
                positions(bytes, b"PK").filter(|at| bytes.get(at + 2).is_some_and(|kind| *kind < 8)).collect();
            let at = records
                [if random.bool() { random.usize(..records.len()) } else { records.len() - 1 - random.usize(..4) }];
            let range = at..bytes.len().min(at + 64);
            if random.u8(..16) == 0 { bytes.truncate(random.usize(range)) } else { mutate_bytes(bytes, range, random) }
        })
    });
}

#[test]
fn safetensors_headers_and_configs() {
    let cases = Cases::new(&["hf-safetensors-sharded", "mishap-trainer-clutter", "meta-llama2-tp2"], |bytes| {
        bytes.get(8) == Some(&b'{') || bytes.starts_with(b"{")
    });
    fuzz("safetensors", |random| {
        cases.attempt(random, |bytes, random| {
            let Some(length) = bytes
                .first_chunk()
                .map(|length| u64::from_le_bytes(*length) as usize)
                .filter(|length| *length < bytes.len())
            else {
                return *bytes = mutate_text(std::str::from_utf8(bytes).unwrap(), random).into_bytes();
            };
            if random.u8(..4) == 0 {
                return mutate_bytes(bytes, 0..8 + length, random);
            }
            let header = mutate_text(std::str::from_utf8(&bytes[8..8 + length]).unwrap(), random);
            bytes.splice(..8 + length, (header.len() as u64).to_le_bytes().into_iter().chain(header.bytes()));
        })
    });
}

#[test]
fn maps() {
    let targets = [
        ("llama/collie.map", "collie-llama-tp2-pp2"),
        ("llama/megatron.map", "megatron-llama-vpp"),
        ("llama/meta.map", "meta-llama2-tp2"),
        ("mixtral/megatron.map", "megatron-mixtral-dist"),
        ("gpt2/colossalai.map", "colossalai-gpt2-tp2-pp2"),
        ("chatglm2/collie.map", "collie-chatglm2-tp2"),
    ];
    let cases = Cases::new(&[], |_| false);
    let small: Vec<String> = files_in(Path::new("tests/language"))
        .iter()
        .flat_map(|path| fs::read_to_string(path).unwrap().split("#===").map(String::from).collect::<Vec<_>>())
        .collect();
    fuzz("maps", |random| {
        let (file, case) = targets[random.usize(..targets.len())];
        let read = |file: &str| fs::read_to_string(Path::new("mappings").join(file)).unwrap();
        let (family, framework) = file.split_once('/').unwrap();
        let mut texts = [
            read(file),
            read(&format!("{family}/hf.map")),
            fs::read_to_string(format!("mappings/common/{framework}")).unwrap_or_default(),
        ];
        if random.u8(..4) == 0 {
            texts = [format!("#{}", small[random.usize(1..small.len())]), String::new(), String::new()];
        }
        let spoiled = random.choice((0..3).filter(|&at| !texts[at].is_empty()).collect::<Vec<_>>()).unwrap();
        texts[spoiled] = mutate_text(&texts[spoiled], random);
        let Ok(map) =
            Map::parse(&texts.join("\n").replace("import \"hf.map\"", "")).inspect_err(|error| drop(error.to_string()))
        else {
            return false;
        };
        let (case, mut options) = (Path::new("tests/corpus").join(case), cases.options());
        let mesh = Mesh { tp: random.u32(1..3), pp: random.u32(1..3), ep: 1, vp: 1 };
        let config = mapc::read_config(case.join("expected")).unwrap();
        drop(Plan::compile(&map, &config, mesh, &Default::default()).map_err(|error| error.to_string()));
        (options.reverse, options.mesh) = if random.bool() { (true, mesh) } else { (false, Mesh::WHOLE) };
        converts(options, |options| map.apply(case.join(if options.reverse { "expected" } else { "input" }), options))
    });
}

#[test]
fn plans() {
    let (text, cases) = (fs::read_to_string("tests/compat/1/toy.plan").unwrap(), Cases::new(&[], |_| false));
    let (header, body) = text.split_once('\n').unwrap();
    fuzz("plans", |random| {
        let circuit = if random.bool() { body.find("\"circuit\"").unwrap() } else { 0 };
        let body = body[..circuit].to_owned() + &mutate_text(&body[circuit..], random);
        let digest: String = Sha256::digest(body.trim()).iter().map(|byte| format!("{byte:02x}")).collect();
        let header = if random.u8(..32) == 0 { mutate_text(header, random) } else { format!("mapc-plan 1 {digest}") };
        let Ok(plan) = Plan::from_bytes(format!("{header}\n{body}").as_bytes()) else { return false };
        let rank = mapc::Rank::default();
        let small =
            plan.tensors(rank).into_iter().filter(|(_, shape)| shape.iter().all(|size| *size < 64) && shape.len() < 4);
        let mut arrays: Vec<_> = small
            .map(|(slot, shape)| {
                (
                    slot.name,
                    mapc::ndarray::ArrayD::<f32>::zeros(shape.iter().map(|&size| size as usize).collect::<Vec<_>>()),
                )
            })
            .collect();
        let mut live: Vec<_> =
            arrays.iter_mut().map(|(name, array)| mapc::Live::new_mut(name, array.view_mut()).unwrap()).collect();
        drop(plan.load("tests/compat/1/model", &mut live, rank, &cases.options()));
        converts(cases.options(), |options| plan.apply("tests/compat/1/save", options))
    });
}

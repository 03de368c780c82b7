//! The command line's definition, from which help, completions and the manual page all come.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use serde_json::Value;

use crate::error::Result;
use crate::mesh::Axes;
use crate::{DType, Device, Lora, Mesh, Options, Worker};

const EXAMPLES: &str = "\
Examples:
  mapc convert ckpt/ --to hf
  mapc convert megatron-run/ --to megatron --tp 2 --pp 4 -o resharded/
  mapc apply my.map ckpt/
  mapc inspect ckpt/

Exit status: 0 done; 1 differences or faults were found; 2 refused or failed.";

/// Moves a model's weights between frameworks and parallel layouts
#[derive(Parser)]
#[command(name = "mapc", bin_name = "mapc", version, after_help = EXAMPLES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// A folder of your own maps, which count as built-in ones do; those in MAPC_PATH come after it
    #[arg(long, global = true, value_name = "FOLDER", help_heading = "Your maps")]
    pub maps: Vec<PathBuf>,
    /// Print the result as JSON
    #[arg(long, global = true, help_heading = "Printing")]
    pub json: bool,
    /// Print no progress and no summary
    #[arg(long, short, global = true, help_heading = "Printing")]
    pub quiet: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Convert a checkpoint to another framework or other degrees, by the maps that fit it
    #[command(
        after_help = "Examples:\n  mapc convert zero3-run/ --to hf --dtype bf16\n  mapc convert collie-run/ --from collie --to megatron --tp 8 -o out/\n  mapc convert hf://Qwen/Qwen3-8B --to gguf --quantize q8_0 -o qwen3.gguf"
    )]
    Convert {
        /// A run's folder, a step's folder or one file, local or at hf://, s3:// or az://
        checkpoint: PathBuf,
        /// The output's framework: hf, megatron, gguf, vllm, torchtitan, litgpt, torchtune, olmo, meta, collie, colossalai or one in --maps
        #[arg(long, value_name = "FRAMEWORK")]
        to: String,
        #[command(flatten)]
        from: From,
        #[command(flatten)]
        job: Job,
    },
    /// Convert a checkpoint by one map or plan
    #[command(
        after_help = "Examples:\n  mapc apply collie.llama ckpt/\n  mapc apply my.map model/ --reverse --tp 4 --pp 2 -o shards/"
    )]
    Apply {
        /// A .map file, a compiled .plan, or a name from `mapc list`
        map: PathBuf,
        /// A run's folder, a step's folder or one file, local or at hf://, s3:// or az://
        checkpoint: PathBuf,
        /// Go from the map's right side to its left
        #[arg(long)]
        reverse: bool,
        #[command(flatten)]
        job: Job,
    },
    /// Write the mean of several checkpoints of one model, each in any store
    #[command(after_help = "Example:\n  mapc average run/step-900 run/step-1000 --weights 1,3 -o mean/")]
    Average {
        /// Runs' folders, steps' folders or files, local or at hf://, s3:// or az://
        #[arg(required = true)]
        checkpoints: Vec<PathBuf>,
        /// How much each counts, in their order; by default all alike
        #[arg(long, value_name = "W,W,...", value_delimiter = ',', allow_hyphen_values = true)]
        weights: Vec<f64>,
        /// The output's framework
        #[arg(long, value_name = "FRAMEWORK", default_value = "hf")]
        to: String,
        #[command(flatten)]
        from: From,
        #[command(flatten)]
        job: Job,
    },
    /// Compile a map for one model and mesh, to apply later or embed in a trainer
    #[command(after_help = "Example:\n  mapc compile collie.llama --config config.json --tp 4 --pp 2 -o llama.plan")]
    Compile {
        /// A .map file or a name from `mapc list`
        map: PathBuf,
        /// The model's config, in JSON or YAML
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// The plan's file
        #[arg(long, short, value_name = "PLAN")]
        output: PathBuf,
        /// Go from the map's right side to its left
        #[arg(long)]
        reverse: bool,
        /// Replace a file that is not a plan
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        shape: Shape,
    },
    /// Show what a checkpoint is, from its headers alone
    Inspect {
        /// A run's folder, a step's folder or one file, local or at hf://, s3:// or az://
        checkpoint: PathBuf,
        #[command(flatten)]
        input: Input,
    },
    /// Read all of a checkpoint and report every fault, or lint maps
    #[command(after_help = "Examples:\n  mapc check ckpt/ --from collie\n  mapc check mappings/*/*.map")]
    Check {
        /// Checkpoints, .map files, folders of maps, or names from `mapc list`
        #[arg(required = true)]
        paths: Vec<PathBuf>,
        /// Read the optimizer's moments too
        #[arg(long)]
        optimizer: bool,
        #[command(flatten)]
        from: From,
        #[command(flatten)]
        input: Input,
        #[command(flatten)]
        limits: Limits,
    },
    /// Say how two checkpoints differ, and which operations turn A's tensors into B's
    #[command(
        after_help = "Examples:\n  mapc diff converted/ original/\n  mapc diff shards/ original/ --map my.map --atol 1e-3"
    )]
    Diff {
        /// The checkpoint that the input options are for
        a: PathBuf,
        /// The one to compare it with
        b: PathBuf,
        /// Put A through this map first
        #[arg(long)]
        map: Option<PathBuf>,
        /// Apply that map from its right side to its left
        #[arg(long, requires = "map")]
        reverse: bool,
        /// Accept this absolute difference
        #[arg(long, default_value_t = 0.0, value_parser = amount)]
        atol: f64,
        /// Accept this difference, relative to B's value
        #[arg(long, default_value_t = 0.0, value_parser = amount)]
        rtol: f64,
        /// What to do when copies of a tensor differ
        #[arg(long, value_enum, default_value_t = Replicas::Equal)]
        replicas: Replicas,
        #[command(flatten)]
        from: From,
        #[command(flatten)]
        input: Input,
        #[command(flatten)]
        limits: Limits,
    },
    /// Write the map between two layouts of one model, from their values
    #[command(after_help = "Example:\n  mapc infer shards/ original/ -o new.map")]
    Infer {
        /// The checkpoint that the map starts from, and that the input options are for
        a: PathBuf,
        /// The same model in the other layout
        b: PathBuf,
        /// The map's file; without it, the map is printed
        #[arg(long, short, value_name = "MAP")]
        output: Option<PathBuf>,
        /// Replace that file
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        input: Input,
        #[command(flatten)]
        limits: Limits,
    },
    /// Show what a map or plan will do, given a config or a checkpoint
    #[command(
        after_help = "Examples:\n  mapc explain megatron.llama --config config.json --tp 2 --html plan.html\n  mapc explain my.map ckpt/ --element 'lm_head.weight[3,5]'"
    )]
    Explain {
        /// A .map file, a compiled .plan, or a name from `mapc list`
        map: PathBuf,
        /// A checkpoint to bind it to
        checkpoint: Option<PathBuf>,
        /// Go from the map's right side to its left
        #[arg(long)]
        reverse: bool,
        /// Show only where this element of the output comes from
        #[arg(long, value_name = "NAME[INDEX]")]
        element: Option<String>,
        /// Write a page that draws each tensor
        #[arg(long, value_name = "FILE")]
        html: Option<PathBuf>,
        #[command(flatten)]
        shape: Shape,
        #[command(flatten)]
        input: Input,
    },
    /// Format maps in place, keeping their comments
    Fmt {
        /// .map files, or folders of them
        #[arg(required = true)]
        paths: Vec<PathBuf>,
        /// Change nothing, and exit with 1 if a file is not formatted
        #[arg(long)]
        check: bool,
    },
    /// List the layouts and maps, built-in and your own
    List,
    /// Run the language server for .map files, on stdin and stdout; an editor starts it
    Lsp {
        /// Some editors add this, and it changes nothing
        #[arg(long, hide = true)]
        stdio: bool,
    },
    /// Print completions for a shell
    Completions {
        /// Which shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page, or write one for each command into a folder
    Man {
        /// Such as ~/.local/share/man/man1
        folder: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct From {
    /// Whose model class the input's tensors belong to; needed only where the files fit several
    #[arg(long, value_name = "FRAMEWORK")]
    pub from: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Replicas {
    /// Refuse copies that differ
    Equal,
    /// Take the first, and report by how much the others differ
    First,
}

#[derive(Args)]
#[command(next_help_heading = "Input")]
pub struct Input {
    /// The model's config in JSON or YAML, or a folder with it and a tokenizer; by default found near the checkpoint
    #[arg(long, value_name = "PATH")]
    config: Option<PathBuf>,
    /// The model that training started from: it supplies missing files, and its names and shapes are checked against
    #[arg(long, value_name = "FOLDER")]
    base: Option<PathBuf>,
    /// Take these tensors from the base where the checkpoint lacks them
    #[arg(long, value_name = "GLOB")]
    fill: Vec<String>,
    /// A config value, option or choice for the input
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    from_set: Vec<(String, Value)>,
    /// The input's tensor-parallel degree, where its files cannot tell
    #[arg(long, value_name = "N")]
    from_tp: Option<u32>,
    /// The same for pipeline stages
    #[arg(long, value_name = "N")]
    from_pp: Option<u32>,
    /// The same for expert ranks
    #[arg(long, value_name = "N")]
    from_ep: Option<u32>,
    /// The same for the experts' tensor-parallel degree
    #[arg(long, value_name = "N")]
    from_etp: Option<u32>,
    /// The same for any axis that the map declares
    #[arg(long, value_name = "NAME=N", value_parser = axis)]
    from_axis: Vec<(String, u32)>,
    /// The key in a trainer's dict under which the weights are
    #[arg(long, value_name = "KEY")]
    select: Option<String>,
    /// Carry over tensors that no rule claims
    #[arg(long, value_name = "GLOB")]
    keep: Vec<String>,
    /// Leave out tensors that no rule claims
    #[arg(long, value_name = "GLOB")]
    drop: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct Shape {
    /// Tensor-parallel degree
    #[arg(long, value_name = "N", default_value_t = 1)]
    tp: u32,
    /// Pipeline stages
    #[arg(long, value_name = "N", default_value_t = 1)]
    pp: u32,
    /// Expert-parallel degree
    #[arg(long, value_name = "N", default_value_t = 1)]
    ep: u32,
    /// Tensor-parallel degree of the experts [default: --tp]
    #[arg(long, value_name = "N")]
    etp: Option<u32>,
    /// The degree of any axis that the map declares
    #[arg(long, value_name = "NAME=N", value_parser = axis)]
    axis: Vec<(String, u32)>,
    /// Virtual stages in each pipeline stage
    #[arg(long, value_name = "N", default_value_t = 1)]
    vp: u32,
    /// A config value, option or choice for the output
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    set: Vec<(String, Value)>,
}

#[derive(Args)]
#[command(next_help_heading = "Resources")]
pub struct Limits {
    /// The most memory for buffers
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = size)]
    memory: u64,
    /// By default one for each core, up to 16, and more where storage keeps them waiting
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// cpu, cuda or cuda:N
    #[arg(long, default_value = "cpu", value_parser = parsed::<Device>)]
    device: Device,
}

#[derive(Args)]
#[command(next_help_heading = "Quantised weights and LoRA")]
pub struct Encoding {
    /// Write dense weights, in --dtype or else the config's
    #[arg(long)]
    dequantize: bool,
    /// Quantise the linear layers: fp8, fp8-ue8m0, fp8-channel or int4, and for GGUF q8_0 or q4_0
    #[arg(long, value_name = "SCHEME")]
    quantize: Option<String>,
    /// Quantise as this config or model is, and write its quantization_config
    #[arg(long, value_name = "PATH")]
    quantize_like: Option<PathBuf>,
    /// For an input with an adapter: `merge` it into the model, or write the `adapter` for PEFT
    #[arg(long, value_name = "WHAT", value_parser = parsed::<Lora>)]
    lora: Option<Lora>,
    /// The adapter_config.json, if none lies beside the checkpoint
    #[arg(long, value_name = "FILE", requires = "lora")]
    adapter_config: Option<PathBuf>,
    /// Which of the checkpoint's several adapters to take
    #[arg(long, value_name = "NAME", requires = "lora")]
    adapter_name: Option<String>,
}

#[derive(Args)]
pub struct Job {
    /// A folder, or for GGUF a file; by default a new one beside the input
    #[arg(long, short, value_name = "PATH", help_heading = "Output")]
    output: Option<PathBuf>,
    #[command(flatten)]
    shape: Shape,
    /// safetensors, torch or dcp, where the framework's usual store is not wanted; the manual lists the others
    #[arg(long)]
    format: Option<String>,
    /// Cast weights to float32, float16, bfloat16 or float64
    #[arg(long, value_parser = parsed::<DType>)]
    dtype: Option<DType>,
    /// Spare these tensors from --dtype, and from GGUF's --quantize
    #[arg(long, value_name = "GLOB")]
    keep_dtype: Vec<String>,
    /// Carry Adam's state too; DeepSpeed resumes from --format universal, and Megatron from fully_reshardable
    #[arg(long)]
    optimizer: bool,
    /// The largest file of a Hugging Face folder or a distributed checkpoint
    #[arg(long, value_name = "SIZE", default_value = "5GB", value_parser = size)]
    max_shard_size: u64,
    /// Check all that headers can tell, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Replace an earlier checkpoint at the output
    #[arg(long)]
    force: bool,
    /// Do not wait for the output to reach storage
    #[arg(long)]
    no_sync: bool,
    #[command(flatten)]
    input: Input,
    /// What to do when copies of a tensor differ
    #[arg(long, value_enum, default_value_t = Replicas::Equal)]
    replicas: Replicas,
    #[command(flatten)]
    limits: Limits,
    /// Share the work among the processes of torchrun, srun or mpirun
    #[arg(long)]
    distributed: bool,
    /// How long another worker may be silent
    #[arg(long, value_name = "SECONDS", default_value_t = 120.0, value_parser = amount)]
    timeout: f64,
    #[command(flatten)]
    encoding: Encoding,
}

fn setting(text: &str) -> Result<(String, Value), String> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.trim().into(), crate::format::config::scalar(value)))
}

fn size(text: &str) -> Result<u64, String> {
    parse_size::parse_size(text).map_err(|_| "write a size such as 256MiB or 5GB".into())
}

fn amount(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|amount| (0.0..1e15).contains(amount)).ok_or("write a number that is not negative".into())
}

fn parsed<T: std::str::FromStr<Err = crate::Error>>(text: &str) -> Result<T, String> {
    T::from_str(text)
        .map_err(|error| format!("{}; {}", error.message(), error.diagnostics()[0].help.as_deref().unwrap_or_default()))
}

fn axis(text: &str) -> Result<(String, u32), &'static str> {
    let parsed =
        text.split_once('=').and_then(|(name, degree)| Some((name.trim().into(), degree.trim().parse().ok()?)));
    parsed.ok_or("write an axis and its degree, as in etp=2")
}

fn axes(named: Vec<(String, u32)>, etp: Option<u32>) -> Result<Axes> {
    let mut axes = Axes::new();
    for (name, degree) in named.into_iter().chain(etp.map(|etp| ("etp".into(), etp))) {
        if let Some(other) = axes.insert(name.clone(), degree).filter(|other| *other != degree) {
            return Err(err!(Usage, "{name} is given as {other} and as {degree}").help("give one of them"));
        }
    }
    Ok(axes)
}

impl Input {
    pub fn fill(self, options: &mut Options) -> Result<()> {
        options.config = options.read_config(self.config.as_deref())?;
        (options.config_path, options.base, options.fill) = (self.config, self.base, self.fill);
        (options.from_tp, options.from_pp, options.from_ep) = (self.from_tp, self.from_pp, self.from_ep);
        options.from_axes = axes(self.from_axis, self.from_etp)?;
        (options.from_set, options.select, options.keep, options.drop) =
            (self.from_set.into_iter().collect(), self.select, self.keep, self.drop);
        Ok(())
    }
}

impl Shape {
    pub fn fill(self, options: &mut Options) -> Result<()> {
        options.axes = axes(self.axis, self.etp)?;
        (options.mesh, options.set) =
            (Mesh { tp: self.tp, pp: self.pp, ep: self.ep, vp: self.vp }, self.set.into_iter().collect());
        Ok(())
    }
}

impl Limits {
    pub fn fill(self, options: &mut Options) {
        (options.resources.memory, options.resources.threads, options.resources.device) =
            (self.memory, self.threads, self.device);
    }
}

impl Encoding {
    pub fn fill(self, options: &mut Options) -> Result<()> {
        (options.dequantize, options.quantize, options.quantize_like) =
            (self.dequantize, self.quantize, self.quantize_like);
        (options.lora, options.adapter_name) = (self.lora, self.adapter_name);
        options.adapter_config = options.read_config(self.adapter_config.as_deref())?;
        Ok(())
    }
}

impl Job {
    pub fn fill(self, options: &mut Options) -> Result<()> {
        let packs = self.encoding.quantize.as_deref().and_then(crate::format::gguf::blocks_named).is_some();
        if !self.keep_dtype.is_empty() && self.dtype.is_none() && !packs {
            return Err(
                err!(Usage, "--keep-dtype spares tensors from --dtype, which is not given").help("leave it out")
            );
        }
        self.shape.fill(options)?;
        self.limits.fill(options);
        self.encoding.fill(options)?;
        (options.output, options.format, options.dtype, options.optimizer) =
            (self.output, self.format, self.dtype, self.optimizer);
        (options.max_shard_size, options.dry_run, options.force, options.sync) =
            (self.max_shard_size, self.dry_run, self.force, !self.no_sync);
        (options.first_replica, options.timeout) =
            (self.replicas == Replicas::First, Duration::from_secs_f64(self.timeout));
        options.keep_dtype = self.keep_dtype;
        options.worker = if self.distributed { Worker::from_environment()? } else { Worker::ALONE };
        self.input.fill(options)
    }
}

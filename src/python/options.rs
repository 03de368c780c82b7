//! From Python's arguments to `Options`.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use super::parse;
use crate::compile::Settings;
use crate::mesh::Axes;
use crate::{Mesh, Options, Result, Worker};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Given {
    output: Option<PathBuf>,
    source: Option<String>,
    reverse: bool,
    maps: Vec<PathBuf>,
    from_tp: Option<u32>,
    from_pp: Option<u32>,
    from_ep: Option<u32>,
    from_axes: Axes,
    mesh: Mesh,
    axes: Axes,
    format: Option<String>,
    config: Option<Value>,
    config_path: Option<PathBuf>,
    base: Option<PathBuf>,
    fill: Vec<String>,
    from_set: Settings,
    select: Option<String>,
    set: Settings,
    keep: Vec<String>,
    drop: Vec<String>,
    first_replica: bool,
    dtype: Option<String>,
    keep_dtype: Vec<String>,
    dequantize: bool,
    quantize: Option<String>,
    quantize_like: Option<PathBuf>,
    lora: Option<String>,
    adapter_config: Option<Value>,
    adapter_name: Option<String>,
    optimizer: bool,
    max_shard_size: Option<Value>,
    dry_run: bool,
    force: bool,
    distributed: bool,
    device: Option<String>,
    sync: Option<bool>,
    timeout: Option<f64>,
    memory: Option<Value>,
    threads: Option<usize>,
    stream: usize,
}

pub fn options(text: &str) -> Result<Options> {
    let given: Given = parse(text)?;
    let size = |given: Option<Value>, default: u64| {
        given.map_or(Ok(default), |given| {
            parse_size::parse_size(crate::compile::value::show(&given))
                .map_err(|_| err!(Usage, "{given} is not a size such as 256MiB"))
        })
    };
    let mut options = Options {
        output: given.output,
        from: given.source,
        reverse: given.reverse,
        maps: given.maps,
        from_tp: given.from_tp,
        from_pp: given.from_pp,
        from_ep: given.from_ep,
        from_axes: given.from_axes,
        mesh: given.mesh,
        axes: given.axes,
        format: given.format,
        config: given.config,
        config_path: given.config_path,
        base: given.base,
        fill: given.fill,
        from_set: given.from_set,
        select: given.select,
        set: given.set,
        keep: given.keep,
        drop: given.drop,
        first_replica: given.first_replica,
        dtype: given.dtype.map(|name| name.parse()).transpose()?,
        keep_dtype: given.keep_dtype,
        dequantize: given.dequantize,
        quantize: given.quantize,
        quantize_like: given.quantize_like,
        lora: given.lora.map(|name| name.parse()).transpose()?,
        adapter_config: given.adapter_config,
        adapter_name: given.adapter_name,
        optimizer: given.optimizer,
        dry_run: given.dry_run,
        force: given.force,
        ..Options::default()
    };
    options.max_shard_size = size(given.max_shard_size, options.max_shard_size)?;
    options.sync = given.sync.unwrap_or(options.sync);
    if let Some(seconds) = given.timeout {
        options.timeout = Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX);
    }
    options.resources.memory = size(given.memory, options.resources.memory)?;
    (options.resources.threads, options.resources.stream) = (given.threads, given.stream);
    if let Some(device) = given.device {
        options.resources.device = device.parse()?;
    }
    if given.distributed {
        options.worker = Worker::from_environment()?;
    }
    Ok(options)
}

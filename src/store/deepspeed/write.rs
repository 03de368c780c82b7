//! Writes the model files, and a pipeline's layer files, for `engine.load_checkpoint(load_module_only=True)`.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::format::pickle::Py;
use crate::plan::Object;
use crate::store::{Content, OutputFile};

/// A name that begins with a number belongs in that layer's file.
fn in_layer(name: &str) -> Option<(u32, &str)> {
    let (layer, rest) = name.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

pub fn write(content: &Content) -> Result<Vec<OutputFile>> {
    let (mesh, step) = (content.mesh, content.step.unwrap_or(0));
    let tag = format!("global_step{step}");
    let is_pipeline =
        mesh.processes().flat_map(|rank| content.tensors_of(rank)).all(|(name, _)| in_layer(&name).is_some());
    if mesh.pp > 1 && !is_pipeline {
        return Err(err!(Usage, "DeepSpeed's pipeline needs every name to begin with its layer's number")
            .help("leave out --pp, or use --format torch"));
    }
    let (mut files, mut layers) = (Vec::new(), BTreeMap::<(u32, u32), Vec<(String, Py)>>::new());
    for (slice, rank) in mesh.processes().enumerate() {
        let state = content.take_state_dict(rank);
        for (name, value) in state.iter().filter(|_| is_pipeline) {
            in_layer(name).into_iter().for_each(|(layer, name)| {
                layers.entry((layer, rank.tp)).or_default().push((name.into(), value.clone()))
            });
        }
        layers.extend(
            content
                .objects_of(rank, Object::EmptyLayer)
                .filter_map(|layer| Some(((layer.parse().ok()?, rank.tp), vec![]))),
        );
        let fields = [
            ("module", if is_pipeline { Py::None } else { Py::dict(state) }),
            ("buffer_names", Py::List(vec![])),
            ("optimizer", Py::None),
            ("lr_scheduler", Py::None),
            ("param_shapes", Py::None),
            ("shared_params", Py::Dict(vec![])),
            ("skipped_steps", Py::Int(0)),
            ("global_steps", step.into()),
            ("dp_world_size", Py::Int(1)),
            ("mp_world_size", Py::Int((mesh.tp * mesh.pp).into())),
        ];
        files.push(OutputFile::torch(format!("{tag}/mp_rank_{slice:02}_model_states.pt"), &Py::dict(fields)));
    }
    let layer_file = |((layer, tp), state)| {
        OutputFile::torch(format!("{tag}/layer_{layer:02}-model_{tp:02}-model_states.pt"), &Py::dict::<String>(state))
    };
    files.extend(layers.into_iter().map(layer_file));
    files.push(OutputFile::bytes("latest", tag));
    Ok(files)
}

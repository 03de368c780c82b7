//! Runs the cases in `tests/language`. A case is a map after a line `#=== title`, with lines that say what it does:
//!
//! - `#: config JSON` and `#: mesh JSON`: what it is compiled for.
//! - `#: in NAME SHAPE [RANK]`: an input. Elements count up from 0 across all inputs; `#: again` repeats the last values.
//! - `#: out NAME SHAPE VALUES`: an output. The inverse must give the inputs back, unless there is `#: lossy`.
//! - `#: error TEXT`: one line for each error, in order. `TEXT` is fragments of it, separated by ` ... `.

use mapc::ndarray::ArrayD;
use mapc::{Live, Map, Mesh, Options, Plan, Rank, Slot};
use serde_json::Value;

type Tensors = Vec<(Slot, ArrayD<f32>)>;

fn run(plan: &Plan, inputs: &Tensors) -> mapc::Result<Tensors> {
    let live: Vec<Live> =
        inputs.iter().map(|(slot, array)| Live::new(&slot.name, array.view()).unwrap().on(slot.rank)).collect();
    let transform = plan.transform(&live, &Options::default())?;
    let blank = |shape: &[u64]| ArrayD::zeros(shape.iter().map(|&size| size as usize).collect::<Vec<_>>());
    let mut outputs: Tensors = transform.outputs().map(|(slot, _, shape)| (slot.clone(), blank(shape))).collect();
    let targets =
        outputs.iter_mut().map(|(slot, array)| Live::new_mut(&slot.name, array.view_mut()).unwrap().on(slot.rank));
    transform.run(&mut targets.collect::<Vec<_>>())?;
    Ok(sorted(outputs))
}

fn sorted(mut tensors: Tensors) -> Tensors {
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    tensors
}

fn check(title: &str, text: &str) {
    let (mut config, mut mesh, mut is_lossy) = (Value::Null, serde_json::json!(Mesh::WHOLE), false);
    let (mut inputs, mut outputs, mut errors, mut next, mut last) = (Tensors::new(), Tensors::new(), Vec::new(), 0, 0);
    for line in text.lines().filter_map(|line| line.strip_prefix("#: ")) {
        let (keyword, rest) = line.split_once(' ').unwrap_or((line, ""));
        let (name, values) = rest.split_once(' ').unwrap_or_default();
        let values: Vec<Value> = serde_json::Deserializer::from_str(values).into_iter().map_while(Result::ok).collect();
        let shape = || serde_json::from_value::<Vec<usize>>(values[0].clone()).unwrap();
        match keyword {
            "config" => config = serde_json::from_str(rest).unwrap(),
            "mesh" => {
                mesh.as_object_mut().unwrap().extend(serde_json::from_str::<serde_json::Map<_, _>>(rest).unwrap())
            }
            "again" => next = last,
            "lossy" => is_lossy = true,
            "error" => errors.push(rest),
            "in" => {
                let rank: Rank =
                    values.get(1).map_or(Rank::default(), |rank| serde_json::from_value(rank.clone()).unwrap());
                (last, next) = (next, next + shape().iter().product::<usize>());
                inputs.push((
                    Slot::new(name, rank),
                    ArrayD::from_shape_vec(shape(), (last..next).map(|n| n as f32).collect()).unwrap(),
                ));
            }
            "out" => outputs.push((
                name.into(),
                ArrayD::from_shape_vec(shape(), serde_json::from_value(values[1].clone()).unwrap()).unwrap(),
            )),
            other => panic!("{title}: unknown line `{other}`"),
        }
    }
    let plan = Map::parse(text)
        .and_then(|map| Plan::compile(&map, &config, serde_json::from_value(mesh).unwrap(), &Default::default()));
    match plan.clone().and_then(|plan| run(&plan, &inputs)) {
        Ok(got) => {
            assert!(errors.is_empty(), "{title}: no error");
            assert_eq!(got, sorted(outputs), "{title}");
            if !is_lossy {
                assert_eq!(
                    run(&plan.unwrap().inverse(), &got).unwrap_or_else(|error| panic!("{title}: {error}")),
                    sorted(inputs),
                    "{title}"
                );
            }
        }
        Err(error) => {
            let found: Vec<String> =
                error.diagnostics().iter().filter(|one| !one.is_warning).map(|one| one.render(false)).collect();
            let is_described =
                |(found, wanted): (&String, &&str)| wanted.split(" ... ").all(|fragment| found.contains(fragment));
            assert!(found.len() == errors.len() && found.iter().zip(&errors).all(is_described), "{title}:\n{error}");
        }
    }
}

#[test]
fn every_case_does_what_it_says() {
    let mut failures = 0;
    for entry in std::fs::read_dir("tests/language").unwrap() {
        let text = std::fs::read_to_string(entry.unwrap().path()).unwrap();
        assert!(text.contains("#=== "));
        for (title, case) in text.split("#=== ").filter_map(|case| case.split_once('\n')) {
            failures += usize::from(std::panic::catch_unwind(|| check(title, case)).is_err());
        }
    }
    assert_eq!(failures, 0);
}

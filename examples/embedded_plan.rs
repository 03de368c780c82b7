//! A trainer with its plan compiled in: `cargo run --example embedded_plan`.
//!
//! The plan comes from `mapc compile collie.llama --config examples/collie-llama --tp 2 -o examples/llama.plan`.

use mapc::ndarray::ArrayD;
use mapc::{Live, Options, Plan, Rank, SaveId};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (plan, options) = (Plan::from_bytes(include_bytes!("llama.plan"))?, Options::default());
    let step = tempfile::tempdir()?;

    // Each rank would be a process of its own.
    for rank in (0..plan.mesh().tp).map(|tp| Rank { tp, ..Rank::default() }) {
        let zeros = |shape: Vec<u64>| ArrayD::<f32>::zeros(shape.iter().map(|&size| size as usize).collect::<Vec<_>>());
        let mut model: Vec<_> = plan.tensors(rank).into_iter().map(|(slot, shape)| (slot.name, zeros(shape))).collect();

        let live = model.iter_mut().map(|(name, array)| Live::new_mut(name, array.view_mut()));
        plan.load("examples/collie-llama", &mut live.collect::<Result<Vec<_>, _>>()?, rank, &options)?;

        model.iter_mut().for_each(|(_, array)| *array *= 0.99);

        let live = model.iter().map(|(name, array)| Live::new(name, array.view()));
        plan.save(step.path(), &live.collect::<Result<Vec<_>, _>>()?, rank.into(), &SaveId::named(1), &options)?;
    }
    let report = plan.finish(step.path(), &SaveId::named(1), &options)?.ok_or("another process finished it")?;
    assert_eq!(report.tensors, 39);
    println!("{report}");
    Ok(())
}

#[test]
fn it_runs() {
    main().unwrap();
}

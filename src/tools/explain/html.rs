//! A self-contained page that draws how each kind of tensor is put together.

use indexmap::{IndexMap, IndexSet};

use super::Explanation;
use crate::error::{Result, printable};
use crate::plan::{Circuit, Symbol};
use crate::tensor::Tensor;
use crate::text;
use crate::view::unravel;

/// A larger tensor is sampled down to this many rows and columns.
const CELLS: u64 = 64;
const STYLE: &str = "
:root { color-scheme: light dark }
body { font: 15px/1.45 system-ui, sans-serif; margin: 2rem auto; max-width: 76rem; padding: 0 1rem }
code, h3, li, td { font-family: ui-monospace, monospace; font-size: 13px; overflow-wrap: anywhere }
main { display: grid; grid-template-columns: repeat(auto-fill, minmax(22rem, 1fr)); gap: 1rem }
section { border: 1px solid #8885; border-radius: 8px; padding: .8rem 1rem }
h3 { margin: 0 } p { margin: .3rem 0 } small { opacity: .75 }
svg { display: block; width: 100%; margin: .5rem 0; shape-rendering: crispEdges }
ul { list-style: none; margin: 0; padding: 0 } td { padding-right: 1rem }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em }
";

fn escape(text: &str) -> String {
    printable(text).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}

/// One hue for each source, darker further into it. Padding is grey.
fn colour(source: Option<usize>, depth: f64) -> String {
    source
        .map_or("#999".into(), |source| format!("hsl({} 62% {:.0}%)", (205 + source * 137) % 360, 80.0 - 46.0 * depth))
}

impl Explanation {
    pub fn html(&self) -> Result<String> {
        let mut kinds = IndexMap::new();
        for (slot, tensor) in self.circuit.symbolic()? {
            kinds.entry(text::folded(&slot.name)).or_insert((slot, tensor, 0)).2 += 1;
        }
        let mut pictures = String::new();
        for (slot, tensor, count) in kinds.values().filter(|(_, tensor, _)| tensor.view.elements() > 0) {
            let others = if *count > 1 { format!(", and {} like it", count - 1) } else { String::new() };
            let name = escape(&self.circuit.outputs.mesh.label(slot));
            pictures += &format!(
                "<section><h3>{name}</h3><small>{:?}{others}</small>{}</section>\n",
                tensor.shape(),
                picture(&self.circuit, tensor)
            );
        }
        let rules = self.rules.iter().map(|section| {
            let steps: String = section
                .steps
                .iter()
                .map(|line| format!("<tr><td>{}<td>{}", escape(&line.operation), line.shown()))
                .collect();
            format!(
                "<section><h3>{}</h3><p><small>{}</small><table>{steps}</table></section>\n",
                escape(&section.rule),
                section.verdict()
            )
        });
        let title = escape(&self.title);
        Ok(format!(
            "<!doctype html>\n<html lang=\"en\"><meta charset=\"utf-8\"><meta name=\"viewport\" content=\"width=device-width\">\n\
             <title>{title}</title><style>{STYLE}</style>\n<h1>{title}</h1>\n\
             <p>Each picture is one output. A colour is one input, and darkens from that input's first row to its last.\n\
             <main>{pictures}</main>\n<h2>Rules</h2>\n<main>{}</main></html>\n",
            rules.collect::<String>()
        ))
    }
}

fn picture(circuit: &Circuit, tensor: &Tensor<Symbol>) -> String {
    let (shape, elements) = (tensor.shape(), tensor.view.elements());
    let width = shape.last().copied().unwrap_or(1);
    let (height, is_vector) = (elements / width, shape.len() < 2);
    let mut sources = IndexSet::new();
    // The source, its row, and how far into the source that is.
    let mut origin = |flat: u64| {
        let (term, offset) = tensor.view.locate(&unravel(flat, shape))?;
        let Symbol::Input(input) = term.data else { return None };
        let stored = &circuit.shapes[circuit.inputs.tensors[input].1];
        let row_length = if stored.len() < 2 { 1 } else { stored[stored.len() - 1] };
        Some((
            sources.insert_full(input).0,
            offset / row_length,
            (offset / row_length * row_length) as f64 / stored.iter().product::<u64>() as f64,
        ))
    };
    let (rows, columns, mut cells) = (height.min(CELLS), width.min(CELLS), String::new());
    for row in 0..rows {
        let at = |column: u64| {
            row * (height / rows) * width + row * (height % rows) / rows * width + column * width / columns
        };
        let line: Vec<String> = (0..columns)
            .map(|column| {
                origin(at(column)).map_or(colour(None, 0.0), |(source, _, depth)| colour(Some(source), depth))
            })
            .collect();
        let mut left = 0;
        for run in line.chunk_by(|a, b| a == b) {
            cells +=
                &format!("<rect x=\"{left}\" y=\"{row}\" width=\"{}\" height=\"1\" fill=\"{}\"/>", run.len(), run[0]);
            left += run.len();
        }
    }
    let first_rows: Vec<u64> = (0..height.min(8)).filter_map(|row| Some(origin(row * width)?.1)).collect();
    let is_shuffled = !is_vector && first_rows.array_windows().any(|[a, b]| *b != a + 1 && b != a);
    let order = if is_shuffled {
        format!("<p><small>It begins with the input's rows {}.</small></p>", text::list(first_rows, 8))
    } else {
        String::new()
    };
    let legend = sources.iter().enumerate().take(16).map(|(source, &input)| {
        let (slot, wire) = &circuit.inputs.tensors[input];
        format!(
            "<li><i style=\"background:{}\"></i>{} {:?}",
            colour(Some(source), 0.5),
            escape(&circuit.inputs.mesh.label(slot)),
            circuit.shapes[*wire]
        )
    });
    let pixels = if is_vector { 24 } else { 160 };
    format!(
        "<svg viewBox=\"0 0 {columns} {rows}\" height=\"{pixels}\" preserveAspectRatio=\"none\" role=\"img\">{cells}</svg>{order}<ul>{}</ul>",
        legend.collect::<String>()
    )
}

//! What built-in maps do at several meshes, as digests. A change to a map's text must leave them as they are.
//!
//! They show change, and the corpus shows what is right. `UPDATE_EXPECT=1` rewrites them.

use std::collections::BTreeMap;

use ndarray::ArrayD;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::plan::{Circuit, Object};
use crate::{Live, Map, Mesh, Options, Plan, Rank, Slot, stored};

const MESHES: [[u32; 4]; 6] = [[1, 1, 1, 1], [2, 1, 1, 1], [4, 2, 1, 1], [2, 2, 2, 1], [1, 3, 3, 1], [2, 2, 1, 3]];

/// The families that one config suits. The others are held by their proofs in `tests/families`.
const FAMILIES: &str = "bloom chatglm chatglm2 deepseek_v3 gpt2 internlm internlm2 llama mistral mixtral moss moss_moon opt \
                        qwen2 qwen3 qwen3_moe qwen3_vl";

/// One config with every family's spellings.
fn config(changes: &Value) -> Value {
    let mut config = json!({
        "hidden_size": 32, "n_embd": 32, "num_hidden_layers": 12, "n_layer": 12, "num_layers": 12,
        "num_attention_heads": 4, "n_head": 4, "num_key_value_heads": 4, "head_dim": 8, "kv_channels": 8,
        "intermediate_size": 20, "ffn_dim": 20, "ffn_hidden_size": 20, "inner_hidden_size": 20, "n_inner": 20,
        "vocab_size": 28, "padded_vocab_size": 28, "n_positions": 6, "max_position_embeddings": 6,
        "num_local_experts": 6, "num_experts": 6, "moe_intermediate_size": 12, "tie_word_embeddings": false,
        "n_routed_experts": 6, "first_k_dense_replace": 1, "q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 5,
        "qk_rope_head_dim": 2, "v_head_dim": 3, "norm_topk_prob": true,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config["text_config"] = config.clone();
    config["vision_config"] = json!({
        "depth": 2, "hidden_size": 8, "intermediate_size": 12, "num_heads": 4, "patch_size": 2, "out_hidden_size": 32,
        "num_position_embeddings": 4, "deepstack_visual_indexes": [0, 1],
    });
    config
}

fn variations(framework: &str) -> Vec<(Value, Value)> {
    let mut all =
        vec![(json!({}), json!({})), (json!({"tie_word_embeddings": true, "num_key_value_heads": 2}), json!({}))];
    if framework == "megatron" {
        all.extend([
            (json!({"attention_bias": true, "mlp_bias": true}), json!({"transformer_impl": "local"})),
            (json!({}), json!({"rotary_interleaved": true, "layernorm_zero_centered_gamma": true})),
            (json!({}), json!({"ckpt_format": "torch_dist"})),
            (json!({}), json!({"ckpt_format": "torch_dist", "hetereogenous_dist_checkpoint": true})),
            (json!({}), json!({"ckpt_format": "torch_dist", "transformer_impl": "local"})),
            (json!({}), json!({"moe_grouped_gemm": true, "decoder_first_pipeline_num_layers": 6})),
        ]);
    }
    all
}

fn zeros(shape: &[u64]) -> ArrayD<f32> {
    ArrayD::zeros(shape.iter().map(|&size| size as usize).collect::<Vec<_>>())
}

/// The framework's tensors for a model whose elements all differ, and its entries that are no tensors.
fn describe(name: &str, config: &Value, mesh: Mesh, settings: &Value) -> crate::Result<String> {
    let plan = Plan::compile(&Map::open(name)?, config, mesh, settings.as_object().unwrap())?;
    let layout = Map::open(format!("hf.{}", name.split_once('.').unwrap().1))?;
    let whole = Plan::compile(&layout, config, Mesh::WHOLE, &Default::default())?.tensors(Rank::default());
    let mut model: BTreeMap<Slot, _> = whole.into_iter().map(|(slot, shape)| (slot, zeros(&shape))).collect();
    for (element, count) in model.values_mut().flatten().zip(1..) {
        *element = count as f32;
    }
    let inputs: Vec<Live> = model.iter().map(|(slot, array)| Live::new(&slot.name, array.view()).unwrap()).collect();
    let transform = plan.inverse().transform(&inputs, &Options::default())?;
    let mut shards: BTreeMap<Slot, _> =
        transform.outputs().map(|(slot, _, shape)| (slot.clone(), zeros(shape))).collect();
    let targets =
        shards.iter_mut().map(|(slot, array)| Live::new_mut(&slot.name, array.view_mut()).unwrap().on(slot.rank));
    transform.run(&mut targets.collect::<Vec<_>>())?;

    let mut text = String::new();
    for (slot, array) in &shards {
        let values = Sha256::digest(bytemuck::cast_slice::<f32, u8>(array.as_slice().unwrap()));
        text += &format!("{slot:?} {:?} {:?}\n", array.shape(), values.as_slice());
    }
    check_shares(&plan)?;
    let kind = |object| if object == Object::None { "none" } else { "empty_layer" };
    let objects = plan.whole()?.unwrap().outputs.objects.iter();
    let mut objects: Vec<_> =
        objects.map(|(slot, object)| json!([stored::Slot::from(slot), kind(*object)]).to_string()).collect();
    objects.sort();
    Ok(text + &objects.concat())
}

/// What each output of `rank` is made of, and its other entries.
fn part_of(circuit: &Circuit, rank: Rank) -> impl PartialEq + use<> {
    let is_own = |slot: &Slot| Rank { vp: 0, ..slot.rank } == rank;
    let mut tensors = circuit.fingerprints().unwrap();
    tensors.retain(|slot, _| is_own(slot));
    (tensors, circuit.outputs.objects.iter().filter(|(slot, _)| is_own(slot)).cloned().collect::<Vec<_>>())
}

/// A rank that builds only its share gets what it would of the whole.
fn check_shares(plan: &Plan) -> crate::Result<()> {
    let ranks = plan.ranks();
    let shares =
        [ranks[ranks.len() / 3], ranks[ranks.len() - 1]].map(|rank| (rank, plan.share(rank).unwrap().unwrap()));
    for (rank, share) in shares {
        assert_eq!(share.needs.is_some(), plan.mesh() != Mesh::WHOLE);
        assert!(
            part_of(&share.circuit, rank) == part_of(plan.whole()?.unwrap(), rank),
            "{rank:?} of {}",
            plan.map.name
        );
    }
    Ok(())
}

#[test]
fn the_built_in_maps_do_what_they_did() {
    let (mut paths, mut lines) = (Vec::new(), String::new());
    for family in FAMILIES.split(' ') {
        paths.extend(std::fs::read_dir(format!("mappings/{family}")).unwrap().map(|entry| entry.unwrap().path()));
    }
    paths.sort();
    for path in paths {
        let framework = path.file_stem().unwrap().to_str().unwrap();
        let name = format!("{framework}.{}", path.parent().unwrap().file_name().unwrap().display());
        for (number, (changes, settings)) in variations(framework).iter().enumerate() {
            let mut digests = Vec::new();
            for [tp, pp, ep, vp] in &MESHES[..if framework == "hf" { 1 } else { MESHES.len() }] {
                digests.push(
                    match describe(&name, &config(changes), Mesh { tp: *tp, pp: *pp, ep: *ep, vp: *vp }, settings) {
                        Ok(text) => Sha256::digest(text)[..4].iter().map(|byte| format!("{byte:02x}")).collect(),
                        Err(_) => "refused".to_owned(),
                    },
                );
            }
            assert!(number > 0 || digests[0] != "refused", "{name} needs more of the config");
            lines += &format!("{name} {number}: {}\n", digests.join(" "));
        }
    }
    expect_test::expect_file!["../../tests/fingerprints.txt"].assert_eq(&lines);
}

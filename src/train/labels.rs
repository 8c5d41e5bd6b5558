//! What a network's spans are about.

use std::collections::HashMap;

use super::LayerPlan;
use crate::Result;
use crate::nn::Blueprint;
use crate::profile::{Labels, Layer, Recording};

/// Adds the layers and the buckets to `recording`. `fastest` is the plan that `--sync auto` makes.
pub(super) fn add(
    recording: &mut Recording,
    blueprint: &Blueprint,
    [plan, fastest]: [&[LayerPlan]; 2],
) -> Result<Labels> {
    let plans: HashMap<_, _> = plan.iter().zip(fastest).map(|it| (&it.0.layer, it)).collect();
    let (mut named, mut members) = (HashMap::new(), vec![Vec::new(); blueprint.buckets.len()]);
    let mut stages = Vec::new();
    for stage in &blueprint.stages {
        // A transpose has the name of the layer that needs it.
        let label = *named.entry(&stage.name).or_insert_with(|| {
            let layer = Layer::new(&stage.name);
            recording.add_layer(match plans.get(&stage.name) {
                Some((now, best)) => layer.with_sync(now.sync).with_cheaper(best.sync, best.bytes),
                None => layer,
            })
        });
        stages.push(label);
        if let Some(slot) =
            stage.slot.as_ref().filter(|it| blueprint.buckets[it.bucket].reduce.is_some())
        {
            let len = slot.weight.len() + slot.bias.as_ref().map_or(0, |bias| bias.len());
            members[slot.bucket].push((label, len as u64));
        }
    }
    let bucket =
        |layers: &Vec<_>| (!layers.is_empty()).then(|| recording.add_bucket(layers)).transpose();
    Ok(Labels { stages, buckets: members.iter().map(bucket).collect::<Result<_>>()? })
}

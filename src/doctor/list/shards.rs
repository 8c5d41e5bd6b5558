//! What a sharded layer needs of a GPU.

use super::{Case, case};
use crate::ops::Activation::{LeakyRelu, Relu, Sigmoid};
use crate::ops::{Linear, Slices};

pub fn cases() -> Vec<Case> {
    let slices = |[rows, width, ranks]: [usize; 3]| {
        let name = format!("shard/{rows}×{width} among {ranks}");
        case(name, move |maker| maker.slices(rows, Slices::new(width, ranks)))
    };
    let sums = |[batch, ins, outs]: [usize; 3]| {
        let name = format!("shard/partial sums, {batch}×{ins} to {outs}");
        case(name, move |maker| maker.partial_sums(Linear::new(batch, ins, outs)?)).of_matrices()
    };
    let finish = |op, len| case(format!("shard/{op:?} of {len}"), move |m| m.finish_sums(op, len));

    let cuts = [[0, 8, 2], [3, 2, 5], [5, 24, 1], [37, 67, 3], [9, 26, 3], [19, 1000, 3]];
    let mut cases = Vec::from(cuts.map(slices));
    cases.extend([[0, 8, 8], [3, 136, 24], [19, 37, 23], [24, 40, 16]].map(sums));
    let activations = [Relu, LeakyRelu(0.2), LeakyRelu(-0.5), Sigmoid].map(Some);
    cases.extend(activations.into_iter().chain([None]).map(|op| finish(op, 1003)));
    cases.extend([
        slices([3, 32, 2]).unaligned(),
        slices([3, 32, 2]).refusal(),
        sums([3, 8, 8]).refusal(),
        finish(Some(Relu), 8).refusal(),
        slices([64, 131_072, 3]).large(),
    ]);
    cases.into_iter().map(Case::gpu_only).collect()
}

//! Products with their tiles fixed. Other cases take the tile that suits their shape, which for a small
//! one is seldom the large.

use super::matrices::{ORDERS, layer, product};
use super::{Case, conv};
use crate::doctor::TileSize;
use crate::doctor::products::Wanted;
use crate::ops::Activation::{LeakyRelu, Sigmoid};
use crate::ops::{Conv2d, Gemm};

pub fn cases() -> Vec<Case> {
    let in_both = [TileSize::Large, TileSize::Small].into_iter().flat_map(|size| {
        let cases = matrices().into_iter().map(Case::of_matrices).chain(convs());
        cases.map(move |case| case.with_tiles(size))
    });
    in_both.chain(for_hopper().into_iter().map(Case::hopper_only)).collect()
}

/// Rows are whole sectors in the first of each order, so that the simulator can judge the loads.
fn matrices() -> Vec<Case> {
    let mut cases = Vec::new();
    for (order, a, b) in ORDERS {
        let of = |m, n, k| Gemm::builder(m, n, k).transpose_a(a).transpose_b(b);
        cases.push(product(&format!("tiles, {order}"), of(144, 80, 208)));
        let across = of(24, 264, 168).alpha(-0.7).beta(1.3);
        cases.push(product(&format!("tiles across, {order}"), across));
    }
    cases.extend([
        product("split tiles", Gemm::builder(16, 24, 1032).batch(2)).exact(),
        layer("tiles across, leaky", [40, 72, 264], Some(LeakyRelu(0.2)), Wanted::ALL),
    ]);
    cases
}

/// Channels are whole sectors in the first two.
fn convs() -> Vec<Case> {
    let (of, same, one) = (Conv2d::builder, conv::same, conv::conv);
    vec![
        one("tiles, narrow", same([2, 48, 9, 11], 48)),
        one("tiles, wide", of([1, 80, 13, 15], 80, [2, 2]).padding([0, 1])),
        one("tiles, wide, stride 2", same([1, 72, 13, 12], 72).stride([2, 2])),
        one("tiles of input channels", of([1, 200, 5, 6], 136, [1, 2])),
        one("tiles of output channels", of([1, 136, 5, 6], 200, [2, 1])),
        one("split groups", same([1, 128, 3, 3], 128).groups(2)).exact(),
    ]
}

/// What only the GEMM for compute capability 9.0 has: a longer ring, and blocks of several tiles.
fn for_hopper() -> Vec<Case> {
    let mut cases = Vec::new();
    for size in [TileSize::Large, TileSize::Small] {
        let mut add = |case: Case| cases.push(case.with_tiles(size));
        for (order, a, b) in ORDERS {
            let of = Gemm::builder(144, 272, 464).transpose_a(a).transpose_b(b);
            add(product(&format!("round the ring, {order}"), of.alpha(0.5)));
        }
        // Any such GPU has fewer multiprocessors than this.
        let many = Gemm::builder(16, 72, 16).batch(150);
        add(product("more tiles than blocks", many));
        add(product("more tiles than blocks, adding", many.beta(1.0)));
        add(product("shared A", Gemm::builder(24, 40, 48).batch(3).batch_strides([0, 1920, 960])));
        add(product(
            "a ragged C",
            Gemm::builder(24, 43, 48).transpose_b(true).row_strides([48; 3]),
        ));
        add(layer("every band, sigmoid", [24, 16, 264], Some(Sigmoid), Wanted::ALL));
        add(product("many tiles each", Gemm::builder(2056, 4104, 328).transpose_b(true)).large());
    }
    cases
}

//! GEMM and linear layers.

use super::{Case, case};
use crate::doctor::products::Wanted;
use crate::ops::Activation::{LeakyRelu, Relu, Sigmoid};
use crate::ops::{Activation, Gemm, GemmBuilder, Linear};

/// Each pair of operand orders, named for the index that runs along a stored row of A and of B.
pub const ORDERS: [(&str, bool, bool); 4] =
    [("kk", false, true), ("kn", false, false), ("mk", true, true), ("mn", true, false)];

pub fn product(name: &str, builder: GemmBuilder) -> Case {
    case(format!("gemm/{name}"), move |maker| maker.gemm(builder.build()?))
}

pub fn gemm() -> Vec<Case> {
    let mut cases = Vec::new();
    for (order, a, b) in ORDERS {
        let of = |m, n, k| Gemm::builder(m, n, k).transpose_a(a).transpose_b(b);
        let one = |name: &str, builder| product(&format!("{name}, {order}"), builder);
        cases.extend([
            one("tiles down", of(1160, 136, 8)),
            one("tiles of odd sizes", of(131, 67, 77)),
            // Rows are aligned, but end within a 16-byte access.
            one("padded rows", of(37, 43, 171).row_strides([176, 184, 48]).beta(0.5)),
            one("one tile deep", of(16, 16, 16)),
            one("batch", of(24, 40, 48).batch(3)),
            one("split", of(24, 40, 4104).alpha(0.5).beta(-2.0)).exact(),
            one("split at odd sizes", of(11, 13, 2501)).exact(),
            one("split batch", of(16, 24, 2056).batch(2)).exact(),
            one("one column", of(150, 1, 300)),
            one("thin and long", of(3, 24, 20_008).beta(1.0)).exact(),
            one("thin at odd sizes", of(5, 131, 1031).alpha(1.5)),
            one("thin, two warps to a sum", of(4, 21, 520)),
            one("thin batch", of(2, 40, 64).batch(3)),
            one("shallow at odd sizes", of(35, 1031, 3).beta(-1.0)),
            one("shallow batch", of(24, 264, 2).batch(3)),
            one("tiles", of(24, 16, 40).beta(1.0)).unaligned(),
            one("thin", of(8, 24, 40).beta(1.0)).unaligned(),
            one("shallow", of(16, 256, 8).beta(1.0)).unaligned(),
            one("square", of(1000, 1016, 1032)).large(),
        ]);
        for few in 1..=8 {
            cases.push(one(&format!("{few} rows"), of(few, 136, 264)));
            cases.push(one(&format!("depth {few}"), of(40, 264, few)));
        }
    }
    let of = Gemm::builder;
    let side_by_side = of(20, 24, 40).batch(3).row_strides([40, 24, 80]);
    cases.extend([
        product("one element", of(1, 1, 1)),
        product("no rows", of(0, 8, 8)),
        product("no columns", of(16, 0, 8)),
        product("no products", of(16, 8, 8).batch(0)),
        product("no depth", of(20, 24, 0)),
        product("no depth, scaling C", of(3, 24, 0).beta(2.0)),
        product("alpha of 0 reads neither factor", of(20, 24, 40).alpha(0.0).beta(0.5)),
        product("odd strides", of(20, 24, 40).row_strides([41, 27, 25]).batch(2)),
        product("odd batch strides", of(16, 16, 16).batch(3).batch_strides([257, 258, 259])),
        product("shared B, results side by side", side_by_side.batch_strides([800, 0, 24])),
        product("batch past 65,535", of(1, 2, 1).batch(66_000)).large(),
        product("tall", of(140_000, 8, 16)).large(),
        product("one row of the discriminator's depth", of(1, 64, 131_072).transpose_b(true))
            .exact()
            .large(),
        product("tiles", of(16, 16, 16)).refusal(),
    ]);
    cases
}

pub fn layer(
    name: &str,
    sizes: [usize; 3],
    activation: Option<Activation>,
    wanted: Wanted,
) -> Case {
    let [batch, ins, outs] = sizes;
    case(format!("linear/{name}"), move |maker| {
        maker.linear(Linear { activation, ..Linear::new(batch, ins, outs)? }, wanted)
    })
}

pub fn linear() -> Vec<Case> {
    const ALL: Wanted = Wanted::ALL;
    let (leaky, adding) = (Some(LeakyRelu(0.2)), Wanted { accumulate: true, ..ALL });
    let mut cases = Vec::new();
    for (path, sizes) in [
        ("tiles", [40, 136, 72]),
        ("odd sizes", [19, 37, 23]),
        ("thin", [2, 264, 72]),
        ("thin at odd sizes", [7, 259, 21]),
        ("one output", [12, 264, 1]),
    ] {
        let one =
            |name, activation, wanted| layer(&format!("{path}, {name}"), sizes, activation, wanted);
        cases.extend([
            one("plain", None, ALL),
            one("leaky", leaky, ALL),
            one("steep, adding", Some(LeakyRelu(3.0)), adding),
            one("ReLU, no bias", Some(Relu), Wanted { bias: false, ..ALL }),
            one("sigmoid", Some(Sigmoid), ALL),
            one("negative slope", Some(LeakyRelu(-0.5)), ALL).exact(),
        ]);
    }
    let exactly_leaky = Some(LeakyRelu(0.25));
    cases.extend([
        layer("only dx", [20, 24, 40], leaky, Wanted { weight: false, ..ALL }),
        layer("only the parameters", [20, 24, 40], leaky, Wanted { input: false, ..ALL }),
        layer("thin, only dx", [3, 24, 40], leaky, Wanted { weight: false, ..ALL }),
        layer("thin, only the parameters", [3, 24, 40], leaky, Wanted { input: false, ..ALL }),
        layer("no samples", [0, 24, 40], leaky, ALL),
        layer("no samples, adding", [0, 24, 40], leaky, adding),
        layer("split inputs", [12, 2568, 16], exactly_leaky, ALL).exact(),
        layer("split outputs", [12, 16, 2568], exactly_leaky, ALL).exact(),
        layer("split samples", [2568, 16, 24], exactly_leaky, adding).exact(),
        layer("thin, split inputs", [2, 16_392, 16], exactly_leaky, ALL).exact(),
        layer("thin, split outputs", [2, 16, 4104], exactly_leaky, ALL).exact(),
        layer("tiles", [16, 24, 16], leaky, adding).unaligned(),
        layer("thin", [2, 256, 16], leaky, adding).unaligned(),
        layer("tiles", [16, 24, 16], leaky, ALL).refusal(),
        layer("batch of 140,000", [140_000, 1, 1], exactly_leaky, ALL).exact().large(),
        layer("the discriminator's inputs", [2, 131_072, 64], exactly_leaky, ALL).exact().large(),
        layer("a hidden layer", [256, 1024, 1024], leaky, ALL).large(),
    ]);
    cases
}

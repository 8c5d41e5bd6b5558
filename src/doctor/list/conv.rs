//! Convolutions. Each case runs all three passes.

use super::{Case, case};
use crate::doctor::products::Wanted;
use crate::ops::{Conv2d, Conv2dBuilder, Layout};

fn passes(name: &str, builder: Conv2dBuilder, wanted: Wanted) -> Case {
    case(format!("conv/{name}"), move |maker| maker.conv(builder.build()?, wanted))
}

pub fn conv(name: &str, builder: Conv2dBuilder) -> Case {
    passes(name, builder, Wanted::ALL)
}

fn winograd(name: &str, builder: Conv2dBuilder) -> Case {
    case(format!("conv/Winograd, {name}"), move |maker| maker.winograd(builder.build()?)).winograd()
}

/// A 3×3 kernel that keeps the image's size.
pub fn same(input: [usize; 4], out_channels: usize) -> Conv2dBuilder {
    Conv2d::builder(input, out_channels, [3, 3]).padding([1, 1])
}

pub fn cases() -> Vec<Case> {
    let (of, adding) = (Conv2d::builder, Wanted { accumulate: true, ..Wanted::ALL });
    let mut cases = Vec::new();
    // Channels that fill 16-byte accesses, channels that do not, and one channel to a group.
    for (path, ins, outs, groups) in
        [("aligned", 16, 24, 1), ("odd", 5, 7, 1), ("depthwise", 24, 24, 24)]
    {
        let shaped = |[batch, height, width]: [usize; 3], kernel| {
            of([batch, ins, height, width], outs, kernel).groups(groups)
        };
        let one = |name, builder| conv(&format!("{path}, {name}"), builder);
        let plain = shaped([2, 5, 6], [3, 3]).padding([1, 1]);
        cases.extend([
            one("stride 2", shaped([2, 9, 8], [3, 3]).stride([2, 2]).padding([1, 1])),
            one("nothing square", shaped([1, 11, 9], [2, 3]).stride([3, 2]).padding([0, 2])),
            one("stride past the kernel", shaped([1, 8, 9], [1, 2]).stride([2, 3])),
            one("twelve phases", shaped([1, 13, 10], [5, 3]).stride([4, 3])),
            one("dilated", shaped([1, 9, 10], [3, 2]).dilation([2, 3]).padding([2, 1])),
            one("dilated and strided", shaped([1, 9, 12], [3, 3]).dilation([2, 2]).stride([2, 3])),
            one("padding past the kernel", shaped([1, 3, 2], [2, 2]).padding([3, 3])),
            one("one window", shaped([3, 4, 5], [4, 5])),
            one("pointwise", shaped([2, 5, 7], [1, 1])),
            one("49 taps", shaped([1, 8, 7], [7, 7]).padding([3, 2])),
            one("NCHW", plain.layout(Layout::Nchw)),
            one("no images", shaped([0, 5, 6], [3, 3])),
            passes(&format!("{path}, adding"), plain, adding),
            passes(&format!("{path}, NCHW, adding"), plain.layout(Layout::Nchw), adding),
            passes(&format!("{path}, no images, adding"), shaped([0, 5, 6], [3, 3]), adding),
            passes(&format!("{path}, no bias"), plain, Wanted { bias: false, ..Wanted::ALL }),
            one("split pixels", shaped([2, 33, 35], [1, 2])).exact(),
        ]);
    }
    cases.extend([
        conv("tiles of pixels", of([3, 8, 20, 21], 8, [2, 1])),
        conv("tiles of odd channels", same([1, 67, 9, 8], 69)),
        conv("split phases", of([1, 8, 7, 5], 264, [5, 4]).stride([4, 3]).padding([1, 1])).exact(),
        conv("a first layer", same([2, 3, 19, 18], 64)),
        conv("a first layer, stride 2", of([1, 3, 20, 21], 72, [5, 5]).stride([2, 2])),
        conv("a grey first layer", same([3, 1, 12, 12], 16).stride([2, 2])),
        conv("a last layer", same([1, 32, 9, 9], 3)),
        conv("groups", same([2, 32, 6, 7], 48).groups(2).stride([1, 2])),
        conv("odd groups", same([2, 9, 6, 7], 15).groups(3)),
        conv("two outputs for each channel", same([1, 8, 6, 7], 16).groups(8)),
        conv("depthwise, odd channels", same([2, 67, 6, 7], 67).groups(67)),
        conv("aligned", same([1, 8, 4, 4], 16)).unaligned(),
        conv("NCHW", same([1, 8, 4, 4], 8).layout(Layout::Nchw)).unaligned(),
        conv("depthwise", same([1, 8, 4, 4], 8).groups(8)).unaligned(),
        conv("aligned", same([1, 8, 4, 4], 16)).refusal(),
        conv("batch of 140,000", of([140_000, 1, 1, 2], 1, [1, 2])).exact().large(),
        conv("depthwise, batch of 140,000", of([140_000, 2, 1, 1], 2, [1, 1]).groups(2))
            .exact()
            .large(),
    ]);
    cases.extend([
        winograd("4×4 tiles", same([2, 40, 11, 14], 72)),
        winograd("2×2 tiles", same([24, 72, 2, 2], 80)),
        winograd("no padding", of([3, 32, 30, 30], 32, [3, 3])),
        winograd("256×32×32 to 512", same([1, 256, 32, 32], 512)).large(),
    ]);
    // Some of the discriminator's layers, on one image.
    for [ins, side, outs, stride] in [[3, 256, 64, 1], [64, 256, 64, 2], [256, 32, 512, 1]] {
        let name = format!("{ins}×{side}×{side} to {outs}, stride {stride}");
        let builder = same([1, ins, side, side], outs).stride([stride; 2]);
        cases.push(conv(&name, builder).exact().large());
    }
    cases
}

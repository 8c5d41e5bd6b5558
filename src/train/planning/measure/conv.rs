//! Timing convolutions, from one that is all arithmetic to one that is all gathering.

use super::flows::{Flows, VALUE};
use super::watch::{Rung, Watch};
use super::{Room, net};
use crate::Result;
use crate::backend::ConvMethod;
use crate::backend::Stream::Compute;
use crate::nn::Exchange;
use crate::ops::{Conv2d, Gradients, Parameters};
use crate::plan::figures::{ConvTimes, conv_share, thinness};

/// The channels in and out, the stride and the allowance in seconds of 3×3 convolutions: a
/// network's first for grey images and for colour, an early one and a deep one.
const PROBES: [([usize; 2], usize, f64); 4] =
    [([1, 8], 1, 0.01), ([3, 16], 1, 0.015), ([24, 32], 2, 0.02), ([128, 128], 1, 0.04)];
const DEPTHWISE: ([usize; 2], usize, f64) = ([32, 32], 1, 0.01);
/// The pixels of the result.
const PIXELS: [usize; 7] = [16, 64, 256, 1024, 4096, 16_384, 65_536];
/// The side of the largest result. More pixels come as more images.
const MOST_SIDE: usize = 32;

/// By rising thinness.
pub(super) fn plain<B: Exchange>(
    watch: &mut Watch<'_, B>,
    room: Room,
    call: f64,
) -> Result<Vec<ConvTimes>> {
    let mut all: Vec<ConvTimes> = Vec::new();
    for it in PROBES {
        // A device that had time for no more than the two least sizes has none for a larger probe.
        if all.first().is_none_or(|last| last.kernels[0].0.len() > 2) {
            all.insert(0, probe(watch, it, 1, room, call)?);
        }
    }
    Ok(all)
}

pub(super) fn depthwise<B: Exchange>(
    watch: &mut Watch<'_, B>,
    room: Room,
    call: f64,
) -> Result<ConvTimes> {
    probe(watch, DEPTHWISE, DEPTHWISE.0[0], room, call)
}

pub(super) fn has_winograd<B: Exchange>(watch: &Watch<'_, B>) -> bool {
    watch.backend.conv_method() == ConvMethod::Winograd
}

/// Of two measurements, each probe's less disturbed one.
pub(super) fn faster(first: Vec<ConvTimes>, second: Vec<ConvTimes>) -> Vec<ConvTimes> {
    let mut all = [first, second].concat();
    let pixel =
        |it: &ConvTimes| -> f64 { it.kernels.iter().map(|it| it.last()[1] / it.last()[0]).sum() };
    all.sort_by(|a, b| a.thinness.total_cmp(&b.thinness).then(pixel(a).total_cmp(&pixel(b))));
    all.dedup_by_key(|it| it.thinness);
    all
}

fn probe<B: Exchange>(
    watch: &mut Watch<'_, B>,
    ([inputs, outputs], stride, seconds): ([usize; 2], usize, f64),
    groups: usize,
    room: Room,
    call: f64,
) -> Result<ConvTimes> {
    let conv = |pixels: usize| {
        let side = pixels.isqrt().min(MOST_SIDE);
        let shape = [pixels / side / side, inputs, side * stride, side * stride];
        let builder = Conv2d::builder(shape, outputs, [3, 3]).padding([1, 1]);
        builder.stride([stride; 2]).groups(groups).build()
    };
    let least = conv(PIXELS[0])?;
    let len = least.weight_len();
    let (weight, mut gradient) = (watch.filled(len, VALUE)?, watch.filled(len, VALUE)?);
    let (weight, mut flows) = (B::view(&weight, 0..len), None);
    let ladder = room.fitting(&PIXELS, 2 * (inputs * stride * stride + outputs));
    let rungs = watch.climb(seconds, ladder, |watch, pixels| {
        let op = conv(pixels)?;
        let (ins, outs) = (0..op.input_len(), 0..op.output_len());
        watch.backend.reserve_workspace(watch.backend.conv2d_workspace_bytes(&op))?;
        let Flows { x, y, dy, dx, .. } = Flows::reserve(&mut flows, watch, [ins.end, outs.end])?;
        let (x, dy) = (B::view(x, ins.clone()), B::view(dy, outs.clone()));
        let parameters = Parameters { weight, bias: None };
        let to =
            Gradients { weight: B::view_mut(&mut gradient, 0..len), bias: None, accumulate: false };

        watch.start()?;
        watch.lap(Compute, |it, _| it.conv2d_forward(&op, x, parameters, B::view_mut(y, outs)))?;
        watch.lap(Compute, |it, _| {
            it.conv2d_input_gradient(&op, dy, weight, B::view_mut(dx, ins))
        })?;
        watch.lap(Compute, |it, _| it.conv2d_weight_gradient(&op, x, dy, to))
    })?;
    let point = |rung: &Rung, lap: usize| {
        let share = conv(rung.size).map_or(1.0, |op| conv_share(&op, has_winograd(watch)));
        [rung.size as f64, net(rung.laps[lap], call) / len as f64 / share]
    };
    let kernels = [0, 1, 2].map(|lap| rungs.iter().map(|rung| point(rung, lap)).collect());
    Ok(ConvTimes { thinness: thinness(&least), kernels })
}

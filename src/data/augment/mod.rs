//! The transforms of a model file's `augment` list, with torchvision's distributions.
//!
//! Each turns a sample of the model's input shape into another. What it draws depends on the seed,
//! the epoch, the sample and its place in the list alone.

mod crop;
mod normalize;
mod resized_crop;
mod rotation;

use std::fmt;

pub(crate) use crop::{Crop, PaddingMode};
pub(crate) use normalize::Normalize;
pub(crate) use resized_crop::ResizedCrop;
pub(super) use resized_crop::Window;
pub(crate) use rotation::{Interpolation, Rotation};

use self::resized_crop::Tap;
use super::array::reserve;
use crate::Result;
use crate::random::Random;
use crate::tensor::Shape;

/// Transforms in the order that they apply. It displays as one line that holds every argument.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Augmentation(pub Vec<Transform>);

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Transform {
    Crop(Crop),
    ResizedCrop(ResizedCrop),
    /// Mirrors left and right with this probability.
    Flip(f64),
    Rotation(Rotation),
    /// Never inside a choice.
    Normalize(Normalize),
    /// Transforms and their probabilities, which sum to 1.
    Choice(Vec<(Transform, f64)>),
}

/// One value for each channel, or one for all.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PerChannel(pub Vec<f32>);

impl PerChannel {
    fn of(&self, channel: usize) -> f32 {
        self.0[channel.min(self.0.len() - 1)]
    }

    fn exceeds_white(&self) -> bool {
        self.0.iter().any(|&value| value > 1.0)
    }
}

/// The size of one channel. Features count as channels of one pixel.
#[derive(Clone, Copy)]
struct Plane {
    height: usize,
    width: usize,
}

impl Plane {
    fn of(input: Shape) -> Self {
        match input {
            Shape::Image { height, width, .. } => Self { height, width },
            Shape::Features(_) => Self { height: 1, width: 1 },
        }
    }

    fn len(self) -> usize {
        self.height * self.width
    }
}

/// What one thread keeps between samples.
pub(super) struct Canvas {
    plane: Plane,
    spare: Vec<f32>,
    taps: Vec<Tap>,
}

impl Augmentation {
    /// What evaluation and prediction keep of it.
    pub fn for_evaluation(&self) -> Self {
        Self(self.0.iter().filter(|it| matches!(it, Transform::Normalize(_))).cloned().collect())
    }

    /// What looks mistaken. `are_pixels` says that the samples lie between 0 and 1.
    pub(super) fn doubts(&self, are_pixels: bool) -> Vec<String> {
        let mut doubts = Vec::new();
        let mut are_pixels = are_pixels;
        for transform in &self.0 {
            transform.doubts(are_pixels, &mut doubts);
            are_pixels &= !matches!(transform, Transform::Normalize(_));
        }
        doubts
    }

    pub(super) fn canvas_bytes(&self, input: Shape) -> u64 {
        let [spare, taps] = self.canvas_lens(input);
        (spare * size_of::<f32>() + taps * size_of::<Tap>()) as u64
    }

    pub(super) fn canvas(&self, input: Shape) -> Result<Canvas> {
        let [spare, taps] = self.canvas_lens(input);
        Ok(Canvas { plane: Plane::of(input), spare: reserve(spare)?, taps: reserve(taps)? })
    }

    fn canvas_lens(&self, input: Shape) -> [usize; 2] {
        match self.0.iter().all(|it| matches!(it, Transform::Normalize(_))) {
            true => [0, 0],
            false => [input.len(), Plane::of(input).width],
        }
    }

    /// The transforms that one sample gets, each with its own random numbers.
    pub(super) fn draw(&self, random: Random) -> Draw<'_> {
        Draw { transforms: &self.0, random, done: None }
    }
}

/// An [`Augmentation`] for one sample in one epoch.
pub(super) struct Draw<'a> {
    transforms: &'a [Transform],
    random: Random,
    /// The place of a transform that the sample's reader has applied.
    done: Option<usize>,
}

impl Draw<'_> {
    /// Takes out a resized crop that has only flips before it, with which it commutes, so that an
    /// image can be cropped at its own resolution.
    pub fn take_first_crop(&mut self) -> Option<(ResizedCrop, Random)> {
        let mut places = 0..self.transforms.len();
        let place = places.find(|&place| !matches!(self.chosen(place).0, Transform::Flip(_)))?;
        let (&Transform::ResizedCrop(crop), random) = self.chosen(place) else { return None };
        self.done = Some(place);
        Some((crop, random))
    }

    /// Transforms a sample in C, H, W order.
    pub fn apply(&self, sample: &mut [f32], canvas: &mut Canvas) {
        for place in (0..self.transforms.len()).filter(|&place| self.done != Some(place)) {
            match self.chosen(place) {
                (Transform::Crop(crop), random) => crop.apply(random, sample, canvas),
                (Transform::ResizedCrop(crop), random) => crop.apply(random, sample, canvas),
                (Transform::Flip(p), random) if f64::from(random.unit(0)) < *p => {
                    sample.chunks_exact_mut(canvas.plane.width).for_each(<[f32]>::reverse);
                }
                (Transform::Rotation(rotation), random) => rotation.apply(random, sample, canvas),
                (Transform::Normalize(normalize), _) => normalize.apply(sample, canvas.plane),
                (Transform::Flip(_) | Transform::Choice(_), _) => {}
            }
        }
    }

    /// The transform at a place in the list, once every choice is made.
    fn chosen(&self, place: usize) -> (&Transform, Random) {
        let (mut transform, mut random) = (&self.transforms[place], self.random.fork(place as u64));
        while let Transform::Choice(options) = transform {
            let mut left = f64::from(random.unit(0));
            for (option, p) in options {
                (transform, left) = (option, left - p);
                if left < 0.0 {
                    break;
                }
            }
            random = random.fork(1);
        }
        (transform, random)
    }
}

impl Transform {
    fn doubts(&self, are_pixels: bool, doubts: &mut Vec<String>) {
        let (name, key, values) = match self {
            Self::Crop(crop) if crop.padding == [0; 4] => {
                return doubts.push(
                    "augment: random_crop changes nothing, since samples already have the size of \
                     the model's input; give it padding, or use random_resized_crop"
                        .to_owned(),
                );
            }
            Self::Crop(crop) => ("random_crop", "fill", &crop.fill),
            Self::Rotation(rotation) => ("random_rotation", "fill", &rotation.fill),
            Self::Normalize(normalize) => ("normalize", "mean", &normalize.mean),
            Self::Choice(options) => {
                return options.iter().for_each(|(it, _)| it.doubts(are_pixels, doubts));
            }
            Self::ResizedCrop(_) | Self::Flip(_) => return,
        };
        if are_pixels && values.exceeds_white() {
            doubts.push(format!(
                "augment: {name} has {key} {:?}, but pixels lie between 0 and 1; divide its \
                 levels by 255",
                values.0
            ));
        }
    }
}

impl fmt::Display for Augmentation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let transforms: Vec<_> = self.0.iter().map(Transform::to_string).collect();
        formatter.write_str(&if self.0.is_empty() { "none".into() } else { transforms.join(", ") })
    }
}

impl fmt::Display for Transform {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Crop(Crop { padding, mode, fill: PerChannel(fill) }) => write!(
                formatter,
                "random_crop (padding {padding:?}, padding_mode {}, fill {fill:?})",
                name_of(mode, &PaddingMode::NAMES)
            ),
            Self::ResizedCrop(ResizedCrop { scale, ratio }) => {
                write!(formatter, "random_resized_crop (scale {scale:?}, ratio {ratio:?})")
            }
            Self::Flip(p) => write!(formatter, "random_horizontal_flip (p {p})"),
            Self::Rotation(Rotation { degrees, interpolation, center, fill: PerChannel(fill) }) => {
                write!(
                    formatter,
                    "random_rotation (degrees {degrees:?}, interpolation {}, center {center:?}, \
                     fill {fill:?})",
                    name_of(interpolation, &Interpolation::NAMES)
                )
            }
            Self::Normalize(Normalize { mean, std }) => {
                write!(formatter, "normalize (mean {:?}, std {:?})", mean.0, std.0)
            }
            Self::Choice(options) => {
                let options: Vec<_> =
                    options.iter().map(|(option, p)| format!("{option} with p {p}")).collect();
                write!(formatter, "random_choice ({})", options.join(", "))
            }
        }
    }
}

fn name_of<T: PartialEq>(value: &T, names: &[(&'static str, T)]) -> &'static str {
    names.iter().find(|(_, known)| known == value).map_or("", |(name, _)| name)
}

/// The value at `index`, uniform between two bounds.
fn uniform(random: Random, index: u64, [low, high]: [f64; 2]) -> f64 {
    low + (high - low) * f64::from(random.unit(index))
}

//! Plots over a run's steps, as SVG.

use std::fmt::{self, Formatter};

use super::text::Grouped;
use crate::profile::Phase;
use crate::profile::history::Bin;
use crate::profile::words::time;

const SIZE: [f64; 2] = [520.0, 220.0];
/// Left and right, then bottom and top, of the area within the axes.
const ACROSS: [f64; 2] = [58.0, 504.0];
const UP: [f64; 2] = [196.0, 10.0];
/// A first step that is set apart may reach this far above the others, and is cut off there.
const HEADROOM: f64 = 1.5;

/// The values that an axis runs between, and the distance between its ticks.
struct Scale {
    ends: [f64; 2],
    tick: f64,
}

impl Scale {
    /// Widened to whole ticks, which are 1, 2 or 5 times a power of ten.
    fn around(low: f64, high: f64) -> Self {
        let rough = (high / 4.0 - low / 4.0).max(high.abs() * 1e-3).max(1e-12);
        let power = 10f64.powf(rough.log10().floor());
        let tick =
            power * [1.0, 2.0, 5.0].into_iter().find(|it| it * power >= rough).unwrap_or(10.0);
        let low = (low / tick).floor() * tick;
        Self { ends: [low, ((high / tick).ceil() * tick).max(low + tick)], tick }
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let [first, last] = self.ends.map(|end| end / self.tick);
        ((first - 1e-6).ceil() as i64..=(last + 1e-6).floor() as i64)
            .take(9)
            .map(|it| it as f64 * self.tick)
    }

    fn place(&self, value: f64, [from, to]: [f64; 2]) -> f64 {
        let [low, high] = self.ends;
        from + (to - from) * ((value - low) / (high - low)).clamp(0.0, 1.0)
    }
}

/// Opens a plot with its axes, and gives the scale of the steps.
fn frame(
    f: &mut Formatter<'_>,
    name: &str,
    bins: &[Bin],
    (up, label): (&Scale, &dyn Fn(f64) -> String),
) -> Result<Scale, fmt::Error> {
    let numbers = || bins.iter().flat_map(|bin| bin.numbers);
    let [first, last] = [numbers().min(), numbers().max()].map(|it| it.unwrap_or(0) as f64);
    let tick = Scale::around(0.0, last - first).tick.max(1.0);
    let across = Scale { ends: [first - 0.5, last + 0.5], tick };
    write!(f, "<svg viewBox='0 0 {} {}' role=img aria-label='{name}'>", SIZE[0], SIZE[1])?;
    for value in up.ticks() {
        let ([left, right], y) = (ACROSS, up.place(value, UP));
        write!(f, "<path class=grid d='M{left} {y:.1}H{right}'/>")?;
        write!(
            f,
            "<text x={} y={:.1} text-anchor=end>{}</text>",
            left - 6.0,
            y + 4.0,
            label(value)
        )?;
    }
    for value in across.ticks() {
        let (x, number) = (across.place(value, ACROSS), Grouped(value as u64));
        write!(f, "<text x={x:.1} y={} text-anchor=middle>{number}</text>", UP[0] + 17.0)?;
    }
    Ok(across)
}

pub(super) fn loss(f: &mut Formatter<'_>, bins: &[Bin]) -> fmt::Result {
    let losses = || bins.iter().filter_map(Bin::loss);
    let up = Scale::around(losses().fold(f64::MAX, f64::min), losses().fold(f64::MIN, f64::max));
    let decimals = (-up.tick.log10().floor()).max(0.0) as usize;
    let is_plain = decimals <= 5 && up.ends.iter().all(|end| end.abs() < 1e6);
    let label = |it: f64| if is_plain { format!("{it:.decimals$}") } else { format!("{it:.1e}") };
    let across = frame(f, "The loss by step", bins, (&up, &label))?;
    write!(f, "<path class=line d='")?;
    let mut is_drawing = false;
    for bin in bins {
        let was_drawing = std::mem::replace(&mut is_drawing, bin.loss().is_some());
        let Some(loss) = bin.loss() else { continue };
        let middle = (bin.numbers[0] as f64).midpoint(bin.numbers[1] as f64);
        let (x, y) = (across.place(middle, ACROSS), up.place(loss, UP));
        // A line of no length shows a lone point.
        if was_drawing { write!(f, "L{x:.1} {y:.1}") } else { write!(f, "M{x:.1} {y:.1}h0") }?;
    }
    writeln!(f, "'/></svg>")
}

/// A bar for each bin, stacked by phase. The first steps that are set `apart` are faint.
pub(super) fn steps(f: &mut Formatter<'_>, bins: &[Bin], apart: u64) -> fmt::Result {
    let height = |bin: &Bin| bin.mean().whole + bin.mean()[Phase::Save];
    let tallest = |bins: &[Bin]| bins.iter().map(height).fold(0.0, f64::max);
    let apart = bins.first().map_or(0, |bin| (apart / bin.steps) as usize).min(bins.len() - 1);
    let up = Scale::around(0.0, tallest(bins).min(HEADROOM * tallest(&bins[apart..])));
    let across = frame(f, "The time of each step, by phase", bins, (&up, &time))?;
    for (at, bin) in bins.iter().enumerate() {
        let ([first, last], mean) = (bin.numbers, bin.mean());
        let [left, right] =
            [first as f64 - 0.5, last as f64 + 0.5].map(|it| across.place(it, ACROSS));
        let gap = if right - left > 4.0 { 0.1 * (right - left) } else { 0.0 };
        let timed = Phase::ALL.map(|phase| (phase.name(), mean[phase]));
        let parts = timed.into_iter().chain([("untimed", mean.untimed())]);
        let parts = parts.filter(|&(_, seconds)| seconds > 1e-3 * height(bin));

        write!(f, "\n<g{}><title>", if at < apart { " class=apart" } else { "" })?;
        if first == last {
            write!(f, "step {first}")
        } else {
            write!(f, "steps {first} to {last}")
        }?;
        write!(f, ": {}", time(height(bin)))?;
        parts.clone().try_for_each(|(name, seconds)| write!(f, "\n{name} {}", time(seconds)))?;
        write!(f, "</title>")?;
        let mut below = 0.0;
        for (name, seconds) in parts {
            let [bottom, top] = [below, below + seconds].map(|it| up.place(it, UP));
            let [left, right] = [left + gap, right - gap];
            write!(
                f,
                "<path class={name} d='M{left:.2} {bottom:.1}V{top:.1}H{right:.2}V{bottom:.1}'/>"
            )?;
            below += seconds;
        }
        write!(f, "</g>")?;
    }
    writeln!(f, "</svg>")
}
